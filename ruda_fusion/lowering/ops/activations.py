"""Activation functions."""

import math
from collections.abc import Callable
from typing import Any

from ruda_fusion.ir.dtypes import DType
from ruda_fusion.ir.node import Node, Operand, apply, where
from ruda_fusion.lowering.array import Array, Scalar, replaced, require
from ruda_fusion.lowering.call import LoweringCall
from ruda_fusion.lowering.ops.functions import exp, log1p, tanh
from ruda_fusion.lowering.ops.gaussian import quick_cdf
from ruda_fusion.lowering.ops.logic import clamp
from ruda_fusion.lowering.table import lowers, pointwise
from ruda_fusion.symbolic import divide, is_zero
from ruda_fusion.trace.call import MAX_FLOAT, MIN_NORMAL


def logistic(numerator: Operand, x: Node, dtype: DType) -> Node:
    """`numerator / (1 + exp(-x))`, for a result of `dtype`.

    A 16-bit result uses the quick primitives, since its rounding hides their few ulp of fp32.
    """
    quick = "quick_" if dtype.is_half else ""
    return apply(f"{quick}div", numerator, 1 + apply(f"{quick}exp", -x))


def _logistic(
    call: LoweringCall, numerator: Callable[..., Operand], x: Array, *others: Array
) -> Array:
    """The elementwise op `numerator(x, *others) / (1 + exp(-x))`."""
    dtype = call.floating(x)
    return call.map(lambda a, *rest: logistic(numerator(a, *rest), a, dtype), dtype, x, *others)


lowers("sigmoid", elementwise=True)(lambda call, x: _logistic(call, lambda _: 1, x))
lowers("silu", elementwise=True)(lambda call, x: _logistic(call, lambda value: value, x))


def halves(x: Array, dim: int) -> tuple[Array, Array]:
    """The first and the second half of an array along `dim`."""
    dim = x.axis(dim)
    half, odd = divide(x.shape[dim], 2)
    require(is_zero(odd))
    shape = replaced(x.shape, dim, half)
    second = Array.of(shape, lambda at: x[replaced(at, dim, at[dim] + half)])
    return Array.of(shape, x.__getitem__), second


@lowers("glu")
def glu(call: LoweringCall, x: Array, dim: int) -> Array:
    values, gate = halves(x, dim)
    return _logistic(call, lambda _, value: value, gate, values)


@lowers("relu", exact=True, elementwise=True)
def relu(call: LoweringCall, x: Array) -> Array:
    # The zero is a bool, so that it promotes no type.
    return clamp(call, x, Scalar(0, False, literal=0), None)


lowers("hardtanh", exact=True, elementwise=True)(
    lambda call, x, low, high: clamp(call, x, _scalar(low), _scalar(high))
)


def _scalar(value: Any) -> Scalar:
    """A scalar argument, or a literal `Scalar` for the plain number that is its default."""
    return value if isinstance(value, Scalar) else Scalar(0, value, literal=value)


@lowers("gelu", elementwise=True)
def gelu(call: LoweringCall, x: Array, approximate: str) -> Array:
    def formula(a: Node) -> Node:
        if approximate == "tanh":
            return 0.5 * a * (1 + tanh(math.sqrt(2 / math.pi) * (a + 0.044715 * (a * a * a))))
        if x.dtype.is_half and call.features.gelu_prefers_polynomial:
            return a * quick_cdf(a)
        return a * 0.5 * (1 + apply("erf", a * math.sqrt(0.5)))

    return call.map(formula, x.dtype, x)


@pointwise("leaky_relu", exact=True)
def leaky_relu(x: Node, negative_slope: Operand) -> Node:
    return where(x > 0, x, x * negative_slope)


pointwise("_prelu_kernel", exact=True)(leaky_relu)


def _with_positive_scalars(formula: Callable[..., Node]) -> Callable[..., Array]:
    """The rule for an ELU. At any other scalars, eager's result at zero depends on its device."""

    def rule(call: LoweringCall, x: Array, *scalars: Any) -> Array:
        samples = (_scalar(scalar).sample for scalar in scalars)
        require(all(MIN_NORMAL <= sample <= MAX_FLOAT for sample in samples), "unusual scalar")
        return call.map(formula, x.dtype, x, *scalars)

    return rule


@lowers("elu", elementwise=True)
@_with_positive_scalars
def elu(x: Node, alpha: Operand, scale: Operand, input_scale: Operand) -> Node:
    return where(x > 0, x, apply("expm1", x * input_scale) * alpha) * scale


@lowers("celu", elementwise=True)
@_with_positive_scalars
def celu(x: Node, alpha: Operand) -> Node:
    return where(x > 0, x, apply("expm1", x / alpha) * alpha)


@pointwise("softplus")
def softplus(x: Node, beta: Operand, threshold: Operand) -> Node:
    return where(x * beta > threshold, x, log1p(exp(x * beta)) / beta)


@pointwise("mish")
def mish(x: Node) -> Node:
    return x * tanh(log1p(exp(x)))


def log_sigmoid(x: Node) -> Node:
    return apply("min", x, 0) - log1p(exp(-abs(x)))


@lowers("log_sigmoid_forward.default")
def log_sigmoid_forward(call: LoweringCall, x: Array) -> list[Array]:
    """The result, and a buffer for the backward pass, which is empty on some devices."""
    return [call.map(formula, x.dtype, x) for formula in (log_sigmoid, lambda a: exp(-abs(a)))]


def _ramp(x: Node) -> Node:
    """`relu6(x + 3)`."""
    return apply("min", apply("max", x + 3, 0), 6)


pointwise("hardsigmoid")(lambda x: _ramp(x) / 6)
pointwise("hardswish")(lambda x: x * _ramp(x) / 6)


@lowers("threshold", exact=True, elementwise=True)
def threshold(call: LoweringCall, x: Array, limit: Scalar, value: Scalar) -> Array:
    def formula(a: Node, limit: Node, value: Node) -> Node:
        return where(a <= limit, value, a)

    rounded = call.features.threshold_rounds_scalars
    return call.map(formula, call.promoted(x, limit, value), x, limit, value, rounded=rounded)


@pointwise("hardshrink", exact=True, rounded=True)
def hardshrink(x: Node, lambd: Operand) -> Node:
    return where(abs(x) <= lambd, 0, x)


@pointwise("softshrink", rounded=True)
def softshrink(x: Node, lambd: Operand) -> Node:
    return where(x > lambd, x - lambd, where(x < -lambd, x + lambd, x * 0))
