"""Gradients of activation functions and of dropout."""

import math
from collections.abc import Callable
from typing import Any

from ruda_fusion.ir.node import Node, apply, where
from ruda_fusion.lowering.array import Array, Scalar, require, same_shape
from ruda_fusion.lowering.call import LoweringCall
from ruda_fusion.lowering.ops.activations import halves, logistic
from ruda_fusion.lowering.ops.functions import exp, log1p, tanh
from ruda_fusion.lowering.ops.gaussian import quick_gelu_slope
from ruda_fusion.lowering.ops.layout import cat
from ruda_fusion.lowering.table import lowers, pointwise

pointwise("sigmoid_backward")(lambda grad, y: grad * (1 - y) * y)
pointwise("tanh_backward")(lambda grad, y: grad * apply("fma", -y, y, 1))
pointwise("hardsigmoid_backward")(lambda grad, x: where(abs(x) < 3, grad * (1 / 6), 0))
pointwise("native_dropout_backward")(lambda grad, mask, scale: mask * grad * scale)
pointwise("hardshrink_backward", "softshrink_backward", exact=True, rounded=True)(
    lambda grad, x, lambd: where(abs(x) <= lambd, 0, grad)
)


def _by_logistic(
    call: LoweringCall, formula: Callable[..., Node], x: Array, *others: Array
) -> Array:
    """The elementwise op `formula(sigmoid(x), x, *others)`."""
    dtype = call.promoted(x, *others)
    return call.map(lambda a, *rest: formula(logistic(1, a, dtype), a, *rest), dtype, x, *others)


@lowers("silu_backward", elementwise=True)
def silu_backward(call: LoweringCall, grad: Array, x: Array) -> Array:
    return _by_logistic(call, lambda s, a, g: g * s * apply("fma", a, 1 - s, 1), x, grad)


@lowers("mish_backward", elementwise=True)
def mish_backward(call: LoweringCall, grad: Array, x: Array) -> Array:
    def formula(s: Node, a: Node, g: Node) -> Node:
        t = tanh(log1p(exp(a)))
        return g * (t + a * s * (1 - t * t))

    return _by_logistic(call, formula, x, grad)


def _halve(named: dict[str, Any]) -> None:
    half = named["self"].chunk(2, named["dim"])[0]
    named["grad_output"] = named["grad_output"].new_ones(half.shape)


@lowers("glu_backward.default", size_multiple=2, shrink=_halve)
def glu_backward(call: LoweringCall, grad: Array, x: Array, dim: int) -> Array:
    value, gate = halves(x, dim)
    require(same_shape(grad.shape, gate.shape))
    parts = [
        _by_logistic(call, lambda s, _, g: g * s, gate, grad),
        _by_logistic(call, lambda s, _, g, a: (1 - s) * s * g * a, gate, grad, value),
    ]
    return cat(call, parts, dim)


@lowers("gelu_backward", elementwise=True)
def gelu_backward(call: LoweringCall, grad: Array, x: Array, approximate: str) -> Array:
    dtype = call.promoted(grad, x)

    def slope(a: Node) -> Node:
        if approximate == "tanh":
            rate, square = math.sqrt(2 / math.pi), a * a
            t = tanh(rate * (a + 0.044715 * (square * a)))
            inner = rate * (1 + 3 * 0.044715 * square)
            return 0.5 * (1 + t) + 0.5 * a * (1 - t * t) * inner
        if dtype.is_half and call.features.gelu_prefers_polynomial:
            return quick_gelu_slope(a)
        density = apply("quick_exp", -0.5 * a * a) * (1 / math.sqrt(2 * math.pi))
        return 0.5 * (1 + apply("erf", a * math.sqrt(0.5))) + a * density

    return call.map(lambda g, a: g * slope(a), dtype, grad, x)


@lowers("threshold_backward", exact=True, elementwise=True)
def threshold_backward(call: LoweringCall, grad: Array, x: Array, limit: Scalar) -> Array:
    def formula(g: Node, a: Node, limit: Node) -> Node:
        return where(a <= limit, 0, g)

    rounded = call.features.threshold_rounds_scalars
    return call.map(formula, call.promoted(grad, x), grad, x, limit, rounded=rounded)


@pointwise("hardtanh_backward", exact=True)
def hardtanh_backward(grad: Node, x: Node, low: Node, high: Node) -> Node:
    return where((x <= low) | (x >= high), 0, grad)


@lowers("hardswish_backward", elementwise=True)
def hardswish_backward(call: LoweringCall, grad: Array, x: Array) -> Array:
    def formula(grad: Node, x: Node) -> Node:
        curved = grad * (x * (1 / 3) + 0.5)
        if call.features.hardswish_backward_keeps_nan:
            return where(x <= -3, 0, where(x >= 3, grad, curved))
        return where(x <= -3, 0, where(x < 3, curved, grad))

    return call.map(formula, call.promoted(grad, x), grad, x)


@pointwise("leaky_relu_backward", exact=True)
def leaky_relu_backward(grad: Node, x: Node, negative_slope: Node, is_result: bool) -> Node:
    return where(x > 0, grad, grad * negative_slope)


@lowers("_prelu_kernel_backward", exact=True)
def prelu_backward(call: LoweringCall, grad: Array, x: Array, weight: Array) -> list[Array]:
    formulas = lambda g, a, w: where(a > 0, g, g * w), lambda g, a, w: where(a > 0, 0, a * g)
    return [call.map(formula, x.dtype, grad, x, weight) for formula in formulas]


@pointwise("elu_backward")
def elu_backward(
    grad: Node, alpha: Node, scale: Node, input_scale: Node, is_result: bool, x: Node
) -> Node:
    inner, depth = grad * input_scale, alpha * scale
    below = inner * (x + depth) if is_result else inner * depth * exp(x * input_scale)
    return where(x <= 0, below, grad * scale)


@pointwise("softplus_backward")
def softplus_backward(grad: Node, x: Node, beta: Node, threshold: Node) -> Node:
    power = exp(x * beta)
    return where(x * beta > threshold, grad, grad * power / (power + 1))


@lowers("log_sigmoid_backward.default")
def log_sigmoid_backward(call: LoweringCall, grad: Array, x: Array, buffer: Array) -> Array:
    dtype = call.promoted(grad, x)
    return call.map(lambda g, a: logistic(g, -a, dtype), dtype, grad, x)


@lowers("logit_backward", elementwise=True)
def logit_backward(call: LoweringCall, grad: Array, x: Array, eps: Scalar | None) -> Array:
    dtype = call.promoted(grad, x)
    if eps is not None:
        require(0 <= eps.sample <= 0.5, "unusual bound")
        if call.features.half_logit_depends_on_layout:
            require(not dtype.is_half, "eager's bound depends on the layout")

    def formula(g: Node, p: Node, eps: Node | None) -> Node:
        low, outside = (0, math.nan) if eps is None else (eps, 0)
        return where((p < low) | (p > 1 - low), outside, g / (p * (1 - p)))

    return call.map(formula, dtype, grad, x, eps)
