"""Recognises the sum of a softmax, which a backend can find in the same pass as its maximum."""

from collections.abc import Sequence
from typing import NamedTuple

from ruda_fusion.ir.node import Node


class SoftmaxSum(NamedTuple):
    """`total` is `sum(exp(x - maximum))`. An iteration has several `values` of x, if unrolled."""

    maximum: Node
    total: Node
    values: tuple[Node, ...]


def softmax_of(total: Node) -> SoftmaxSum | None:
    """The softmax whose sum this reduction is, if there is one."""
    if total.op != "reduce" or total.detail.combine != "add":
        return None
    terms = _operands(total.args, "add")
    if any(term.op != "quick_exp" or term.args[0].op != "sub" for term in terms):
        return None
    values, (maximum, *others) = zip(*(term.args[0].args for term in terms), strict=True)
    is_shared = maximum.op == "reduce" and all(other is maximum for other in others)
    if not is_shared or maximum.detail != ("max", total.detail.axes):
        return None
    is_alike = {*_operands(maximum.args, "max")} == {*_operands(values, "max")}
    return SoftmaxSum(maximum, total, values) if is_alike else None


def _operands(roots: Sequence[Node], op: str) -> list[Node]:
    """The leaves of some trees of one primitive. A subtree that occurs twice is a leaf then."""
    found, seen, stack = [], set(), list(roots)
    while stack:
        if (node := stack.pop()).op == op and node not in seen:
            seen.add(node)
            stack += node.args
        else:
            found.append(node)
    return found
