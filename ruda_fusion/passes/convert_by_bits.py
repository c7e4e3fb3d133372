"""Convert narrow integers to fp32 by bit operations, since a GPU converts on a slow unit.

    before:  y[i] = fp32(x[i])    (x is int8)
    after:   y[i] = bitcast(int32(x[i]) + 0x4B400000, fp32) - 1.5 * 2**23

This is the magic number trick. It gives the same bits, which a test checks on every input.
"""

from ruda_fusion.ir.dtypes import FLOAT32, INT8, INT16, INT32, UINT8
from ruda_fusion.ir.graph import Graph
from ruda_fusion.ir.node import Node, apply
from ruda_fusion.ir.rewrite import Rewriter
from ruda_fusion.ir.target import Target
from ruda_fusion.passes.analysis.fields import signed_field

# An fp32 whose last bit is worth 1, and stays so when any 16-bit integer is added.
_MAGIC = 1.5 * 2**23
_MAGIC_BITS = 0x4B400000


def convert_by_bits(graph: Graph, target: Target) -> Graph:
    return graph.rewrite(Rewriter(_to_float)) if target.half_arithmetic else graph


def _to_float(node: Node) -> Node | None:
    if node.op != "cast" or node.dtype is not FLOAT32:
        return None
    (integer,) = node.args
    if field := signed_field(integer):
        return _field_to_float(*field)
    if integer.dtype not in (UINT8, INT8, INT16):
        return None
    return (integer.to(INT32) + _MAGIC_BITS).bitcast(FLOAT32) - _MAGIC


def _field_to_float(word: Node, start: int, width: int) -> Node:
    """A signed bit field as an fp32, without shifting the field down.

    The exponent is chosen so that the field's lowest bit is worth 1. With its sign bit flipped, the
    field counts up from its least value. Subtracting a constant leaves the integer.
    """
    if start >= 16:
        word, start = apply("shr", word, 16), start - 16
    sign, exponent = 1 << (width - 1), 23 - start
    mask, flips = ((1 << width) - 1) << start, ((127 + exponent) << 23) | (sign << start)
    bits = apply("field", word, mask, flips)
    return bits.bitcast(FLOAT32) - float(2**exponent + sign)
