"""Mathematical functions: exponentials, logarithms, trigonometry and rounding."""

import functools
import math
from collections.abc import Callable
from typing import Any

from ruda_fusion.ir.dtypes import FLOAT32, INT32, INT64
from ruda_fusion.ir.node import Node, apply, const, logaddexp, where
from ruda_fusion.lowering.array import Array, require
from ruda_fusion.lowering.call import LoweringCall
from ruda_fusion.lowering.ops.logic import isnan
from ruda_fusion.lowering.table import lowers, pointwise


def _primitive(name: str) -> Callable[[Node], Node]:
    """The formula that applies a primitive to a float, and leaves an integer as it is."""
    return lambda x: x if x.dtype.is_integral else apply(name, x)


for _name in (
    *("rsqrt", "exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "erf"),
    *("sin", "cos", "tan", "asin", "acos", "atan"),
    *("sinh", "cosh", "tanh", "asinh", "acosh", "atanh"),
):
    pointwise(_name, floating=True)(_primitive(_name))

for _name in ("floor", "ceil", "trunc"):
    pointwise(_name, exact=True)(_primitive(_name))

exp, log, log1p, tanh = (functools.partial(apply, name) for name in ("exp", "log", "log1p", "tanh"))

pointwise("round", exact=True)(_primitive("rint"))
pointwise("frac", exact=True)(lambda x: x - apply("trunc", x))
pointwise("atan2", floating=True)(lambda y, x: apply("atan2", y, x))
pointwise("deg2rad", floating=True)(lambda x: x * (math.pi / 180))
pointwise("rad2deg", floating=True)(lambda x: x * (180 / math.pi))


@lowers("sqrt", exact=True, elementwise=True)
def sqrt(call: LoweringCall, x: Array) -> Array:
    if not call.features.sqrt_is_correctly_rounded:
        call.approximate()
    return call.map(_primitive("sqrt"), call.floating(x), x)


@lowers("round.decimals", "round.decimals_out", exact=True, elementwise=True)
def round_decimals(call: LoweringCall, x: Array, *, decimals: int) -> Array:
    require(x.dtype.is_float and not x.dtype.is_half and abs(decimals) <= 22, "unusual rounding")
    scale = 10.0 ** abs(decimals)
    if decimals < 0:
        return call.map(lambda a: apply("rint", a / scale) * scale, x.dtype, x)
    return call.map(lambda a: apply("rint", a * scale) / scale, x.dtype, x)


@pointwise("xlogy", floating=True, rounded=True)
def xlogy(x: Node, y: Node) -> Node:
    return where(x.eq(0) & ~isnan(y), 0, x * log(y))


pointwise("logaddexp")(lambda a, b: logaddexp(a, b))


@pointwise("logaddexp2")
def logaddexp2(a: Node, b: Node) -> Node:
    rest = log1p(apply("exp2", -abs(a - b))) * math.log2(math.e)
    return where(a.eq(b) & abs(a).eq(math.inf), a, apply("max", a, b) + rest)


@pointwise("hypot")
def hypot(a: Node, b: Node) -> Node:
    # Use the ratio of the sides, since their squares may overflow or underflow.
    long, short = apply("max", abs(a), abs(b)), apply("min", abs(a), abs(b))
    ratio = where(short.eq(0), 0, short / long)
    infinite = abs(a).eq(math.inf) | abs(b).eq(math.inf)
    return where(infinite, math.inf, long * apply("sqrt", apply("fma", ratio, ratio, 1)))


@lowers("nextafter", exact=True, elementwise=True)
def nextafter(call: LoweringCall, x: Any, toward: Any) -> Array:
    dtype = call.promoted(x, toward)
    require(not dtype.is_half, "a 16-bit step")

    def formula(a: Node, b: Node) -> Node:
        bits = a.bitcast(INT32 if dtype is FLOAT32 else INT64)
        moved = where((a < b).eq(a > 0), bits + 1, bits - 1).bitcast(dtype)
        least = apply("copysign", const(1, bits.dtype).bitcast(dtype), b)
        return where(isnan(a) | isnan(b), math.nan, where(a.eq(b), b, where(a.eq(0), least, moved)))

    return call.map(formula, dtype, x, toward)


@pointwise("sinc", floating=True)
def sinc(x: Node) -> Node:
    return where(x.eq(0), 1, apply("sin", x * math.pi) / (x * math.pi))


@lowers("logit", elementwise=True)
def logit(call: LoweringCall, x: Array, eps: Any) -> Array:
    dtype = call.floating(x)
    if eps is not None:
        require(0 <= eps.sample <= 0.5, "unusual bound")
        if call.features.half_logit_depends_on_layout:
            require(not dtype.is_half, "eager's bound depends on the layout")

    def formula(p: Node, eps: Node | None) -> Node:
        p = p if eps is None else apply("min", apply("max", p, eps), 1 - eps)
        return log(p / (1 - p))

    return call.map(formula, dtype, x, eps)
