"""Pooling: a reduction over a window, which gets axes of its own."""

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
from ruda_fusion.symbolic import Int, decide, flatten, floordiv, quotient, within

MAX_UNROLLED_WINDOW = 32


class PooledAxis(NamedTuple):
    """How one axis is pooled: `outputs` windows of `width` taps, `step` apart."""

    size: Int
    outputs: Int
    width: Int
    step: int
    # From the position of a window to its start and its end, padding included.
    ends: Callable[[Int], tuple[Int, Int]]
    # The last window that starts at or before an element, and how many windows can hold one.
    last: Callable[[Int], Int]
    overlap: int
    padding: int = 0


def fixed(x: Array, rank: int, ceil_mode: bool, *settings: Sequence[int]) -> list[PooledAxis]:
    require(all(len(setting) in (1, rank) for setting in settings))

    def window(size: Int, width: int, stride: int, padding: int, step: int) -> PooledAxis:
        require(min(width, stride, step) > 0 and 0 <= 2 * padding <= width)
        reach = step * (width - 1) + 1
        require(decide(reach, size + 2 * padding) and (rank < 3 or decide(width, size)))
        count = floordiv(size + 2 * padding - reach + (stride - 1) * ceil_mode, stride) + 1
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

    return list(map(window, x.shape[-rank:], *(list(s) * (rank // len(s)) for s in settings)))


def adaptive(x: Array, counts: Shape) -> list[PooledAxis]:
    def window(size: Int, count: Int) -> PooledAxis:
        require(size != 0 and decide(1, count), "the result is empty")
        if (width := quotient(size, count)) is not None:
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

        # Two at most hold an element, if there are fewer windows than elements.
        return PooledAxis(size, count, floordiv(size, count) + 2, 1, ends, last, 2)

    return list(map(window, x.shape[-len(counts) :], counts))


def _taps(
    x: Array, windows: list[PooledAxis], formula: Callable[[Index, list[Int]], Node]
) -> Array:
    """`formula(source index, conditions for the tap to count)`, for every tap of every window."""
    rank = len(windows)

    def element(at: Index) -> Node:
        source, conditions = list(at[: -2 * rank]), []
        for window, i, tap in zip(windows, at[-2 * rank : -rank], at[-rank:], strict=True):
            start, end = window.ends(i)
            source.append(start + tap * window.step)
            conditions += [*within(source[-1], window.size), end - 1 - source[-1]]
        return formula(tuple(source), conditions)

    counts, widths = [w.outputs for w in windows], [w.width for w in windows]
    return Array.of((*x.shape[:-rank], *counts, *widths), element)


def _pool(
    call: LoweringCall, combine: str, x: Array, windows: list[PooledAxis]
) -> tuple[Array, Array, range]:
    neutral = identity(combine, x.dtype)
    taps = _taps(x, windows, lambda source, conditions: choose(conditions, x[source], neutral))
    dims = range(x.rank, taps.rank)
    return taps, call.reduce(combine, taps, dims, MAX_UNROLLED_WINDOW), dims


def _maximum(call: LoweringCall, x: Array, windows: list[PooledAxis]) -> list[Array]:
    x = x.widened()
    taps, best, dims = _pool(call, "max", x, windows)
    rank = len(windows)

    def place(source: Index, conditions: list[Int]) -> Node:
        flat = index(flatten(source[-rank:], x.shape[-rank:]))
        return where(inside(conditions), flat, INT64.highest)

    def key(value: Node, best: Node, place: Node) -> Node:
        # Eager keeps the first maximum, but the last NaN.
        return where(isnan(value), -1 - place, where(value.eq(best), place, INT64.highest))

    first = call.reduce(
        "min", each(key, taps, best, _taps(x, windows, place)), dims, MAX_UNROLLED_WINDOW
    )
    return [best.squeeze(dims), each(lambda k: where(k < 0, -1 - k, k), first).squeeze(dims)]


def _average(
    call: LoweringCall, x: Array, windows: list[PooledAxis], padded: bool, divisor: Any
) -> Array:
    require(x.dtype.is_float, "integer pooling")
    x = x.widened()
    _, sums, dims = _pool(call, "add", x, windows)
    return by_area(each(lambda s: s + 0, sums.squeeze(dims)), windows, padded, divisor)


def by_area(x: Array, windows: list[PooledAxis], padded: bool, divisor: Any) -> Array:
    """Each element divided by the area of its window."""

    def element(at: Index) -> Node:
        area = const(1, INT64)
        for window, i in zip(windows, at[-len(windows) :], strict=True):
            start, end = window.ends(i)
            margin = window.padding * padded
            low = where(inside([start + margin]), index(start), -margin)
            high = where(
                inside([window.size + margin - end]), index(end), index(window.size + margin)
            )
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
        windows = fixed(x, rank, ceil_mode, width, stride or width, padding, [1])
        return _average(call, x, windows, *options)

    lowers(f"adaptive_max_pool{rank}d", shrink=capped("output_size"))(
        lambda call, x, counts: _maximum(call, x, adaptive(x, counts))
    )
    lowers(f"_adaptive_avg_pool{rank}d", shrink=capped("output_size"))(
        lambda call, x, counts: _average(call, x, adaptive(x, counts), False, None)
    )


_add_rules(2)
_add_rules(3)
