"""What it means for a fused result to equal eager's."""

import numpy as np
import torch

import ruda_fusion


def compare(got, want, tolerance=None):
    """Raise AssertionError unless `got` is what eager PyTorch returned."""
    assert type(got) is type(want), f"{type(got).__name__} in place of {type(want).__name__}"
    close = {} if tolerance is None else {"rtol": tolerance, "atol": tolerance}
    if isinstance(want, dict):
        compare(list(got.items()), list(want.items()), tolerance)
    elif isinstance(want, (list, tuple)):
        assert len(got) == len(want), f"{len(got)} items in place of {len(want)}"
        for pair in zip(got, want, strict=True):
            compare(*pair, tolerance)
    elif isinstance(want, torch.Tensor):
        _compare_tensors(got, want, close)
    elif isinstance(want, (np.ndarray, np.generic)):
        compare(torch.tensor(got), torch.tensor(want), tolerance)
    elif isinstance(want, float):
        close = close or {"rtol": 1e-5, "atol": 1e-6}
        torch.testing.assert_close(got, want, equal_nan=True, **close)
    else:
        assert got == want, f"{got!r} in place of {want!r}"


def _compare_tensors(got, want, close):
    assert got.requires_grad == want.requires_grad, "requires_grad differs"
    torch.testing.assert_close(got, want, equal_nan=True, **close)
    if want.layout != torch.strided or want.is_meta or not want.numel():
        return
    axes = zip(want.shape, got.stride(), want.stride(), strict=True)
    assert all(a == b for n, a, b in axes if n > 1), f"strides {got.stride()}, not {want.stride()}"
    if want.is_floating_point() and want.element_size() > 1:
        zeros = (got == 0) & (want == 0)
        assert torch.equal(got[zeros].signbit(), want[zeros].signbit()), "sign of zero"


def check_against_eager(fn, backend, *, tolerance=None, fuses=True, **options):
    """Run `fn()` fused and eagerly from one seed, compare the two, and return the stats.

    `options` go to `fuse()`. With `tolerance=0` the values must be equal. Some op must run in a
    generated kernel, since plain PyTorch would also equal eager. `fuses=False` lifts that demand.
    """
    # Fused first: afterwards, unwritten memory could still hold eager's answers.
    torch.manual_seed(0)
    with ruda_fusion.fuse(backend=backend, **options) as context:
        got = fn()
    torch.manual_seed(0)
    compare(got, fn(), tolerance)
    fuses &= backend != "torch"
    assert context.stats.fused_ops or not fuses, f"nothing was fused: {context.stats}"
    return context.stats
