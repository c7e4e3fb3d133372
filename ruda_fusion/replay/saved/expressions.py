"""A graph's symbols, and the numbers that depend on them, to JSON and back.

A size is a polynomial: a list of terms, each a coefficient followed by its factors. A factor is a
symbol's position, or a division of two polynomials. So `8 * s0 * (s1 // 2) + 1` is:

    [[8, 0, {"floordiv": [[[1, 1]], [[2]]]}], [1]]

No size refers to another, so none is larger than its text. The names of symbols are made here.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

from ruda_fusion.replay.saved.domain import (
    FUNCTION_NAMES,
    FUNCTIONS,
    RELATIONS,
    Domain,
    is_portable,
)
from ruda_fusion.replay.saved.errors import (
    InvalidFile,
    TooIntricate,
    expect,
    expect_integer,
    require,
)
from ruda_fusion.replay.sizes import formulas
from ruda_fusion.replay.sizes.binding import Formula, Symbolic, hint_of, position_of
from ruda_fusion.replay.sizes.formulas import FormulaStep
from ruda_fusion.replay.sizes.symbols import LEAST, MOST
from ruda_fusion.symbolic import Atom, Expr, FloorDiv, Guards, Int, Mod, Symbol, hint, product
from ruda_fusion.symbolic.expr import terms
from ruda_fusion.symbolic.postfix import Condition

MAX_SYMBOLS = 256
# The compiler multiplies polynomials out, which takes time exponential in their degree. These two
# limits hold for each polynomial, and for the product of each tensor's sizes.
MAX_TERMS, MAX_DEGREE = 64, 8
# One size has so many terms and factors in all, and its divisions nest so deeply.
MAX_PARTS, MAX_DEPTH = 2048, 16

_OPCODES = {text: opcode for opcode, text in RELATIONS.items()}


class ExpressionWriter:
    """Encodes the symbolic numbers of one graph. `plain` encodes any other value."""

    def __init__(self, plain: Callable[[Any], Any]) -> None:
        self._plain = plain
        self._sizes: dict[Expr, int] = {}

    def value(self, value: Any) -> Any:
        if type(value) is Expr:
            return {"size": self._sizes.setdefault(value, len(self._sizes))}
        return {"formula": value.position} if type(value) is Formula else self._plain(value)

    def finish(self, domain: Domain) -> dict[str, Any]:
        """The keys that a graph with symbols adds. No number may be encoded after this."""
        conditions = [[self.value(size), RELATIONS[own], n] for size, own, n in domain.conditions]
        steps = list(map(self._step, domain.steps))
        return {
            "symbols": list(map(hint, domain.sizes)),
            "sizes": list(map(_polynomial, self._sizes)),
            "conditions": conditions,
            "floats": [self._plain(own.hint) for own in domain.floats],
            "formulas": steps,
        }

    def _step(self, step: FormulaStep) -> dict[str, Any]:
        call = {
            "function": FUNCTION_NAMES[step.function],
            "args": [*map(self.value, step.operands)],
        }
        return call if step.expected is float else call | {"equals": step.expected}


def _polynomial(size: Int) -> list[Any]:
    return [[coefficient, *map(_factor, monomial)] for monomial, coefficient in terms(size)]


def _factor(atom: Atom) -> Any:
    if isinstance(atom, Symbol):
        return position_of(atom)
    assert isinstance(atom, FloorDiv | Mod)
    operands = [_polynomial(atom.numerator), _polynomial(atom.denominator)]
    return {"mod" if isinstance(atom, Mod) else "floordiv": operands}


class ExpressionReader:
    """Decodes the symbolic numbers of one graph. `plain` decodes any other value."""

    def __init__(self, graph: dict[str, Any], plain: Callable[[Any], Any]) -> None:
        def listed(name: str) -> list[Any]:
            return expect(graph.get(name, []), list)

        self._plain, guards = plain, Guards()
        _limit(len(listed("symbols")) <= MAX_SYMBOLS, f"it has more than {MAX_SYMBOLS} symbols")
        self._symbols = tuple(
            guards.symbol(at, expect_integer(value, LEAST, MOST), LEAST)
            for at, value in enumerate(listed("symbols"))
        )
        self._sizes = list(map(self._size, listed("sizes")))
        given = [expect(plain(value), float) for value in listed("floats")]
        self._floats = [Formula(at, value) for at, value in enumerate(given)]
        self.domain = Domain(
            self._symbols,
            tuple(map(self._condition, listed("conditions"))),
            tuple(self._floats),
            tuple(map(self._step, listed("formulas"))),
        )

    def value(self, data: Any) -> Any:
        match data:
            case {"size": position}:
                return self._sizes[expect_integer(position, 0, len(self._sizes))]
            case {"formula": position}:
                return self._floats[expect_integer(position, 0, len(self._floats))]
        return self._plain(data)

    def _size(self, data: Any) -> Expr:
        self._parts = 0
        size = self._polynomial(data, MAX_DEPTH)
        if not isinstance(size, Expr):
            raise InvalidFile("a size depends on no symbol")
        return size

    def _polynomial(self, data: Any, depth: int) -> Int:
        _limit(depth, "a size is nested too deeply")
        _limit(len(expect(data, list)) <= MAX_TERMS, "a size has too many terms")
        total: Int = 0
        for term in data:
            require(expect(term, list), "a term has no coefficient")
            self._parts += len(term)
            _limit(len(term) - 1 <= MAX_DEGREE, "a size has too high a degree")
            _limit(self._parts <= MAX_PARTS, "a size is too long")
            factors = [self._factor(factor, depth) for factor in term[1:]]
            total += product([expect_integer(term[0]), *factors])
        for _, coefficient in terms(total):  # like terms have been added up
            expect_integer(coefficient)
        return total

    def _factor(self, data: Any, depth: int) -> Expr:
        match data:
            case {"floordiv": [*operands]} | {"mod": [*operands]} if len(operands) == 2:
                numerator, denominator = (self._polynomial(own, depth - 1) for own in operands)
                require(Expr in map(type, (numerator, denominator)), "a division has no symbol")
                require(hint(denominator) > 0, "a divisor is not positive")
                return (FloorDiv if "floordiv" in data else Mod)(numerator, denominator).expr
        return self._symbols[expect_integer(data, 0, len(self._symbols))]

    def _condition(self, data: Any) -> Condition:
        size, relation, bound = expect(data, list, 3)
        require(expect(relation, str) in _OPCODES, f"{relation!r:.40} is no known relation")
        return Condition(expect(self.value(size), Expr), _OPCODES[relation], expect_integer(bound))

    def _step(self, data: Any) -> FormulaStep:
        name = expect(expect(data, dict).get("function"), str)
        operands = tuple(map(self.value, expect(data.get("args"), list)))
        expected = data.get("equals", float)
        are_numbers = all(isinstance(own, Symbolic | int | float) for own in operands)
        require(are_numbers and (expected is float or isinstance(expected, int)), _GARBLED)
        require(name in FUNCTIONS, f"{name!r:.40} is not a function that a formula may call")
        require(is_portable(step := FormulaStep(FUNCTIONS[name], operands, expected)), _GARBLED)
        recorded = formulas.bind([step._replace(operands=tuple(map(hint_of, operands)))], (), ())
        if recorded is None:
            raise InvalidFile("a formula fails for the recorded numbers")
        self._floats += (Formula(len(self._floats), value) for value in recorded.floats)
        return step


_GARBLED = "a formula is garbled"


def check_product(sizes: Sequence[Int]) -> None:
    """Refuse a shape whose count of elements would be too large a polynomial."""
    factors = [size.terms for size in sizes if isinstance(size, Expr)]
    degree = sum(len(own[0][0]) for own in factors)  # the first term has the highest
    is_small = math.prod(map(len, factors)) <= MAX_TERMS and degree <= MAX_DEGREE
    _limit(is_small, "a tensor's shape is too intricate")


def _limit(holds: Any, complaint: str) -> None:
    if not holds:
        raise TooIntricate(complaint)
