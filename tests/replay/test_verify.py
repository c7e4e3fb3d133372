"""`verify=True` checks each replay against the function itself."""

import os

import pytest
import torch
import torch.nn.functional as F

from ruda_fusion.trace.trace import Trace
from tests.compare import compare
from tests.replay import CALLS


def test_verify_sees_the_state_that_a_replay_cannot(capture, randn, monkeypatch):
    monkeypatch.setenv("SCALE", "2")
    step = capture(lambda x: x * int(os.environ["SCALE"]), verify=True)
    for _ in range(CALLS):
        compare(step(x := randn(3)), x * 2)
    monkeypatch.setenv("SCALE", "3")
    with pytest.raises(RuntimeError, match=r"differ from the function: a scalar .* of mul"):
        step(x)


def test_verify_writes_and_draws_once_and_sees_a_wrong_number(capture, randn, monkeypatch):
    def fn(x):
        torch.rand_like(x)
        return F.dropout(x.add_(1) @ x).exp() * 2

    step = capture(fn, verify=True)
    for seed, x in enumerate(randn(CALLS, 4, 4)):
        both = [(torch.manual_seed(seed), f(y := x.clone()), y, randn(1))[1:] for f in (step, fn)]
        compare(*both, tolerance=0)
    assert step.stats.replays == CALLS - 2
    right = Trace.scalars
    monkeypatch.setattr(Trace, "scalars", lambda trace: [2 * n for n in right(trace)])
    step = capture(fn, verify=True)
    with pytest.raises(RuntimeError, match="result of add_ differs from PyTorch's"):
        for _ in range(3):
            step(x)
