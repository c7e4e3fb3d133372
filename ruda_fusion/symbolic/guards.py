"""Questions about sizes.

What cannot be proved is answered for the sizes at hand, and leaves a guard: the compiled result
then serves only the sizes that give the same answer.
"""

import math
from collections.abc import Iterable, Sequence

from ruda_fusion.symbolic.expr import (
    Atom,
    Expr,
    FloorDiv,
    Int,
    Mod,
    Symbol,
    Var,
    atoms,
    product,
    terms,
)
from ruda_fusion.symbolic.postfix import Condition, Evaluator, Opcode, compile_program

# A guard that holds by more than this is made stricter, so that its constants stay small.
MAX_SLACK = 2**60


class Guards:
    """The symbols of one compilation, and what has been assumed of them.

    A `general` compilation is of a whole model, and too slow to repeat for a little more speed. So
    the choices that are right either way leave no guard in it.
    """

    def __init__(self, is_general: bool = False) -> None:
        self.is_general = is_general
        self.positions: dict[Symbol, int] = {}
        # In the order of asking, since each may keep a later one's divisor from being zero.
        self.conditions: dict[Condition, None] = {}

    def symbol(self, position: int, value: int, least: int) -> Expr:
        """A new symbol that stands for the number at `position`, which is now `value`."""
        symbol = Symbol(f"s{len(self.positions)}", value, least, self)
        self.positions[symbol] = position
        self.conditions[Condition(symbol.expr, Opcode.AT_LEAST, least)] = None
        return symbol.expr

    def evaluator(self, pattern: Sequence[Int], wanted: Sequence[Int]) -> Evaluator:
        """A function from numbers to the values of `wanted`, or to None if a guard fails.

        `pattern` has an expression for each of the numbers, and that it fits is a guard too.
        """
        return Evaluator(compile_program(self.positions, pattern, self.conditions, wanted))


def hint(size: Int) -> int:
    """The value for the sizes at hand. It leaves no guard, so only speed may depend on it."""
    if isinstance(size, int):
        return size
    return sum(factor * math.prod(map(_atom_hint, atoms)) for atoms, factor in size.terms)


def elements(axes: Iterable[Var]) -> int:
    """The iterations of a loop nest for the sizes at hand. Like `hint`, it leaves no guard."""
    count = 1
    for axis in axes:
        count *= axis.size if type(axis.size) is int else hint(axis.size)
    return count


def at_most(a: Int, b: Int) -> bool:
    """True if `a <= b` may be relied on. False promises nothing."""
    if hint(a) > hint(b):
        return False
    if not never_negative(slack := b - a):
        # A slice without an end has the largest int64 there, which a size program cannot add to.
        _guard(slack - max(0, hint(slack) - MAX_SLACK), Opcode.AT_LEAST)
    return True


def equal(a: Int, b: Int) -> bool:
    """True if `a == b` may be relied on. False promises nothing."""
    if hint(a) != hint(b):
        return False
    _guard(a - b, Opcode.EQUAL)
    return True


def decide(a: Int, b: Int) -> bool:
    """Whether `a <= b`. Either answer may be relied on."""
    return at_most(a, b) or not at_most(b + 1, a)


def favours(a: Int, b: Int) -> bool:
    """Whether `a <= b`, for a choice on which only speed depends."""
    return hint(a) <= hint(b) if is_general(b - a) else decide(a, b)


def matches(a: Int, b: Int) -> bool:
    """Like `equal`, for a choice on which only speed depends.

    A general compilation relies on no coincidence, such as a length that equals a model's width.
    """
    return (_is_assumed(a - b) or not is_general(a - b)) and equal(a, b)


def _is_assumed(zero: Int) -> bool:
    known = (atom.guards.conditions for atom in atoms(zero) if isinstance(atom, Symbol))
    forms = [Condition(own, Opcode.EQUAL, 0) for own in (zero, -zero)]
    return any(form in conditions for conditions in known for form in forms)


def is_general(size: Int) -> bool:
    """Whether the size has symbols of a general compilation."""
    return any(isinstance(atom, Symbol) and atom.guards.is_general for atom in atoms(size))


def is_zero(size: Int) -> bool:
    """Whether `size == 0`. Either answer may be relied on."""
    answer = hint(size) == 0
    _guard(size, Opcode.EQUAL if answer else Opcode.UNEQUAL)
    return answer


def is_same(a: Int, b: Int) -> bool:
    """Whether `a == b`. Either answer may be relied on."""
    gap = a - b if hint(a) > hint(b) else b - a
    return not never_negative(gap - 1) and is_zero(gap)


def never_negative(size: Int) -> bool:
    """Whether the size is provably not negative. It leaves no guard.

    The proof counts each symbol from its least value, and then finds no negative term.
    """
    if isinstance(size, int):
        return size >= 0
    shifted: Int = 0
    for monomial, factor in terms(size):
        if any(isinstance(a, FloorDiv) and not never_negative(a.numerator) for a in monomial):
            return False
        shifted += factor * product(
            atom.expr + (atom.least if isinstance(atom, Symbol) else 0) for atom in monomial
        )
    return all(factor >= 0 for _, factor in terms(shifted))


def _guard(size: Int, relation: Opcode) -> None:
    """Note that the size stands in this relation to zero. A constant needs no guard."""
    for atom in atoms(size):
        if isinstance(atom, Symbol):
            atom.guards.conditions[Condition(size, relation, 0)] = None
            return


def _atom_hint(atom: Atom) -> int:
    if isinstance(atom, Symbol):
        return atom.hint
    if isinstance(atom, FloorDiv):
        return hint(atom.numerator) // hint(atom.denominator)
    if isinstance(atom, Mod):
        return hint(atom.numerator) % hint(atom.denominator)
    raise TypeError(f"{atom} is not a size")
