"""Bessel functions of the orders 0 and 1."""

import math
from collections.abc import Callable
from functools import partial

from torch import Tensor, special

from ruda_fusion.ir.node import Node, apply, const, where
from ruda_fusion.lowering.ops.functions import exp, log
from ruda_fusion.lowering.ops.special.series import Series
from ruda_fusion.lowering.table import pointwise

Function = Callable[[Tensor], Tensor]
# The ends of the intervals near zero: for J and Y, and for K.
_WAVES_START, _DECAY_START = 5, 2
# I is a function of `t = 1 / (x + _SHIFT)` for all x >= 0.
_SHIFT = 6


def _even(function: Function, end: float) -> Callable[[Node], Node]:
    """An even function, from 0 to `end`."""
    series = Series(lambda square: function(square.sqrt()), 0, end**2)
    return lambda x: series(x * x)


def _inverted(function: Function, start: float) -> Callable[[Node], Node]:
    """A function that has a limit at infinity, from `start` on."""
    series = Series(lambda t: function(1 / t), 0, 1 / start)
    return lambda x: series(1 / x)


# ---- I: the modified functions of the first kind


def _level_i0(y: Tensor) -> Tensor:
    x = y - _SHIFT
    return special.i0e(x) * (x + 1) / y.sqrt()


def _level_i1(y: Tensor) -> Tensor:
    x = y - _SHIFT
    return special.i1e(x) / x * (x + 1.5) ** 2 / y.sqrt()


_I0, _I1 = _inverted(_level_i0, _SHIFT), _inverted(_level_i1, _SHIFT)


@pointwise("special_i0e", floating=True)
def i0e(x: Node) -> Node:
    y = abs(x) + _SHIFT
    return where(y.eq(math.inf), 0, _I0(y) * (apply("sqrt", y) / (abs(x) + 1)))


@pointwise("special_i1e", floating=True)
def i1e(x: Node) -> Node:
    y, divisor = abs(x) + _SHIFT, abs(x) + 1.5
    finite = _I1(y) * (apply("sqrt", y) / divisor) * (x / divisor)
    return where(y.eq(math.inf), apply("copysign", 0, x), finite)


pointwise("i0", "special_modified_bessel_i0", floating=True)(lambda x: exp(abs(x)) * i0e(x))
pointwise("special_i1", "special_modified_bessel_i1", floating=True)(lambda x: exp(abs(x)) * i1e(x))

# ---- K: the modified functions of the second kind

_NEAR_I0 = _even(special.i0, _DECAY_START)
_NEAR_I1 = _even(lambda x: special.i1(x) / x, _DECAY_START)
_NEAR_K0 = _even(lambda x: special.modified_bessel_k0(x) + x.log() * special.i0(x), _DECAY_START)
_NEAR_K1 = _even(
    lambda x: (special.modified_bessel_k1(x) - x.log() * special.i1(x)) * x, _DECAY_START
)
_FAR_K = (
    _inverted(lambda x: special.scaled_modified_bessel_k0(x) * x.sqrt(), _DECAY_START),
    _inverted(lambda x: special.scaled_modified_bessel_k1(x) * x.sqrt(), _DECAY_START),
)


def _k(order: int, is_scaled: bool, x: Node) -> Node:
    if order == 0:
        near = _NEAR_K0(x) - log(x) * _NEAR_I0(x)
    else:
        near = where(x.eq(0), math.inf, _NEAR_K1(x) / x + log(x) * x * _NEAR_I1(x))
    far = _FAR_K[order](x) / apply("sqrt", x)
    near, far = (near * exp(x), far) if is_scaled else (near, far * exp(-x))
    return where(x <= _DECAY_START, near, far)


# ---- J and Y: the functions that oscillate

_NEAR_J0 = _even(special.bessel_j0, _WAVES_START)
_NEAR_J1 = _even(lambda x: special.bessel_j1(x) / x, _WAVES_START)
_NEAR_Y0 = _even(
    lambda x: special.bessel_y0(x) - 2 / math.pi * x.log() * special.bessel_j0(x), _WAVES_START
)
_NEAR_Y1 = _even(
    lambda x: (special.bessel_y1(x) - 2 / math.pi * x.log() * special.bessel_j1(x)) * x,
    _WAVES_START,
)


class _Waves:
    """Far from zero, `J + iY` is `exp(i * phase) / sqrt(x)` times a factor that changes slowly."""

    def __init__(self, order: int) -> None:
        self._delay = (2 * order + 1) * math.pi / 4
        j, y = (getattr(special, f"bessel_{kind}{order}") for kind in "jy")

        def factor(x: Tensor) -> Tensor:
            return (j(x) + 1j * y(x)) * (-1j * (x - self._delay)).exp() * x.sqrt()

        # The small imaginary part needs no more digits after the point than the real one.
        self._real = _inverted(lambda x: factor(x).real, _WAVES_START)
        self._imaginary = _inverted(lambda x: 1 + factor(x).imag, _WAVES_START)

    def j(self, x: Node) -> Node:
        p, q, cosine, sine = self._parts(x)
        return (p * cosine - q * sine) / apply("sqrt", x)

    def y(self, x: Node) -> Node:
        p, q, cosine, sine = self._parts(x)
        return (p * sine + q * cosine) / apply("sqrt", x)

    def _parts(self, x: Node) -> tuple[Node, Node, Node, Node]:
        phase = x - self._delay
        return self._real(x), self._imaginary(x) - 1, apply("cos", phase), apply("sin", phase)


_WAVES = _Waves(0), _Waves(1)


@pointwise("special_bessel_j0", floating=True)
def j0(x: Node) -> Node:
    return where(abs(x) <= _WAVES_START, _NEAR_J0(x), _WAVES[0].j(abs(x)))


@pointwise("special_bessel_j1", floating=True)
def j1(x: Node) -> Node:
    sign = apply("copysign", const(1, x.dtype), x)
    return where(abs(x) <= _WAVES_START, x * _NEAR_J1(x), sign * _WAVES[1].j(abs(x)))


@pointwise("special_bessel_y0", floating=True)
def y0(x: Node) -> Node:
    near = _NEAR_Y0(x) + 2 / math.pi * log(x) * _NEAR_J0(x)
    return where(x <= _WAVES_START, near, _WAVES[0].y(x))


@pointwise("special_bessel_y1", floating=True)
def y1(x: Node) -> Node:
    near = _NEAR_Y1(x) / x + 2 / math.pi * log(x) * x * _NEAR_J1(x)
    return where(x <= _WAVES_START, where(x.eq(0), -math.inf, near), _WAVES[1].y(x))


@pointwise("special_spherical_bessel_j0", floating=True)
def spherical_j0(x: Node) -> Node:
    return where(x.eq(0), 1, where(abs(x).eq(math.inf), 0, apply("sin", x) / x))


for _order in (0, 1):
    pointwise(f"special_modified_bessel_k{_order}", floating=True)(partial(_k, _order, False))
    pointwise(f"special_scaled_modified_bessel_k{_order}", floating=True)(partial(_k, _order, True))
