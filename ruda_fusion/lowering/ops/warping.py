"""`grid_sample`: sampling an image at the positions that a grid holds."""

import functools
import itertools
import operator
from typing import Any

from ruda_fusion.ir.dtypes import INT64
from ruda_fusion.ir.node import Node, apply, const, index, where
from ruda_fusion.lowering.array import Array, Index, require
from ruda_fusion.lowering.call import LoweringCall, lookup
from ruda_fusion.lowering.table import lowers
from ruda_fusion.symbolic import Int, decide, equal

# Values of ATen's `interpolation_mode`.
BILINEAR, NEAREST = 0, 1
# Values of ATen's `padding_mode`.
ZEROS, BORDER = 0, 1


def _clipped(position: Node, size: Int) -> Node:
    """A position clamped to the image. NaN goes to the first pixel."""
    return where(position > 0, apply("min", position, index(size - 1).to(position.dtype)), 0)


def _in_pixels(coordinate: Node, size: Int, align_corners: bool) -> Node:
    """The position in pixels of a grid coordinate, which runs from -1 to 1."""
    if align_corners:
        return (coordinate + 1) * (index(size - 1).to(coordinate.dtype) * 0.5)
    return apply("fma", coordinate + 1, index(size).to(coordinate.dtype) * 0.5, -0.5)


def _taps(position: Node, mode: int) -> list[tuple[Node, Node]]:
    """The pixels that count along one axis, each with its weight."""
    if mode == NEAREST:
        return [(apply("rint", position), const(1, position.dtype))]
    low = apply("floor", position)
    return [(low, 1 - (position - low)), (low + 1, position - low)]


def _two_coordinates(named: dict[str, Any]) -> None:
    named["grid"] = named["grid"].narrow(-1, 0, 2)


@lowers("grid_sampler_2d", shrink=_two_coordinates)
def grid_sample(
    call: LoweringCall, x: Array, grid: Array, mode: int, padding: int, align_corners: bool
) -> Array:
    require(mode in (BILINEAR, NEAREST) and padding in (ZEROS, BORDER), "unusual sampling")
    require(not x.dtype.is_half, "eager rounds 16-bit positions in its own way")
    require(equal(grid.shape[3], 2))
    sizes = x.shape[2:]
    # cuDNN's sampler weighs the padding too, whatever the device's own kernel does.
    weighs_padding = call.features.grid_sample_weighs_padding or "cudnn" in call.overload_name

    def taps(at: Index, axis: int) -> list[tuple[Int, Node, Node]]:
        """For each tap along one axis: its pixel, whether that is in the image, and its weight."""
        size = sizes[axis]
        position = _in_pixels(grid[(at[0], *at[2:], 1 - axis)], size, align_corners)
        position = _clipped(position, size) if padding == BORDER else position
        found = []
        for pixel, weight in _taps(position, mode):
            safe = _clipped(pixel, size)
            found.append((lookup(safe.to(INT64), size), safe.eq(pixel), weight))
        return found

    def element(at: Index) -> Node:
        terms = []
        for (i, in_i, a), (j, in_j, b) in itertools.product(taps(at, 0), taps(at, 1)):
            value, valid = x[(*at[:2], i, j)], in_i & in_j
            weighed, skipped = where(valid, value, 0) * (a * b), where(valid, value * (a * b), 0)
            terms.append(weighed if weighs_padding else skipped)
        return functools.reduce(operator.add, terms)

    require(all(decide(size, 2**24) for size in sizes), "too many pixels for a float to count")
    return Array.of((*x.shape[:2], *grid.shape[1:3]), element)


lowers("cudnn_grid_sampler", shrink=_two_coordinates)(
    lambda call, x, grid: grid_sample(call, x, grid, BILINEAR, ZEROS, align_corners=True)
)
