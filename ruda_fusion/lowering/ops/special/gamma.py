"""The logarithm of the gamma function, and its derivatives.

Each is computed for positive arguments, and reflected for the others.
"""

import functools
import math
import operator

import numpy as np
from torch import Tensor, special

from ruda_fusion.ir.dtypes import FLOAT64
from ruda_fusion.ir.node import Node, apply, const, where
from ruda_fusion.lowering.array import Array, require
from ruda_fusion.lowering.call import LoweringCall
from ruda_fusion.lowering.ops.functions import log
from ruda_fusion.lowering.ops.special.series import Series
from ruda_fusion.lowering.ops.special.zeta import hurwitz
from ruda_fusion.lowering.table import lowers, pointwise

# From here on, these terms of Stirling's series are enough for fp64. The highest power is first.
_STIRLING_START = 12
_STIRLING = -691 / 360360, 1 / 1188, -1 / 1680, 1 / 1260, -1 / 360, 1 / 12
# `mvlgamma` computes one `lgamma` for each dimension, up to this many.
MAX_DIMENSIONS = 3
# Up to this order `polygamma` has a short formula. Its powers magnify the rounding of their bases.
MAX_SHORT_ORDER = 4
# The factorial of a higher order overflows fp32, and fp64.
MAX_ORDER, MAX_FP64_ORDER = 34, 170


def _without_roots(t: Tensor) -> Tensor:
    y = 1 / t - 3.5
    return y.lgamma() / ((y - 1) * (y - 2))


# `lgamma(y) / ((y - 1) * (y - 2))` from 1 to Stirling's series, by `t = 1 / (y + 3.5)`.
_LGAMMA = Series(_without_roots, 1 / (_STIRLING_START + 3.5), 1 / 4.5)
# `1 + digamma(y) - log(y)` for y >= 2, by `t = 1 / y`.
_DIGAMMA = Series(lambda t: 1 + (1 / t).digamma() + t.log(), 0, 1 / 2)


def _fraction(x: Node) -> Node:
    """The signed distance from the nearest integer, which is exact."""
    return x - apply("rint", x)


@pointwise("lgamma", floating=True)
def lgamma(x: Node) -> Node:
    z = abs(x)
    is_shifted = z < 1
    roots = (z - 1) * where(is_shifted, z, z - 2)
    near = roots * _LGAMMA(1 / (z + where(is_shifted, 4.5, const(3.5, z.dtype))))
    near = where(is_shifted, near - log(z), near + 0)
    t, terms = 1 / z, (const(term, z.dtype) for term in _STIRLING)
    rest = t * functools.reduce(lambda total, term: apply("fma", total, t * t, term), terms)
    far = (z - 0.5) * (log(z) - 1) + (rest + (math.log(2 * math.pi) - 1) / 2)
    positive = where(z < _STIRLING_START, near, far)
    sine = abs(apply("sin", _fraction(x) * math.pi))
    reflected = -log(sine * (1 / math.pi)) - (log(z) + positive)
    return where(x < 0, where(apply("rint", x).eq(x), math.inf, reflected), positive)


@lowers("mvlgamma", elementwise=True)
def mvlgamma(call: LoweringCall, x: Array, p: int) -> Array:
    require(p <= MAX_DIMENSIONS, "many dimensions")
    require(not x.dtype.is_half, "eager rounds each step in its own way")

    def formula(a: Node) -> Node:
        terms = (lgamma(a - at / 2) for at in reversed(range(p)))
        return functools.reduce(operator.add, terms) + p * (p - 1) * math.log(math.pi) / 4

    return call.map(formula, call.floating(x), x)


@pointwise("digamma", floating=True)
def digamma(x: Node) -> Node:
    z = where(x < 0, 1 - x, x)
    positive = log(z + 2) + (_DIGAMMA(1 / (z + 2)) - 1) - 1 / (z + 1) - 1 / z
    # Eager's fraction is the one toward zero. Near 1 that loses digits, which only fp64 can spare.
    fraction = x - apply("trunc", x) if x.dtype is FLOAT64 else _fraction(x)
    reflected = positive - math.pi / apply("tan", fraction * math.pi)
    return where(x < 0, where(fraction.eq(0), math.nan, reflected), positive)


@functools.cache
def _zeta_tail(order: int) -> Series:
    """`y ** order * zeta(order + 1, y)` for y >= 2, by `t = 1 / y`."""
    return Series(lambda t: special.zeta(order + 1, 1 / t) / t**order, 0, 1 / 2)


def _zeta(order: int, z: Node) -> Node:
    """The sum of `(z + k) ** -(order + 1)` over all k >= 0, for a positive `z`."""

    def power(base: Node, exponent: int) -> Node:
        return functools.reduce(operator.mul, [base] * exponent)

    t = 1 / (z + 2)
    tail = power(t, order) * _zeta_tail(order)(t)
    return tail + 1 / power(z + 1, order + 1) + 1 / power(z, order + 1)


def trigamma(x: Node) -> Node:
    positive = _zeta(1, where(x < 0.5, 1 - x, x))
    # As in eager, the angle is rounded, so that a negative integer gives a large finite number.
    sine = apply("sin", x * math.pi)
    return where(x < 0.5, math.pi**2 / (sine * sine) - positive, positive)


def _two_sided_zeta(order: int, x: Node) -> Node:
    """The same sum over all integers k. It is a derivative of `pi * cot(pi * x)`."""
    polynomial = np.polynomial.Polynomial([0, math.pi])
    for at in range(1, order + 1):
        polynomial = polynomial.deriv() * np.polynomial.Polynomial([1, 0, 1]) * (math.pi / at)
    # The cosine is a sine too, so that it keeps its digits near its root.
    fraction = _fraction(x)
    cotangent = apply("sin", (0.5 - abs(fraction)) * math.pi) / apply("sin", fraction * math.pi)
    # Only every other power of the cotangent is there.
    terms = (const(float(term), x.dtype) for term in polynomial.coef[::-2])
    even = functools.reduce(lambda total, term: total * (cotangent * cotangent) + term, terms)
    return even if order % 2 else even * cotangent


def _high_polygamma(order: int, x: Node) -> Node:
    sign = 1 if order % 2 else -1
    positive = _zeta(order, where(x <= 0, 1 - x, x))
    reflected = where(apply("rint", x).eq(x), math.inf, _two_sided_zeta(order, x) - sign * positive)
    # Eager's series ends in zero times infinity there.
    positive = where(x.eq(math.inf), math.nan, positive)
    return where(x <= 0, reflected, positive) * float(sign * math.factorial(order))


@lowers("polygamma", elementwise=True)
def polygamma(call: LoweringCall, first: Array | int, second: Array | int) -> Array:
    # The order is the first argument, but the second in place.
    x, order = (first, second) if isinstance(first, Array) else (second, first)
    assert isinstance(x, Array) and isinstance(order, int)
    require(order <= (MAX_FP64_ORDER if x.dtype == FLOAT64 else MAX_ORDER), "a high order")

    def formula(a: Node) -> Node:
        if order > MAX_SHORT_ORDER:
            factor = float((-1) ** (order + 1) * math.factorial(order))
            return hurwitz(call, const(order + 1, a.dtype), a) * factor
        return (digamma, trigamma)[order](a) if order < 2 else _high_polygamma(order, a)

    return call.map(formula, call.floating(x), x)
