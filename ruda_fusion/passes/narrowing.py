"""Use cheaper instructions for narrow types, where they give the same bits."""

from ruda_fusion.ir.dtypes import BFLOAT16, FLOAT32, INT8, INT16, INT32, UINT8, DType
from ruda_fusion.ir.graph import Graph
from ruda_fusion.ir.node import Node, apply, const
from ruda_fusion.ir.rewrite import Rewriter
from ruda_fusion.ir.target import Target

_MIDWAY, _MIDWAY_BITS = 1.5 * 2**23, 0x4B400000


def narrow_arithmetic(graph: Graph, target: Target) -> Graph:
    return graph.rewrite(Rewriter(_narrow)) if target.half_arithmetic else graph


def _narrow(node: Node) -> Node | None:
    if node.op == "cast" and node.dtype is FLOAT32 and node.args[0].dtype in (UINT8, INT8, INT16):
        return _to_float(*node.args)
    return _in_16_bits(node) if node.op == "cast" and node.dtype.is_half else None


def _to_float(integer: Node) -> Node:
    """Conversions run on a slow unit. In a float this large, the last bit counts one."""
    bits = integer.to(INT32) + _MIDWAY_BITS
    return bits.bitcast(FLOAT32) - _MIDWAY


def _in_16_bits(node: Node) -> Node | None:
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
