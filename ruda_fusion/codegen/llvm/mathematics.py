"""fp32 functions without branches or calls, so that loops over them become vector code.

Each is within a few ulp. Other functions, and fp64, call the C library for each element.
"""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from ruda_fusion.ir.dtypes import FLOAT32, FLOAT64, INT32
from ruda_fusion.ir.node import Node, apply, const, where

_LN2_HIGH = FLOAT32.convert(math.log(2))
_LN2_LOW = math.log(2) - _LN2_HIGH
# Added to a small number, it leaves the nearest whole one in the low bits.
_ROUNDER = 1.5 * 2**23


def _polynomial(x: Node, coefficients: Sequence[float]) -> Node:
    """Lowest order first."""
    result = const(coefficients[-1], FLOAT32)
    for coefficient in reversed(coefficients[:-1]):
        result = apply("fma", result, x, coefficient)
    return result


def _clamped(x: Node, low: float, high: float) -> Node:
    """NaN stays."""
    x = where(x < low, low, x)
    return where(x > high, high, x)


def _power_of_two(exponent: Node) -> Node:
    return apply("shl", exponent + 127, 23).bitcast(FLOAT32)


def _reduced(x: Node) -> tuple[Node, Node]:
    """`n` and `m`, where `exp(x)` is `2**n * (1 + m)`."""
    shifted = apply("fma", x, 1 / math.log(2), _ROUNDER)
    whole = shifted - _ROUNDER
    rest = apply("fma", whole, -_LN2_LOW, apply("fma", whole, -_LN2_HIGH, x))
    series = _polynomial(rest, [1 / math.factorial(order) for order in range(2, 8)])
    return shifted.bitcast(INT32) - 0x4B400000, apply("fma", rest * rest, series, rest)


def exp(x: Node) -> Node:
    # Masked scores are common, and arithmetic that underflows is slow.
    vanishes = x < -104
    exponent, excess = _reduced(where(vanishes, 0, where(x > 89, 89, x)))
    # In two steps, which reach subnormal results and infinity.
    half = apply("shr", exponent, 1)
    return where(vanishes, 0, (1 + excess) * _power_of_two(half) * _power_of_two(exponent - half))


def _expm1_of_small(x: Node) -> Node:
    exponent, excess = _reduced(x)
    scale = _power_of_two(exponent)
    return apply("fma", excess, scale, scale - 1)


def expm1(x: Node) -> Node:
    return where(x > 20, exp(x), apply("copysign", _expm1_of_small(_clamped(x, -20, 20)), x))


def tanh(x: Node) -> Node:
    size = abs(x)
    excess = _expm1_of_small(where(size > 10, 10, size) * 2)
    return apply("copysign", excess / (excess + 2), x)


def _logarithm(x: Node, finish: Callable[[Node, Node], Node]) -> Node:
    """`finish` takes the exponent of two, and the natural logarithm of the rest."""
    subnormal = x < 2.0**-126
    bits = where(subnormal, x * 2.0**24, x).bitcast(INT32)
    # This leaves a mantissa between the roots of a half and of two.
    exponent = apply("shr", bits - 0x3F3504F3, 23)
    excess = (bits - apply("shl", exponent, 23)).bitcast(FLOAT32) - 1
    ratio = excess / (excess + 2)
    square = ratio * ratio
    tail = square * _polynomial(square, [2 / odd for odd in (3, 5, 7, 9)])
    mantissa = apply("fma", ratio, tail - excess, excess)
    result = finish(where(subnormal, exponent - 24, exponent).to(FLOAT32), mantissa)
    result = where(x > 0, where(x.eq(math.inf), x, result), math.nan)
    return where(x.eq(0), -math.inf, result)


def log(x: Node) -> Node:
    return _logarithm(x, lambda n, m: apply("fma", n, _LN2_HIGH, apply("fma", n, _LN2_LOW, m)))


def _to_base(base: int, x: Node) -> Node:
    """In fp64, so that a power of the base gives a whole number."""

    def finish(whole: Node, mantissa: Node) -> Node:
        natural = whole.to(FLOAT64) * math.log(2) + mantissa.to(FLOAT64)
        return (natural * (1 / math.log(base))).to(FLOAT32)

    return _logarithm(x, finish)


def log1p(x: Node) -> Node:
    rounded = 1 + x
    lost = where((rounded > 0) & (rounded < 2**24), (x - (rounded - 1)) / rounded, 0)
    return where(x.eq(0), x, log(rounded) + lost)


def erf(x: Node) -> Node:
    orders = range(10)
    series = [2 / math.sqrt(math.pi) * (-1) ** n / math.factorial(n) / (2 * n + 1) for n in orders]
    size = abs(x)
    exponent, excess = _reduced(_polynomial(where(size > 4, 4, size) - 1, _log_of_erfc()))
    far = 1 - (1 + excess) * _power_of_two(exponent)
    return where(size < 1, x * _polynomial(x * x, series), apply("copysign", far, x))


@functools.cache
def _log_of_erfc() -> list[float]:
    """From 1 to 4, as a polynomial in the distance from 1."""
    points = np.linspace(0, 3, 200)
    values = np.array([math.erfc(1 + point) for point in points])
    fitted = np.polynomial.polynomial.polyfit(points, np.log(values), 6, w=values + 1e-5)
    return [FLOAT32.convert(float(coefficient)) for coefficient in fitted]


FUNCTIONS: dict[str, Callable[[Node], Node]] = {
    **{function.__name__: function for function in (exp, expm1, tanh, log, log1p, erf)},
    **{f"log{base}": functools.partial(_to_base, base) for base in (2, 10)},
    "quick_exp": exp,
    "quick_log": log,
    "quick_tanh": tanh,
}
