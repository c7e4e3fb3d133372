"""The ops that fuse on complex tensors. Any other op leaves them to PyTorch.

This module must be imported after all of `ops/`, whose rules it extends.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

from ruda_fusion.ir.dtypes import FLOAT32, FLOAT64, complex_of
from ruda_fusion.ir.node import Node, apply, const, where
from ruda_fusion.lowering.array import Array, Scalar, each, literal, require
from ruda_fusion.lowering.call import LoweringCall
from ruda_fusion.lowering.complex.formulas import Parts, scaled_magnitude
from ruda_fusion.lowering.ops import arithmetic, reductions
from ruda_fusion.lowering.ops.functions import hypot
from ruda_fusion.lowering.ops.logic import isnan
from ruda_fusion.lowering.ops.reductions import Dims
from ruda_fusion.lowering.table import admit_complex, lowers, lowers_complex, pointwise

# These only move, make or compare elements.
_EXACT = """
    clone _to_copy copy cat stack constant_pad_nd flip roll repeat rot90 tril triu im2col
    reflection_pad1d reflection_pad2d reflection_pad3d
    replication_pad1d replication_pad2d replication_pad3d
    pixel_shuffle pixel_unshuffle channel_shuffle diag_embed eye
    slice_scatter.default select_scatter.default slice_backward.default select_backward.default
    index index_select gather take scatter index_copy index_fill.int_Scalar
    index_put _index_put_impl where masked_fill
    full full_like fill new_full zeros ones new_zeros new_ones zeros_like zero ones_like
    scalar_tensor eq ne isnan logical_and logical_or logical_xor logical_not any all count_nonzero
"""
# And these use only primitives that `expansion.py` knows.
# `index_add` is left out: by its layout, eager may multiply by 1 + 0j, which spreads an infinity.
_INEXACT = "mul reciprocal addcmul addcdiv exp log sqrt sum mean cumsum scatter_add put"


def real(z: Node) -> Node:
    return Node("real", z.dtype.part, (z,))


def imag(z: Node) -> Node:
    return Node("imag", z.dtype.part, (z,))


def from_parts(re: Node, im: Node) -> Node:
    return Node("complex", complex_of(re.dtype), (re, im))


def magnitude(z: Node) -> Node:
    return hypot(real(z), imag(z))


def compared_magnitudes(call: LoweringCall, x: Array) -> Array:
    """Magnitudes with eager's bits, on a device where PyTorch computes some of them.

    The gradient of an infinity norm goes to the elements whose `abs` equals the norm, and is NaN if
    none does. One of those two ops may be fused while the other runs in PyTorch.
    """
    if not call.features.has_libraries:
        return each(magnitude, x)
    if call.features.complex_abs_is_scaled_fma and x.dtype.part is FLOAT32:
        return each(lambda z: scaled_magnitude(Parts(real(z), imag(z))), x)
    is_known = call.features.complex_abs_is_correctly_rounded and x.dtype.part is FLOAT32
    require(is_known, "its last bit would differ")

    def formula(z: Node) -> Node:
        re, im = real(z).to(FLOAT64), imag(z).to(FLOAT64)
        size = apply("sqrt", re * re + im * im).to(FLOAT32)
        return where(Parts(real(z), imag(z)).is_infinite, math.inf, size)

    return each(formula, x)


# ---- Ops that make or take apart a complex number


@lowers("complex", exact=True, elementwise=True)
def complex_(call: LoweringCall, re: Any, im: Any) -> Array:
    require(isinstance(re, Array) and isinstance(im, Array), "copy between devices")
    return each(from_parts, re, im)


@lowers("polar", elementwise=True)
def polar(call: LoweringCall, size: Any, angle: Any) -> Array:
    require(isinstance(size, Array) and isinstance(angle, Array), "copy between devices")
    return each(lambda r, t: from_parts(r * apply("cos", t), r * apply("sin", t)), size, angle)


@pointwise("conj_physical", "_conj_physical", exact=True)
def conjugate(z: Node) -> Node:
    return from_parts(real(z), -imag(z)) if z.dtype.is_complex else z


@lowers("angle", elementwise=True)
def angle(call: LoweringCall, x: Array) -> Array:
    if x.dtype.is_complex:
        return each(lambda z: apply("atan2", imag(z), real(z)), x)
    return call.map(
        lambda a: where(isnan(a), a, (a < 0).to(a.dtype) * math.pi), call.floating(x), x
    )


admit_complex(*_EXACT.split(), "complex", "conj_physical", "_conj_physical", exact=True)
admit_complex(*_INEXACT.split(), "polar", "angle")

# ---- Ops whose formula differs for complex numbers

lowers_complex("abs")(compared_magnitudes)


@lowers_complex("neg")
def neg(call: LoweringCall, x: Array) -> Array:
    return each(lambda z: 0 - z if call.features.complex_neg_subtracts_from_zero else -z, x)


def _add(call: LoweringCall, x: Any, y: Any, alpha: Any, sign: int) -> Array:
    """Eager multiplies by `alpha` even if that is 1, which makes a NaN of an infinity's partner."""
    dtype = call.promoted(x, y)
    factor = const(sign, dtype)
    if isinstance(alpha, Scalar):
        factor = alpha.node(dtype) if sign > 0 else -alpha.node(dtype)
    return call.map(lambda a, b: a + factor * b, dtype, x, y)


lowers_complex("add")(lambda call, x, y, alpha=1: _add(call, x, y, alpha, 1))
lowers_complex("sub")(lambda call, x, y, alpha=1: _add(call, x, y, alpha, -1))
lowers_complex("rsub")(lambda call, x, y, alpha=1: _add(call, y, x, alpha, -1))


@lowers_complex("div")
def div(call: LoweringCall, x: Any, y: Any, rounding_mode: str | None = None) -> Array:
    dtype = call.promoted(x, y)
    if call.features.divides_by_reciprocal and isinstance(y, Scalar):
        return call.map(lambda a, b: a * (1 / b), dtype, x, y)
    return call.map(operator.truediv, dtype, x, y)


@lowers_complex("sgn")
def sgn(call: LoweringCall, x: Array) -> Array:
    def formula(z: Node) -> Node:
        size = magnitude(z)
        return where(size.eq(0), 0, from_parts(real(z) / size, imag(z) / size))

    return each(formula, x)


_POWERS: dict[Any, Callable[[Node], Node]] = {
    0: lambda z: const(1, z.dtype),
    1: lambda z: z,
    2: lambda z: z * z,
    -1: arithmetic.reciprocal,
    0.5: lambda z: apply("sqrt", z),
}


@lowers_complex("pow")
def power(call: LoweringCall, x: Any, exponent: Any) -> Array:
    is_plain = isinstance(exponent, Scalar) and not exponent.tensor_dtype
    require(is_plain and literal(exponent) in _POWERS, "a general power of a complex number")
    return call.map(_POWERS[literal(exponent)], call.promoted(x, exponent), x)


@lowers_complex("linalg_vector_norm")
def norm(
    call: LoweringCall, x: Array, order: Any, dim: Dims, keepdim: bool, *, dtype: Any
) -> Array:
    x, is_extreme = x.to(complex_of(call.dtype)), literal(order) in (math.inf, -math.inf)
    sizes = compared_magnitudes(call, x) if is_extreme else each(magnitude, x)
    return reductions.norm(call, sizes, order, dim, keepdim, dtype=dtype)


def _variance(call: LoweringCall, x: Array, dim: Dims, *, correction: Any, keepdim: bool) -> Array:
    parts = (each(part, x) for part in (real, imag))
    variances = (reductions.variance_and_mean(call, p, dim, correction, keepdim)[0] for p in parts)
    return each(operator.add, *variances)


lowers_complex("var.correction", "var.correction_out")(_variance)
lowers_complex("std.correction", "std.correction_out")(
    lambda *args, **kwargs: each(lambda v: apply("sqrt", v), _variance(*args, **kwargs))
)
