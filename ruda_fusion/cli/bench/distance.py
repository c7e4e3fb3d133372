"""Measures how far one tensor is from another."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

# The relative RMS error that is allowed where there is no fp32 run to judge by. That is 4 ulp for
# 16-bit types, and for wider types enough for another order of summation.
RMS_LIMITS = {torch.bfloat16: 2**-5, torch.float16: 2**-8, torch.float32: 1e-4, torch.float64: 1e-9}
# The worst element may err by this many times the RMS limit. It needs a limit of its own, since
# RMS alone would miss a few wrong elements at the edge of a large tensor.
_WORST_SLACK = 4
_BITS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


@dataclass(frozen=True)
class ErrorNorms:
    """The root mean square of some errors, and the largest of them."""

    rms: float
    worst: float

    def within(self, dtype: torch.dtype) -> bool:
        limit = RMS_LIMITS.get(dtype.to_real(), 0.0)
        return self.rms <= limit and self.worst <= _WORST_SLACK * limit


def identical(got: Tensor | str, want: Tensor | str) -> bool:
    """Whether two values have the same layout and the same bits, apart from NaN payloads."""
    if isinstance(got, str) or isinstance(want, str):
        return type(got) is type(want) and bool(got == want)
    if _describe_layout(got) != _describe_layout(want):
        return False
    if not want.is_floating_point() or want.element_size() == 1:
        return torch.equal(got, want)
    bits = _BITS[want.element_size()]
    if torch.equal(got.view(bits), want.view(bits)):  # One pass settles the usual case.
        return True
    same = (got == want) & (got.signbit() == want.signbit())
    return bool((same | (got.isnan() & want.isnan())).all())


def mismatch(got: Tensor, want: Tensor) -> str | None:
    """Describe a difference that no rounding can explain, or return None if there is none."""
    if _describe_layout(got) != _describe_layout(want):
        return f"{_describe_layout(got)} in place of {_describe_layout(want)}"
    if want.dtype.to_real() not in RMS_LIMITS:
        return f"{int((got != want).sum())} of {want.numel()} elements differ"
    special = ~(got.isfinite() & want.isfinite())
    if not all_close(got[special], want[special]):
        return "infinities or NaNs differ"
    return None


def all_close(got: Tensor, want: Tensor) -> bool:
    try:
        torch.testing.assert_close(got, want, equal_nan=True)
    except AssertionError:
        return False
    return True


def relative_error(got: Tensor, want: Tensor) -> ErrorNorms:
    error, size = _error(got, want), _norms(_finite(want))
    return ErrorNorms(_ratio(error.rms, size.rms), _ratio(error.worst, size.worst))


def no_worse_than_eager(got: Tensor, want: Tensor, truth: Tensor) -> tuple[bool, str]:
    """Return whether a result of 16-bit or TF32 arithmetic passes, and an explanation.

    Measured against `truth`, the result of an fp32 run, it may have twice eager's RMS error.
    """
    fused, eager = _error(got, truth), _error(want, truth)
    rms, worst = _ratio(fused.rms, eager.rms), _ratio(fused.worst, eager.worst)
    detail = f"against fp32, {rms:.2f} times eager's RMS error and {worst:.2f} times its worst"
    return rms <= 2 and worst <= 2 * _WORST_SLACK, detail


def _describe_layout(tensor: Tensor) -> str:
    strides = [step if n > 1 else 0 for n, step in zip(tensor.shape, tensor.stride(), strict=True)]
    return f"{tensor.dtype}{list(tensor.shape)} with strides {strides} on {tensor.device}"


def _finite(tensor: Tensor) -> Tensor:
    """Return the tensor in at least fp32, with infinities and NaNs replaced by zero."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32)).nan_to_num(0, 0, 0)


def _error(got: Tensor, want: Tensor) -> ErrorNorms:
    return _norms(_finite(got) - _finite(want))


def _norms(tensor: Tensor) -> ErrorNorms:
    size = tensor.abs()
    worst = size.max().item()
    # Scale first, so that the squares neither overflow nor vanish.
    return ErrorNorms(worst and worst * size.div_(worst).square_().mean().sqrt().item(), worst)


def _ratio(top: float, bottom: float) -> float:
    return top / bottom if bottom else (math.inf if top else 0.0)
