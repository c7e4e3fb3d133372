"""The one executor: plans that fuse nothing, and plans that several threads run at once."""

import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F

import ruda_fusion as rf
from tests.compare import check_against_eager, compare

ARGUMENTS = {
    "a wrapped number": lambda x: (x.half() * 2.5, x.int() + 2**40, x.gt(0) & True),
    "scalars of each type": lambda x: (x.clamp(-1, 0.5), torch.full_like(x, True), x.pow(3)),
    "a float argument": lambda x: F.layer_norm(x, x.shape[1:], eps=0.25),
    "sizes": lambda x: F.pad(x, (1, len(x) - 2), value=7.0),
    "a list of tensors": lambda x: torch.cat([x, x * 2], 1),
    "optional tensors": lambda x: x[:, torch.arange(2, device=x.device) * 2],
    "a list of scalars": lambda x: torch._foreach_mul([x, x + 1], [2, 0.5]),
    "words and types": lambda x: (F.gelu(x, approximate="tanh"), x.to(torch.float64).sum(0)),
    "several results": lambda x: tuple(x.max(1)),
    "out=": lambda x: torch.add(x, x, alpha=3, out=torch.empty_like(x)),
}


@pytest.mark.parametrize("case", ARGUMENTS)
def test_an_unfused_plan_passes_each_kind_of_argument(device, case):
    for rows in (3, 4, 5):  # by the last, the sizes are symbols
        x = torch.randn(rows, 6, device=device)
        stats = check_against_eager(lambda x=x: ARGUMENTS[case](x), "torch", tolerance=0)
        assert {reason for _, reason in stats.eager_reasons} == {"the backend is torch"}


def test_an_op_runs_under_the_default_type_that_it_was_recorded_under():
    x = torch.arange(4)
    with rf.fuse(backend="torch"):
        torch.set_default_dtype(torch.float64)
        try:
            y = x / 3
        finally:
            torch.set_default_dtype(torch.float32)
    compare(y, x.double() / 3, tolerance=0)


def test_a_replay_runs_no_python_for_its_steps(backend, device):
    def calls_in_a_replay(layers):
        def chain(x):
            for _ in range(layers):
                x = (x @ w).tanh()
            return x

        step, calls = rf.capture(chain, backend=backend), []
        for _ in range(5):
            step(x)
        sys.setprofile(lambda frame, event, _: calls.append(event))
        got = step(x)
        sys.setprofile(None)
        compare(got, chain(x))
        assert step.stats.replays == 4 and step.stats.kernels == 4 * layers
        return len(calls)

    x, w = (torch.randn(8, 8, device=device) / 3 for _ in range(2))
    assert calls_in_a_replay(2) == calls_in_a_replay(20)


@pytest.mark.parametrize("backend", ["llvm", "driver"], indirect=True)
def test_threads_that_launch_one_kernel_share_no_arguments(backend):
    def recorded(factor):
        step, x = rf.capture(lambda x: x * factor + 1, backend=backend), torch.randn(300)
        step(x), step(x)
        return lambda: all(torch.equal(step(x), x * factor + 1) for _ in range(300)), step

    checks, steps = zip(*map(recorded, [5.0, 6.0, 7.0, 8.0]), strict=True)
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(lambda check: check(), checks))
    assert [step.stats.replays for step in steps] == [300] * 4
