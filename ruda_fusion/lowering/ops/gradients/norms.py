"""Gradients of normalisations and of softmax.

A rule gives every gradient. Those that the caller's mask leaves undefined are dropped.
"""

import operator
from collections.abc import Sequence
from typing import Any

from ruda_fusion.ir.node import apply
from ruda_fusion.lowering.array import Array, Shape, each, require, same_shape
from ruda_fusion.lowering.call import LoweringCall, count
from ruda_fusion.lowering.ops.norms import (
    affine,
    in_groups,
    inverse_root,
    out_of_groups,
    per_channel,
    small_groups,
    small_normalized_shape,
    standardise,
    trailing,
)
from ruda_fusion.lowering.ops.reductions import average, total
from ruda_fusion.lowering.table import lowers
from ruda_fusion.symbolic import Int, equal, product


def _times(a: Array, b: Array) -> Array:
    return each(operator.mul, a, b)


def _widened_pair(grad: Array, x: Array) -> tuple[Array, Array]:
    require(same_shape(grad.shape, x.shape))
    return grad.widened(), x.to(grad.dtype.compute)


def _saved(values: Array, x: Array, dims: Sequence[int]) -> Array:
    """A statistic of the forward pass, in the shape that reducing `dims` leaves."""
    shape = [1 if d in dims else size for d, size in enumerate(x.shape)]
    require(equal(values.numel, product(shape)))
    return values.to(x.dtype).reshape(shape)


def _projected(
    grad: Array, normal: Array, grad_mean: Array, projection: Array, scale: Array
) -> Array:
    """The input's gradient: `(grad - grad_mean - normal * projection) * scale`.

    `normal` is the standardised input, and `projection` is the mean of `grad * normal`.
    Standardising undoes both parts that are subtracted.
    """
    return each(
        lambda g, n, a, b, s: (g - a - n * b) * s, grad, normal, grad_mean, projection, scale
    )


def _over_rows(call: LoweringCall, x: Array, dims: Sequence[int]) -> Array:
    """The sum over the leading axes, which are those not in `dims`."""
    rows = range(x.rank - len(dims))
    return total(call, x, rows).squeeze(rows)


@lowers("native_layer_norm_backward.default", shrink=small_normalized_shape)
def layer_norm_backward(
    call: LoweringCall, grad: Array, x: Array, shape: Shape, mean: Array, scale: Array, *rest: Any
) -> list[Array]:
    weight, bias, _ = rest
    grad, x = _widened_pair(grad, x)
    dims = trailing(x, shape, weight, bias)
    scale = _saved(scale, x, dims)
    normal, inner = standardise(x, _saved(mean, x, dims), scale), affine(grad, weight, None)
    grad_mean, projection = (average(call, part, dims) for part in (inner, _times(inner, normal)))
    sums = (_over_rows(call, part, dims) for part in (_times(grad, normal), grad))
    return [_projected(inner, normal, grad_mean, projection, scale), *sums]


@lowers("_fused_rms_norm_backward", shrink=small_normalized_shape)
def rms_norm_backward(
    call: LoweringCall, grad: Array, x: Array, shape: Shape, scale: Array, weight: Any, mask: Any
) -> list[Array]:
    grad, x = _widened_pair(grad, x)
    dims = trailing(x, shape, weight)
    scale = _saved(scale, x, dims)
    normal, inner = _times(x, scale), affine(grad, weight, None)
    projection = average(call, _times(inner, normal), dims)
    result = each(lambda g, n, b, s: (g - n * b) * s, inner, normal, projection, scale)
    return [result, _over_rows(call, _times(grad, normal), dims)]


def _small_statistics(named: dict[str, Any]) -> None:
    small_groups(named)
    for name in ("mean", "rstd"):
        named[name] = named[name].new_ones(named["N"], named["group"])


@lowers("native_group_norm_backward.default", shrink=_small_statistics)
def group_norm_backward(
    call: LoweringCall, grad: Array, x: Array, mean: Array, scale: Array, weight: Any, *rest: Any
) -> list[Array]:
    grad, x = _widened_pair(grad, x)
    sizes: list[Int] = list(rest[:3])
    groups = rest[3]
    grouped = in_groups(x, sizes, groups)
    dims, area = range(2, grouped.rank), range(2, x.rank)

    def for_channels(values: Array) -> Array:
        return out_of_groups(values.expand(grouped.shape[:3] + (1,) * len(area)))

    def group_mean(sums: Array) -> Array:
        weighted = affine(sums, per_channel(x, weight), None)
        whole = total(call, in_groups(weighted, (*sizes[:2], 1), groups), [2])
        return for_channels(each(lambda s: s / count(grouped, dims, s.dtype), whole))

    mean, scale = (for_channels(_saved(saved, grouped, dims)) for saved in (mean, scale))
    normal = standardise(x, mean, scale)
    # The sums over each channel of each sample serve all three gradients.
    along, plain = (total(call, part, area) for part in (_times(grad, normal), grad))
    inner = affine(grad, per_channel(x, weight), None)
    result = _projected(inner, normal, group_mean(plain), group_mean(along), scale)
    return [result, *(total(call, sums, [0]).squeeze([0, *area]) for sums in (along, plain))]


@lowers("native_batch_norm_backward.default")
def batch_norm_backward(
    call: LoweringCall, grad: Array, x: Array, weight: Array | None, *rest: Any
) -> list[Array]:
    running_mean, running_variance, mean, scale, training, eps, _ = rest
    grad, x = _widened_pair(grad, x)
    dims = [0, *range(2, x.rank)]
    if training:
        mean, scale = per_channel(x, mean), per_channel(x, scale)
    else:
        mean = per_channel(x, running_mean)
        scale = inverse_root(per_channel(x, running_variance), eps)
    normal = standardise(x, mean, scale)
    along, plain = (total(call, part, dims) for part in (_times(grad, normal), grad))
    size = count(x, dims, x.dtype)
    grad_mean, projection = (each(lambda s: s / size, sums) for sums in (plain, along))
    scale = affine(scale, per_channel(x, weight), None)
    result = (
        _projected(grad, normal, grad_mean, projection, scale) if training else _times(grad, scale)
    )
    return [result, along.squeeze(dims), plain.squeeze(dims)]


def _without_reserve(named: dict[str, Any]) -> None:
    require(not named["reserveSpace"].numel(), "cuDNN's reserve has no miniature")


@lowers("cudnn_batch_norm_backward.default", shrink=_without_reserve)
def cudnn_batch_norm_backward(call: LoweringCall, x: Array, grad: Array, *rest: Any) -> list[Array]:
    *tensors, eps, _ = rest
    return batch_norm_backward(call, grad, x, *tensors, True, eps, None)


@lowers("_softmax_backward_data.default")
def softmax_backward(
    call: LoweringCall, grad: Array, y: Array, dim: int, input_dtype: Any
) -> Array:
    own = grad.dtype
    grad, y = _widened_pair(grad, y)
    if not call.features.softmax_backward_rounds_products:
        sums = call.reduce("add", _times(grad, y), [y.axis(dim)])
        return each(lambda g, p, s: (g - s) * p, grad, y, sums)
    products = _times(grad, y).to(own).widened()
    sums = call.reduce("add", products, [y.axis(dim)])
    return each(lambda t, p, s: apply("fma", -p, s, t), products, y, sums)


@lowers("_log_softmax_backward_data.default")
def log_softmax_backward(
    call: LoweringCall, grad: Array, y: Array, dim: int, input_dtype: Any
) -> Array:
    grad, y = _widened_pair(grad, y)
    sums = call.reduce("add", grad, [y.axis(dim)])
    return each(lambda g, a, s: g - apply("quick_exp", a) * s, grad, y, sums)
