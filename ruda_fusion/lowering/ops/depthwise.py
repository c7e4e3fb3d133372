"""Convolutions in which each filter reads one channel, and their gradients, as plain sums.

Matrix units have nothing to gain here, and the libraries' kernels are far from the memory floor.
The sum over a window's last axis is a loop, and the other taps are written out in its body, so
that `passes/unroll_and_jam.py` can share their loads between rows.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ruda_fusion.ir.node import Node, apply, const, inside, where
from ruda_fusion.ir.rewrite import choose
from ruda_fusion.lowering.array import Array, Index, Shape
from ruda_fusion.lowering.call import LoweringCall
from ruda_fusion.symbolic import Int, divide, floordiv, within

# The taps that are written out, and those along the last axis.
MAX_UNROLLED_TAPS, MAX_LOOPED_TAPS = 32, 128
# The weight's gradient has a sum of its own for each tap of a row, if there are at most so many.
MAX_SEPARATE_SUMS = 11


class WindowAxis(NamedTuple):
    """How a convolution's windows lie along one axis of its input."""

    width: int
    stride: int
    padding: int
    dilation: int

    def source(self, output: Int, tap: Int) -> Int:
        return output * self.stride + tap * self.dilation - self.padding

    @property
    def readers(self) -> int:
        """The most windows that hold one element."""
        return math.ceil(self.width / self.stride)

    def reader(self, source: Int, back: Int) -> tuple[Int, Int]:
        """The window that holds an element, so many before the last that may, and its tap there."""
        last, tap = divide(source + self.padding, self.stride)
        return last - back * self.dilation, tap + back * self.stride


def fits(axes: Sequence[WindowAxis]) -> bool:
    *leading, last = (axis.width for axis in axes)
    return math.prod(leading) <= MAX_UNROLLED_TAPS and last <= MAX_LOOPED_TAPS


def has_gradients(axes: Sequence[WindowAxis]) -> bool:
    """`WindowAxis.reader` serves a stride or a dilation, but not both."""
    return fits(axes) and all(1 in (axis.stride, axis.dilation) for axis in axes)


def _or_zero(x: Array, at: Index, conditions: Sequence[Int] = ()) -> Node:
    """An element, widened. It is zero in the padding, and where a condition is negative."""
    edges = (edge for pair in zip(at[2:], x.shape[2:], strict=True) for edge in within(*pair))
    return choose([*edges, *conditions], x[at], const(0, x.dtype)).to(x.dtype.compute)


def _summed(
    call: LoweringCall,
    shape: Shape,
    counts: Sequence[int],
    factors: Callable[[Index, Index], tuple[Node, Node]],
) -> Array:
    """At each index of `shape`, the sum of the products of `factors(index, tap)` over all taps."""

    def column(at: Index) -> Node:
        taps = itertools.product(*map(range, counts[:-1]))
        (a, b), *others = (factors(at[:-1], (*tap, at[-1])) for tap in taps)
        return functools.reduce(lambda total, pair: apply("fma", *pair, total), others, a * b)

    return call.filtered(Array.of((*shape, counts[-1]), column))


def filtered(
    call: LoweringCall, x: Array, weight: Array, axes: Sequence[WindowAxis], shape: Shape
) -> Array:
    """The convolution, not yet rounded. Several filters may read the same channel."""
    filters_per_channel = floordiv(shape[1], x.shape[1])

    def factors(at: Index, tap: Index) -> tuple[Node, Node]:
        sources = map(WindowAxis.source, axes, at[2:], tap)
        pixel = _or_zero(x, (at[0], floordiv(at[1], filters_per_channel), *sources))
        return pixel, weight[(at[1], 0, *tap)].to(pixel.dtype)

    return _summed(call, shape, [axis.width for axis in axes], factors)


def input_gradient(
    call: LoweringCall, grad: Array, weight: Array, axes: Sequence[WindowAxis], shape: Shape
) -> Array:
    def factors(at: Index, backs: Index) -> tuple[Node, Node]:
        outputs, taps = zip(*map(WindowAxis.reader, axes, at[2:], backs), strict=True)
        has_tap = [axis.width - 1 - tap for axis, tap in zip(axes, taps, strict=True)]
        return _or_zero(grad, (*at[:2], *outputs), has_tap), _or_zero(weight, (at[1], 0, *taps))

    return _summed(call, shape, [axis.readers for axis in axes], factors)


def weight_gradient(call: LoweringCall, grad: Array, x: Array, axes: Sequence[WindowAxis]) -> Array:
    """It sums over each image first, which gives a GPU enough rows, and then over the batch."""
    widths, rank = [axis.width for axis in axes], len(axes)
    separate = widths[-1] if widths[-1] <= MAX_SEPARATE_SUMS else 1
    shape = (*grad.shape[:2], *widths[:-1], widths[-1] // separate, *grad.shape[2:])
    plane = range(2 + rank, len(shape))

    def of_each_image(column: int) -> Array:
        def term(at: Index) -> Node:
            (*rows, last), outputs = at[2 : 2 + rank], at[2 + rank :]
            sources = map(WindowAxis.source, axes, outputs, (*rows, last + column))
            pixel = _or_zero(x, (*at[:2], *sources))
            return pixel * grad[(*at[:2], *outputs)].to(pixel.dtype)

        return call.reduce("add", Array.of(shape, term), plane).squeeze(plane)

    first, *others = map(of_each_image, range(separate))

    def element(at: Index) -> Node:
        found = first[at]
        for column, sums in enumerate(others, start=1):
            found = where(inside([at[-1] - column]), sums[at], found)
        return found

    whole = call.reduce("add", Array.of((*grad.shape[:2], *widths), element), [0])
    return whole.squeeze([0]).unsqueeze(1)
