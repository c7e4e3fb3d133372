"""fp32 functions without branches or calls, so that loops over them become vector code.

Each is within a few ulp. Other functions, and fp64, are calls: see `library`.
"""

import functools
import math
from collections.abc import Callable, Sequence

from ruda_fusion.ir.dtypes import FLOAT32, FLOAT64, INT32
from ruda_fusion.ir.node import Node, apply, const, where

_LN2_HIGH = FLOAT32.convert(math.log(2))
_LN2_LOW = math.log(2) - _LN2_HIGH
# Added to a small number, it leaves the nearest whole one in the low bits.
_ROUNDER = 1.5 * 2**23
_BIAS = 127
# Minimax fits. This is (expm1(x) - x) / x**2, as far from zero as half of log(2).
_EXPM1 = 0.49999997, 0.16666546, 0.041667435, 0.008366272, 0.0013870696
# And this log(erfc(x)) / x up to 4, for the least relative error in erf.
_LOG_OF_ERFC = (
    *(-1.1283792, -0.63661516, -0.10282924, 0.019379932),
    *(-0.00030922046, -0.0011614541, 0.00034351385, -3.4819637e-05),
)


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


def _power_of_two(biased_exponent: Node) -> Node:
    """Only the low bits count."""
    return apply("shl", biased_exponent, 23).bitcast(FLOAT32)


def _reduced(x: Node, bias: int) -> tuple[Node, Node]:
    """`n + bias` in the low bits of an integer, and `r`, where `exp(x)` is `2**n * exp(r)`."""
    shifted = apply("fma", x, 1 / math.log(2), _ROUNDER + bias)
    whole = shifted - (_ROUNDER + bias)
    rest = apply("fma", whole, -_LN2_LOW, apply("fma", whole, -_LN2_HIGH, x))
    return shifted.bitcast(INT32), rest


def exp(x: Node) -> Node:
    """Scales in two steps, which reach subnormal results and infinity.

    At the lower bound the first is by zero: masked scores are common, and underflow is slow.
    """
    exponent, rest = _reduced(_clamped(x, -253 * math.log(2), 89), 2 * _BIAS)
    half = apply("shr", exponent, 1)
    return _polynomial(rest, (1, 1, *_EXPM1)) * _power_of_two(half) * _power_of_two(exponent - half)


def _expm1_of_small(x: Node) -> Node:
    exponent, rest = _reduced(x, _BIAS)
    excess = apply("fma", rest * rest, _polynomial(rest, _EXPM1), rest)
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
    size = abs(x)
    size = where(size > 4, 4, size)
    return apply("copysign", _expm1_of_small(size * _polynomial(size, _LOG_OF_ERFC)), x)


FUNCTIONS: dict[str, Callable[[Node], Node]] = {
    **{function.__name__: function for function in (exp, expm1, tanh, log, log1p, erf)},
    **{f"log{base}": functools.partial(_to_base, base) for base in (2, 10)},
    "quick_exp": exp,
    "quick_log": log,
    "quick_tanh": tanh,
}
