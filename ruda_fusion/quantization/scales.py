"""The choice of each block's scale: from its largest magnitude, and below 8 bits by a search."""

import torch
from torch import Tensor

from ruda_fusion.quantization.kinds import NumberFormat

# The search takes this many elements at once: on a CPU few enough for its caches, and elsewhere
# enough to hide the launches.
CPU_CHUNK, DEVICE_CHUNK = 2**14, 2**20
# Errors are summed as integers with this many bits after the point. Such a sum is the same in any
# order, so every device, fused or not, chooses the same scales.
ERROR_BITS = 28
# Magnitudes are summed likewise, with this many.
SIZE_BITS = 12
# With fewer rows than this, a column's mean magnitude is mostly chance.
MIN_ROWS = 128
# A column counts as at most this many times as large or as small as the median one.
MAX_COLUMN_RATIO = 8


def choose_scales(blocks: Tensor, number_format: NumberFormat, dtype: torch.dtype) -> Tensor:
    """Return a scale for each block along the last axis. `dtype` is the original tensor's."""
    largest = number_format.largest
    top = blocks.abs().amax(-1) if blocks.shape[-1] else blocks.new_zeros(())
    # Divide by a tensor. Given a Python number, CUDA would multiply by its reciprocal.
    scales = top / torch.full_like(top, largest)
    # Below 8 bits a wider scale gains nothing, and a GPU multiplies 16-bit floats in pairs.
    scales = _rounded(scales, dtype) if number_format.bits < 8 else scales
    # A huge scale that was rounded up would overflow in `dequantize`, so lower it.
    below = 1 - torch.finfo(scales.dtype).eps
    scales = torch.where((scales * largest).isinf(), scales * below, scales)
    if number_format.peak_targets and blocks.numel() and not blocks.is_meta:
        rows = scales.numel(), -1
        importance = _importance(blocks).reshape(rows)
        found = _search(blocks.reshape(rows), importance, scales.reshape(rows), number_format)
        scales = torch.where(top > 0, found.view(top.shape), scales)
    return torch.where(top.isfinite(), scales, torch.nan)


def _importance(blocks: Tensor) -> Tensor:
    """Return how much each element's error counts, at most 1. It depends on the element's column.

    What matters to a layer is the error times the input, and a few of a model's inputs are far
    larger than the rest. No input is at hand, but training leaves the weights that meet such a
    one unusually small, or at times large. The powers below were chosen on SmolLM2.
    """
    if blocks.shape[:-2].numel() < MIN_ROWS:
        return blocks.new_ones(()).expand_as(blocks)
    sizes = blocks.flatten(-2).flatten(0, -2).abs()
    sizes = _fixed_point(sizes / sizes.amax(1, keepdim=True))
    row_sums = sizes.sum(1, keepdim=True).float()
    columns = _fixed_point(sizes / row_sums * sizes.shape[1]).sum(0).float() + 1
    ratio = (columns / columns.median()).clamp(1 / MAX_COLUMN_RATIO, MAX_COLUMN_RATIO)
    square = (ratio * ratio).view(blocks.shape[-2:])
    importance = square + torch.ones_like(square) / (square * square)
    return (importance / importance.amax(1, keepdim=True)).expand_as(blocks)


def _fixed_point(x: Tensor) -> Tensor:
    """A row of zeros, or one that is not finite, has NaNs here, and counts for nothing."""
    return (x.nan_to_num(0) * 2.0**SIZE_BITS).int()


def _search(
    blocks: Tensor, importance: Tensor, plain: Tensor, number_format: NumberFormat
) -> Tensor:
    """Return the scale of least error for each row of `blocks`. In a tie, `plain` is kept."""
    chunk = CPU_CHUNK if blocks.is_cpu else DEVICE_CHUNK
    rows = max(1, chunk // blocks.shape[1])
    targets = blocks.new_tensor(number_format.peak_targets)
    best = []
    for x, counts, first in zip(*(t.split(rows) for t in (blocks, importance, plain)), strict=True):
        low, high = x.amin(1, keepdim=True), x.amax(1, keepdim=True)
        peak = torch.where(high >= -low, high, low)
        others = _rounded(peak / targets, first.dtype)
        overflows = (others * number_format.lowest).isinf()
        scales = torch.cat([first, torch.where(overflows, first, others)], 1)
        steps = scales / peak
        parts = zip((x / peak).split(chunk, 1), counts.split(chunk, 1), strict=True)
        errors = [_errors(*part, steps, number_format) for part in parts]
        best.append(scales.gather(1, sum(errors[1:], errors[0]).argmin(1, keepdim=True)))
    return torch.cat(best)


def _errors(x: Tensor, importance: Tensor, scales: Tensor, number_format: NumberFormat) -> Tensor:
    """Return the squared error of each row of `x` under each of its scales. A row's peak is 1.

    A peak counts three times as much as a zero, since a model suffers most where its largest
    weights are clipped.
    """
    x, scales = x[:, None, :], scales[:, :, None]
    error = number_format.nearest(x / scales) * scales - x
    importance = importance[:, None, :] * (x.abs() + 0.5) * 2.0**ERROR_BITS
    return (error * error * importance).int().sum(-1)


def _rounded(scales: Tensor, dtype: torch.dtype) -> Tensor:
    """Round scales to `dtype`. Subnormals round away from zero, which would lose a whole block."""
    size, limits = scales.abs(), torch.finfo(dtype)
    nearest = size.to(dtype)
    is_short = nearest < size.clamp(max=limits.tiny)
    nearest = torch.where(is_short, nearest + limits.tiny * limits.eps, nearest)
    return torch.where(scales < 0, -nearest, nearest)
