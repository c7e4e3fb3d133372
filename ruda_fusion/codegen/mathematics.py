"""fp32 math functions, written as IR without branches or calls so that loops over them vectorize.

Each is accurate to a few ulp. The LLVM and WGSL backends share them.
"""

import functools
import math
from collections.abc import Callable, Sequence

from ruda_fusion.ir.dtypes import FLOAT32, FLOAT64, INT32
from ruda_fusion.ir.node import Node, apply, const, where

# log(2) as the sum of two floats, for Cody-Waite range reduction. The first has only 16 bits, so
# its product with an exponent is exact even where `fma` is not fused.
_LN2_HIGH = 45426 / 2**16
_LN2_LOW = math.log(2) - _LN2_HIGH
# Adding this to a small float leaves the nearest integer in the low bits of the sum.
_ROUNDER = 1.5 * 2**23
# The bias of an fp32 exponent.
_BIAS = 127
# A minimax polynomial for (expm1(x) - x) / x**2, where abs(x) <= log(2) / 2.
_EXPM1 = 0.49999997, 0.16666546, 0.041667435, 0.008366272, 0.0013870696
# A minimax polynomial for log(erfc(x)) / x up to 4, fitted for the least relative error in erf.
_LOG_OF_ERFC = (
    *(-1.1283792, -0.63661516, -0.10282924, 0.019379932),
    *(-0.00030922046, -0.0011614541, 0.00034351385, -3.4819637e-05),
)


def polynomial(x: Node, coefficients: Sequence[float]) -> Node:
    """Evaluate a polynomial by Horner's rule. The coefficients come lowest order first."""
    result = const(coefficients[-1], FLOAT32)
    for coefficient in reversed(coefficients[:-1]):
        result = apply("fma", result, x, coefficient)
    return result


def clamped(x: Node, low: float, high: float) -> Node:
    """Clamp to a range. NaN stays NaN."""
    x = where(x < low, low, x)
    return where(x > high, high, x)


def power_of_two(biased_exponent: Node) -> Node:
    """Return the float with this exponent field. Only the argument's low bits count."""
    return apply("shl", biased_exponent, 23).bitcast(FLOAT32)


def _reduce_range(x: Node, bias: int) -> tuple[Node, Node]:
    """Split exp(x) into 2**n * exp(r). Return an int32 with `n + bias` in its low bits, and r."""
    shifted = apply("fma", x, 1 / math.log(2), _ROUNDER + bias)
    whole = shifted - (_ROUNDER + bias)
    rest = apply("fma", whole, -_LN2_LOW, apply("fma", whole, -_LN2_HIGH, x))
    return shifted.bitcast(INT32), rest


def exp(x: Node) -> Node:
    """Return exp(x). Scaling by 2**n in two steps reaches subnormal results and infinity.

    At the lower clamp the first step multiplies by zero. That avoids an underflow, which is slow,
    for masked attention scores, which are common.
    """
    exponent, rest = _reduce_range(clamped(x, -253 * math.log(2), 89), 2 * _BIAS)
    half = apply("shr", exponent, 1)
    return polynomial(rest, (1, 1, *_EXPM1)) * power_of_two(half) * power_of_two(exponent - half)


def _expm1_of_small(x: Node) -> Node:
    exponent, rest = _reduce_range(x, _BIAS)
    excess = apply("fma", rest * rest, polynomial(rest, _EXPM1), rest)
    scale = power_of_two(exponent)
    return apply("fma", excess, scale, scale - 1)


def expm1(x: Node) -> Node:
    return where(x > 20, exp(x), apply("copysign", _expm1_of_small(clamped(x, -20, 20)), x))


def tanh(x: Node) -> Node:
    size = abs(x)
    excess = _expm1_of_small(where(size > 10, 10, size) * 2)
    return apply("copysign", excess / (excess + 2), x)


def logarithm(x: Node, finish: Callable[[Node, Node], Node]) -> Node:
    """Split x into 2**n * m, and return `finish(n, log(m))` with the special cases handled."""
    subnormal = x < 2.0**-126
    bits = where(subnormal, x * 2.0**24, x).bitcast(INT32)
    # The constant is sqrt(0.5), which puts m between sqrt(0.5) and sqrt(2).
    exponent = apply("shr", bits - 0x3F3504F3, 23)
    excess = (bits - apply("shl", exponent, 23)).bitcast(FLOAT32) - 1
    ratio = excess / (excess + 2)
    square = ratio * ratio
    tail = square * polynomial(square, [2 / odd for odd in (3, 5, 7, 9)])
    mantissa = apply("fma", ratio, tail - excess, excess)
    result = finish(where(subnormal, exponent - 24, exponent).to(FLOAT32), mantissa)
    result = where(x > 0, where(x.eq(math.inf), x, result), math.nan)
    return where(x.eq(0), -math.inf, result)


def log(x: Node) -> Node:
    return logarithm(x, lambda n, m: apply("fma", n, _LN2_HIGH, apply("fma", n, _LN2_LOW, m)))


def _log_to_base(base: int, x: Node) -> Node:
    """Return a logarithm, scaled in fp64 so that a power of the base gives a whole number."""

    def finish(whole: Node, mantissa: Node) -> Node:
        natural = whole.to(FLOAT64) * math.log(2) + mantissa.to(FLOAT64)
        return (natural * (1 / math.log(base))).to(FLOAT32)

    return logarithm(x, finish)


def log1p(x: Node) -> Node:
    rounded = 1 + x
    lost = where((rounded > 0) & (rounded < 2**24), (x - (rounded - 1)) / rounded, 0)
    return where(x.eq(0), x, log(rounded) + lost)


def erf(x: Node) -> Node:
    size = abs(x)
    size = where(size > 4, 4, size)
    return apply("copysign", _expm1_of_small(size * polynomial(size, _LOG_OF_ERFC)), x)


FUNCTIONS: dict[str, Callable[[Node], Node]] = {
    **{function.__name__: function for function in (exp, expm1, tanh, log, log1p, erf)},
    **{f"log{base}": functools.partial(_log_to_base, base) for base in (2, 10)},
    "quick_exp": exp,
    "quick_log": log,
    "quick_tanh": tanh,
}
