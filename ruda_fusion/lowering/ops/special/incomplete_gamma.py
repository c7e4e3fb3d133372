"""The regularised incomplete gamma functions P and Q, whose sum is 1.

Eager iterates until its sums converge. A kernel has no such loop, so each region of the arguments
gets the terms that its worst point needs in fp32. In fp64 that would be four times as many, and
slower than eager. Each method gives the smaller of the two functions, which keeps its digits.
"""

import functools
import math

from torch import Tensor

from ruda_fusion.ir.dtypes import FLOAT64
from ruda_fusion.ir.node import Node, apply, const, where
from ruda_fusion.lowering.array import Array, require
from ruda_fusion.lowering.call import LoweringCall
from ruda_fusion.lowering.ops.functions import exp, log, log1p
from ruda_fusion.lowering.ops.special.gamma import lgamma
from ruda_fusion.lowering.ops.special.normal import erfcx
from ruda_fusion.lowering.ops.special.series import Series
from ruda_fusion.lowering.table import lowers

# From this `a` on, three terms of Temme's expansion are enough.
_LARGE = 16
_SERIES_TERMS, _FRACTION_TERMS, _SMALL_TERMS = 28, 20, 13
# Outside this range of `log(x / a)`, the smaller function underflows at every large `a`.
_LOW, _HIGH = -7.6, 2.5


def _eta(t: Tensor) -> Tensor:
    return t.sign() * (2 * (t.expm1() - t)).sqrt()


def _second_coefficient(t: Tensor) -> Tensor:
    m = 1 / t.expm1()
    return _eta(t) ** -3 - m**3 - m**2 - m / 12


_ETA_OVER_T = Series(lambda t: _eta(t) / t, _LOW, _HIGH)
_FIRST = Series(lambda t: 1 / t.expm1() - 1 / _eta(t), _LOW, _HIGH)
# It needs few digits, and beside 8 it gets few terms.
_SECOND = Series(lambda t: 8 + _second_coefficient(t), _LOW, _HIGH)
# `lgamma(1 + a) / a` up to 1, less 1. The sum `1 + a` would lose the digits of a small `a`.
_LGAMMA_SLOPE = Series(lambda a: (1 + a).lgamma() / a - 1, 0, 1)


def _uniform(a: Node, x: Node) -> Node:
    """Temme's expansion for a large `a`: P if `x < a`, and else Q."""
    t = where(x < a * 0.5, log(x / a), log1p((x - a) / a))
    t = apply("max", apply("min", t, _HIGH), _LOW)
    root = abs(t * _ETA_OVER_T(t)) * apply("sqrt", a * 0.5)
    terms = _FIRST(t) + (_SECOND(t) - 8 + 25 / 6048 / a) / a
    correction = terms / apply("sqrt", a * (2 * math.pi))
    return exp(-root * root) * (erfcx(root) * 0.5 + where(x < a, -correction, correction))


def _power_series(a: Node, x: Node) -> Node:
    """P over the common factor, for `x < a + 1`."""
    total = const(1, a.dtype)
    for k in range(_SERIES_TERMS, 0, -1):
        total = apply("fma", apply("quick_div", x, a + k), total, 1)
    return total


def _continued_fraction(a: Node, x: Node) -> Node:
    """Q over the common factor and `a`, for a larger `x`. It is Legendre's."""
    tail = const(0, a.dtype)
    for k in range(_FRACTION_TERMS, 0, -1):
        tail = apply("quick_div", (a - k) * k, x - a + (2 * k + 1) + tail)
    return 1 / (x - a + 1 + tail)


def _near_zero(a: Node, x: Node) -> Node:
    """Q for `a < 1` and `x < 2`, where P may be close to 1."""
    total = const(0, a.dtype)
    for k in range(_SMALL_TERMS, 0, -1):
        total = (total + 1 / (a + k)) * x * (-1 / k)
    exponent = a * (log(x) - _LGAMMA_SLOPE(a) - 1)
    return -apply("expm1", exponent) - exp(exponent) * a * total


def _incomplete(is_upper: bool, a: Node, x: Node) -> Node:
    factor, is_series = exp(a * log(x) - x - lgamma(a + 1)), x < a + 1
    small = factor * where(is_series, _power_series(a, x), a * _continued_fraction(a, x))
    is_lower = where(a < _LARGE, is_series, x < a)
    small = where(a < _LARGE, small, _uniform(a, x))
    if is_upper:
        value = where((a < 1) & is_series, _near_zero(a, x), where(is_lower, 1 - small, small))
    else:
        value = where(is_lower, small, 1 - small)

    def limit(lower: int) -> Node:
        return const(1 - lower if is_upper else lower, a.dtype)

    value = where(x.eq(math.inf), limit(1), value)
    value = where(a.eq(math.inf), where(x.eq(math.inf), math.nan, limit(0)), value)
    value = where(a.eq(0), where(x > 0, limit(1), math.nan), where(x.eq(0), limit(0), value))
    return where((a < 0) | (x < 0), math.nan, value)


def _rule(is_upper: bool, call: LoweringCall, a: Array, x: Array) -> Array:
    require(call.floating(a, x) is not FLOAT64, "its sums are too long in fp64")
    return call.map(functools.partial(_incomplete, is_upper), call.floating(a, x), a, x)


lowers("igamma", elementwise=True)(functools.partial(_rule, False))
lowers("igammac", elementwise=True)(functools.partial(_rule, True))
