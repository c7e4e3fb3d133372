"""Gradients of upsampling and of `grid_sample`: each output's gradient goes back to its taps."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from ruda_fusion.ir.node import Node, apply, const, index, inside, where
from ruda_fusion.lowering.array import (
    Array,
    Index,
    Scatter,
    Shape,
    each,
    every_index,
    literal,
    replaced,
    require,
    same_shape,
)
from ruda_fusion.lowering.call import LoweringCall, lookup
from ruda_fusion.lowering.ops import resampling, warping
from ruda_fusion.lowering.ops.accumulation import accumulated, as_array, keep_eagers_order, zeros
from ruda_fusion.lowering.ops.gradients.windows import Tap, gathered
from ruda_fusion.lowering.ops.reductions import total
from ruda_fusion.lowering.table import lowers
from ruda_fusion.symbolic import Int, is_zero


def _picked(choices: Sequence[Node], number: Int) -> Node:
    """`choices[number]`, where the number is a loop variable."""
    first, *others = choices
    return where(inside([-number]), first, _picked(others, number - 1)) if others else first


def _spread(
    call: LoweringCall, grad: Array, dim: int, size: Int, taps: Callable[[Int], resampling.Taps]
) -> Array | Scatter:
    """The gradient of resampling along one axis, whose input had `size` elements."""
    shape = (*grad.shape, len(taps(0)))

    def term(at: Index) -> Node:
        return _picked([weight for _, weight in taps(at[dim])], at[-1]) * grad[at[:-1]]

    def target(at: Index) -> Index:
        source = _picked([source for source, _ in taps(at[dim])], at[-1])
        return replaced(at[:-1], dim, lookup(source, size))

    start = zeros(replaced(grad.shape, dim, size), grad.dtype)
    return accumulated(call, start, Array.of(shape, term), target)


def _by_scatters(
    call: LoweringCall, grad: Array, shape: Shape, scales: Any, taps: Callable[..., resampling.Taps]
) -> Array | Scatter:
    """The gradient of upsampling, axis by axis. `taps` is as `resampling.linear_taps`."""
    result: Array | Scatter = grad.widened()
    for dim, scale in enumerate(scales, start=2):
        own = partial(taps, grad.dtype.compute, shape[dim], grad.shape[dim], scale)
        result = _spread(call, as_array(call, result), dim, shape[dim], own)
    return as_array(call, result) if grad.dtype.is_half else result


def _is_doubled(counts: Shape, shape: Shape, scales: Any) -> bool:
    """Whether the factor is 2. No rounding then decides which outputs read an element.

    So the gradient can be a gather, which fuses better than a scatter and needs no atomics.
    """
    axes = zip(counts, shape[2:], scales, strict=True)
    return all(is_zero(n - 2 * size) and (s is None or literal(s) == 2) for n, size, s in axes)


def _by_gather(grad: Array, shape: Shape, taps: Callable[..., list[Tap]]) -> Array:
    grad, shape = grad.widened(), tuple(shape)
    along = list(map(taps, every_index(shape)[2:], shape[2:]))
    return gathered(grad, shape, along, grad.__getitem__)


def _check(grad: Array, counts: Shape, shape: Shape) -> None:
    require(grad.dtype.is_float and same_shape(grad.shape, (*shape[:2], *counts)))


def _nearest(
    centre: float, call: LoweringCall, grad: Array, counts: Shape, shape: Shape, *scales: Any
) -> Array | Scatter:
    _check(grad, counts, shape)
    if _is_doubled(counts, shape, scales):
        return _by_gather(grad, shape, lambda i, size: [Tap(2 * i), Tap(2 * i + 1)])
    keep_eagers_order(call, grad.dtype)

    def target(at: Index) -> Index:
        source = partial(resampling.nearest_source, grad.dtype, centre)
        return (*at[:2], *map(source, shape[2:], counts, scales, at[2:]))

    return accumulated(call, zeros(shape, grad.dtype), grad, target)


def _linear(
    call: LoweringCall, grad: Array, counts: Shape, shape: Shape, align_corners: bool, *scales: Any
) -> Array | Scatter:
    _check(grad, counts, shape)
    dtype = grad.dtype.compute

    def tap(i: Int, size: Int, output: Int) -> Tap:
        at = resampling.position_of(index(output).to(dtype), size, 2 * size, align_corners, None)
        at = apply("min", apply("max", at, 0), index(size - 1).to(dtype))
        return Tap(output, weight=apply("max", 1 - abs(at - index(i).to(dtype)), 0))

    if len(counts) < 3 and _is_doubled(counts, shape, scales):
        return _by_gather(
            grad, shape, lambda i, size: [tap(i, size, 2 * i + step) for step in range(-1, 3)]
        )
    return _blended(resampling.linear_taps, call, grad, counts, shape, align_corners, *scales)


def _blended(
    taps: Callable[..., resampling.Taps],
    call: LoweringCall,
    grad: Array,
    counts: Shape,
    shape: Shape,
    align_corners: bool,
    *scales: Any,
) -> Array | Scatter:
    _check(grad, counts, shape)
    # Devices differ in whether they give a neighbour a weight of 0, or skip it.
    require(
        not any(is_zero(n - size) for n, size in zip(counts, shape[2:], strict=True)), "no change"
    )
    return _by_scatters(call, grad, shape, scales, partial(taps, align_corners))


def _small_input(named: dict[str, Any]) -> None:
    shape, sizes = named["grad_output"].shape, named["input_size"]
    named.update({name: None for name in resampling.SCALES if name in named})
    named.update(output_size=shape[2:], input_size=[*shape[:2], *(min(n, 2) for n in sizes[2:])])


def _register(name: str, rule: Callable[..., Array | Scatter]) -> None:
    lowers(f"{name}_backward.default", literal=resampling.SCALES, shrink=_small_input)(rule)


for _rank, _name in enumerate(("linear", "bilinear", "trilinear"), start=1):
    _register(f"upsample_nearest{_rank}d", partial(_nearest, 0))
    _register(f"_upsample_nearest_exact{_rank}d", partial(_nearest, 0.5))
    _register(f"upsample_{_name}{_rank}d", _linear)
_register("upsample_bicubic2d", partial(_blended, resampling.cubic_taps))


@lowers("grid_sampler_2d_backward.default", shrink=warping.two_coordinates)
def grid_sample_backward(
    call: LoweringCall,
    grad: Array,
    x: Array,
    grid: Array,
    mode: int,
    padding: int,
    align_corners: bool,
    wanted: Sequence[bool],
) -> list[Array | Scatter | None]:
    sampler = warping.Sampler(x, grid, mode, padding, align_corners)
    require(same_shape(grad.shape, sampler.shape))
    image = _to_the_image(call, sampler, grad) if wanted[0] else None
    return [image, _to_the_grid(call, sampler, grad)]


def _to_the_image(call: LoweringCall, sampler: warping.Sampler, grad: Array) -> Array | Scatter:
    def tap(at: Index, axis: int) -> warping.Pixel:
        """Along one axis, the tap that the last two indices choose."""
        choices = zip(*sampler.taps(at[:4], axis), strict=True)
        return warping.Pixel(*(_picked(own, at[4 + axis]) for own in choices))

    def term(at: Index) -> Node:
        row, column = tap(at, 0), tap(at, 1)
        share = row.weight * column.weight * grad[at[:4]]
        return where(row.is_inside & column.is_inside, share, 0)

    def target(at: Index) -> Index:
        return (*at[:2], *sampler.place(tap(at, 0), tap(at, 1)))

    terms = Array.of((*grad.shape, sampler.width, sampler.width), term)
    return accumulated(call, zeros(sampler.image.shape, grad.dtype), terms, target)


def _to_the_grid(call: LoweringCall, sampler: warping.Sampler, grad: Array) -> Array:
    if sampler.width == 1:
        return zeros(sampler.grid.shape, grad.dtype)
    weighs_padding = call.features.grid_sample_weighs_padding

    def slope(axis: int, at: Index) -> Node:
        """The derivative of a sample by its position along an axis, times its gradient."""
        result = const(0, grad.dtype)
        for other in sampler.taps(at, 1 - axis):
            for own, sign in zip(sampler.taps(at, axis), (-1, 1), strict=True):
                pixel = sampler.image[(*at[:2], *sampler.place(*(own, other)[:: 1 - 2 * axis]))]
                is_inside, weight = own.is_inside & other.is_inside, sign * other.weight * grad[at]
                weighed, skipped = where(is_inside, pixel, 0) * weight, pixel * weight
                result += weighed if weighs_padding else where(is_inside, skipped, 0)
        return result

    def along(axis: int) -> Array:
        summed = total(call, Array.of(grad.shape, partial(slope, axis)), [1])
        factors = Array.of(summed.shape, partial(sampler.stretch, axis=axis))
        return each(lambda a, b: a * b, summed, factors).squeeze([1])

    by_x, by_y = along(1), along(0)
    return Array.of(sampler.grid.shape, lambda at: _picked([by_x[at[:3]], by_y[at[:3]]], at[3]))
