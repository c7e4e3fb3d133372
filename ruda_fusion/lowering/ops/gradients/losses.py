"""Gradients of losses."""

from collections.abc import Callable
from typing import Any

from ruda_fusion.ir.dtypes import INT64
from ruda_fusion.ir.node import Node, const, index, where
from ruda_fusion.lowering.array import Array, Index, Operand, replaced, require, same_shape
from ruda_fusion.lowering.call import LoweringCall, count
from ruda_fusion.lowering.ops.losses import MEAN, NONE
from ruda_fusion.lowering.ops.norms import Labels
from ruda_fusion.lowering.probe import zeroed
from ruda_fusion.lowering.table import lowers
from ruda_fusion.symbolic import Int, equal


@lowers("nll_loss_backward.default", "nll_loss2d_backward.default", shrink=zeroed("target"))
def nll_loss_backward(
    call: LoweringCall,
    grad: Array,
    x: Array,
    target: Operand,
    weight: Array | None,
    reduction: int,
    ignored: Int,
    total_weight: Array,
) -> Array:
    labels, dtype = Labels(call, x, target, weight, ignored), x.dtype.compute
    grad = grad.to(dtype)
    if reduction == NONE and target.rank:
        require(same_shape(grad.shape, target.shape))
    else:
        require(equal(grad.numel, 1))
        grad = grad.reshape([])
    divisor = total_weight.to(dtype).reshape([]).element if reduction == MEAN else const(1, dtype)

    def element(at: Index) -> Node:
        row = replaced(at, labels.dim)
        # No class equals -1, so the test for an ignored row is made once and not for each class.
        label = where(labels.is_counted(row), target[row].to(INT64), -1)
        slope = -(grad[row] / divisor) * labels.weight_of(row)
        return where(label.eq(index(at[labels.dim])), slope, 0)

    return Array.of(x.shape, element)


def _add_distance(name: str, slope: Callable[..., Node]) -> None:
    """Register the gradient of a loss whose derivative is `slope(x - target, *limit)`."""

    @lowers(f"{name}_loss_backward.default")
    def backward(
        call: LoweringCall, grad: Array, x: Array, target: Array, reduction: int, *limit: Any
    ) -> Array:
        def formula(g: Node, a: Node, b: Node, *limit: Node) -> Node:
            size = count(x, range(x.rank), g.dtype)
            return slope(a - b, *limit) * (g / size if reduction == MEAN else g)

        dtype = call.promoted(grad, x, target)
        return call.map(formula, dtype, grad.expand(x.shape), x, target.expand(x.shape), *limit)


_add_distance("mse", lambda d: 2 * d)
_add_distance("smooth_l1", lambda d, beta: where(d <= -beta, -1, where(d >= beta, 1, d / beta)))
_add_distance("huber", lambda d, delta: where(d < -delta, -delta, where(d > delta, delta, d)))
