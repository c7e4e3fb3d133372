"""Turn narrow integers into floats by their bits, since a GPU converts on a slow unit."""

from ruda_fusion.ir.dtypes import FLOAT32, INT8, INT16, INT32, UINT8
from ruda_fusion.ir.graph import Graph
from ruda_fusion.ir.node import Node, apply
from ruda_fusion.ir.rewrite import Rewriter
from ruda_fusion.ir.target import Target

_MIDWAY, _MIDWAY_BITS = 1.5 * 2**23, 0x4B400000


def convert_by_bits(graph: Graph, target: Target) -> Graph:
    return graph.rewrite(Rewriter(_to_float)) if target.half_arithmetic else graph


def _to_float(node: Node) -> Node | None:
    if node.op != "cast" or node.dtype is not FLOAT32:
        return None
    (integer,) = node.args
    if field := _signed_field(integer):
        return _field_to_float(*field)
    if integer.dtype not in (UINT8, INT8, INT16):
        return None
    # In a float this large, the last bit counts one.
    return (integer.to(INT32) + _MIDWAY_BITS).bitcast(FLOAT32) - _MIDWAY


def _shifted(node: Node, op: str) -> tuple[Node, int]:
    """What is shifted, and by how much."""
    by_constant = node.op == op and node.args[1].op == "const"
    return (node.args[0], node.args[1].detail) if by_constant else (node, 0)


def _signed_field(integer: Node) -> tuple[Node, int, int] | None:
    """A word, and where in it the integer starts and how wide it is, if that is a byte or less."""
    if integer.op == "cast" and integer.dtype is INT8 and integer.args[0].dtype is INT32:
        word, start = _shifted(integer.args[0], "shr")
        return (word, start, 8) if start <= 24 else None
    if integer.dtype is not INT32:
        return None
    raised, down = _shifted(integer, "shr")
    word, up = _shifted(raised, "shl")
    return (word, down - up, 32 - down) if down >= max(up, 24) else None


def _field_to_float(word: Node, start: int, width: int) -> Node:
    """The field stays where it is, in a float whose unit is there.

    With its sign bit flipped, it counts up from its least value.
    """
    if start >= 16:
        word, start = apply("shr", word, 16), start - 16
    sign, exponent = 1 << width - 1, 23 - start
    bits = apply("field", word, (1 << width) - 1 << start, 127 + exponent << 23 | sign << start)
    return bits.bitcast(FLOAT32) - float(2**exponent + sign)
