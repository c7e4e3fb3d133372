"""Use cheaper instructions for 16-bit floats, where they give the same bits.

    before:  y[i] = bf16(fp32(a[i]) * fp32(b[i]))
    after:   y[i] = a[i] * b[i]

Sums, differences and products are computed in 16 bits, and bf16 `tanh` takes the approximate
instruction. Tests compare the bits with eager's on every input.
"""

from ruda_fusion.ir.dtypes import BFLOAT16, FLOAT32, DType
from ruda_fusion.ir.graph import Graph
from ruda_fusion.ir.node import Node, apply, const
from ruda_fusion.ir.rewrite import Rewriter
from ruda_fusion.ir.target import Target


def narrow_arithmetic(graph: Graph, target: Target) -> Graph:
    return graph.rewrite(Rewriter(_narrow)) if target.half_arithmetic else graph


def _narrow(node: Node) -> Node | None:
    if node.op == "fma" and (wide := _before_rounding(node.args[0])) is not None:
        return apply("fma", apply("round_bfloat16", wide), *node.args[1:])
    return _in_16_bits(node) if node.op == "cast" and node.dtype.is_half else None


def _before_rounding(node: Node) -> Node | None:
    """The `x` of `fp32(bf16(x))`, for an fp32 `x`. That round trip can be a single instruction."""
    if node.op != "cast" or node.dtype is not FLOAT32:
        return None
    (narrow,) = node.args
    rounded = narrow.op == "cast" and narrow.dtype is BFLOAT16 and narrow.args[0].dtype is FLOAT32
    return narrow.args[0] if rounded else None


def _in_16_bits(node: Node) -> Node | None:
    (wide,) = node.args
    operands = [narrow for arg in wide.args if (narrow := _narrowed(node.dtype, arg)) is not None]
    if len(operands) < len(wide.args):
        return None
    # fp32 has more than twice the digits of a 16-bit float, so rounding twice equals rounding once.
    if wide.op in ("add", "sub", "mul"):
        return apply(wide.op, *operands)
    # After rounding, `quick_tanh` gives the same bits for all 65,536 inputs, which a test checks.
    if wide.op == "tanh" and node.dtype is BFLOAT16:
        return apply("quick_tanh", *wide.args).to(BFLOAT16)
    return None


def _narrowed(dtype: DType, wide: Node) -> Node | None:
    """The same number in the narrow type, if it is known to fit."""
    if wide.op == "cast" and wide.args[0].dtype is dtype:
        return wide.args[0]
    if wide.op == "const" and dtype.convert(wide.detail) == wide.detail:
        return const(wide.detail, dtype)
    return None
