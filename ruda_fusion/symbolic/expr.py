"""Polynomials with integer coefficients, in one canonical form.

A constant is always a plain `int`, so code written for symbolic sizes runs on concrete ones.
"""

from __future__ import annotations

import itertools
import math
import os
import threading
import weakref
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any, TypeAlias

# The layers of a model repeat the same few indices, so the algebra remembers its latest results.
# That is safe even where it adds guards. A symbol belongs to one compilation, so the guards that
# the first call added are still in place.
remembered = lru_cache(maxsize=4096)


class Atom:
    """A factor that the polynomial algebra cannot look into. It prints as Python."""

    @cached_property
    def text(self) -> str:
        """Its source text. Atoms sort by this, so generated code depends on no address or hash."""
        return str(self)

    @cached_property
    def expr(self) -> Expr:
        return _interned((((self,), 1),))

    @property
    def varies(self) -> bool:
        """Whether it changes from element to element, as a size does not."""
        return True


@dataclass(frozen=True, eq=False)
class Symbol(Atom):
    """A size that was `hint` when it was met, and is never below `least`."""

    name: str
    hint: int
    least: int
    guards: Any = field(repr=False)

    def __str__(self) -> str:
        return self.name

    @property
    def varies(self) -> bool:
        return False


class Var(Atom):
    """A loop variable in `range(size)`.

    Equal ones are one object. The passes hash them by the million, and an address is quick to hash.
    """

    name: str
    size: Int

    def __new__(cls, name: str, size: Int) -> Var:
        if (var := _VARS.get((name, size))) is None:
            var = super().__new__(cls)
            var.name, var.size = name, size
            with _making_a_var:
                var = _VARS.setdefault((name, size), var)
        return var

    def __reduce__(self) -> tuple[Any, ...]:
        return Var, (self.name, self.size)

    def __repr__(self) -> str:
        return f"Var(name={self.name!r}, size={self.size!r})"

    def __str__(self) -> str:
        return self.name


_VARS = weakref.WeakValueDictionary[tuple[str, "Int"], Var]()
_making_a_var = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_making_a_var.acquire,
        after_in_parent=_making_a_var.release,
        after_in_child=_making_a_var.release,
    )


@dataclass(frozen=True)
class Lookup(Atom):
    """An index in `range(size)` that is computed from data, by the IR node `source`."""

    source: Any
    size: Int

    def __str__(self) -> str:
        return f"[{self.source}]"


@dataclass(frozen=True)
class _Division(Atom):
    """A division by a positive size. A numerator that varies is never negative."""

    numerator: Int
    denominator: Int

    @property
    def varies(self) -> bool:
        return varies(self.numerator)


class FloorDiv(_Division):
    """`numerator // denominator`."""

    def __str__(self) -> str:
        return f"({_factor(self.numerator)} // {_factor(self.denominator)})"


class Mod(_Division):
    """`numerator % denominator`."""

    def __str__(self) -> str:
        return f"({_factor(self.numerator)} % {_factor(self.denominator)})"


Monomial: TypeAlias = tuple[Atom, ...]
Term: TypeAlias = tuple[Monomial, int]


class Expr:
    """A sum of terms, highest degree first. Build one with `+`, `-` and `*`."""

    def __init__(self, terms: tuple[Term, ...]) -> None:
        self.terms = terms
        self._hash = hash(terms)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return self is other or (
            isinstance(other, Expr) and self._hash == other._hash and self.terms == other.terms
        )

    def __add__(self, other: Int) -> Int:
        return self if other == 0 else _sum(self, other)

    def __mul__(self, other: Int) -> Int:
        return self if other == 1 else _product(self, other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Int:
        return self * -1

    def __sub__(self, other: Int) -> Int:
        return self + -other

    def __rsub__(self, other: Int) -> Int:
        return -self + other

    def __repr__(self) -> str:
        return self._text

    @cached_property
    def _text(self) -> str:
        parts = []
        for monomial, factor in self.terms:
            number = [str(abs(factor))] if abs(factor) != 1 or not monomial else []
            parts += ["-" if factor < 0 else "+", "*".join(number + [a.text for a in monomial])]
        return ("-" if parts[0] == "-" else "") + " ".join(parts[1:])

    @cached_property
    def atoms(self) -> tuple[Atom, ...]:
        return tuple(dict.fromkeys(_walk(self)))

    @cached_property
    def linear(self) -> tuple[dict[Monomial, Int], Int]:
        groups: dict[Monomial, list[Term]] = {}
        for monomial, factor in self.terms:
            sizes = tuple(atom for atom in monomial if not atom.varies)
            groups.setdefault(tuple(a for a in monomial if a.varies), []).append((sizes, factor))
        offset = from_terms(groups.pop((), []))
        return {monomial: from_terms(group) for monomial, group in groups.items()}, offset

    @cached_property
    def variables(self) -> frozenset[Var]:
        found = frozenset(atom for atom in self.atoms if isinstance(atom, Var))
        return found.union(*(atom.source.axes for atom in self.atoms if isinstance(atom, Lookup)))

    @cached_property
    def affine(self) -> Mapping[Var, Int]:
        strides: dict[Var, Int] = {}
        tangled: set[Var] = set()
        for monomial, stride in self.linear[0].items():
            if len(monomial) == 1 and isinstance(monomial[0], Var):
                strides[monomial[0]] = stride
            else:
                tangled.update(*(atom.expr.variables for atom in monomial))
        return {var: stride for var, stride in strides.items() if var not in tangled}


Int: TypeAlias = int | Expr


def terms(value: Int) -> tuple[Term, ...]:
    if isinstance(value, Expr):
        return value.terms
    return (((), value),) if value else ()


def from_terms(parts: Iterable[Term]) -> Int:
    total: dict[Monomial, int] = {}
    for monomial, factor in parts:
        total[monomial] = total.get(monomial, 0) + factor
    kept = [term for term in total.items() if term[1]]
    if not any(monomial for monomial, _ in kept):
        return total.get((), 0)
    kept.sort(key=lambda term: (-len(term[0]), [atom.text for atom in term[0]]))
    return _interned(tuple(kept))


@remembered
def _interned(parts: tuple[Term, ...]) -> Expr:
    """Equal expressions are mostly one object, and so share what has been found out about them."""
    return Expr(parts)


@remembered
def _sum(a: Expr, b: Int) -> Int:
    return from_terms((*a.terms, *terms(b)))


@remembered
def _product(a: Expr, b: Int) -> Int:
    pairs = itertools.product(a.terms, terms(b))
    return from_terms((tuple(sorted(x + y, key=_text)), m * n) for (x, m), (y, n) in pairs)


def product(factors: Iterable[Int]) -> Int:
    values: list[Any] = list(factors)
    return math.prod(values)


def atoms(value: Int) -> tuple[Atom, ...]:
    """Every atom, those inside divisions included, inner ones first."""
    return value.atoms if isinstance(value, Expr) else ()


def nesting(value: Int) -> int:
    """How deep divisions that vary lie inside each other."""
    outermost = (atom for monomial in linear(value)[0] for atom in monomial)
    return max((1 + nesting(a.numerator) for a in outermost if isinstance(a, _Division)), default=0)


def varies(value: Int) -> bool:
    return bool(linear(value)[0])


def variables(value: Int) -> frozenset[Var]:
    """The loop variables that the value depends on, through lookups too."""
    return value.variables if isinstance(value, Expr) else frozenset()


def linear(value: Int) -> tuple[dict[Monomial, Int], Int]:
    """The coefficient of each part that varies, and the offset. Both are sizes."""
    return value.linear if isinstance(value, Expr) else ({}, value)


def split_constant(value: Int) -> tuple[Int, int]:
    """The value without its constant term, and that term."""
    constant = dict(terms(value)).get((), 0)
    return value - constant, constant


def divisor(value: Int) -> int:
    """The largest number that divides the value, whatever its atoms are. It is zero for zero."""
    return math.gcd(*(factor for _, factor in terms(value)))


def affine(value: Int) -> Mapping[Var, Int]:
    """The stride of each loop variable that takes part in no division or lookup."""
    return value.affine if isinstance(value, Expr) else {}


def _walk(value: Int) -> Iterator[Atom]:
    for monomial, _ in terms(value):
        for atom in monomial:
            if isinstance(atom, _Division):
                yield from atoms(atom.numerator)
                yield from atoms(atom.denominator)
            yield atom


def _text(atom: Atom) -> str:
    return atom.text


def _factor(value: Int) -> str:
    text = str(value)
    return text if text.isalnum() else f"({text})"
