"""Nearest, linear and cubic upsampling."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

from ruda_fusion.ir.dtypes import FLOAT32, FLOAT64, INT64, DType
from ruda_fusion.ir.node import Node, apply, const, index
from ruda_fusion.lowering.array import Array, Index, Shape, literal, replaced, require
from ruda_fusion.lowering.call import LoweringCall, lookup
from ruda_fusion.lowering.table import lowers
from ruda_fusion.symbolic import Int, floordiv, is_zero

# The names of the scale factors in the ops' schemas.
SCALES = ("scales", "scales_d", "scales_h", "scales_w")


def _small_output(named: dict[str, Any]) -> None:
    named["output_size"] = [min(size, 2) for size in named["output_size"]]
    named.update({name: None for name in SCALES if name in named})


_OPTIONS: Any = {"literal": SCALES, "shrink": _small_output}


def _step(size: Int, count: Int, scale: Any, dtype: DType) -> Node:
    """The distance in the input between two neighbours of the output."""
    if scale is None:
        return index(size).to(dtype) / index(count).to(dtype)
    require(scale.sample > 0, "unusual scale")
    # Whether eager heeds a scale that changes nothing depends on the device and the layout.
    require(not is_zero(count - size) or literal(scale) == 1, "unusual scale")
    return scale.reciprocal(dtype)


def _nearest(x: Array, counts: Shape, scales: Sequence[Any], centre: float) -> Array:
    """Nearest-neighbour upsampling to `counts`. `centre` is 0.5 for "nearest-exact", and else 0."""

    def source(i: Int, size: Int, count: Int, scale: Any) -> Int:
        for factor in (1, 2):
            if is_zero(count - factor * size):
                require(scale is None or literal(scale) == factor, "unusual scale")
                return floordiv(i, factor)
        require(x.dtype is not FLOAT64, "eager's choice of element depends on the layout")
        position = (index(i).to(FLOAT32) + centre) * _step(size, count, scale, FLOAT32)
        return lookup(apply("min", position.to(INT64), index(size - 1)), size)

    shape = (*x.shape[:2], *counts)
    return Array.of(
        shape, lambda at: x[(*at[:2], *map(source, at[2:], x.shape[2:], counts, scales))]
    )


def position_of(i: Node, size: Int, count: Int, align_corners: bool, scale: Any) -> Node:
    """The fractional position in an input axis of `size` of output element `i` of `count`."""
    if not align_corners:
        return apply("fma", _step(size, count, scale, i.dtype), i + 0.5, -0.5)
    if is_zero(count - 1):
        return const(0, i.dtype)
    return index(size - 1).to(i.dtype) / index(count - 1).to(i.dtype) * i


def _linear(
    call: LoweringCall, x: Array, dim: int, count: Int, align_corners: bool, scale: Any
) -> Array:
    """Linear interpolation along one axis, to `count` elements."""
    size, dtype = x.shape[dim], x.dtype
    blends_with_itself = (
        call.features.upsampling_blends_element_with_itself
        and is_zero(count - size)
        and (scale is None or literal(scale) == 1)
    )

    def element(at: Index) -> Node:
        if blends_with_itself:
            return x[at] + 0 * x[at]
        last = index(size - 1)
        position = position_of(index(at[dim]).to(dtype), size, count, align_corners, scale)
        position = position if align_corners else apply("max", position, 0)
        low = apply("min", position.to(INT64), last)
        fraction = apply("min", position - low.to(dtype), 1)
        a, b = (x[replaced(at, dim, lookup(n, size))] for n in (low, apply("min", low + 1, last)))
        return (1 - fraction) * a + fraction * b

    return Array.of(replaced(x.shape, dim, count), element)


def _cubic(
    call: LoweringCall, x: Array, dim: int, count: Int, align_corners: bool, scale: Any
) -> Array:
    """Keys's cubic convolution along one axis, with a slope of -3/4 at a distance of one pixel."""
    size = x.shape[dim]

    def near(d: Node) -> Node:
        return (1.25 * d - 2.25) * d * d + 1

    def far(d: Node) -> Node:
        return ((3.75 - 0.75 * d) * d - 6) * d + 3

    def element(at: Index) -> Node:
        position = position_of(index(at[dim]).to(x.dtype), size, count, align_corners, scale)
        low = apply("floor", position)
        t = position - low
        terms = []
        for tap, weight in enumerate((far(t + 1), near(t), near(1 - t), far(2 - t)), start=-1):
            source = apply("min", apply("max", low.to(INT64) + tap, 0), index(size - 1))
            terms.append(weight * x[replaced(at, dim, lookup(source, size))])
        return functools.reduce(operator.add, terms)

    return Array.of(replaced(x.shape, dim, count), element)


def _add_blend(name: str, blend: Callable[..., Array]) -> None:
    """Register an upsampling op that applies `blend` along each spatial axis in turn."""

    @lowers(f"upsample_{name}.default", **_OPTIONS)
    def upsample(
        call: LoweringCall, x: Array, counts: Shape, align_corners: bool, *scales: Any
    ) -> Array:
        require(x.dtype.is_float, "integer interpolation")
        growths = map(operator.sub, counts, x.shape[2:])
        if call.features.upsampling_copies_at_same_size and all(map(is_zero, growths)):
            return x
        x = x.widened()
        for dim in reversed(range(len(counts))):
            x = blend(call, x, dim + 2, counts[dim], align_corners, scales[dim])
        return x


def _add_rules(rank: int, linear_name: str) -> None:
    for name, centre in ((f"upsample_nearest{rank}d", 0), (f"_upsample_nearest_exact{rank}d", 0.5)):
        lowers(f"{name}.default", exact=True, **_OPTIONS)(
            lambda call, x, counts, *scales, centre=centre: _nearest(x, counts, scales, centre)
        )
    _add_blend(f"{linear_name}{rank}d", _linear)


_add_rules(1, "linear")
_add_rules(2, "bilinear")
_add_rules(3, "trilinear")
_add_blend("bicubic2d", _cubic)
