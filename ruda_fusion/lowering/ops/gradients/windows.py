"""Gradients of pooling and padding: a sum over the few outputs that read an element."""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ruda_fusion.ir.node import Node, const, index, where
from ruda_fusion.ir.rewrite import choose
from ruda_fusion.lowering.array import (
    Array,
    Index,
    Shape,
    every_index,
    require,
    same_shape,
)
from ruda_fusion.lowering.call import LoweringCall
from ruda_fusion.lowering.ops import layout, pooling
from ruda_fusion.lowering.ops.pooling import PooledAxis
from ruda_fusion.lowering.probe import zeroed
from ruda_fusion.lowering.table import lowers
from ruda_fusion.symbolic import Int, decide, flatten, hint, is_zero, within

# Every input element tests each of its taps. With more taps, eager's scatter does less work.
MAX_TAPS = 16


class Tap(NamedTuple):
    """An output position along one axis that may have read an input element."""

    output: Int
    # The output did read the element if all of these are at least 0.
    conditions: Sequence[Int] = ()
    # None stands for a weight of 1.
    weight: Node | None = None


def gathered(
    grad: Array, shape: Shape, taps: Sequence[Sequence[Tap]], term: Callable[[Index], Node]
) -> Array:
    """The input's gradient: at each element, the weighted sum of `term(output index)` over its
    taps.

    `taps` has a list for each of the last axes, written for the element at `every_index(shape)`.
    """
    require(math.prod(map(len, taps)) <= MAX_TAPS, "many outputs read each element")
    batch = every_index(shape)[: -len(taps)]
    require(same_shape(grad.shape[: -len(taps)], shape[: -len(taps)]))
    result = zero = const(0, grad.dtype)
    for chosen in itertools.product(*taps):
        at = (*batch, *(tap.output for tap in chosen))
        conditions = [c for tap in chosen for c in tap.conditions]
        for tap, size in zip(chosen, grad.shape[-len(taps) :], strict=True):
            conditions += within(tap.output, size)
        weights = (tap.weight for tap in chosen if tap.weight is not None)
        result += choose(conditions, functools.reduce(operator.mul, weights, term(at)), zero)
    return Array(shape, result)


def _window_taps(grad: Array, x: Array, axes: list[PooledAxis]) -> list[list[Tap]]:
    """For each pooled axis, the windows that may hold an element."""
    require(same_shape(grad.shape[-len(axes) :], [axis.outputs for axis in axes]))

    def taps(axis: PooledAxis, i: Int) -> list[Tap]:
        require(axis.overlap <= MAX_TAPS, "many outputs read each element")
        outputs = (axis.last(i) - back for back in range(axis.overlap))
        return [Tap(output, [axis.ends(output)[1] - 1 - i]) for output in outputs]

    return list(map(taps, axes, every_index(x.shape)[-len(axes) :]))


def _to_the_maximum(grad: Array, x: Array, axes: list[PooledAxis], indices: Array) -> Array:
    """The gradient of max pooling: each output's gradient goes to the element that it chose."""
    require(same_shape(indices.shape, grad.shape))
    grad, rank = grad.widened(), len(axes)
    own = index(flatten(every_index(x.shape)[-rank:], x.shape[-rank:]))
    taps = _window_taps(grad, x, axes)
    return gathered(grad, x.shape, taps, lambda at: where(indices[at].eq(own), grad[at], 0))


def _to_all(grad: Array, x: Array, axes: list[PooledAxis], padded: bool, divisor: Any) -> Array:
    """The gradient of average pooling: each output's gradient is spread over its window."""
    require(grad.dtype.is_float, "integer pooling")
    taps = _window_taps(grad, x, axes)
    divided = pooling.by_area(grad.widened(), axes, padded, divisor)
    return gathered(divided, x.shape, taps, divided.__getitem__)


def _growth(named: dict[str, Any], rank: int) -> list[int]:
    """How much longer each last axis is in the gradient's probe tensor than in the input's."""
    outer, inner = (named[name].shape[-rank:] for name in ("grad_output", "self"))
    return list(map(operator.sub, outer, inner))


def _add_pooling(rank: int) -> None:
    def shrink(named: dict[str, Any]) -> None:
        widths = [1 - growth for growth in _growth(named, rank)]
        named.update(kernel_size=widths, stride=[1] * rank, padding=[0] * rank)
        if "indices" in named:
            named.update(dilation=[1] * rank, indices=named["indices"].zero_())

    @lowers(f"max_pool{rank}d_with_indices_backward.default", shrink=shrink)
    def max_pool(
        call: LoweringCall, grad: Array, x: Array, width: Any, stride: Any, *rest: Any
    ) -> Array:
        padding, dilation, ceil_mode, indices = rest
        require(set(dilation) == {1} or set(padding) == {0}, "a window may hold only padding")
        axes = pooling.fixed(x, rank, ceil_mode, width, stride or width, padding, dilation)
        return _to_the_maximum(grad, x, axes, indices)

    @lowers(f"avg_pool{rank}d_backward.default", shrink=shrink)
    def avg_pool(
        call: LoweringCall, grad: Array, x: Array, width: Any, stride: Any, *rest: Any
    ) -> Array:
        padding, ceil_mode, *options = rest
        ignores_padding = call.features.avg_pool_backward_ignores_padding
        if ignores_padding and rank == 2 and layout.may_be_channels_last(x):
            require(not any(padding), "eager's kernel for channels last has other results")
        axes = pooling.fixed(x, rank, ceil_mode, width, stride or width, padding, [1])
        return _to_all(grad, x, axes, *options)

    def adaptive(grad: Array, x: Array) -> list[PooledAxis]:
        counts = grad.shape[-rank:]
        require(all(map(decide, counts, x.shape[-rank:])), "many outputs read each element")
        return pooling.adaptive(x, counts)

    lowers(f"adaptive_max_pool{rank}d_backward.default", shrink=zeroed("indices"))(
        lambda call, grad, x, indices: _to_the_maximum(grad, x, adaptive(grad, x), indices)
    )
    lowers(f"_adaptive_avg_pool{rank}d_backward.default")(
        lambda call, grad, x: _to_all(grad, x, adaptive(grad, x), False, None)
    )


_add_pooling(2)
_add_pooling(3)


def _reflected(i: Int, size: Int, before: Int, after: Int) -> list[Tap]:
    """The taps at which reflection padding copied element `i`."""
    require(decide(before, size - 1) and decide(after, size - 1))
    return [Tap(before - i, [i - 1]), Tap(before + 2 * (size - 1) - i, [size - 2 - i])]


def _replicated(i: Int, size: Int, before: Int, after: Int) -> list[Tap]:
    """The taps at which replication padding copied element `i`."""
    require(decide(before + after, MAX_TAPS), "many outputs read each element")
    require(all(is_zero(amount - hint(amount)) for amount in (before, after)))
    first = [Tap(at, [-i]) for at in range(hint(before))]
    return first + [Tap(before + size + at, [i + 1 - size]) for at in range(hint(after))]


def _add_padding(name: str, rank: int, copies: Callable[..., list[Tap]]) -> None:
    def shrink(named: dict[str, Any]) -> None:
        growths = reversed(_growth(named, rank))
        named["padding"] = [side for n in growths for side in (n // 2, n - n // 2)]

    @lowers(f"{name}_pad{rank}d_backward.default", shrink=shrink)
    def backward(call: LoweringCall, grad: Array, x: Array, pad: Shape) -> Array:
        require(len(pad) == 2 * rank and all(decide(0, n) for n in pad), "negative padding")
        require(same_shape(grad.shape, layout.padding(x, pad)[1]))
        sides = every_index(x.shape)[-rank:], x.shape[-rank:], pad[::2][::-1], pad[1::2][::-1]
        taps = [
            [Tap(i + before), *copies(i, size, before, after)]
            for i, size, before, after in zip(*sides, strict=True)
        ]
        grad = grad.widened()
        return gathered(grad, x.shape, taps, grad.__getitem__)


for _rank in (1, 2):
    _add_padding("reflection", _rank, _reflected)
    _add_padding("replication", _rank, _replicated)
