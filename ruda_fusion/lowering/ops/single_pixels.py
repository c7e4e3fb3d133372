"""Small convolutions of images of one pixel, and their gradients, as plain sums.

A squeeze-and-excitation gate has two of these. Each is a matmul so small that its time is that of
its launches, and cuDNN takes five of them with the bias and the gradients.
"""

from collections.abc import Sequence

from ruda_fusion.ir.node import Node
from ruda_fusion.lowering.array import Array, Index, Shape
from ruda_fusion.lowering.call import LoweringCall
from ruda_fusion.lowering.ops.depthwise import WindowAxis
from ruda_fusion.lowering.ops.reductions import total
from ruda_fusion.symbolic import decide, favours, is_same

# With more multiplications, the matrix units gain more than the launches cost.
MAX_PRODUCTS = 2**23
_BATCH, _FILTERS, _CHANNELS = range(3)


def fits(call: LoweringCall, x: Array, weight: Array, axes: Sequence[WindowAxis]) -> bool:
    return (
        call.features.convolution_prefers_channels_last
        and all(size == 1 for size in x.shape[2:])
        and all((axis.width, axis.padding) == (1, 0) for axis in axes)
        and is_same(x.shape[1], weight.shape[1])
        and decide(2, x.shape[1])
        and favours(x.shape[0] * weight.numel, MAX_PRODUCTS)
    )


def convolution(call: LoweringCall, x: Array, weight: Array) -> Array:
    """It is not yet rounded."""
    sizes = x.shape[0], *weight.shape[:2]
    return _sum(call, sizes, (x, _BATCH), (weight, _FILTERS), _CHANNELS)


def gradients(call: LoweringCall, grad: Array, x: Array, weight: Array) -> list[Array]:
    """Those of the input and of the weight."""
    sizes = x.shape[0], *weight.shape[:2]
    return [
        _sum(call, sizes, (grad, _BATCH), (weight, _CHANNELS), _FILTERS),
        _sum(call, sizes, (grad, _FILTERS), (x, _CHANNELS), _BATCH),
    ]


def _sum(
    call: LoweringCall, sizes: Shape, left: tuple[Array, int], right: tuple[Array, int], over: int
) -> Array:
    """The sum of products along one of the three axes. Each factor comes with its other axis."""
    call.approximate()
    unit = (0,) * (left[0].rank - 2)

    def term(at: Index) -> Node:
        a, b = (x[(at[min(own, over)], at[max(own, over)], *unit)] for x, own in (left, right))
        return a.to(call.dtype.compute) * b.to(call.dtype.compute)

    return total(call, Array.of(sizes, term), [over]).squeeze([over]).unsqueeze(2, len(unit))
