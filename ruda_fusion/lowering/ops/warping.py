"""`grid_sample`: sampling an image at the positions that a grid holds."""

import functools
import itertools
import operator
from typing import Any, NamedTuple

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


class Pixel(NamedTuple):
    """One of the pixels that a sample blends, along one axis."""

    # It is clamped to the image, so that it is safe to access.
    position: Node
    is_inside: Node
    weight: Node


class Sampler:
    """Where each sample lies in the image. Axis 0 is the image's height, and axis 1 its width."""

    def __init__(self, image: Array, grid: Array, mode: int, padding: int, align_corners: bool):
        require(mode in (BILINEAR, NEAREST) and padding in (ZEROS, BORDER), "unusual sampling")
        require(not image.dtype.is_half, "eager rounds 16-bit positions in its own way")
        require(equal(grid.shape[3], 2))
        self.image, self.grid, self._sizes = image, grid, image.shape[2:]
        require(all(decide(n, 2**24) for n in self._sizes), "too many pixels for a float to count")
        self.shape = (*image.shape[:2], *grid.shape[1:3])
        # The number of taps along each axis.
        self.width = 1 if mode == NEAREST else 2
        self._clips, self._align_corners = padding == BORDER, align_corners

    def taps(self, at: Index, axis: int) -> list[Pixel]:
        size, position = self._sizes[axis], self._position(at, axis)
        position = _clipped(position, size) if self._clips else position
        low = apply("floor", position)
        taps = [(low, 1 - (position - low)), (low + 1, position - low)]
        if self.width == 1:
            taps = [(apply("rint", position), const(1, position.dtype))]
        return [Pixel(_clipped(at, size).to(INT64), _clipped(at, size).eq(at), w) for at, w in taps]

    def place(self, row: Pixel, column: Pixel) -> Index:
        return tuple(map(lookup, (row.position, column.position), self._sizes))

    def stretch(self, at: Index, axis: int) -> Node:
        """The derivative of a position in pixels by its coordinate in the grid."""
        position = self._position(at, axis)
        is_free = (position > 0) & (position < index(self._sizes[axis] - 1).to(position.dtype))
        return where(is_free, self._half(axis), 0) if self._clips else self._half(axis)

    def _position(self, at: Index, axis: int) -> Node:
        """The position in pixels of a grid coordinate, which runs from -1 to 1."""
        shifted = self.grid[(at[0], *at[2:], 1 - axis)] + 1
        if self._align_corners:
            return shifted * self._half(axis)
        return apply("fma", shifted, self._half(axis), -0.5)

    def _half(self, axis: int) -> Node:
        return index(self._sizes[axis] - int(self._align_corners)).to(self.grid.dtype) * 0.5


def _clipped(position: Node, size: Int) -> Node:
    """A position clamped to the image. NaN goes to the first pixel."""
    return where(position > 0, apply("min", position, index(size - 1).to(position.dtype)), 0)


def two_coordinates(named: dict[str, Any]) -> None:
    named["grid"] = named["grid"].narrow(-1, 0, 2)


@lowers("grid_sampler_2d", shrink=two_coordinates)
def grid_sample(
    call: LoweringCall, x: Array, grid: Array, mode: int, padding: int, align_corners: bool
) -> Array:
    sampler = Sampler(x, grid, mode, padding, align_corners)
    # cuDNN's sampler weighs the padding too, whatever the device's own kernel does.
    weighs_padding = call.features.grid_sample_weighs_padding or "cudnn" in call.overload_name

    def element(at: Index) -> Node:
        terms = []
        for row, column in itertools.product(sampler.taps(at, 0), sampler.taps(at, 1)):
            value, valid = (
                x[(*at[:2], *sampler.place(row, column))],
                row.is_inside & column.is_inside,
            )
            weight = row.weight * column.weight
            weighed, skipped = where(valid, value, 0) * weight, where(valid, value * weight, 0)
            terms.append(weighed if weighs_padding else skipped)
        return functools.reduce(operator.add, terms)

    return Array.of(sampler.shape, element)


lowers("cudnn_grid_sampler", shrink=two_coordinates)(
    lambda call, x, grid: grid_sample(call, x, grid, BILINEAR, ZEROS, align_corners=True)
)
