"""Arithmetic. Where eager's rounding depends on the device, a rule asks `call.features`."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from ruda_fusion.ir.dtypes import BOOL, FLOAT16, FLOAT32, FLOAT64, DType
from ruda_fusion.ir.node import Node, Operand, apply, const, where
from ruda_fusion.lowering import array
from ruda_fusion.lowering.array import Array, Scalar, convert, literal, require
from ruda_fusion.lowering.call import LoweringCall
from ruda_fusion.lowering.table import lowers, pointwise
from ruda_fusion.symbolic import is_zero
from ruda_fusion.trace.call import MIN_NORMAL


def fma(a: Operand, b: Operand, c: Node) -> Node:
    """`a * b + c`, which is a fused multiply-add for floats."""
    return apply("fma", a, b, c) if c.dtype.is_float else apply("mul", a, b) + c


def _add(call: LoweringCall, x: Any, y: Any, alpha: Any, subtract: bool) -> Array:
    dtype = call.promoted(x, y)
    # An `alpha` that was left at its default is the plain number 1.
    scaled = isinstance(alpha, Scalar)
    if scaled and dtype.is_float:
        call.approximate()
        # Eager negates `alpha` before it converts it, and the integer 0 has no sign.
        require(not subtract or alpha.sample != 0, "unusual scalar")

    def formula(a: Node, b: Node, alpha: Node) -> Node:
        if scaled:
            return fma(-alpha if subtract else alpha, b, a)
        return a - b if subtract else a + b

    rounded = call.features.rounds_scalar_operands
    return call.map(formula, dtype, x, y, alpha, rounded=rounded, wraps=True)


@lowers("add", exact=True, elementwise=True)
def add(call: LoweringCall, x: Any, y: Any, alpha: Any = 1) -> Array:
    return _add(call, x, y, alpha, subtract=False)


@lowers("sub", exact=True, elementwise=True)
def sub(call: LoweringCall, x: Any, y: Any, alpha: Any = 1) -> Array:
    return _add(call, x, y, alpha, subtract=True)


@lowers("rsub", exact=True, elementwise=True)
def rsub(call: LoweringCall, x: Any, y: Any, alpha: Any = 1) -> Array:
    return _add(call, y, x, alpha, subtract=True)


def _is_unrounded(call: LoweringCall, y: Any, dtype: DType) -> bool:
    """Whether a second factor reaches the arithmetic without being rounded to `dtype`."""
    if isinstance(y, Scalar):
        return True
    if not (call.features.reads_uniform_factor_as_scalar and dtype.is_half):
        return False
    steps = zip(y.shape, y.strides, strict=True)
    return all(is_zero((size - 1) * stride) for size, stride in steps)


def _scale(call: LoweringCall, formula: Callable[..., Node], dtype: DType, x: Any, y: Any) -> Array:
    """Apply the formula of a product or a quotient, with its operands rounded as eager does."""
    if isinstance(x, Scalar) and call.features.rounds_scalar_operands:
        x = Array((), x.node(dtype))
    if isinstance(y, Array) and y.dtype is not dtype and _is_unrounded(call, y, dtype):
        x = x.to(dtype)
        return call.map(formula, dtype.compute, x, y).to(dtype)
    return call.map(formula, dtype, x, y, wraps=True)


@lowers("mul", exact=True, elementwise=True)
def mul(call: LoweringCall, x: Any, y: Any) -> Array:
    if "mul_.Scalar" in call.overload_name:
        x, y = y, x  # Eager swaps them too, which matters where it rounds a first scalar.
    return _scale(call, lambda a, b: a * b, call.promoted(x, y), x, y)


def _divider(call: LoweringCall, y: Any, dtype: DType) -> Callable[[Node, Node], Node]:
    """The formula by which eager divides by `y`."""
    if call.features.divides_by_reciprocal and isinstance(y, Scalar):
        return lambda a, b: a * y.reciprocal(dtype.compute)
    return lambda a, b: a / b


@lowers("div", exact=True, elementwise=True)
def div(call: LoweringCall, x: Any, y: Any, rounding_mode: str | None = None) -> Array:
    if isinstance(x, Scalar):
        x = Array((), x.node(call.floating(x, y) if rounding_mode is None else call.promoted(x, y)))
    if rounding_mode is None:
        dtype = call.floating(x, y)
        return _scale(call, _divider(call, y, dtype), dtype, x, y)
    dtype = call.promoted(x, y)
    if not dtype.is_float:
        formula = floor_quotient if rounding_mode == "floor" else _quotient
        return _with_divisor(call, formula, x, y)
    require(not dtype.is_half, "eager's 16-bit rounded division depends on the layout")
    divide = _divider(call, y, dtype)

    def floor(a: Node, b: Node) -> Node:
        # Start from the remainder, as Python does, since a / b may have been rounded up.
        rest = apply("rem", a, b)
        near = divide(a - rest, b) - _opposes(rest, b).to(dtype)
        whole = apply("floor", near)
        whole = where(near - whole > 0.5, whole + 1, whole)
        whole = where(near.eq(0), apply("copysign", 0, divide(a, b)), whole)
        return where(b.eq(0), a / b, whole)

    if rounding_mode == "floor":
        call.approximate()
        return call.map(floor, dtype, x, y)
    return call.map(lambda a, b: apply("trunc", divide(a, b)), dtype, x, y)


@lowers("floor_divide", exact=True, elementwise=True)
def floor_divide(call: LoweringCall, x: Any, y: Any) -> Array:
    return div(call, x, y, "floor")


def _opposes(rest: Node, divisor: Node) -> Node:
    """Whether a remainder is nonzero, and has the opposite sign to its divisor."""
    return rest.ne(0) & (rest < 0).ne(divisor < 0)


def _quotient(a: Node, b: Node) -> Node:
    return apply("quot", a, b)


def floor_quotient(a: Node, b: Node) -> Node:
    return _quotient(a, b) - _opposes(apply("rem", a, b), b).to(a.dtype)


def _with_divisor(call: LoweringCall, formula: Callable[..., Node], x: Any, y: Any) -> Array:
    """Apply the formula of a remainder or an integer division, if the divisor allows it."""
    dtype = call.promoted(x, y)
    if not dtype.is_float and isinstance(y, array.Operand):
        # Only the bits that survive the cast to the result's type count.
        bits = (1 << 8 * dtype.itemsize) - 1 if dtype.itemsize < 8 else -1
        call.expect(y, lambda divisor: (divisor.long() & bits).all())
    elif not dtype.is_float:
        require(y.sample != 0, "division by zero")
    elif call.features.remainder_needs_finite_quotient and dtype is not FLOAT16:
        require(isinstance(y, Scalar) and abs(y.sample) >= 1, "the quotient may overflow")
    return call.map(formula, dtype, x, y, rounded=True)


@lowers("fmod", elementwise=True)
def fmod(call: LoweringCall, x: Any, y: Any) -> Array:
    return _with_divisor(call, lambda a, b: apply("rem", a, b), x, y)


@lowers("remainder", elementwise=True)
def remainder(call: LoweringCall, x: Any, y: Any) -> Array:
    def formula(a: Node, b: Node) -> Node:
        rest = apply("rem", a, b)
        return where(_opposes(rest, b), rest + b, rest)

    return _with_divisor(call, formula, x, y)


@lowers("pow", exact=True, elementwise=True, literal=("exponent",))
def power(call: LoweringCall, x: Any, exponent: Any) -> Array:
    dtype = call.promoted(x, exponent)
    require(dtype is not BOOL, "power of a bool")
    special = (
        literal(exponent) if isinstance(exponent, Scalar) and not exponent.tensor_dtype else None
    )
    is_general = call.features.float16_pow_is_general and dtype is FLOAT16

    def square(a: Node) -> Node:
        # Eager's special cases multiply in the tensor's own type, so they round the square.
        return a * a if is_general else convert(a * a, dtype).to(a.dtype)

    formulas: dict[Any, Callable[[Node], Node]] = {
        0: lambda a: const(1, a.dtype),
        1: lambda a: a,
        2: lambda a: a * a,
        3: lambda a: square(a) * a,
    }
    if special not in formulas or is_general:
        require(dtype.is_float, "integer power")
        call.approximate()
        formulas |= {-1: lambda a: 1 / a, -2: lambda a: 1 / square(a)}
        if not is_general:
            formulas |= {0.5: lambda a: apply("sqrt", a), -0.5: lambda a: apply("rsqrt", a)}
    if special in formulas:
        return call.map(formulas[special], dtype, x)
    may_be_wide = dtype is FLOAT32 and not call.features.pow_always_rounds_exponent
    if may_be_wide and isinstance(exponent, Scalar) and _eager_keeps_exponent():
        return call.map(lambda a: _wide_power(a, exponent.node(FLOAT64)), dtype, x)
    return call.map(lambda a, b: apply("pow", a, b), dtype, x, exponent, rounded=True)


def _wide_power(base: Node, exponent: Node) -> Node:
    """An fp32 base to an fp64 exponent. A power in fp64 would take twice as long."""
    near = exponent.to(FLOAT32)
    near = where(near.eq(0) & exponent.ne(0), apply("copysign", MIN_NORMAL, near), near)
    size = apply("pow", abs(base), near)
    # The first-order term for what rounding took from the exponent.
    rest = size * ((exponent - near.to(FLOAT64)).to(FLOAT32) * apply("log", abs(base)))
    size = where(abs(rest) < math.inf, size + rest, size)
    is_whole = apply("floor", exponent).eq(exponent)
    is_odd = is_whole & (apply("floor", exponent * 0.5) * 2).ne(exponent)
    signed = where(is_odd, apply("copysign", size, base), size)
    return where(is_whole, signed, where((base < 0) & (base > -math.inf), math.nan, size))


@functools.cache
def _eager_keeps_exponent() -> bool:
    """Whether an fp32 power leaves a scalar exponent unrounded, as in torch 2.16.

    Rounding can make an integer of the exponent, and so a number of a negative base's NaN.
    """
    bases = torch.from_numpy(np.full(64, -1, np.float32))  # whatever the default device is
    return bool(bases.pow(2 + 1e-9).isnan().all())


@pointwise("neg", exact=True)
def neg(x: Node) -> Node:
    return -x


@pointwise("abs", exact=True)
def absolute(x: Node) -> Node:
    return abs(x) if x.dtype.lowest < 0 else x


@pointwise("reciprocal", floating=True, exact=True)
def reciprocal(x: Node) -> Node:
    return 1 / x


@pointwise("sign", "sgn", exact=True)
def sign(x: Node) -> Node:
    return x if x.dtype is BOOL else (x > 0).to(x.dtype) - (x < 0).to(x.dtype)


@pointwise("copysign", floating=True, exact=True)
def copysign(x: Node, y: Node) -> Node:
    return apply("copysign", x, y)


@lowers("addcmul", elementwise=True)
def addcmul(call: LoweringCall, x: Any, a: Any, b: Any, value: Any) -> Array:
    def formula(x: Node, a: Node, b: Node, value: Operand) -> Node:
        if call.features.addcmul_scales_first or not isinstance(value, Node):
            return fma(a * value, b, x)
        return where(value.eq(1), fma(a, b, x), fma(value, a * b, x))

    return call.map(formula, call.promoted(x, a, b), x, a, b, value)


@lowers("addcdiv", elementwise=True)
def addcdiv(call: LoweringCall, x: Any, a: Any, b: Any, value: Any) -> Array:
    def formula(x: Node, a: Node, b: Node, value: Operand) -> Node:
        return x + a * value / b if call.features.addcmul_scales_first else fma(value, a / b, x)

    return call.map(formula, call.promoted(x, a, b), x, a, b, value)


@lowers("lerp", elementwise=True)
def lerp(call: LoweringCall, *args: Any) -> Array:
    def formula(start: Node, end: Node, weight: Node) -> Node:
        # Start from the nearer end, so that weights of 0 and 1 are exact.
        near = abs(weight) < 0.5
        # At a weight of 1 the two forms are zeros of opposite signs.
        back = -(1 - weight) if call.features.lerp_subtracts_from_end else weight - 1
        return fma(where(near, weight, back), end - start, where(near, start, end))

    return call.map(formula, call.promoted(*args), *args)
