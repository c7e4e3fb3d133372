"""Airy's function Ai. It decays to the right of zero, and oscillates to the left."""

import math

import torch
from torch import Tensor, special

from ruda_fusion.ir.dtypes import FLOAT64
from ruda_fusion.ir.node import Node, apply, where
from ruda_fusion.lowering.array import require
from ruda_fusion.lowering.ops.functions import exp
from ruda_fusion.lowering.ops.special.series import Series
from ruda_fusion.lowering.table import pointwise

# One series serves up to this distance from zero. Beyond the second number, eager gives zero.
_NEAR, _VANISHED = 2.09, 103.892
_LAST_INVERSE = 1.5 * _NEAR**-1.5


def _amplitude(inverse: Tensor) -> Tensor:
    """`2 * sqrt(pi) * x**0.25 * exp(z) * Ai(x)`, by `1 / z`, where `z = 2/3 * x**1.5`.

    It is an integral against the density of a gamma distribution, and holds for an imaginary `z`
    too. The substitution `t = exp(u - exp(-u))` lets a plain sum reach full precision.
    """
    u = torch.linspace(-4.5, 4.5, 289, dtype=torch.float64, device=inverse.device)
    t = (u - (-u).exp()).exp()
    weights = (-t).exp() * t ** (5 / 6) * (1 + (-u).exp())
    return ((1 + t * inverse[:, None] / 2) ** (-1 / 6) * weights).sum(1) / weights.sum()


_CENTRE = Series(special.airy_ai, -_NEAR, _NEAR)
_DECAY = Series(_amplitude, 0, _LAST_INVERSE)
_IN_PHASE = Series(lambda t: _amplitude(1j * t).real, 0, _LAST_INVERSE)
# The small imaginary part needs no more digits after the point than the real one.
_OUT_OF_PHASE = Series(lambda t: 1 + _amplitude(1j * t).imag, 0, _LAST_INVERSE)


@pointwise("special_airy_ai", floating=True)
def airy_ai(x: Node) -> Node:
    # Between -4 and -2 eager errs by up to 2e-6, which fp64 would show as a difference.
    require(x.dtype is not FLOAT64, "eager's has only the digits of fp32")
    root = apply("sqrt", abs(x))
    z, scale = 2 * abs(x) * root / 3, 1 / math.sqrt(math.pi) / apply("sqrt", root)
    decaying = where(x > _VANISHED, 0, _DECAY(1 / z) * scale * 0.5 * exp(-z))
    sine, cosine = (apply(name, z + math.pi / 4) for name in ("sin", "cos"))
    waving = scale * (sine * _IN_PHASE(1 / z) + cosine * (_OUT_OF_PHASE(1 / z) - 1))
    value = where(abs(x) <= _NEAR, _CENTRE(x), where(x > 0, decaying, waving))
    return where(abs(x).eq(math.inf), math.nan, value)
