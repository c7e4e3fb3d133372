"""Constant folding, and the removal of neutral operands and of casts that cancel.

    before:  y[i] = x[i] * (3 - 2) + fp32(2)
    after:   y[i] = x[i] + 2.0

Every rule preserves every bit. So `x + 0` and `x * 0` stay as they are for floats.
"""

import math
import operator
from collections.abc import Callable

from ruda_fusion.ir.dtypes import BOOL, Kind, Number
from ruda_fusion.ir.graph import Graph
from ruda_fusion.ir.node import Node, const, where
from ruda_fusion.ir.rewrite import Rewriter
from ruda_fusion.ir.target import Target

# Computing these in Python's doubles and then rounding gives a narrower float's own result.
_EVALUATE: dict[str, Callable[..., Number]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": operator.neg,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "lt": operator.lt,
    "le": operator.le,
    "eq": operator.eq,
    "ne": operator.ne,
}


def fold_constants(graph: Graph, target: Target) -> Graph:
    return graph.rewrite(Rewriter(fold))


def fold(node: Node) -> Node | None:
    """A simpler node with the same bits, or None. Other passes use this rule too."""
    rules = (_of_constants, _neutral_operand, _cast_of_exact_cast, _cast_of_selection)
    return next((new for rule in rules if (new := rule(node)) is not None), None)


def _of_constants(node: Node) -> Node | None:
    if not node.args or any(arg.op != "const" for arg in node.args):
        return None
    values = [arg.detail for arg in node.args]
    if node.op in _EVALUATE:
        return const(_EVALUATE[node.op](*values), node.dtype)
    if node.op in ("shl", "shr") and 0 <= values[1] < 8 * node.dtype.itemsize:
        return const(
            values[0] << values[1] if node.op == "shl" else values[0] >> values[1], node.dtype
        )
    if node.op == "cast" and math.isfinite(values[0]) and abs(values[0]) <= 2**53:
        fits = node.dtype.lowest <= values[0] <= node.dtype.highest
        return const(values[0], node.dtype) if fits else None
    return None


def _neutral_operand(node: Node) -> Node | None:
    neutral = {"mul": 1, "or": 0, "xor": 0}
    if node.dtype.kind is Kind.INT:
        neutral["add"] = 0
    if node.dtype is BOOL:
        neutral["and"] = True
    for a, b in (node.args, node.args[::-1]) if node.op in neutral else ():
        if b.op == "const" and b.detail == neutral[node.op]:
            return a
    return None


def _cast_of_exact_cast(node: Node) -> Node | None:
    """Cancel a widening cast and its inverse, or two bitcasts."""
    if node.op not in ("cast", "bitcast") or node.args[0].op != node.op:
        return None
    middle = node.args[0]
    (source,) = middle.args
    undone = source.dtype is node.dtype and (node.op == "bitcast" or middle.dtype.holds(node.dtype))
    return source if undone else None


def _cast_of_selection(node: Node) -> Node | None:
    """Move a cast into both branches of a `where`, if it folds away in both."""
    if node.op != "cast" or node.args[0].op != "where":
        return None
    condition, *choices = node.args[0].args
    yes, no = (fold(Node("cast", node.dtype, (choice,))) for choice in choices)
    return None if yes is None or no is None else where(condition, yes, no)
