"""Ranges of index expressions, and the `//` and `%` that ranges simplify."""

from collections import Counter
from collections.abc import Callable

from ruda_fusion.symbolic.expr import (
    Atom,
    Expr,
    FloorDiv,
    Int,
    Lookup,
    Mod,
    Symbol,
    Var,
    from_terms,
    linear,
    product,
    remembered,
    terms,
    varies,
)
from ruda_fusion.symbolic.guards import at_most, decide, hint, matches, never_negative


@remembered
def bounds(value: Int) -> tuple[Int, Int]:
    """A lower and an upper bound of the value, both inclusive."""
    parts, offset = linear(value)
    low = high = offset
    for monomial, stride in parts.items():
        least, most = (product(ends) for ends in zip(*map(_atom_bounds, monomial), strict=True))
        if not decide(0, stride):
            least, most = most, least
        low, high = low + least * stride, high + most * stride
    return low, high


def floordiv(value: Int, size: Int) -> Int:
    return divide(value, size)[0]


def mod(value: Int, size: Int) -> Int:
    return divide(value, size)[1]


def quotient(size: Int, divisor: Int) -> Int | None:
    """`size / divisor`, if that is known to be whole, as `matches` knows it."""
    if hint(divisor) <= 0 or hint(size) % hint(divisor) or not at_most(1, divisor):
        return None
    whole, rest = divide(size, divisor)
    return whole if matches(rest, 0) else None


def replace_symbols(size: Int, replacement: Callable[[Symbol], Int]) -> Int:
    """The size with each of its symbols replaced, by a number or by another size."""

    def replace(atom: Atom) -> Int:
        if isinstance(atom, Symbol):
            return replacement(atom)
        assert isinstance(atom, FloorDiv | Mod)
        parts = (replace_symbols(own, replacement) for own in (atom.numerator, atom.denominator))
        return divide(*parts)[isinstance(atom, Mod)]

    return sum(factor * product(map(replace, monomial)) for monomial, factor in terms(size))


@remembered
def divide(value: Int, size: Int) -> tuple[Int, Int]:
    """`divmod(value, size)` for a positive size, with as little division left as possible."""
    if isinstance(value, int) and isinstance(size, int):
        return divmod(value, size)
    if not varies(value):
        return _divide_size(value, size)
    whole, rest, reduced = _reduce(value, size)
    if reduced:
        return whole, rest
    more, rest = _divide_digits(rest, size) or _divide_nested(rest, size)
    return whole + more, rest


def leading_digits(value: Int) -> Int:
    """`value // stride`, for the largest of its own strides that needs no division."""
    for stride in _strides(value):
        whole, _, reduced = _reduce(value, stride)
        if reduced:
            return whole
    return value


def _atom_bounds(atom: Atom) -> tuple[Int, Int]:
    if isinstance(atom, FloorDiv):
        low, high = bounds(atom.numerator)
        return floordiv(low, atom.denominator), floordiv(high, atom.denominator)
    if isinstance(atom, Mod):
        return 0, atom.denominator - 1
    assert isinstance(atom, Var | Lookup)
    return 0, atom.size - 1


def _long_division(value: Int, size: Int) -> tuple[Int, Int]:
    """Take whole multiples of `size` out of each term, rounding toward zero."""
    lead, scale = terms(size)[0]
    whole: Int = 0
    while True:
        taken = []
        for monomial, factor in terms(value):
            left = Counter(monomial)
            left.subtract(lead)
            if abs(factor) >= abs(scale) and min(left.values(), default=0) >= 0:
                times = abs(factor) // abs(scale)
                taken.append((tuple(left.elements()), times if factor * scale > 0 else -times))
        if not taken:
            return whole, value
        step = from_terms(taken)
        whole, value = whole + step, value - step * size


@remembered
def _divide_size(value: Int, size: Int) -> tuple[Int, Int]:
    whole, rest = _long_division(value, size)
    turns = hint(rest) // hint(size)
    left = rest - turns * size
    if never_negative(left) and never_negative(size - 1 - left):
        return whole + turns, left
    return whole + FloorDiv(rest, size).expr, Mod(rest, size).expr


def _reduce(value: Int, size: Int) -> tuple[Int, Int, bool]:
    """`whole`, a `rest` that is never negative, and whether that rest stays below `size`."""
    offset = linear(value)[1]
    whole, rest = _long_division(value - offset, size)
    # A symbolic offset is divided by the host. Guarding on its quotient would tie the
    # result to one position of a loop such as `for t in range(n): y[t]`.
    more, offset = (0, offset) if isinstance(offset, int) else _divide_size(offset, size)
    low, high = bounds(rest + offset)
    turns = hint(low) // hint(size)
    if turns < -1 and isinstance(low, Expr):
        shift = floordiv(low, size)
    else:
        shift = turns
        at_most(turns * size, low)
    rest += offset - shift * size
    return whole + more + shift, rest, at_most(high - shift * size, size - 1)


def _strides(value: Int) -> list[Int]:
    strides = (s if hint(s) > 0 else -s for s in linear(value)[0].values())
    usable = [s for s in dict.fromkeys(strides) if s != 1 and never_negative(s - 1)]
    return sorted(usable, key=hint, reverse=True)


def _divide_digits(value: Int, size: Int) -> tuple[Int, Int] | None:
    """`(k*a + b) // (k*n)` is `a // n` when `0 <= b < k`."""
    for stride in _strides(value):
        count, left = _long_division(size, stride)
        if left == 0 and never_negative(count - 1):
            high, low, reduced = _reduce(value, stride)
            if reduced:
                whole, rest = divide(high, count)
                return whole, rest * stride + low
    return None


def _divide_nested(value: Int, size: Int) -> tuple[Int, Int]:
    match terms(value):
        case (((FloorDiv(inner, first),), 1),):
            return floordiv(inner, first * size), Mod(value, size).expr
        case (((Mod(inner, period),), 1),):
            count, left = _long_division(period, size)
            if left == 0:
                whole, rest = divide(inner, size)
                return mod(whole, count), rest
    return FloorDiv(value, size).expr, Mod(value, size).expr
