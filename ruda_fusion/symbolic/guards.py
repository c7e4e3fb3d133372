"""Questions about sizes.

What cannot be proved is answered for the sizes at hand, and leaves a guard: the compiled result
then serves only the sizes that give the same answer.
"""

import math
from collections.abc import Sequence

from ruda_fusion.symbolic.evaluator import Evaluator
from ruda_fusion.symbolic.expr import (
    Atom,
    Expr,
    FloorDiv,
    Int,
    Mod,
    Symbol,
    atoms,
    product,
    terms,
)


class Guards:
    """The symbols of one compilation, and what has been assumed of them."""

    def __init__(self) -> None:
        self.positions: dict[Symbol, int] = {}
        self.conditions: dict[str, None] = {}

    def symbol(self, position: int, value: int, least: int) -> Expr:
        """A new symbol that stands for the number at `position`, which is now `value`."""
        symbol = Symbol(f"s{len(self.positions)}", value, least, self)
        self.positions[symbol] = position
        self.conditions[f"{symbol} >= {least}"] = None
        return symbol.expr

    def evaluator(self, pattern: Sequence[Int], wanted: Sequence[Int]) -> Evaluator:
        symbols = {symbol.name: at for symbol, at in self.positions.items()}
        return Evaluator(
            symbols, list(map(repr, pattern)), list(self.conditions), str(tuple(wanted))
        )


def hint(size: Int) -> int:
    """The value for the sizes at hand. It leaves no guard, so only speed may depend on it."""
    if isinstance(size, int):
        return size
    return sum(factor * math.prod(map(_atom_hint, atoms)) for atoms, factor in size.terms)


def at_most(a: Int, b: Int) -> bool:
    """True if `a <= b` may be relied on. False promises nothing."""
    if hint(a) > hint(b):
        return False
    if not never_negative(b - a):
        _guard(b - a, ">=")
    return True


def equal(a: Int, b: Int) -> bool:
    """True if `a == b` may be relied on. False promises nothing."""
    if hint(a) != hint(b):
        return False
    _guard(a - b, "==")
    return True


def decide(a: Int, b: Int) -> bool:
    """Whether `a <= b`. Either answer may be relied on."""
    return at_most(a, b) or not at_most(b + 1, a)


def is_zero(size: Int) -> bool:
    """Whether `size == 0`. Either answer may be relied on."""
    answer = hint(size) == 0
    _guard(size, "==" if answer else "!=")
    return answer


def never_negative(size: Int) -> bool:
    """A proof without guards: counted from each atom's least value, no term is negative."""
    shifted: Int = 0
    for monomial, factor in terms(size):
        if any(isinstance(a, FloorDiv) and not never_negative(a.numerator) for a in monomial):
            return False
        shifted += factor * product(
            atom.expr + (atom.least if isinstance(atom, Symbol) else 0) for atom in monomial
        )
    return all(factor >= 0 for _, factor in terms(shifted))


def _guard(size: Int, relation: str) -> None:
    for atom in atoms(size):
        if isinstance(atom, Symbol):
            atom.guards.conditions[f"{size} {relation} 0"] = None
            return


def _atom_hint(atom: Atom) -> int:
    if isinstance(atom, Symbol):
        return atom.hint
    if isinstance(atom, FloorDiv):
        return hint(atom.numerator) // hint(atom.denominator)
    if isinstance(atom, Mod):
        return hint(atom.numerator) % hint(atom.denominator)
    raise TypeError(f"{atom} is not a size")
