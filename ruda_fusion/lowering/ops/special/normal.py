"""The tails of the normal distribution, its quantiles, and the terms of entropies."""

import math

import torch
from torch import Tensor, special

from ruda_fusion.ir.node import Node, apply, where
from ruda_fusion.lowering.ops.functions import exp, log, log1p
from ruda_fusion.lowering.ops.logic import isnan
from ruda_fusion.lowering.ops.special.series import Series
from ruda_fusion.lowering.table import pointwise

# `(x + 1/2) * erfcx(x)` for x >= 0, by `t = 1 / (x + 4)`.
_ERFCX = Series(lambda t: (1 / t - 3.5) * special.erfcx(1 / t - 4), 0, 1 / 4)
# From here on, `exp(x * x)` overflows in every type.
_MAX_EXPONENT_ROOT = 30
# Quantiles are functions of `w = -log(1 - x * x)`. Their tail begins here.
_TAIL_START = 5
# The smallest normal fp64 gives a `w` just above this.
_TAIL_END = 700


def _scaled_tail(size: Node) -> Node:
    """`erfcx` of a number that is not negative."""
    return _ERFCX(1 / (size + 4)) / (size + 0.5)


def _gaussian(x: Node, sign: int) -> Node:
    """`exp(sign * x * x)`, corrected for the rounding of the square."""
    size = apply("min", abs(x), _MAX_EXPONENT_ROOT)
    square = size * size
    return exp(square * sign) * (1 + apply("fma", size, size, -square) * sign)


@pointwise("special_erfcx", floating=True)
def erfcx(x: Node) -> Node:
    tail = _scaled_tail(abs(x))
    return where(x < 0, 2 * _gaussian(x, 1) - tail, tail)


@pointwise("erfc", floating=True)
def erfc(x: Node) -> Node:
    tail = _scaled_tail(abs(x)) * _gaussian(x, -1)
    return where(x < 0, 2 - tail, tail)


@pointwise("special_log_ndtr", floating=True)
def log_ndtr(x: Node) -> Node:
    t = x * math.sqrt(0.5)
    return where(x < -1, log(_scaled_tail(abs(t)) * 0.5) - t * t, log1p(erfc(t) * -0.5))


def _argument(w: Tensor) -> Tensor:
    return (-torch.expm1(-w)).sqrt()


def _far_quantile(u: Tensor) -> Tensor:
    """`erfinv(x) / sqrt(w)` by `u = w ** -0.25`. `ndtri` gives it, since `x` would round to 1."""
    w = u**-4
    return -special.ndtri((-w).exp() / (2 + 2 * _argument(w))) / (2 * w).sqrt()


_CENTRE = Series(lambda w: _argument(w).erfinv() / _argument(w), 0, _TAIL_START)
_TAIL = Series(_far_quantile, _TAIL_END**-0.25, _TAIL_START**-0.25)


def _quantile(x: Node, gap: Node) -> Node:
    """`erfinv(x)`, given `gap = 1 - x * x` to full precision."""
    w = -log(gap)
    root = apply("sqrt", w)
    far = apply("copysign", root * _TAIL(apply("rsqrt", root)), x)
    return where(w < _TAIL_START, x * _CENTRE(w), far)


@pointwise("erfinv", floating=True)
def erfinv(x: Node) -> Node:
    return _quantile(x, (1 - x) * (1 + x))


@pointwise("special_ndtri", floating=True)
def ndtri(p: Node) -> Node:
    return _quantile(2 * p - 1, 4 * p * (1 - p)) * math.sqrt(2)


@pointwise("special_entr", floating=True)
def entr(x: Node) -> Node:
    return where(x < 0, -math.inf, where(x.eq(0), 0, -x * log(x)))


@pointwise("special_xlog1py", floating=True, rounded=True)
def xlog1py(x: Node, y: Node) -> Node:
    return where(x.eq(0) & ~isnan(y), 0, x * log1p(y))
