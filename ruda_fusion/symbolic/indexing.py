"""Composing indices, and the conditions under which an index is used."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeAlias

from ruda_fusion.symbolic.bounds import bounds, divide, floordiv, leading_digits, mod
from ruda_fusion.symbolic.expr import (
    Atom,
    Expr,
    FloorDiv,
    Int,
    Mod,
    Var,
    atoms,
    from_terms,
    linear,
    product,
    remembered,
    terms,
    varies,
)
from ruda_fusion.symbolic.guards import at_most, decide
from ruda_fusion.symbolic.powers import power_below

# Holds where none of its expressions is negative. The empty mask always holds.
Mask: TypeAlias = tuple[Expr, ...]


def flatten(index: Sequence[Int], shape: Sequence[Int]) -> Int:
    flat: Int = 0
    for position, size in zip(index, shape, strict=True):
        flat = flat * size + position
    return flat


def unflatten(flat: Int, shape: Sequence[Int]) -> tuple[Int, ...]:
    """The row-major index of `flat`, which must lie inside the shape."""
    index = []
    for size in shape[:0:-1]:
        flat, position = divide(flat, size)
        index.append(position)
    return (flat, *index[::-1]) if shape else ()


def even_chunk(size: Int, most: int, grain: int = 1) -> int | None:
    """The longest chunk from `most` down to a third of that which divides a constant size.

    It is a multiple of as much of `grain` as the size is, so that each chunk starts as aligned.
    A power of two that is more than half of `most` comes first, since it fills its tile.
    """
    if not isinstance(size, int):
        return None
    if size > most and size % (power := power_below(most)) == 0 and power % grain == 0:
        return power
    fewest, grain = -(-size // most), math.gcd(size, grain)
    counts = range(fewest, min(3 * fewest, size) + 1)
    lengths = range(min(most, size), most // 3, -1)
    candidates = lengths if len(lengths) < len(counts) else (size // count for count in counts)
    return next((n for n in candidates if size % n == 0 and n % grain == 0), None)


def substitute(value: Int, mapping: Mapping[Atom, Int]) -> Int:
    """Replace atoms, all at once, and simplify what that allows."""
    used = tuple([(atom, mapping[atom]) for atom in atoms(value) if atom in mapping])
    return _substituted(value, used) if used else value


@remembered
def _substituted(value: Int, replacements: tuple[tuple[Atom, Int], ...]) -> Int:
    mapping = dict(replacements)

    def replace(atom: Atom) -> Int:
        if atom in mapping:
            return mapping[atom]
        if isinstance(atom, FloorDiv | Mod) and atom.varies:
            operation = floordiv if isinstance(atom, FloorDiv) else mod
            return operation(substitute(atom.numerator, mapping), atom.denominator)
        return atom.expr

    parts = (factor * product(map(replace, monomial)) for monomial, factor in terms(value))
    return _recombine(from_terms(term for part in parts for term in terms(part)))


def _recombine(value: Int) -> Int:
    """`n*(x // n) + x % n` is `x`: a reshape and its inverse cancel."""
    for atom in atoms(value):
        if isinstance(atom, Mod):
            scale = from_terms(
                (tuple(a for a in monomial if a != atom), factor)
                for monomial, factor in terms(value)
                if monomial.count(atom) == 1
            )
            whole = floordiv(atom.numerator, atom.denominator)
            other = value + scale * (atom.numerator - atom.denominator * whole - atom.expr)
            if _divisions(other) < _divisions(value):
                return _recombine(other)
    return value


def _divisions(value: Int) -> int:
    return sum(isinstance(atom, FloorDiv | Mod) for atom in atoms(value))


def within(position: Int, size: Int) -> tuple[Int, Int]:
    """The conditions for `0 <= position < size`."""
    return position, size - 1 - position


def conjoin(conditions: Iterable[Int]) -> Mask | None:
    """The simplest mask for "none of these is negative", or None if that never holds."""
    return _conjoined(tuple(conditions))


@remembered
def _conjoined(conditions: tuple[Int, ...]) -> Mask | None:
    tightest: dict[Int, Int] = {}
    for condition in conditions:
        if not varies(condition):
            if not decide(0, condition):
                return None
            continue
        low, high = bounds(condition)
        if at_most(0, low):
            continue
        if at_most(high, -1):
            return None
        condition = leading_digits(condition)
        offset = linear(condition)[1]
        moving = condition - offset
        if moving not in tightest or decide(offset, tightest[moving]):
            tightest[moving] = offset
    if any(-a in tightest and at_most(b + tightest[-a], -1) for a, b in tightest.items()):
        return None
    kept = (moving + offset for moving, offset in tightest.items())
    return tuple(sorted((c for c in kept if isinstance(c, Expr)), key=str))


def interval(var: Var, mask: Mask) -> tuple[Int, Int]:
    """The start and stop to which the conditions on `var` alone confine it."""
    start: Int = 0
    stop = var.size
    for condition in mask:
        parts, offset = linear(condition)
        if parts == {(var,): 1}:
            start = -offset
        elif parts == {(var,): -1}:
            stop = offset + 1
    return start, stop
