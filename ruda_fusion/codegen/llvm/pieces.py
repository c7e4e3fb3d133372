"""Cuts a loop where a condition on its counter changes (index set splitting).

No piece then has to test the condition, so a `cat`, a pad, a roll or a triangle becomes plain loops
without masked loads. Masked loads are slow, and few processors have them for narrow types.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from ruda_fusion.ir.node import Node
from ruda_fusion.symbolic import (
    FloorDiv,
    Int,
    Mod,
    Var,
    affine,
    atoms,
    bounds,
    floordiv,
    hint,
    variables,
    varies,
)
from ruda_fusion.symbolic.guards import never_negative

# Each piece is another copy of the loop's body to compile. This bounds the nodes in all copies.
MAX_COPIED_NODES = 1000
# LLVM fully unrolls a loop this short, and then resolves its conditions itself.
MAX_UNROLLED_LENGTH = 8


class Piece(NamedTuple):
    """A range of a loop's counter, within which some conditions do not change."""

    start: Int
    stop: Int
    # The truth of each such condition. A condition is an index, and true where that is >= 0.
    facts: dict[Int, bool]


def cut_loops(axes: Sequence[Var], nodes: Sequence[Node]) -> dict[Var, list[Piece]]:
    """Return the pieces of each loop that is worth cutting. Inner loops get the budget first."""
    found, room = {}, MAX_COPIED_NODES // max(1, len(nodes))
    conditions = [condition for node in nodes for condition in conditions_of(node)]
    for depth, axis in reversed(list(enumerate(axes))):
        wraps = _wraps(nodes) if axis == axes[-1] else ()
        pieces = _pieces(axis, {*axes[:depth], axis}, [*conditions, *wraps])
        if 1 < len(pieces) <= room and hint(axis.size) > MAX_UNROLLED_LENGTH:
            found[axis] = pieces
            room //= len(pieces)
    return found


def conditions_of(node: Node) -> Sequence[Int]:
    return node.detail if node.op == "inside" else node.detail.mask if node.op == "load" else ()


def wrapping(division: FloorDiv | Mod) -> Int | None:
    """Return the condition that the quotient is 1, if it can only be 0 or 1, as in a roll."""
    excess = division.numerator - division.denominator
    return excess if _at_most(excess, division.denominator - 1) else None


def _wraps(nodes: Iterable[Node]) -> Iterator[Int]:
    for atom in (atom for node in nodes for index in node.indices for atom in atoms(index)):
        if isinstance(atom, FloorDiv | Mod) and (condition := wrapping(atom)) is not None:
            yield condition


def _pieces(axis: Var, known: set[Var], conditions: Iterable[Int]) -> list[Piece]:
    """Cut one loop at the edges whose order is certain. `known` has its and the outer axes."""
    # For each edge, the conditions that change there, and their truth from there on.
    changes: dict[Int, dict[Int, bool]] = {}
    for condition in conditions:
        if (edge := _edge(axis, known, condition)) is not None:
            changes.setdefault(edge, {})[condition] = hint(affine(condition)[axis]) > 0
    edges: list[Int] = []
    for edge in sorted(changes, key=lambda edge: hint(bounds(edge)[0])):
        if not edges or _at_most(edges[-1], edge):
            edges.append(edge)
    facts = {c: not holds for edge in edges for c, holds in changes[edge].items()}
    pieces = []
    for start, stop in zip([0, *edges], [*edges, axis.size], strict=True):
        pieces.append(Piece(start, stop, facts))
        facts = facts | changes.get(stop, {})
    return pieces


def _edge(axis: Var, known: set[Var], condition: Int) -> Int | None:
    """Return the first counter at which a condition has changed, if outer loops decide that."""
    step = affine(condition).get(axis)
    looks_up = not all(isinstance(atom, Var) or not atom.varies for atom in atoms(condition))
    if not isinstance(step, int) or looks_up or not variables(condition) <= known:
        return None
    rest = condition - axis.expr * step
    if abs(step) > 1 and varies(rest):
        return None
    steps = floordiv(rest, abs(step)) if abs(step) > 1 else rest
    return -steps if step > 0 else steps + 1


def _at_most(a: Int, b: Int) -> bool:
    return never_negative(bounds(b - a)[0])
