"""Use a target's own 16-bit instructions where they round as the trip through fp32 does."""

from ruda_fusion.ir.dtypes import BFLOAT16, DType
from ruda_fusion.ir.graph import Graph
from ruda_fusion.ir.node import Node, apply, const
from ruda_fusion.ir.rewrite import Rewriter
from ruda_fusion.ir.target import Target


def narrow_arithmetic(graph: Graph, target: Target) -> Graph:
    return graph.rewrite(Rewriter(_narrow)) if target.half_arithmetic else graph


def _narrow(node: Node) -> Node | None:
    if node.op != "cast" or not node.dtype.is_half:
        return None
    (wide,) = node.args
    operands = [narrow for arg in wide.args if (narrow := _as(node.dtype, arg)) is not None]
    if len(operands) < len(wide.args):
        return None
    # fp32 has more than twice their digits, so rounding twice equals rounding once.
    if wide.op in ("add", "sub", "mul"):
        return apply(wide.op, *operands)
    # The same bits for all 65,536 inputs, which a test checks.
    if wide.op == "tanh" and node.dtype is BFLOAT16:
        return apply("quick_tanh", *wide.args).to(BFLOAT16)
    return None


def _as(dtype: DType, wide: Node) -> Node | None:
    """The same number in the narrow type, if it is known to fit."""
    if wide.op == "cast" and wide.args[0].dtype is dtype:
        return wide.args[0]
    if wide.op == "const" and dtype.convert(wide.detail) == wide.detail:
        return const(wide.detail, dtype)
    return None
