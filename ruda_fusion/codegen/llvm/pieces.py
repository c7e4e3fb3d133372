"""Cut a loop where a condition on its counter changes, so that no piece needs to test it.

A `cat`, a pad, a roll or a triangle then becomes plain loops. Masked loads would do, but they are
slow, and few processors have them for narrow types.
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

# Each piece is one more copy of the loop's body to compile.
MAX_NODES = 1000
# LLVM writes out a loop this short, and then sees for itself what holds.
SHORT_LOOP = 8


class Piece(NamedTuple):
    start: Int
    stop: Int
    # Whether each of some conditions holds all along it.
    facts: dict[Int, bool]


def cut_loops(axes: Sequence[Var], nodes: Sequence[Node]) -> dict[Var, list[Piece]]:
    """For each of the nested loops that is worth cutting. The innermost is served first."""
    found, room = {}, MAX_NODES // max(1, len(nodes))
    conditions = [condition for node in nodes for condition in conditions_of(node)]
    for depth, axis in reversed(list(enumerate(axes))):
        wraps = _wraps(nodes) if axis == axes[-1] else ()
        pieces = _pieces(axis, {*axes[:depth], axis}, [*conditions, *wraps])
        if 1 < len(pieces) <= room and hint(axis.size) > SHORT_LOOP:
            found[axis] = pieces
            room //= len(pieces)
    return found


def conditions_of(node: Node) -> Sequence[Int]:
    return node.detail if node.op == "inside" else node.detail.mask if node.op == "load" else ()


def wrapping(division: FloorDiv | Mod) -> Int | None:
    """The condition that the quotient is one, if it can only be that or zero, as in a roll."""
    excess = division.numerator - division.denominator
    return excess if _at_most(excess, division.denominator - 1) else None


def _wraps(nodes: Iterable[Node]) -> Iterator[Int]:
    for atom in (atom for node in nodes for index in node.indices for atom in atoms(index)):
        if isinstance(atom, FloorDiv | Mod) and (condition := wrapping(atom)) is not None:
            yield condition


def _pieces(axis: Var, known: set[Var], conditions: Iterable[Int]) -> list[Piece]:
    # At each edge, what some conditions become.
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
    """The first position at which the condition has changed, if outer loops alone decide that."""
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
