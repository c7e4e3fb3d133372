"""Normalisations, softmax, and the NLL and MSE losses."""

import math
from collections.abc import Sequence
from typing import Any

from ruda_fusion.ir.dtypes import FLOAT16, FLOAT32, FLOAT64, INT64
from ruda_fusion.ir.node import Node, apply, check, const, index, where
from ruda_fusion.lowering.array import (
    Array,
    Index,
    Operand,
    Shape,
    each,
    number,
    require,
    same_shape,
)
from ruda_fusion.lowering.call import LoweringCall, count, lie_in, lookup
from ruda_fusion.lowering.ops.arithmetic import fma
from ruda_fusion.lowering.ops.functions import log
from ruda_fusion.lowering.ops.layout import may_be_channels_last
from ruda_fusion.lowering.ops.losses import MEAN, NONE
from ruda_fusion.lowering.ops.reductions import average, moments, total
from ruda_fusion.lowering.probe import zeroed
from ruda_fusion.lowering.table import lowers
from ruda_fusion.symbolic import Int, decide, divide, equal, hint, is_zero, product

# Times this, any number of the type has a square that millions of others can be added to.
_SHRINK = {FLOAT32: 2.0**-80, FLOAT64: 2.0**-530}


def _statistics(
    call: LoweringCall, x: Array, dims: Sequence[int], eps: Any
) -> tuple[Array, Array, Array]:
    """The mean, the biased variance, and the reciprocal of the standard deviation.

    A variance that overflows would turn huge data into zeros, and so hide a run that has diverged.
    A second sum, of shrunken squares, then gives the deviation.
    """
    mean, _, squares, _ = moments(call, x, dims)
    n, shrink = count(x, dims, x.dtype), _SHRINK[x.dtype]
    variance = each(lambda s: s * (1 / n), squares(1))
    scale = inverse_root(variance, eps)
    if call.dtype is FLOAT16:
        return mean, variance, scale

    def rescued(variance: Node, scale: Node, shrunk: Node) -> Node:
        return where(abs(variance) < math.inf, scale, apply("rsqrt", shrunk * (1 / n)) * shrink)

    return mean, variance, each(rescued, variance, scale, squares(shrink))


def inverse_root(variance: Array, eps: Any) -> Array:
    return each(lambda v: apply("rsqrt", v + number(eps, v.dtype)), variance)


def affine(x: Array, weight: Array | None, bias: Array | None) -> Array:
    """`x * weight + bias`, where either parameter may be absent."""
    if weight is not None and bias is not None:
        return each(fma, x, weight.to(x.dtype), bias.to(x.dtype))
    if weight is not None:
        return each(lambda a, w: a * w, x, weight.to(x.dtype))
    return x if bias is None else each(lambda a, b: a + b, x, bias.to(x.dtype))


def standardise(x: Array, mean: Array, scale: Array) -> Array:
    return each(lambda a, m, s: (a - m) * s, x, mean, scale)


def trailing(x: Array, shape: Shape, *parameters: Array | None) -> list[int]:
    """The last axes of `x`, which a layer norm reduces. They and the parameters have `shape`."""
    shapes = [x.shape[-len(shape) :], *(p.shape for p in parameters if p is not None)]
    require(all(same_shape(own, shape) for own in shapes))
    return list(range(x.rank - len(shape), x.rank))


def small_normalized_shape(named: dict[str, Any]) -> None:
    named["normalized_shape"] = list(named["input"].shape[-len(named["normalized_shape"]) :])


@lowers("native_layer_norm", shrink=small_normalized_shape)
def layer_norm(
    call: LoweringCall, x: Array, shape: Shape, weight: Any, bias: Any, eps: Any
) -> list[Array]:
    x = x.widened()
    mean, _, scale = _statistics(call, x, trailing(x, shape, weight, bias), eps)
    return [affine(standardise(x, mean, scale), weight, bias), mean, scale]


@lowers("_fused_rms_norm", shrink=small_normalized_shape)
def rms_norm(call: LoweringCall, x: Array, shape: Shape, weight: Any, eps: Any) -> list[Array]:
    x = x.widened()
    squares = average(call, each(lambda a: a * a, x), trailing(x, shape, weight))
    machine_epsilon = 2.0 ** (-23 if x.dtype.itemsize == 4 else -52)
    scale = inverse_root(squares, machine_epsilon if eps is None else eps)
    return [affine(each(lambda a, s: a * s, x, scale), weight, None), scale]


def per_channel(x: Array, values: Array | None) -> Any:
    """A vector of per-channel values, shaped to broadcast against `x`. None stays None."""
    if values is None:
        return None
    require(same_shape(values.shape, x.shape[1:2]))
    return values.to(x.dtype).unsqueeze(1, x.rank - 2)


def small_groups(named: dict[str, Any]) -> None:
    batch, channels, *rest = named["input"].shape
    named.update(
        N=batch, C=channels, HxW=math.prod(rest), group=channels if named["group"] > 1 else 1
    )


def in_groups(x: Array, sizes: Sequence[Int], groups: int) -> Array:
    """`x` with its channel axis split into groups and their members. `sizes` are N, C and HxW."""
    require(groups > 0 and 0 not in x.shape)
    require(same_shape(sizes, (*x.shape[:2], product(x.shape[2:]))))
    batch, channels, *rest = x.shape
    members, left = divide(channels, groups)
    require(is_zero(left))
    shape = (batch, groups, members, *rest)
    return Array.of(shape, lambda at: x[(at[0], at[1] * members + at[2], *at[3:])])


def out_of_groups(x: Array) -> Array:
    """The inverse of `in_groups`."""
    batch, groups, members, *rest = x.shape
    shape = (batch, groups * members, *rest)
    return Array.of(shape, lambda at: x[(at[0], *divide(at[1], members), *at[2:])])


@lowers("native_group_norm", shrink=small_groups)
def group_norm(
    call: LoweringCall,
    x: Array,
    weight: Any,
    bias: Any,
    n: Int,
    c: Int,
    area: Int,
    groups: int,
    eps: Any,
) -> list[Array]:
    x = x.widened()
    grouped = in_groups(x, (n, c, area), groups)
    dims = range(2, grouped.rank)
    mean, _, scale = _statistics(call, grouped, dims, eps)
    result = out_of_groups(standardise(grouped, mean, scale))
    result = affine(result, per_channel(x, weight), per_channel(x, bias))
    return [result, mean.squeeze(dims), scale.squeeze(dims)]


@lowers("native_batch_norm.default")
def batch_norm(
    call: LoweringCall,
    x: Array,
    weight: Any,
    bias: Any,
    running_mean: Operand | None,
    running_variance: Operand | None,
    training: bool,
    momentum: Any,
    eps: Any,
) -> list[Array]:
    x = x.widened()
    dims = [0, *range(2, x.rank)]
    mean, variance = per_channel(x, running_mean), per_channel(x, running_variance)
    if training:
        require(decide(2, product(x.shape[d] for d in dims)), "too few elements")
        mean, variance, scale = _statistics(call, x, dims, eps)
        n, rate = count(x, dims, x.dtype), number(momentum, x.dtype)
        unbiased = each(lambda v: v * (n / (n - 1)), variance)
        for running, seen in ((running_mean, mean), (running_variance, unbiased)):
            if running is not None:
                old, new = running.to(x.dtype), seen.squeeze(dims)
                call.updates.append(
                    (running, each(lambda a, b: a * (1 - rate) + b * rate, old, new))
                )
    else:
        scale = inverse_root(variance, eps)
    result = affine(standardise(x, mean, scale), per_channel(x, weight), per_channel(x, bias))
    return [result, mean.reshape(x.shape[1:2]), scale.reshape(x.shape[1:2])]


@lowers("cudnn_batch_norm.default")
def cudnn_batch_norm(call: LoweringCall, *args: Any) -> list[Array]:
    x, *_, training, momentum, _ = args
    # cuDNN's channels-last training kernel fills a reserve buffer, which its backward pass needs.
    # The other kernels leave that fourth result empty.
    require(not (training and may_be_channels_last(x)), "cuDNN keeps a reserve")
    require(0 <= momentum.sample <= 1, "unusual momentum")
    return [*batch_norm(call, *args), Array((0,), const(0, call.dtypes[3]))]


def _exponentials(call: LoweringCall, x: Array, dim: int) -> tuple[Array, Array, Array, Array]:
    """The parts of a stable softmax: the maximum, `x - max`, `exp(x - max)`, and its sum."""
    dims = [x.axis(dim)]
    top = call.reduce("max", x, dims)
    shifted = each(lambda a, m: a - m, x, top)
    # No argument is positive, so the quick form errs by less than the subtraction did.
    powers = each(lambda a: apply("quick_exp", a), shifted)
    return top, shifted, powers, call.reduce("add", powers, dims)


@lowers("_softmax")
def softmax(call: LoweringCall, x: Array, dim: int, half_to_float: bool) -> Array:
    _, _, powers, sums = _exponentials(call, x.widened(), dim)
    return each(lambda p, s: p * (1 / s), powers, sums)


@lowers("_safe_softmax")
def safe_softmax(call: LoweringCall, x: Array, dim: int, dtype: Any) -> Array:
    top, _, powers, sums = _exponentials(call, x.to(call.dtype).widened(), dim)
    return each(lambda m, p, s: where(m.eq(-math.inf), 0, p * (1 / s)), top, powers, sums)


@lowers("_log_softmax")
def log_softmax(call: LoweringCall, x: Array, dim: int, half_to_float: bool) -> Array:
    _, shifted, _, sums = _exponentials(call, x.widened(), dim)
    return each(lambda a, s: a - log(s), shifted, sums)


class Labels:
    """The targets of an NLL loss: the class of each row of `x`, and the row's weight."""

    def __init__(
        self, call: LoweringCall, x: Array, target: Operand, weight: Array | None, ignored: Int
    ) -> None:
        self.dim = dim = min(1, x.rank - 1)
        self._target, self._weight, self._ignored = target, weight, ignored
        self._classes, self._dtype = x.shape[dim], x.dtype.compute
        require(same_shape(target.shape, x.shape[:dim] + x.shape[dim + 1 :]) and 0 not in x.shape)
        require(weight is None or (weight.rank == 1 and equal(weight.shape[0], self._classes)))
        stop, skipped = hint(self._classes), hint(ignored)

        def valid(labels: Any) -> bool:
            return lie_in(labels, 0, stop) or lie_in(labels[labels.long() != skipped], 0, stop)

        call.expect(target, valid, range(stop))

    def is_counted(self, at: Index) -> Node:
        """Whether a row's label is other than `ignore_index`."""
        return self._target[at].to(INT64).ne(index(self._ignored))

    def label(self, at: Index) -> Int:
        """A row's bounds-checked class, or 0 for an ignored row."""
        position = where(self.is_counted(at), self._target[at].to(INT64), 0)
        return lookup(check(position, self._classes), self._classes)

    def weight_of(self, at: Index) -> Node:
        if self._weight is None:
            return const(1, self._dtype)
        return self._weight[[self.label(at)]].to(self._dtype)


@lowers("nll_loss_forward", "nll_loss2d_forward", shrink=zeroed("target"))
def nll_loss(
    call: LoweringCall, x: Array, target: Operand, weight: Any, reduction: int, ignored: Int
) -> list[Array]:
    x, labels = x.widened(), Labels(call, x, target, weight, ignored)
    is_counted, weight_of, dim = labels.is_counted, labels.weight_of, labels.dim

    def loss(at: Index) -> Node:
        score = x[(*at[:dim], labels.label(at), *at[dim:])]
        return where(is_counted(at), -score * weight_of(at), 0)

    losses = Array.of(target.shape, loss)
    if reduction == NONE and target.rank:
        return [losses, Array((), const(0, x.dtype))]
    row_weights = Array.of(target.shape, lambda at: where(is_counted(at), weight_of(at), 0))
    dims = range(target.rank)
    result, weights = (total(call, part, dims).squeeze(dims) for part in (losses, row_weights))
    return [each(lambda a, b: a / b, result, weights) if reduction == MEAN else result, weights]


@lowers("mse_loss")
def mse_loss(call: LoweringCall, x: Array, target: Array, reduction: int) -> Array:
    squares = call.map(lambda a, b: (a - b) * (a - b), call.floating(x, target), x, target)
    if reduction == NONE:
        return squares
    dims = range(squares.rank)
    return (average if reduction == MEAN else total)(call, squares.widened(), dims).squeeze(dims)


@lowers("_weight_norm_interface.default")
def weight_norm(call: LoweringCall, direction: Array, length: Array, dim: int) -> list[Array]:
    """The weight that has these directions and lengths, and the norms of the directions."""
    others = [d for d in range(direction.rank) if d != direction.axis(dim)]
    direction = direction.widened()
    squares = total(call, each(lambda a: a * a, direction), others)
    require(same_shape(squares.shape, length.shape))
    norms = each(lambda s: apply("sqrt", s), squares)
    return [each(lambda v, g, n: v * (g / n), direction, length.widened(), norms), norms]
