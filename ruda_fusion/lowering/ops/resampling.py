"""Nearest, linear and cubic upsampling."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

from ruda_fusion.ir.dtypes import FLOAT32, FLOAT64, INT64, DType
from ruda_fusion.ir.node import Node, apply, const, index
from ruda_fusion.lowering.array import Array, Index, Shape, each, literal, replaced, require
from ruda_fusion.lowering.call import LoweringCall, lookup
from ruda_fusion.lowering.table import lowers
from ruda_fusion.symbolic import Int, floordiv, is_zero

# The names of the scale factors in the ops' schemas.
SCALES = ("scales", "scales_d", "scales_h", "scales_w")
# The input elements that an output blends along one axis: each one's position, and its weight.
Taps = list[tuple[Node, Node]]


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


def nearest_source(dtype: DType, centre: float, size: Int, count: Int, scale: Any, i: Int) -> Int:
    """The input element that output `i` copies. `centre` is 0.5 for "nearest-exact", and else 0."""
    for factor in (1, 2):
        if is_zero(count - factor * size):
            require(scale is None or literal(scale) == factor, "unusual scale")
            return floordiv(i, factor)
    require(dtype is not FLOAT64, "eager's choice of element depends on the layout")
    position = (index(i).to(FLOAT32) + centre) * _step(size, count, scale, FLOAT32)
    return lookup(apply("min", position.to(INT64), index(size - 1)), size)


def _nearest(x: Array, counts: Shape, scales: Sequence[Any], centre: float) -> Array:
    source = functools.partial(nearest_source, x.dtype, centre)
    shape = (*x.shape[:2], *counts)
    return Array.of(
        shape, lambda at: x[(*at[:2], *map(source, x.shape[2:], counts, scales, at[2:]))]
    )


def position_of(i: Node, size: Int, count: Int, align_corners: bool, scale: Any) -> Node:
    """The fractional position in an input axis of `size` of output element `i` of `count`."""
    if not align_corners:
        return apply("fma", _step(size, count, scale, i.dtype), i + 0.5, -0.5)
    if is_zero(count - 1):
        return const(0, i.dtype)
    return index(size - 1).to(i.dtype) / index(count - 1).to(i.dtype) * i


def linear_taps(
    align_corners: bool, dtype: DType, size: Int, count: Int, scale: Any, i: Int
) -> Taps:
    """The taps of output `i` of `count`, along an axis whose input has `size` elements."""
    last = index(size - 1)
    position = position_of(index(i).to(dtype), size, count, align_corners, scale)
    position = position if align_corners else apply("max", position, 0)
    low = apply("min", position.to(INT64), last)
    fraction = apply("min", position - low.to(dtype), 1)
    return [(low, 1 - fraction), (apply("min", low + 1, last), fraction)]


def cubic_taps(
    align_corners: bool, dtype: DType, size: Int, count: Int, scale: Any, i: Int
) -> Taps:
    """The same for Keys's cubic convolution, with a slope of -3/4 at a distance of one pixel."""

    def near(d: Node) -> Node:
        return (1.25 * d - 2.25) * d * d + 1

    def far(d: Node) -> Node:
        return ((3.75 - 0.75 * d) * d - 6) * d + 3

    position = position_of(index(i).to(dtype), size, count, align_corners, scale)
    low = apply("floor", position)
    t = position - low
    return [
        (apply("min", apply("max", low.to(INT64) + tap, 0), index(size - 1)), weight)
        for tap, weight in enumerate((far(t + 1), near(t), near(1 - t), far(2 - t)), start=-1)
    ]


def _blended(
    taps: Callable[..., Taps], x: Array, dim: int, count: Int, align_corners: bool, scale: Any
) -> Array:
    """Interpolation along one axis, to `count` elements."""
    size = x.shape[dim]

    def element(at: Index) -> Node:
        own = taps(align_corners, x.dtype, size, count, scale, at[dim])
        terms = (weight * x[replaced(at, dim, lookup(source, size))] for source, weight in own)
        return functools.reduce(operator.add, terms)

    return Array.of(replaced(x.shape, dim, count), element)


def _linear(
    call: LoweringCall, x: Array, dim: int, count: Int, align_corners: bool, scale: Any
) -> Array:
    blends_with_itself = (
        call.features.upsampling_blends_element_with_itself
        and is_zero(count - x.shape[dim])
        and (scale is None or literal(scale) == 1)
    )
    if blends_with_itself:
        return each(lambda a: a + 0 * a, x)
    return _blended(linear_taps, x, dim, count, align_corners, scale)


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
_add_blend("bicubic2d", lambda call, *args: _blended(cubic_taps, *args))
