"""The normal distribution for 16-bit `gelu`, in about half the instructions of `erf`.

Each function is the exponential of a polynomial in |x|, which is a minimax fit to its logarithm.
The relative error is about 2**-19 near zero. In the tail it grows more slowly than the error of a
formula with `1 + erf` in fp32. Beyond the fitted range each polynomial only falls, so no argument
needs to be clamped.
"""

import functools
from collections.abc import Sequence

from ruda_fusion.ir.node import Node, apply, const, where

# The logarithm of cdf(-t), fitted up to 5.6, where `1 + erf` has reached zero. Highest power first.
_TAIL = (
    *(-3.4897965e-07, 5.6591857e-06, -1.2499239e-05, -0.00041914516, 0.005392069),
    *(-0.036797132, -0.3181338, -0.7979105, -0.6931465),
)
# The root of cdf(-t) - t * pdf(t). Factoring out (_ROOT - t) avoids cancellation near it.
_ROOT = 0.7517915246935645
# The logarithm of the other factor, fitted up to 14, where fp32 underflows.
_SLOPE = (
    *(-5.540531e-11, 4.3507367e-09, -1.4989368e-07, 2.9935966e-06, -3.8685565e-05, 0.0003434799),
    *(-0.0021858385, 0.010357198, -0.03795994, -0.3887247, -0.26557678, -0.40785238),
)


def _exponential(coefficients: Sequence[float], t: Node) -> Node:
    """`exp(polynomial(t))`, by Horner's rule."""
    terms = (const(coefficient, t.dtype) for coefficient in coefficients)
    return apply("quick_exp", functools.reduce(lambda p, c: apply("fma", p, t, c), terms))


def _mirrored(x: Node, left: Node) -> Node:
    """`f(x)` for a function with `f(x) = 1 - f(-x)`, given `left = f(-|x|)`."""
    return where(x > 0, 1 - left, left)


def quick_cdf(x: Node) -> Node:
    """The cumulative distribution function of the standard normal distribution."""
    return _mirrored(x, _exponential(_TAIL, abs(x)))


def quick_gelu_slope(x: Node) -> Node:
    """The derivative of `gelu`, which is cdf(x) + x * pdf(x).

    Like that sum, the result is +0 far to the left, and NaN at infinity.
    """
    return _mirrored(x, apply("fma", _ROOT - abs(x), _exponential(_SLOPE, abs(x)), 0))
