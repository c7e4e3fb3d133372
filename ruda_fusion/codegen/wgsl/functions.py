"""The functions of fp32, as IR. WebGPU's own promise too few digits, and no infinities.

The exponentials and logarithms are those of the CPU's kernels. None needs `fma` to be fused.
"""

import math
from collections.abc import Callable

from ruda_fusion.codegen import mathematics
from ruda_fusion.codegen.mathematics import clamped, logarithm, polynomial, power_of_two
from ruda_fusion.ir.dtypes import FLOAT32, INT32
from ruda_fusion.ir.node import Node, apply, const, where

_LOG2_E = math.log2(math.e)
# Its first 12 bits.
_LOG2_E_HEAD = 2954 / 2048
# Beyond this, `sqrt(x * x + 1)` equals x.
_HUGE = 2.0**14


def _head(x: Node) -> Node:
    """The first 12 bits of a number. The product of two such heads is exact."""
    return (x.bitcast(INT32) & -4096).bitcast(FLOAT32)


def _times_two_to_the(fraction: Node, whole: Node) -> Node:
    """`2 ** (fraction + whole)`. Scaling in two steps reaches zero and infinity."""
    exponent = clamped(whole, -250, 250).to(INT32) + 254
    half = apply("shr", exponent, 1)
    return apply("exp", fraction * math.log(2)) * power_of_two(half) * power_of_two(exponent - half)


def exp2(x: Node) -> Node:
    x = clamped(x, -200, 200)
    return _times_two_to_the(x - apply("rint", x), apply("rint", x))


def _log2_in_two_parts(x: Node) -> tuple[Node, Node]:
    """The head of `log2(x)`, and the rest to 32 bits in all. `x` is positive and normal."""
    bits = x.bitcast(INT32)
    exponent = apply("shr", bits - 0x3F3504F3, 23)
    m = (bits - apply("shl", exponent, 23)).bitcast(FLOAT32)
    # log(m) is 2 * atanh(s), for s = (m - 1) / (m + 1).
    s, below = (m - 1) / (m + 1), _head(m + 1)
    rest = (((m - 1) - _head(s) * below) - _head(s) * (m - (below - 1))) / (m + 1)
    rest = rest * 2 + s * s * s * polynomial(s * s, [2 / odd for odd in (3, 5, 7, 9, 11)])
    high = _head(s) * (2 * _LOG2_E_HEAD)
    low = _head(s) * (2 * (_LOG2_E - _LOG2_E_HEAD)) + rest * _LOG2_E
    whole = exponent.to(FLOAT32)
    head = _head(whole + high + low)
    return head, (high - (head - whole)) + low


def power(x: Node, y: Node) -> Node:
    """Rounding `y * log2(x)` to 24 bits would cost the result seven of its own."""
    size = abs(x)
    head, rest = _log2_in_two_parts(size)
    high, low = _head(y) * head, (y - _head(y)) * head + y * rest
    whole = apply("rint", high + low)
    rough = y * apply("log2", size)
    precise = _times_two_to_the((high - whole) + low, whole)
    result = where((abs(rough) < 200) & (size >= 2.0**-126), precise, exp2(rough))
    result = where(y.eq(0) | x.eq(1) | (size.eq(1) & ~y.ne(y)), 1, result)
    is_whole = apply("floor", y).eq(y)
    is_odd = is_whole & (apply("floor", y * 0.5) * 2).ne(y)
    is_undefined = (x < 0) & (x > -math.inf) & ~is_whole
    return where(is_undefined, math.nan, where(is_odd, apply("copysign", result, x), result))


def atan2(y: Node, x: Node) -> Node:
    short, long = apply("min", abs(x), abs(y)), apply("max", abs(x), abs(y))
    t = where(short.eq(0), 0, where(short.eq(long), 1, short / long))
    is_steep = t > math.tan(math.pi / 8)
    t = where(is_steep, (t - 1) / (t + 1), t)
    series = t + t * t * t * polynomial(t * t, [(-1) ** n / (2 * n + 1) for n in range(1, 9)])
    angle = where(is_steep, series + math.pi / 4, series)
    angle = where(abs(y) > abs(x), math.pi / 2 - angle, angle)
    return apply("copysign", where(x.bitcast(INT32) < 0, math.pi - angle, angle), y)


def _other_side(x: Node) -> Node:
    return apply("sqrt", (1 - x) * (1 + x))


def _half_exp(x: Node) -> Node:
    """`exp(x) / 2`, which is finite a little longer than `exp(x)`."""
    root = apply("exp", x * 0.5)
    return root * 0.5 * root


def sinh(x: Node) -> Node:
    excess = apply("expm1", abs(x))
    size = where(abs(x) > 20, _half_exp(abs(x)), (excess + excess / (excess + 1)) * 0.5)
    return apply("copysign", size, x)


def cosh(x: Node) -> Node:
    whole = apply("exp", abs(x))
    return where(abs(x) > 20, _half_exp(abs(x)), (whole + 1 / whole) * 0.5)


def asinh(x: Node) -> Node:
    near = apply("log1p", abs(x) + x * x / (1 + apply("sqrt", x * x + 1)))
    return apply("copysign", where(abs(x) > _HUGE, apply("log", abs(x)) + math.log(2), near), x)


def acosh(x: Node) -> Node:
    near = apply("log1p", (x - 1) + apply("sqrt", (x - 1) * (x + 1)))
    return where(x < 1, math.nan, where(x > _HUGE, apply("log", x) + math.log(2), near))


def atanh(x: Node) -> Node:
    return apply("copysign", apply("log1p", 2 * abs(x) / (1 - abs(x))) * 0.5, x)


FUNCTIONS: dict[str, Callable[..., Node]] = mathematics.FUNCTIONS | {
    **{own.__name__: own for own in (exp2, atan2, sinh, cosh, asinh, acosh, atanh)},
    "pow": power,
    "log2": lambda x: logarithm(x, lambda n, m: n + m * _LOG2_E),
    "log10": lambda x: logarithm(x, lambda n, m: n * math.log10(2) + m * math.log10(math.e)),
    "rsqrt": lambda x: 1 / apply("sqrt", x),
    "tan": lambda x: apply("sin", x) / apply("cos", x),
    "atan": lambda x: apply("atan2", x, const(1, FLOAT32)),
    "asin": lambda x: apply("atan2", x, _other_side(x)),
    "acos": lambda x: apply("atan2", _other_side(x), x),
}
