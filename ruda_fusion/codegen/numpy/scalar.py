"""The primitives that numpy lacks or computes slowly. Generated kernels import this module."""

import functools
import math
from typing import Any

import numpy as np

# The table for erf has this many points between two integers.
_ERF_STEPS_PER_UNIT = 256
# From this argument on, erf rounds to 1.
_ERF_TABLE_END = 6


def number(value: float, dtype: Any) -> Any:
    """Convert a scalar argument to a numpy type. A float that is too large becomes infinity."""
    with np.errstate(over="ignore"):
        return dtype(value)


def from_bfloat16(bits: Any) -> Any:
    return np.left_shift(bits, np.uint32(16), dtype=np.uint32).view(np.float32)


def to_bfloat16(x: Any) -> Any:
    """Return the bfloat16 bits of float32 values, rounded to nearest with ties to even."""
    bits = x.view(np.uint32)
    rounded = bits >> np.uint32(16)
    rounded &= np.uint32(1)
    rounded += bits
    rounded += np.uint32(0x7FFF)
    rounded >>= np.uint32(16)
    missing = np.isnan(x)
    result = rounded.astype(np.uint16)
    return where(missing, np.uint16(0x7FC0), result) if missing.any() else result


def where(condition: Any, yes: Any, no: Any) -> Any:
    """Select with bit operations. `np.where` branches on each element, and is 3 times as slow."""
    bits = np.dtype(f"u{yes.itemsize}")
    a, b = yes.view(bits), no.view(bits)
    return ((a ^ b) * condition ^ b).view(yes.dtype)


def fma(a: Any, b: Any, c: Any) -> Any:
    """Return `a * b + c`, computed in float64, where the product of two float32s is exact."""
    return (np.multiply(a, b, dtype=np.float64) + c).astype(c.dtype, copy=False)


def quot(a: Any, b: Any) -> Any:
    """Return the integer quotient, rounded toward zero."""
    return (a - np.fmod(a, b)) // b


def rsqrt(x: Any) -> Any:
    return np.reciprocal(np.sqrt(x))


def erf(x: Any) -> Any:
    """Return erf, from a Taylor series around the nearest point of a table."""
    magnitude = np.minimum(np.abs(x), x.dtype.type(_ERF_TABLE_END))
    scaled = magnitude * x.dtype.type(_ERF_STEPS_PER_UNIT)
    nearest = np.rint(scaled)
    rows, offset = nearest.astype(np.intp), scaled - nearest
    highest, *lower = _erf_series(x.dtype)
    result = highest.take(rows, mode="clip")
    for coefficients in lower:
        result = result * offset + coefficients.take(rows, mode="clip")
    return np.copysign(result, x)


@functools.cache
def _erf_series(dtype: Any) -> list[Any]:
    """Return the Taylor coefficients at each point of the table, highest order first.

    The derivatives of erf are Hermite polynomials times a Gaussian.
    """
    points = np.arange(_ERF_TABLE_END * _ERF_STEPS_PER_UNIT + 1) / _ERF_STEPS_PER_UNIT
    gaussian = 2 / math.sqrt(math.pi) * np.exp(-(points**2))
    series = [np.array([math.erf(point) for point in points])]
    for order in range(1, 4 if dtype.itemsize == 4 else 7):
        hermite = np.polynomial.hermite.hermval(-points, [0] * (order - 1) + [1])
        series.append(hermite * gaussian / math.factorial(order) / _ERF_STEPS_PER_UNIT**order)
    return [coefficients.astype(dtype) for coefficients in reversed(series)]
