"""Turn narrow integers into floats by their bits, since a GPU converts on a slow unit."""

from ruda_fusion.ir.dtypes import FLOAT32, INT8, INT16, INT32, UINT8
from ruda_fusion.ir.graph import Graph
from ruda_fusion.ir.node import Node, apply
from ruda_fusion.ir.rewrite import Rewriter
from ruda_fusion.ir.target import Target
from ruda_fusion.passes.analysis.fields import signed_field

_MAGIC, _MAGIC_BITS = 1.5 * 2**23, 0x4B400000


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
    # In a float this large, the last bit counts one.
    return (integer.to(INT32) + _MAGIC_BITS).bitcast(FLOAT32) - _MAGIC


def _field_to_float(word: Node, start: int, width: int) -> Node:
    """The field stays where it is, in a float whose unit is there.

    With its sign bit flipped, it counts up from its least value.
    """
    if start >= 16:
        word, start = apply("shr", word, 16), start - 16
    sign, exponent = 1 << width - 1, 23 - start
    bits = apply("field", word, (1 << width) - 1 << start, 127 + exponent << 23 | sign << start)
    return bits.bitcast(FLOAT32) - float(2**exponent + sign)
