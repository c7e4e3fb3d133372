"""Hurwitz's zeta function, the sum of `(q + k) ** -x` over all k >= 0."""

import functools
import math
import operator

from ruda_fusion.ir.dtypes import FLOAT32, FLOAT64
from ruda_fusion.ir.node import Node, apply, where
from ruda_fusion.lowering.array import Array, Scalar
from ruda_fusion.lowering.call import LoweringCall
from ruda_fusion.lowering.table import lowers

# The Bernoulli numbers of even index, from the second on.
_BERNOULLI = 1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510
# For each type: the terms that are added one by one, and the corrections to the rest's integral.
_TERMS = {FLOAT32: (4, 6), FLOAT64: (9, 8)}


def _summed(x: Node, q: Node, direct: int, corrections: int) -> Node:
    """The function at a positive `q`, by the formula of Euler and Maclaurin."""
    *firsts, last = (apply("pow", q + k, -x) for k in range(direct + 1))
    end = q + direct
    rest, derivative, step = last * end / (x - 1) + last * 0.5, last * x / end, 1 / (end * end)
    for k, number in enumerate(_BERNOULLI[:corrections], start=1):
        rest += derivative * (number / math.factorial(2 * k))
        derivative *= (x + (2 * k - 1)) * (x + 2 * k) * step
    return functools.reduce(operator.add, reversed(firsts), where(last.eq(0), 0, rest))


def hurwitz(call: LoweringCall, x: Node, q: Node) -> Node:
    """For a negative `q`, the terms on both sides of zero, less those before `q`."""
    dtype = x.dtype
    summed = functools.partial(_summed, direct=_TERMS[dtype][0], corrections=_TERMS[dtype][1])
    if call.features.accumulates_in_float64:
        x, q = x.to(FLOAT64), q.to(FLOAT64)
    outer = summed(x, where(q > 0, q, 1 - q))
    above, below = summed(x, q - apply("floor", q)), summed(x, apply("ceil", q) - q)
    is_even = apply("floor", x * 0.5).eq(x * 0.5)
    reflected = where(is_even, above + below - outer, above - below + outer)
    reflected = where(apply("floor", x).eq(x), reflected, math.nan)
    value = where(q <= 0, where(apply("floor", q).eq(q), math.inf, reflected), outer)
    # Eager's series ends in zero times infinity there.
    value = where(q.eq(math.inf) | (x.eq(math.inf) & (q > 1)), math.nan, value)
    return where(x.eq(1), math.inf, where(x < 1, math.nan, value)).to(dtype)


@lowers("special_zeta", elementwise=True)
def zeta(call: LoweringCall, x: Array | Scalar, q: Array | Scalar) -> Array:
    return call.map(functools.partial(hurwitz, call), call.floating(x, q), x, q)
