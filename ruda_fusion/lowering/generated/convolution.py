"""Convolutions of any rank and their gradients, as products whose factors gather their patches."""

import operator
from collections.abc import Sequence

from ruda_fusion.ir.node import Node, const
from ruda_fusion.ir.rewrite import choose
from ruda_fusion.lowering.array import Array, Index, Shape, each, require
from ruda_fusion.lowering.call import LoweringCall
from ruda_fusion.lowering.generated.products import summed_products
from ruda_fusion.lowering.ops.convolution import per_axis
from ruda_fusion.lowering.ops.reductions import total
from ruda_fusion.lowering.table import generates
from ruda_fusion.symbolic import Int, divide, floordiv, product, unflatten, within


class Windows:
    """How a convolution's windows lie on its input, the `image`. Its result is the `features`.

    A transposed convolution goes the other way, from features to an image, with the same weight.
    """

    def __init__(self, call: LoweringCall, weight: Array, *settings: Shape, groups: Int) -> None:
        self._call, self._weight = call, weight
        self._strides, self._padding, self._dilation = (
            per_axis(own, weight.rank - 2) for own in settings
        )
        (self._groups,) = per_axis([groups], 1)
        # The channels of one group, in the features and in the image.
        self._filters, self._channels = floordiv(weight.shape[0], self._groups), weight.shape[1]
        self._window = weight.shape[2:]

    def to_features(self, image: Array, shape: Shape) -> Array:
        taps = self._channels, *self._window
        both = (shape[0], self._groups, self._filters, *shape[2:], product(taps))

        def patch(at: Index) -> Node:
            channel, *tap = unflatten(at[-1], taps)
            return self._pixel(image, at[0], at[1], channel, at[3:-1], tap)

        def weight(at: Index) -> Node:
            return self._weight[(at[1] * self._filters + at[2], *unflatten(at[-1], taps))]

        sides = shape[0] * product(shape[2:]), self._filters
        factors = Array.of(both, patch), Array.of(both, weight)
        return summed_products(self._call, *factors, *sides).reshape(shape)

    def to_image(self, features: Array, shape: Shape) -> Array:
        taps = self._filters, *self._window
        both = (shape[0], self._groups, self._channels, *shape[2:], product(taps))

        def feature(at: Index) -> Node:
            """The feature whose window has this pixel at this tap, or zero if there is none."""
            channel, *tap = unflatten(at[-1], taps)
            places, conditions = [], list[Int]()
            for d, stride in enumerate(self._strides):
                # Whole strides are added, so that the numerator is never negative.
                spare = self._window[d] * self._dilation[d]
                shifted = at[3 + d] + self._padding[d] - tap[d] * self._dilation[d] + spare * stride
                place, rest = divide(shifted, stride)
                places.append(place - spare)
                conditions += [-rest, *within(place - spare, features.shape[2 + d])]
            element = features[(at[0], at[1] * self._filters + channel, *places)]
            return choose(conditions, element, const(0, features.dtype))

        def weight(at: Index) -> Node:
            channel, *tap = unflatten(at[-1], taps)
            return self._weight[(at[1] * self._filters + channel, at[2], *tap)]

        sides = shape[0] * product(shape[2:]), self._channels
        factors = Array.of(both, feature), Array.of(both, weight)
        return summed_products(self._call, *factors, *sides).reshape(shape)

    def to_weight(self, image: Array, features: Array) -> Array:
        places = features.shape[0], *features.shape[2:]
        both = (self._groups, self._filters, self._channels, *self._window, product(places))

        def feature(at: Index) -> Node:
            item, *place = unflatten(at[-1], places)
            return features[(item, at[0] * self._filters + at[1], *place)]

        def patch(at: Index) -> Node:
            item, *place = unflatten(at[-1], places)
            return self._pixel(image, item, at[0], at[2], place, at[3:-1])

        sides = self._filters, self._channels * product(self._window)
        factors = Array.of(both, feature), Array.of(both, patch)
        return summed_products(self._call, *factors, *sides).reshape(self._weight.shape)

    def _pixel(
        self,
        image: Array,
        item: Int,
        group: Int,
        channel: Int,
        place: Sequence[Int],
        tap: Sequence[Int],
    ) -> Node:
        """The pixel at a tap of the window at `place`, or zero in the padding."""
        axes = zip(place, self._strides, tap, self._dilation, self._padding, strict=True)
        at = [i * stride + k * dilation - padding for i, stride, k, dilation, padding in axes]
        conditions = [
            c for i, size in zip(at, image.shape[2:], strict=True) for c in within(i, size)
        ]
        element = image[(item, group * self._channels + channel, *at)]
        return choose(conditions, element, const(0, image.dtype))


@generates("convolution.default", replaces_call=True)
def convolution(
    call: LoweringCall,
    x: Array,
    weight: Array,
    bias: Array | None,
    stride: Shape,
    padding: Shape,
    dilation: Shape,
    transposed: bool,
    output_padding: Shape,
    groups: Int,
) -> Array:
    require(x.rank == weight.rank and x.dtype is weight.dtype and 0 not in x.shape + weight.shape)
    windows = Windows(call, weight, stride, padding, dilation, groups=groups)
    result = (windows.to_image if transposed else windows.to_features)(x, call.results[0].shape)
    if bias is None:
        return result
    return each(operator.add, result, bias.to(result.dtype).unsqueeze(1, x.rank - 2))


@generates("convolution_backward.default", replaces_call=True)
def convolution_backward(
    call: LoweringCall,
    grad: Array,
    x: Array,
    weight: Array,
    bias_shape: Shape | None,
    stride: Shape,
    padding: Shape,
    dilation: Shape,
    transposed: bool,
    output_padding: Shape,
    groups: Int,
    wanted: Sequence[bool],
) -> list[Array]:
    """It gives all three gradients. One that nothing stores is dead code."""
    require(x.rank == weight.rank == grad.rank and 0 not in x.shape + weight.shape + grad.shape)
    windows = Windows(call, weight, stride, padding, dilation, groups=groups)
    others = [0, *range(2, grad.rank)]
    return [
        (windows.to_features if transposed else windows.to_image)(grad, x.shape),
        windows.to_weight(*((grad, x) if transposed else (x, grad))),
        total(call, grad.widened(), others).squeeze(others),
    ]
