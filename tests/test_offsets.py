"""New offsets fill in an old plan, and the native recorder does that without Python."""

import itertools

import pytest
import torch

from ruda_fusion.record.native.build import Build
from ruda_fusion.record.native.host import Host
from ruda_fusion.symbolic import Guards, at_most, floordiv, is_zero, mod
from tests.compare import check_against_eager


def test_native_code_evaluates_a_template_as_python_does(why_not_native):
    if why_not_native:
        pytest.skip(why_not_native)
    guards = Guards()
    a, b = guards.symbol(0, 8, 1), guards.symbol(1, -3, -(2**63))
    assert at_most(b, a) and is_zero(mod(a, 2)) and not is_zero(a + b)
    evaluate = guards.evaluator([a, b, 2 * a, 5], [floordiv(b, a), mod(b, 4), 7 - a * b, -a, 3])
    native, served = Build().load(wait=True).evaluate, 0
    for x, y, extra in itertools.product(range(-1, 9), range(-9, 9), (0, 1)):
        numbers = [x, y, 2 * x + extra, 5]
        want = evaluate(numbers)
        assert native(evaluate.postfix, numbers) == (want and list(want))
        served += want is not None
    assert 20 < served < 100


def logging_rows(table, width, steps):
    def run():
        history, state = torch.zeros_like(table), table[0, :width]
        for step in steps:
            state = state * 0.5 + table[step, step % 3 :][:width]
            history[step, step % 5 :][:width] = state
            state = state + torch.rand_like(state)
        return history, state

    return run


@pytest.mark.parametrize("width", [32, 37])
def test_rows_at_moving_offsets_equal_eagers(backend, device, recorder, width):
    run = logging_rows(torch.randn(60, 48, device=device), width, range(60))
    assert check_against_eager(run, backend, tolerance=0).kernels >= 60


@pytest.mark.gpu
@pytest.mark.parametrize("recorder", ["native"], indirect=True)
def test_new_offsets_ask_python_for_no_plan(recorder, monkeypatch):
    table = torch.randn(400, 48, device="cuda")
    check_against_eager(logging_rows(table, 32, range(100)), "triton", tolerance=0)
    asked, plan = [], Host.plan
    monkeypatch.setattr(Host, "plan", lambda *args: asked.append(1) or plan(*args))
    stats = check_against_eager(logging_rows(table, 32, range(100, 400)), "triton", tolerance=0)
    assert stats.kernels >= 300
    # The first and the last step have traces of their own, whose offsets had not moved before.
    assert len(asked) <= 3
