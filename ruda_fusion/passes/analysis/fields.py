"""Recognise signed bit fields: narrow integers that shifts cut out of a 32-bit word."""

from ruda_fusion.ir.dtypes import INT8, INT32
from ruda_fusion.ir.node import Node


def shifted(node: Node, op: str) -> tuple[Node, int]:
    """The operand and the count of a constant shift `op`. Any other node is a shift by 0."""
    by_constant = node.op == op and node.args[1].op == "const"
    return (node.args[0], node.args[1].detail) if by_constant else (node, 0)


def signed_field(integer: Node) -> tuple[Node, int, int] | None:
    """The word, first bit and width of a signed field of up to 8 bits, if `integer` is one."""
    if integer.op == "cast" and integer.dtype is INT8 and integer.args[0].dtype is INT32:
        word, start = shifted(integer.args[0], "shr")
        return (word, start, 8) if start <= 24 else None
    if integer.dtype is not INT32:
        return None
    raised, down = shifted(integer, "shr")
    word, up = shifted(raised, "shl")
    return (word, down - up, 32 - down) if down >= max(up, 24) else None
