"""Arithmetic and functions on the two parts of a complex number.

Products and quotients are computed as PyTorch computes them, so they overflow where eager's do. The
functions follow C99 for infinities, NaNs and the signs of zeros, which matter at branch cuts.
"""

import math
from typing import NamedTuple

from ruda_fusion.ir.dtypes import FLOAT32, INT32
from ruda_fusion.ir.node import Node, apply, const, where
from ruda_fusion.lowering.ops.logic import isnan


class Parts(NamedTuple):
    """The real and the imaginary part of a number."""

    re: Node
    im: Node

    @property
    def is_infinite(self) -> Node:
        return abs(self.re).eq(math.inf) | abs(self.im).eq(math.inf)

    @property
    def sides(self) -> tuple[Node, Node]:
        """The larger magnitude of a part, and the other's ratio to it. Squares might overflow."""
        long, short = (apply(op, abs(self.re), abs(self.im)) for op in ("max", "min"))
        return long, where(short.eq(0), 0, short / long)


def scaled_magnitude(z: Parts) -> Node:
    """The magnitude in fp32, with both parts first brought near 1 by the same power of two."""
    bits = [abs(part).bitcast(INT32) for part in z]
    long, short = (apply(op, *bits) for op in ("max", "min"))
    # The exponent without its two lowest bits. The two scales made of it are each other's inverse.
    exponent = long & -(2**25)
    down, up = (own.bitcast(FLOAT32) for own in ((253 << 23) - exponent, exponent + (1 << 23)))
    a, b = (own.bitcast(FLOAT32) * down for own in (long, short))
    size = where(short.eq(0), long.bitcast(FLOAT32), apply("sqrt", apply("fma", a, a, b * b)) * up)
    return where(z.is_infinite, math.inf, size)


def multiply(x: Parts, y: Parts) -> Parts:
    return Parts(x.re * y.re - x.im * y.im, x.re * y.im + x.im * y.re)


def divide(x: Parts, y: Parts) -> Parts:
    """Smith's algorithm, which divides by the divisor's larger part first."""
    (a, b), (c, d) = x, y
    is_wide = abs(c) >= abs(d)
    long, short = where(is_wide, c, d), where(is_wide, d, c)
    ratio = short / long
    scale = 1 / apply("fma", short, ratio, long)
    re = apply("fma", where(is_wide, b, a), ratio, where(is_wide, a, b)) * scale
    im = apply("fma", where(is_wide, -a, b), ratio, where(is_wide, b, -a)) * scale
    is_by_zero = c.eq(0) & d.eq(0)
    return Parts(where(is_by_zero, a * math.inf, re), where(is_by_zero, b * math.inf, im))


def exp(z: Parts) -> Parts:
    # The magnitude may overflow where its product with a sine does not, so it comes in two factors.
    is_large = z.re > (80 if z.re.dtype is FLOAT32 else 700)
    first = apply("exp", where(is_large, z.re * 0.5, z.re))
    second = where(is_large, first, 1)
    re, im = (apply(op, z.im) * first * second for op in ("cos", "sin"))
    has_no_angle = ~(abs(z.im) < math.inf)
    re = where(has_no_angle & abs(z.re).eq(math.inf), first, re)
    im = where(has_no_angle & z.re.eq(-math.inf), apply("copysign", 0, z.im), im)
    return Parts(re, where(z.im.eq(0), z.im, im))


def log(z: Parts) -> Parts:
    long, ratio = z.sides
    size = apply("log", long) + apply("log1p", ratio * ratio) * 0.5
    return Parts(where(z.is_infinite, math.inf, size), apply("atan2", z.im, z.re))


def sqrt(z: Parts) -> Parts:
    long, ratio = z.sides
    share = where(abs(z.re) >= abs(z.im), 1, ratio)
    mean = (share + apply("sqrt", apply("fma", ratio, ratio, 1))) * 0.5
    large = where(z.is_infinite, math.inf, apply("sqrt", long) * apply("sqrt", mean))
    small = where(z.im.eq(0) & ~isnan(z.re), const(0, long.dtype), abs(z.im) / (large + large))
    small = where(abs(z.im).eq(math.inf), math.inf, small)
    is_left = z.re < 0
    return Parts(
        where(is_left, small, large), apply("copysign", where(is_left, large, small), z.im)
    )
