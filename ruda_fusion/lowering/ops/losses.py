"""Losses that compare each element with its target."""

from collections.abc import Callable
from typing import Any

from ruda_fusion.ir.node import Node, Operand, where
from ruda_fusion.lowering.array import Array
from ruda_fusion.lowering.call import LoweringCall
from ruda_fusion.lowering.ops.activations import log_sigmoid
from ruda_fusion.lowering.ops.reductions import average, total
from ruda_fusion.lowering.table import lowers

# Values of ATen's `reduction` argument. The third value, 2, asks for the sum.
NONE, MEAN = 0, 1


def _reduced(call: LoweringCall, losses: Array, reduction: int) -> Array:
    if reduction == NONE:
        return losses
    dims = range(losses.rank)
    return (average if reduction == MEAN else total)(call, losses.widened(), dims).squeeze(dims)


@lowers("binary_cross_entropy_with_logits")
def entropy_of_logits(
    call: LoweringCall, x: Array, target: Array, weight: Any, positive: Any, reduction: int
) -> Array:
    def formula(x: Node, target: Node, weight: Node | None, positive: Node | None) -> Node:
        hit = log_sigmoid(x) if positive is None else log_sigmoid(x) * ((positive - 1) * target + 1)
        loss = (1 - target) * x - hit
        return loss if weight is None else loss * weight

    dtype = call.floating(x, target).compute
    return _reduced(call, call.map(formula, dtype, x, target, weight, positive), reduction)


def _distance_loss(formula: Callable[[Node, Operand], Node]) -> Callable[..., Array]:
    """The rule for a loss that is `formula(|x - target|, limit)` at each element."""

    def build(call: LoweringCall, x: Array, target: Array, reduction: int, limit: Any) -> Array:
        dtype = call.promoted(x, target)
        losses = call.map(lambda a, b, c: formula(abs(a - b), c), dtype, x, target, limit)
        return _reduced(call, losses, reduction)

    return build


lowers("smooth_l1_loss.default")(
    _distance_loss(lambda z, beta: where(z < beta, 0.5 * z * z / beta, z - 0.5 * beta))
)
lowers("huber_loss.default")(
    _distance_loss(lambda z, delta: where(z < delta, 0.5 * z * z, delta * (z - 0.5 * delta)))
)
