"""Comparisons, logic, bit operations and selection."""

import math
import operator
from collections.abc import Callable
from typing import Any

import torch

from ruda_fusion.ir.dtypes import BOOL, FLOAT32, INT32, INT64, Kind
from ruda_fusion.ir.node import Node, apply, const, index, where
from ruda_fusion.lowering.array import Array, Scalar, each, require
from ruda_fusion.lowering.call import LoweringCall
from ruda_fusion.lowering.table import lowers, pointwise
from ruda_fusion.symbolic import decide

for _name, _compare in {
    "eq": Node.eq,
    "ne": Node.ne,
    "lt": operator.lt,
    "le": operator.le,
    "gt": operator.gt,
    "ge": operator.ge,
}.items():
    pointwise(_name, exact=True, rounded=True)(_compare)

for _name in ("and", "or", "xor"):
    pointwise(f"bitwise_{_name}", wraps=True)(lambda a, b, op=_name: apply(op, a, b))
    pointwise(f"logical_{_name}", exact=True)(lambda a, b, op=_name: apply(op, a.ne(0), b.ne(0)))

pointwise("bitwise_not")(lambda x: ~x)
pointwise("logical_not", exact=True)(lambda x: x.eq(0))
pointwise("maximum", exact=True, rounded=True)(lambda a, b: apply("max", a, b))
pointwise("minimum", exact=True, rounded=True)(lambda a, b: apply("min", a, b))
pointwise("fmax", exact=True)(lambda a, b: apply("max", _or_else(a, b), _or_else(b, a)))
pointwise("fmin", exact=True)(lambda a, b: apply("min", _or_else(a, b), _or_else(b, a)))
pointwise("isinf", exact=True)(lambda x: is_value(abs(x) if x.dtype.is_float else x, math.inf))
pointwise("isposinf", exact=True)(lambda x: is_value(x, math.inf))
pointwise("isneginf", exact=True)(lambda x: is_value(x, -math.inf))
pointwise("heaviside", exact=True)(lambda x, at_zero: where(x.eq(0), at_zero, (x > 0).to(x.dtype)))


@pointwise("isnan", exact=True)
def isnan(x: Node) -> Node:
    return const(False, BOOL) if x.dtype.is_integral else x.ne(x)


def is_value(x: Node, value: float) -> Node:
    return x.eq(value) if x.dtype.is_float else const(False, BOOL)


def _or_else(x: Node, other: Node) -> Node:
    return where(isnan(x), other, x)


@pointwise("signbit", exact=True)
def signbit(x: Node) -> Node:
    return (x.bitcast(INT32 if x.dtype is FLOAT32 else INT64) if x.dtype.is_float else x) < 0


def _shiftable(count: Node) -> Node:
    """Whether a shift count is valid for the shift primitives: from 0 to below the width."""
    return (count >= 0) & (count < 8 * count.dtype.itemsize)


@pointwise("bitwise_left_shift", "__lshift__")
def shift_left(x: Node, count: Node) -> Node:
    valid = _shiftable(count)
    return where(valid, apply("shl", x, where(valid, count, 0)), 0)


@pointwise("bitwise_right_shift", "__rshift__")
def shift_right(x: Node, count: Node) -> Node:
    valid = _shiftable(count)
    shifted = apply("shr", x, where(valid, count, 8 * x.dtype.itemsize - 1))
    return shifted if x.dtype.lowest < 0 else where(valid, shifted, 0)


def _by_a_count(formula: Callable[[Node, Node], Node], *names: str) -> None:
    """Register a shift by a Python integer.

    The count is treated as a size, and so is compiled in until it changes.
    """

    @lowers(*names, elementwise=True, sizes=("other",))
    def shift(call: LoweringCall, x: Array, count: Any) -> Array:
        if not isinstance(count, Scalar):
            require(x.dtype.kind is Kind.INT and decide(int(x.dtype.lowest), count))
            require(decide(count, int(x.dtype.highest)), "scalar out of range")
            count = index(count).to(x.dtype)
        return call.map(formula, call.promoted(x, count), x, count)


_by_a_count(shift_left, "__lshift__.Scalar", "bitwise_left_shift.Tensor_Scalar")
_by_a_count(shift_right, "__rshift__.Scalar", "bitwise_right_shift.Tensor_Scalar")


@lowers("clamp", exact=True, elementwise=True)
def clamp(call: LoweringCall, x: Array, low: Any, high: Any) -> Array:
    scalar_bounds = not isinstance(low, Array) and not isinstance(high, Array)
    keeps_sign = call.features.clamp_keeps_sign_of_zero and scalar_bounds

    def formula(value: Node, low: Node | None, high: Node | None) -> Node:
        if keeps_sign and value.dtype.is_float:
            value = value if low is None else where((value < low) | isnan(low), low, value)
            return value if high is None else where((value > high) | isnan(high), high, value)
        value = value if low is None else apply("max", value, low)
        return value if high is None else apply("min", value, high)

    return call.map(formula, call.promoted(x, low, high), x, low, high, rounded=True)


lowers("clamp_min", exact=True, elementwise=True)(lambda call, x, low: clamp(call, x, low, None))
lowers("clamp_max", exact=True, elementwise=True)(lambda call, x, high: clamp(call, x, None, high))


@lowers("where", exact=True, elementwise=True)
def select(call: LoweringCall, condition: Any, yes: Any, no: Any) -> Array:
    require(isinstance(condition, Array) and condition.dtype is BOOL, "the condition is no mask")
    dtype = call.promoted(yes, no)
    yes, no = (
        Array((), x.node(dtype)) if isinstance(x, Scalar) else x.to(dtype) for x in (yes, no)
    )
    return each(where, condition, yes, no)


@lowers("masked_fill", exact=True, elementwise=True)
def masked_fill(call: LoweringCall, x: Array, mask: Array, value: Any) -> Array:
    # Eager reads a tensor's value on the host, and raises if the type cannot hold it.
    require(isinstance(value, Scalar) or x.dtype.holds(value.dtype), "the value may overflow")
    fill = Array((), value.node(x.dtype)) if isinstance(value, Scalar) else value.to(x.dtype)
    return each(where, mask, fill, x)


@lowers("nan_to_num", exact=True, elementwise=True)
def nan_to_num(call: LoweringCall, x: Array, nan: Any, posinf: Any, neginf: Any) -> Array:
    if not x.dtype.is_float:
        return x
    largest = torch.finfo(getattr(torch, x.dtype.name)).max

    def formula(value: Node, nan: Any, high: Any, low: Any) -> Node:
        result = where(value.eq(math.inf), largest if high is None else high, value)
        result = where(value.eq(-math.inf), -largest if low is None else low, result)
        return where(isnan(value), 0 if nan is None else nan, result)

    return call.map(formula, x.dtype, x, nan, posinf, neginf)
