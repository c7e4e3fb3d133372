"""Losses that compare each element with its target."""

from typing import Any

from ruda_fusion.ir.node import Node
from ruda_fusion.lowering.array import Array
from ruda_fusion.lowering.call import Call
from ruda_fusion.lowering.rows.activations import log_sigmoid
from ruda_fusion.lowering.rows.reductions import average, total
from ruda_fusion.lowering.table import lowers

NONE, MEAN = 0, 1


def _reduced(call: Call, losses: Array, reduction: int) -> Array:
    if reduction == NONE:
        return losses
    dims = range(losses.rank)
    return (average if reduction == MEAN else total)(call, losses.widened(), dims).squeeze(dims)


@lowers("binary_cross_entropy_with_logits")
def entropy_of_logits(
    call: Call, x: Array, target: Array, weight: Any, positive: Any, reduction: int
) -> Array:
    def formula(x: Node, target: Node, weight: Node | None, positive: Node | None) -> Node:
        hit = log_sigmoid(x) if positive is None else log_sigmoid(x) * ((positive - 1) * target + 1)
        loss = (1 - target) * x - hit
        return loss if weight is None else loss * weight

    dtype = call.floating(x, target).compute
    return _reduced(call, call.map(formula, dtype, x, target, weight, positive), reduction)
