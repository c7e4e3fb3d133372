import functools

import pytest
import torch

import ruda_fusion
from tests.compare import compare
from tests.replay import CALLS


@pytest.fixture
def capture(backend):
    return functools.partial(ruda_fusion.capture, backend=backend)


@pytest.fixture
def randn(device):
    return functools.partial(torch.randn, device=device)


@pytest.fixture
def without_grad():
    with torch.no_grad():
        yield


@pytest.fixture
def check(capture):
    """A function that calls `fn` both ways on each of `make()`'s arguments, and returns stats."""

    def run(fn, make, calls=CALLS, tolerance=None):
        step, pairs = capture(fn), []
        for seed in range(calls):
            outcomes = []
            for contender in (step, fn):
                torch.manual_seed(seed)
                args = make()
                outcomes.append((contender(*args), args, torch.rand(2, device=_device_of(args))))
            pairs.append(outcomes)
        # Only now, since a later call must leave earlier results alone.
        for got, want in pairs:
            compare(got, want, tolerance)
        return step.stats

    return run


def _device_of(args):
    return next((arg.device for arg in args if isinstance(arg, torch.Tensor)), "cpu")
