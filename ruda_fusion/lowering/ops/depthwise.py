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
from ruda_fusion.ir.rewrite import masked
from ruda_fusion.lowering.array import Array, Index, Shape
from ruda_fusion.lowering.call import LoweringCall
from ruda_fusion.symbolic import Int, divide, favours, floordiv, product, within

# The taps that are written out, and those along the last axis.
MAX_UNROLLED_TAPS, MAX_LOOPED_TAPS = 32, 128
# The weight's gradient has a sum of its own for each tap of a row, if there are at most so many.
MAX_SEPARATE_SUMS = 11
# The images whose products one thread may add in turn. More would add to the rounding error.
MAX_SERIAL_BATCH = 256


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


class Term(NamedTuple):
    """Two factors, and for each axis of the window the conditions under which their product counts.

    As in eager, a tap outside the image is skipped. To multiply by zero could give a NaN.
    """

    left: Node
    right: Node
    conditions: Sequence[Sequence[Int]]

    def factors(self) -> tuple[Node, Node]:
        """Both, widened. Where the product does not count they are junk."""
        mask = list(itertools.chain(*self.conditions))
        return masked(mask, self.left).to(self.left.dtype.compute), self.right.to(
            self.right.dtype.compute
        )

    @property
    def product(self) -> Node:
        return Node.__mul__(*self.factors())

    @property
    def counts(self) -> Node:
        return inside(itertools.chain(*self.conditions))


def _edges(x: Array, places: Index) -> list[list[Int]]:
    return [list(within(*pair)) for pair in zip(places, x.shape[2:], strict=True)]


def _summed(
    call: LoweringCall, shape: Shape, counts: Sequence[int], term: Callable[[Index, Index], Term]
) -> Array:
    """At each index of `shape`, the sum of `term(index, tap)` over all taps."""

    def column(at: Index) -> Node:
        total = zero = const(0, call.dtype.compute)
        for tap in itertools.product(*map(range, counts[:-1])):
            own = term(at[:-1], (*tap, at[-1]))
            *rows, last = own.conditions
            total = where(
                inside(itertools.chain(*rows)), apply("fma", *own.factors(), total), total
            )
        return where(inside(last), total, zero)

    return call.filtered(Array.of((*shape, counts[-1]), column))


def chosen(choices: Sequence[Array], axis: int, at: Index) -> Node:
    """The element of the choice whose position is the index along this axis."""
    found = choices[0][at]
    for position, own in enumerate(choices[1:], start=1):
        found = where(inside([at[axis] - position]), own[at], found)
    return found


def filtered(
    call: LoweringCall, x: Array, weight: Array, axes: Sequence[WindowAxis], shape: Shape
) -> Array:
    """The convolution, not yet rounded. Several filters may read the same channel."""
    filters_per_channel = floordiv(shape[1], x.shape[1])

    def term(at: Index, tap: Index) -> Term:
        sources = tuple(map(WindowAxis.source, axes, at[2:], tap))
        pixel = x[(at[0], floordiv(at[1], filters_per_channel), *sources)]
        return Term(pixel, weight[(at[1], 0, *tap)], _edges(x, sources))

    return _summed(call, shape, [axis.width for axis in axes], term)


def input_gradient(
    call: LoweringCall, grad: Array, weight: Array, axes: Sequence[WindowAxis], shape: Shape
) -> Array:
    def term(at: Index, backs: Index) -> Term:
        outputs, taps = zip(*map(WindowAxis.reader, axes, at[2:], backs), strict=True)
        has_tap = [axis.width - 1 - tap for axis, tap in zip(axes, taps, strict=True)]
        conditions = [[*own, has] for own, has in zip(_edges(grad, outputs), has_tap, strict=True)]
        return Term(
            grad[(*at[:2], *outputs)], masked(has_tap, weight[(at[1], 0, *taps)]), conditions
        )

    return _summed(call, shape, [axis.readers for axis in axes], term)


def weight_gradient(call: LoweringCall, grad: Array, x: Array, axes: Sequence[WindowAxis]) -> Array:
    """It is summed in two stages, which gives a GPU enough work in the first."""
    widths, rank = [axis.width for axis in axes], len(axes)
    separate = widths[-1] if widths[-1] <= MAX_SEPARATE_SUMS else 1
    taps, (batch, channels, *plane) = (*widths[:-1], widths[-1] // separate), grad.shape
    is_batch_first = _sums_batch_first(call, grad, math.prod(widths))

    def term(column: int, image: Int, at: Index) -> Term:
        """`at` has the channel, the tap and the output."""
        (*rows, last), outputs = at[1 : 1 + rank], at[1 + rank :]
        sources = tuple(map(WindowAxis.source, axes, outputs, (*rows, last + column)))
        return Term(x[(image, at[0], *sources)], grad[(image, at[0], *outputs)], _edges(x, sources))

    def over_the_batch(column: int) -> Array:
        def counted(at: Index) -> Node:
            return where(term(column, 0, at).counts, sums[at], 0)

        shape, outputs = (channels, *taps, *plane), range(1 + rank, 1 + 2 * rank)
        products = Array.of((*shape, batch), lambda at: term(column, at[-1], at[:-1]).product)
        sums = call.filtered(products)
        return call.reduce("add", Array.of(shape, counted), outputs).squeeze(outputs)

    def over_each_image(column: int) -> Array:
        def counted(at: Index) -> Node:
            own = term(column, at[0], at[1:])
            return where(own.counts, own.product, 0)

        shape, outputs = (batch, channels, *taps, *plane), range(2 + rank, 2 + 2 * rank)
        return call.reduce("add", Array.of(shape, counted), outputs).squeeze(outputs)

    first = over_the_batch if is_batch_first else over_each_image
    element = functools.partial(chosen, [*map(first, range(separate))], -1)
    if is_batch_first:
        return Array.of((channels, *widths), element).unsqueeze(1)
    whole = call.reduce("add", Array.of((batch, channels, *widths), element), [0])
    return whole.squeeze([0]).unsqueeze(1)


def _sums_batch_first(call: LoweringCall, grad: Array, taps: int) -> bool:
    """Whether a GPU's thread should take one output's products through the whole batch.

    Its masks then stay the same from image to image, and threads need not combine their sums. But
    each output has a sum for each tap, and those should take no more memory than the images do.
    """
    if not (call.target and call.target.is_gpu):
        return False
    batch, threads = grad.shape[0], call.target.parallel_tiles * call.target.stream_tile // 8
    is_wide = favours(threads, product(grad.shape[1:]))
    return is_wide and favours(max(taps, 2), batch) and favours(batch, MAX_SERIAL_BATCH)
