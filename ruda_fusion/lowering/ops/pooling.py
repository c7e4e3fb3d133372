"""Pooling, as a reduction over extra axes that hold the taps (elements) of each window."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ruda_fusion.ir.dtypes import INT64
from ruda_fusion.ir.node import Node, apply, const, identity, index, inside, where
from ruda_fusion.ir.rewrite import choose
from ruda_fusion.lowering.array import Array, Index, Shape, each, require
from ruda_fusion.lowering.call import LoweringCall
from ruda_fusion.lowering.ops.logic import isnan
from ruda_fusion.lowering.probe import capped
from ruda_fusion.lowering.table import lowers
from ruda_fusion.symbolic import Int, decide, equal, flatten, floordiv, mod, within

# The reduction over a window of up to this many taps is unrolled.
MAX_UNROLLED_WINDOW = 32


class PooledAxis(NamedTuple):
    """How an axis of `size` elements is pooled: `outputs` windows of `width` taps, `step` apart."""

    size: Int
    outputs: Int
    width: Int
    step: int
    # From the position of a window to its start and its end, padding included.
    ends: Callable[[Int], tuple[Int, Int]]
    # From the position of an element to the last window that starts at or before it.
    last: Callable[[Int], Int]
    # The most windows that can hold one element.
    overlap: int
    padding: int = 0


def fixed(x: Array, rank: int, ceil_mode: bool, *settings: Sequence[int]) -> list[PooledAxis]:
    """The last `rank` axes under ordinary pooling.

    `settings` are the widths, strides, paddings and dilations.
    """
    require(all(len(setting) in (1, rank) for setting in settings))

    def pooled(size: Int, width: int, stride: int, padding: int, step: int) -> PooledAxis:
        require(min(width, stride, step) > 0 and 0 <= 2 * padding <= width)
        reach = step * (width - 1) + 1
        require(decide(reach, size + 2 * padding) and (rank < 3 or decide(width, size)))
        round_up = stride - 1 if ceil_mode else 0
        count = floordiv(size + 2 * padding - reach + round_up, stride) + 1
        if ceil_mode and decide(size + padding, (count - 1) * stride):
            count -= 1  # the last window would start in the padding
        return PooledAxis(
            size,
            count,
            width,
            step,
            lambda i: (i * stride - padding, i * stride - padding + reach),
            lambda i: floordiv(i + padding, stride),
            -(-reach // stride),
            padding,
        )

    return list(map(pooled, x.shape[-rank:], *(list(s) * (rank // len(s)) for s in settings)))


def adaptive(x: Array, counts: Shape) -> list[PooledAxis]:
    """The last axes under adaptive pooling to the sizes in `counts`."""

    def pooled(size: Int, count: Int) -> PooledAxis:
        require(size != 0 and decide(1, count), "the result is empty")
        if equal(mod(size, count), 0):
            width = floordiv(size, count)
            return PooledAxis(
                size,
                count,
                width,
                1,
                lambda i: (i * width, (i + 1) * width),
                lambda i: floordiv(i, width),
                1,
            )

        def ends(i: Int) -> tuple[Int, Int]:
            return floordiv(i * size, count), floordiv((i + 1) * size + count - 1, count)

        def last(i: Int) -> Int:
            return floordiv((i + 1) * count - 1, size)

        # At most two windows hold an element, if there are fewer windows than elements.
        return PooledAxis(size, count, floordiv(size, count) + 2, 1, ends, last, 2)

    return list(map(pooled, x.shape[-len(counts) :], counts))


def _taps(x: Array, axes: list[PooledAxis], formula: Callable[[Index, list[Int]], Node]) -> Array:
    """`formula(source index, conditions for the tap to count)`, for every tap of every window."""
    rank = len(axes)

    def element(at: Index) -> Node:
        source, conditions = list(at[: -2 * rank]), []
        for axis, i, tap in zip(axes, at[-2 * rank : -rank], at[-rank:], strict=True):
            start, end = axis.ends(i)
            source.append(start + tap * axis.step)
            conditions += [*within(source[-1], axis.size), end - 1 - source[-1]]
        return formula(tuple(source), conditions)

    counts, widths = [a.outputs for a in axes], [a.width for a in axes]
    return Array.of((*x.shape[:-rank], *counts, *widths), element)


def _pool(
    call: LoweringCall, combine: str, x: Array, axes: list[PooledAxis]
) -> tuple[Array, Array, range]:
    """The array of all taps, its reduction over each window, and the axes that were reduced."""
    neutral = identity(combine, x.dtype)
    taps = _taps(x, axes, lambda source, conditions: choose(conditions, x[source], neutral))
    dims = range(x.rank, taps.rank)
    return taps, call.reduce(combine, taps, dims, MAX_UNROLLED_WINDOW), dims


def _maximum(call: LoweringCall, x: Array, axes: list[PooledAxis]) -> list[Array]:
    """The maximum of each window, and its flat index in the pooled axes."""
    x = x.widened()
    taps, best, dims = _pool(call, "max", x, axes)
    rank = len(axes)

    def place(source: Index, conditions: list[Int]) -> Node:
        flat = index(flatten(source[-rank:], x.shape[-rank:]))
        return where(inside(conditions), flat, INT64.highest)

    def key(value: Node, best: Node, place: Node) -> Node:
        # Eager keeps the first maximum, but the last NaN.
        return where(isnan(value), -1 - place, where(value.eq(best), place, INT64.highest))

    first = call.reduce(
        "min", each(key, taps, best, _taps(x, axes, place)), dims, MAX_UNROLLED_WINDOW
    )
    return [best.squeeze(dims), each(lambda k: where(k < 0, -1 - k, k), first).squeeze(dims)]


def _average(
    call: LoweringCall, x: Array, axes: list[PooledAxis], padded: bool, divisor: Any
) -> Array:
    require(x.dtype.is_float, "integer pooling")
    x = x.widened()
    _, sums, dims = _pool(call, "add", x, axes)
    return by_area(each(lambda s: s + 0, sums.squeeze(dims)), axes, padded, divisor)


def by_area(x: Array, axes: list[PooledAxis], padded: bool, divisor: Any) -> Array:
    """Each element divided by `divisor`, or without one by the area of its window.

    With `padded`, the area includes the padding.
    """

    def element(at: Index) -> Node:
        area = const(1, INT64)
        for axis, i in zip(axes, at[-len(axes) :], strict=True):
            start, end = axis.ends(i)
            margin = axis.padding if padded else 0
            low = where(inside([start + margin]), index(start), -margin)
            high = where(inside([axis.size + margin - end]), index(end), index(axis.size + margin))
            whole = low is index(start) and high is index(end)
            area = area * (index(end - start) if whole else apply("sub", high, low))
        return x[at] / (area.to(x.dtype) if divisor is None else divisor)

    return Array.of(x.shape, element)


def _small_window(named: dict[str, Any]) -> None:
    named.update(kernel_size=[1], stride=[1], padding=[0])


def _add_rules(rank: int) -> None:
    @lowers(f"max_pool{rank}d_with_indices", shrink=_small_window)
    def max_pool(
        call: LoweringCall,
        x: Array,
        width: Any,
        stride: Any,
        padding: Any,
        dilation: Any,
        ceil_mode: bool,
    ) -> list[Array]:
        require(set(dilation) == {1} or set(padding) == {0}, "a window may hold only padding")
        return _maximum(
            call, x, fixed(x, rank, ceil_mode, width, stride or width, padding, dilation)
        )

    @lowers(f"avg_pool{rank}d", shrink=_small_window)
    def avg_pool(
        call: LoweringCall,
        x: Array,
        width: Any,
        stride: Any,
        padding: Any,
        ceil_mode: bool,
        *options: Any,
    ) -> Array:
        axes = fixed(x, rank, ceil_mode, width, stride or width, padding, [1])
        return _average(call, x, axes, *options)

    lowers(f"adaptive_max_pool{rank}d", shrink=capped("output_size"))(
        lambda call, x, counts: _maximum(call, x, adaptive(x, counts))
    )
    lowers(f"_adaptive_avg_pool{rank}d", shrink=capped("output_size"))(
        lambda call, x, counts: _average(call, x, adaptive(x, counts), False, None)
    )


_add_rules(2)
_add_rules(3)
