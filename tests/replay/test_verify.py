"""`verify=True` checks each replay against the function itself."""

import pytest
import torch
import torch.nn.functional as F

from ruda_fusion.replay.watching.listener import Listener
from ruda_fusion.trace.trace import Trace
from tests.compare import compare
from tests.replay import CALLS


def test_verify_sees_a_guard_that_is_missing(capture, randn, monkeypatch):
    monkeypatch.setattr(Listener, "load_cell", lambda *_: None)
    scale, log = 2, []
    step = capture(lambda x, log: log.append(1) or x * scale, verify=True)
    for _ in range(CALLS):
        compare(step(x := randn(3), log), x * 2)
    assert (len(log), step.stats.replays) == (CALLS, CALLS - 2)
    scale = 3
    with pytest.raises(RuntimeError, match=r"differ from the function: a scalar .* of mul"):
        step(x, log)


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
