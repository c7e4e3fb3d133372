"""Convolutions whose groups have only a few channels, and their gradients, by depthwise ones.

cuDNN has kernels for groups of 4 channels and more. With 2 or 3 it takes 9 to 78 times as long on
an H200 as the memory does. Here the channels of a group are one more axis of the window, and each
gradient is a depthwise one for each filter or channel of a group.
"""

import functools
from collections.abc import Sequence

from ruda_fusion.ir.node import Node
from ruda_fusion.lowering.array import Array, Index, Shape, each, replaced
from ruda_fusion.lowering.call import LoweringCall
from ruda_fusion.lowering.ops import depthwise
from ruda_fusion.lowering.ops.depthwise import WindowAxis
from ruda_fusion.symbolic import Int, decide, divide, equal, floordiv, hint

# The channels of a group, and for the gradients its filters too.
MAX_CHANNELS = 3


def _is_few(count: Int, groups: Int = 1) -> bool:
    """Whether each group has few of these. If so, their number is a constant from now on."""
    each_has = hint(count) // hint(groups)
    return decide(count, MAX_CHANNELS * groups) and equal(count, each_has * groups)


def _with_channels(weight: Array, axes: Sequence[WindowAxis]) -> list[WindowAxis]:
    return [WindowAxis(hint(weight.shape[1]), 1, 0, 1), *axes]


def fits(weight: Array, axes: Sequence[WindowAxis]) -> bool:
    return _is_few(weight.shape[1]) and depthwise.fits(_with_channels(weight, axes))


def has_gradients(weight: Array, axes: Sequence[WindowAxis], groups: Int) -> bool:
    return fits(weight, axes) and _is_few(weight.shape[0], groups) and depthwise.has_gradients(axes)


def filtered(
    call: LoweringCall, x: Array, weight: Array, axes: Sequence[WindowAxis], shape: Shape
) -> Array:
    if (channels := hint(weight.shape[1])) == 1:
        return depthwise.filtered(call, x, weight, axes, shape)
    volume = x.reshape(replaced(x.shape, 1, floordiv(x.shape[1], channels), channels))
    windows, deeper = _with_channels(weight, axes), replaced(shape, 1, shape[1], 1)
    return depthwise.filtered(call, volume, weight.unsqueeze(1), windows, deeper).squeeze([2])


def _member(x: Array, count: Int, size: Int, own_size: Int, member: int) -> Array:
    """For each of `count` channels in groups of `size`, one member of `x`'s group of `own_size`."""

    def element(at: Index) -> Node:
        return x[replaced(at, 1, floordiv(at[1], size) * own_size + member)]

    return Array.of(replaced(x.shape, 1, count), element)


def input_gradient(
    call: LoweringCall, grad: Array, weight: Array, axes: Sequence[WindowAxis], shape: Shape
) -> Array:
    channels, filters = _group_of(weight, shape)

    def through(member: int) -> Array:
        def tap(at: Index) -> Node:
            group, channel = divide(at[0], channels)
            return weight[(group * filters + member, channel, *at[2:])]

        taps = Array.of((shape[1], 1, *weight.shape[2:]), tap)
        own = _member(grad, shape[1], channels, filters, member)
        return depthwise.input_gradient(call, own, taps, axes, shape)

    return functools.reduce(functools.partial(each, Node.__add__), map(through, range(filters)))


def weight_gradient(
    call: LoweringCall, grad: Array, x: Array, weight: Array, axes: Sequence[WindowAxis]
) -> Array:
    channels, filters = _group_of(weight, x.shape)
    members = (_member(x, grad.shape[1], filters, channels, own) for own in range(channels))
    sums = [depthwise.weight_gradient(call, grad, own, axes) for own in members]
    element = functools.partial(depthwise.chosen, sums, 1)
    return Array.of(replaced(sums[0].shape, 1, weight.shape[1]), element)


def _group_of(weight: Array, input_shape: Shape) -> tuple[int, int]:
    """The channels and the filters of one group."""
    filters, channels = map(hint, weight.shape[:2])
    return channels, filters * channels // hint(input_shape[1])
