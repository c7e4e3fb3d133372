"""What cannot be replayed runs fused and says why, and recording stays bounded."""

import contextlib
import cProfile
import functools
import logging
import os
import random
import re
import sys
import threading
import time
import types

import numpy as np
import pytest
import torch
from torch import nn

import ruda_fusion
from ruda_fusion.engine.cpython import bytecode
from ruda_fusion.replay import budget, site
from tests.compare import compare
from tests.replay import CALLS


def _seeds(x):
    torch.manual_seed(1234)
    return x + torch.rand_like(x)


def _catches(x):
    try:
        return x @ x
    except RuntimeError:
        return x + 1


def _has_a_plain_region(x):
    with ruda_fusion.fuse(enabled=False):
        return x + 1


def _leaves_a_switch_changed(x):
    torch.set_autocast_cache_enabled(not torch.is_autocast_cache_enabled())
    return x


def _starts_a_thread(x):
    (thread := threading.Thread(target=int)).start()
    thread.join()
    return x


REFUSED = {
    "depends on the data": lambda x: x[x > 0],
    "TensorBase.numpy": lambda x: x * float(x.cpu().numpy().sum()),
    "TensorBase.data_ptr": lambda x: x * bool(x.data_ptr()),
    "calls print": lambda x: (print(end=""), x)[1],
    "calls time.time": lambda x: x * (functools.partial(time.time)() > 0),
    "io.open": lambda x: (open(os.devnull).close(), x)[1],
    "Random.random": lambda x: x * (random.random() < 2),
    "catches an error": _catches,
    "makes a torch._C.Generator": lambda x: x * torch.rand((), generator=torch.Generator()),
    "more of an older tensor": lambda x: x.t_() + 1,
    "sparse": lambda x: x.to_sparse().to_dense(),
    "must not be fused": _has_a_plain_region,
    "leaves PyTorch's autocast_cache_enabled changed": _leaves_a_switch_changed,
    # Which C function gives these away differs from version to version.
    "seed": _seeds,
    "numpy's memory": lambda x: x * torch.from_numpy(np.ones(4)).to(x),
    "numpy's random numbers": lambda x: x * (np.random.rand() < 2),
    "thread": _starts_a_thread,
}


@pytest.mark.parametrize("reason", REFUSED)
def test_what_cannot_be_replayed_runs_fused_and_says_why_and_where(check, randn, reason):
    fn = REFUSED[reason]
    stats = check(lambda x: fn(x) * 2 + 1, lambda: (randn(3, 4),), calls=8)
    text, _ = stats.reasons.most_common(1)[0]
    assert reason in text or reason in list(REFUSED)[-4:]
    assert re.search(f", at {re.escape(__file__)}:\\d+$", text)
    assert stats.replays == 0 and stats.recordings <= 3
    assert stats.fused_ops >= 2 * 5


def test_the_line_is_the_users_own(capture, randn):
    def fn(x):
        y = x + 1
        logging.getLogger("user").error("logged")
        return y

    step = capture(fn)
    step(randn(2))
    assert [reason.rpartition(":")[2] for reason in step.stats.reasons] == [
        str(fn.__code__.co_firstlineno + 2)
    ]


def test_a_result_that_no_op_wrote_is_not_replayed(capture, randn):
    step = capture(torch.empty_like)
    assert [step(randn(3)).shape for _ in range(3)] == [(3,)] * 3
    assert ["memory that no op has written" in text for text in step.stats.reasons] == [True]


def test_a_module_whose_state_never_repeats_soon_costs_nothing(capture, randn):
    class Warming(nn.Module):
        calls = ""

        def forward(self, x):
            self.calls += "."
            return x * (len(self.calls) > 4)

    step, x = capture(Warming()), randn(3)
    compare([step(x) for _ in range(40)], [x * (call > 3) for call in range(40)])
    assert "self.calls has changed" in step.stats.reasons
    assert (step.stats.recordings, step.stats.variants) == (budget.MAX_DEBT, 0)


def test_a_function_that_settles_down_is_replayed_in_the_end(capture, randn):
    is_noisy = True
    step, x = capture(lambda x: x + (is_noisy and time.time() > 0)), randn(3)
    for _ in range(4):
        step(x)
    is_noisy = False
    for _ in range(budget.FIRST_PAUSE + 4):
        compare(step(x), x + False)
    assert step.stats.replays > 0


def test_an_argument_that_is_also_state(capture, randn):
    state, other = randn(3), randn(3)
    step = capture(lambda x: x - state)
    for x in (state, state, state, other, other, other, state, other):
        compare(step(x), x - state)
    assert (step.stats.variants, step.stats.replays) == (2, 5)


@pytest.mark.parametrize("tool", ["settrace", "monitoring"])
def test_a_debugger_sees_every_call(capture, randn, tool):
    if not hasattr(sys, tool):
        pytest.skip("this Python has no sys.monitoring")
    step, x = capture(lambda x: x + 1), randn(3)
    for _ in range(3):
        step(x)
    with contextlib.ExitStack() as undo:
        if tool == "settrace":
            undo.callback(sys.settrace, sys.gettrace())
            sys.settrace(lambda *_: None)
        else:
            sys.monitoring.use_tool_id(sys.monitoring.COVERAGE_ID, "coverage")
            undo.callback(sys.monitoring.free_tool_id, sys.monitoring.COVERAGE_ID)
        got = step(x)
    compare(got, x + 1)
    assert (
        step.stats.replays == 1 and "a debugger or a coverage tool is active" in step.stats.reasons
    )


def test_a_recording_under_a_profiler_leaves_later_ones_complete(capture, randn):
    def fn(x):
        return (x + 1) * config.scale

    config, x = types.SimpleNamespace(scale=2.0), randn(3)
    for profiler in (contextlib.nullcontext, contextlib.nullcontext, cProfile.Profile):
        with profiler():
            capture(fn)(x)
    step = capture(fn)
    for _ in range(8):
        step(x)
    config.scale = 3.0
    compare(step(x), fn(x))
    assert step.stats.replays


def test_no_replay_on_an_unknown_python(check, randn, monkeypatch):
    monkeypatch.setattr(bytecode, "IS_KNOWN", False)
    stats = check(lambda x: x * 2 + 1, lambda: (randn(3),))
    assert stats.reasons == {"the bytecode of this Python is not known": CALLS} and stats.fused_ops


@pytest.mark.parametrize("packs", [False, True])
def test_packed_lengths_are_not_taken_for_constants(capture, randn, device, packs):
    net, pack = nn.GRU(2, 2).to(device), nn.utils.rnn.pack_padded_sequence

    @torch.no_grad()
    def fn(x, lengths):
        return pack(x, lengths).data if packs else net(x)[1]

    step, x = capture(fn), randn(4, 3, 2)
    for lengths in torch.tensor([[4, 2, 2]] * 3 + [[4, 3, 1], [4, 1, 1]]):
        args = (x, lengths) if packs else (pack(x, lengths), None)
        compare(step(*args), fn(*args))
    assert step.stats.replays == 0


def test_a_value_that_never_repeats_soon_stops_being_recorded(check, randn):
    stats = check(lambda x: x * x.sum().item(), lambda: (randn(3),), calls=budget.MAX_DEBT + 3)
    assert (stats.replays, stats.recordings, stats.fused_ops) == (0, budget.MAX_DEBT, 6)
    assert any("values that it reads, change" in reason for reason in stats.reasons)


def test_pinned_sizes_that_never_repeat_soon_stop_being_recorded(capture, randn):
    step = capture(lambda x: x + len(str(len(x))))
    for size in range(2, 60):
        compare(step(x := randn(size)), x + len(str(size)))
    assert (step.stats.recordings, step.stats.replays) == (budget.MAX_DEBT, 0)
    assert any("the exact value of a number that changes" in text for text in step.stats.reasons)


def test_the_variant_used_longest_ago_makes_room(capture, randn, monkeypatch):
    monkeypatch.setattr(site, "MAX_VARIANTS", 2)
    step, replayed = capture(lambda x: x + 1), []
    for rank in (1, 1, 2, 2, 1, 3, 3, 3, 1, 2):
        before = step.stats.replays
        compare(step(x := randn([2] * rank)), x + 1)
        replayed += [rank] * (step.stats.replays - before)
    assert (step.stats.variants, replayed) == (2, [1, 3, 1])


@pytest.mark.parametrize("quantile", [torch.quantile, torch.nanquantile])
def test_a_tensor_of_quantiles_is_checked_at_every_call(quantile):
    step, x = ruda_fusion.capture(lambda x, q: quantile(x, q), backend="llvm"), torch.randn(50)
    for q in torch.rand(4, 1):
        torch.testing.assert_close(step(x, q), quantile(x, q))
    with pytest.raises(RuntimeError, match="must be in the range"):
        step(x, torch.tensor([1.01]))


@pytest.mark.parametrize("is_watched", [True, False])
def test_a_wider_bias_leaves_a_linear_layer_its_type(is_watched, backend, device):
    """Eager adds the bias in place if the input is not contiguous, but not under a mode."""
    x = torch.randn(7, 3, 8, device=device).transpose(0, 1)
    weight = torch.randn(8, 8, device=device, requires_grad=True)
    bias = torch.randn(8, device=device, dtype=torch.float64, requires_grad=True)

    def layer(x):
        is_watched or time.time()
        return nn.functional.linear(x, weight, bias)

    def with_gradients(fn):
        return (y := fn(x)), torch.autograd.grad(y.square().sum(), [weight, bias])

    step = ruda_fusion.capture(layer, backend=backend)
    for _ in range(4):
        (got, gradients), (want, wanted) = with_gradients(step), with_gradients(layer)
        assert got.dtype is torch.float32
        compare([got, *(own.float() for own in gradients)], [want, *(w.float() for w in wanted)])
    cause = "has a wider type" if is_watched else "time.time"
    assert any(cause in reason for reason in step.stats.reasons)


@pytest.mark.parametrize("add", [torch.add, lambda a, b: a + b])
def test_a_wider_operand_after_a_matmul_is_replayed(add):
    x, weight, bias = torch.randn(3, 7, 8), torch.randn(8, 8), torch.randn(8, dtype=torch.float64)
    step = ruda_fusion.capture(lambda x: add(x @ weight, bias), backend="llvm")
    for _ in range(4):
        compare(step(x), add(x @ weight, bias))
    assert step.stats.replays >= 2
