"""Scatters that accumulate: each value is added to its place, or else combined with what is there.

Where the device's own scatters use atomics, these do too, and the order of a sum varies from run to
run. So they then serve only ops whose order also varies in eager. Elsewhere the order is fixed.
"""

import operator
from typing import Any

from ruda_fusion.ir.dtypes import BOOL, INT32, INT64, DType
from ruda_fusion.ir.node import const, identity, index, where
from ruda_fusion.lowering.array import (
    Array,
    IndexMap,
    Operand,
    Scalar,
    Scatter,
    Shape,
    each,
    require,
    same_shape,
)
from ruda_fusion.lowering.call import LoweringCall, lookup
from ruda_fusion.lowering.ops import indexing
from ruda_fusion.lowering.ops.arithmetic import floor_quotient
from ruda_fusion.lowering.ops.ordering import from_sort_key, sort_key
from ruda_fusion.lowering.probe import zeroed
from ruda_fusion.lowering.table import lowers
from ruda_fusion.symbolic import Int, decide, unflatten

# A narrow tensor is widened whole, which pays only if it gets a value for this many elements.
MAX_ELEMENTS_PER_VALUE = 4
# The primitive for each `reduce` argument.
_COMBINES = {"sum": "add", "mean": "add", "prod": "mul", "amax": "max", "amin": "min"}


def accumulated(
    call: LoweringCall, x: Array, values: Array, target: IndexMap, combine: str = "add"
) -> Array | Scatter:
    """`x`, with each of `values` combined into the element at `target` of its index.

    Backends accumulate only types of 4 bytes or more, and take the extremes only of integers. Other
    cases go through a temporary of such a type, so a 16-bit sum is also rounded only once.
    """
    require(0 not in values.shape, "nothing is written")
    require(combine != "mul" or not call.features.scatters_use_atomics, "no atomic product")
    call.unordered()
    dtype, wide = x.dtype, _accumulator_type(x.dtype)
    values = values.to(dtype)
    by_keys = dtype.is_float and combine in ("max", "min")
    if wide is dtype and not by_keys:
        return Scatter(x, values, target, combine)
    call.pays_if(lambda: decide(x.numel, MAX_ELEMENTS_PER_VALUE * values.numel), "few values")
    x, values = x.to(wide), values.to(wide)
    if by_keys:
        x, values = (each(lambda a: sort_key(a, combine), own) for own in (x, values))
    result = call.scattered(Scatter(x, values, target, combine))
    return (each(from_sort_key, result) if by_keys else result).to(dtype)


def _accumulator_type(dtype: DType) -> DType:
    return dtype if dtype.itemsize >= 4 else dtype.compute if dtype.is_float else INT32


def as_array(call: LoweringCall, result: Array | Scatter) -> Array:
    return call.scattered(result) if isinstance(result, Scatter) else result


def zeros(shape: Shape, dtype: DType) -> Array:
    return Array(tuple(shape), const(0, dtype))


def keep_eagers_order(call: LoweringCall, dtype: DType) -> None:
    """Refuse atomics for a sum of floats whose eager kernel repeats its bits on every device."""
    is_racy = call.features.scatters_use_atomics and not dtype.is_integral
    require(not (is_racy and call.features.has_libraries), "eager adds in a fixed order")


def _counts(call: LoweringCall, shape: Shape, values: Shape, target: IndexMap) -> Array:
    """How many values each element gets."""
    ones = Array(tuple(values), const(1, INT64))
    return call.scattered(Scatter(zeros(shape, INT64), ones, target, "add"))


def _reduced(
    call: LoweringCall, x: Array, values: Array, target: IndexMap, reduce: str, include_self: bool
) -> Array | Scatter:
    """The result of `scatter_reduce` or `index_reduce`."""
    require(reduce in _COMBINES, "unusual reduction")
    combine = _COMBINES[reduce]
    if include_self and reduce != "mean":
        return accumulated(call, x, values, target, combine)
    # Eager counts in the tensor's own type, where a narrow integer would wrap around.
    require(reduce != "mean" or x.dtype.is_float or x.dtype.itemsize >= 4, "unusual reduction")
    call.pays_if(lambda: decide(x.numel, MAX_ELEMENTS_PER_VALUE * values.numel), "few values")
    x, values = x.widened(), values.widened()
    start = x if include_self else Array(x.shape, identity(combine, x.dtype))
    result = as_array(call, accumulated(call, start, values, target, combine))
    counts = _counts(call, x.shape, values.shape, target)
    if reduce == "mean":
        terms = each(lambda n: n + 1 if include_self else where(n.eq(0), 1, n), counts)
        divide = operator.truediv if x.dtype.is_float else floor_quotient
        result = each(divide, result, terms.to(x.dtype))
    return each(lambda n, new, old: where(n.eq(0), old, new), counts, result, x)


@lowers("index_add", shrink=zeroed("index"))
def index_add(
    call: LoweringCall, x: Array, dim: int, indices: Operand, values: Array, *, alpha: Any
) -> Array | Scatter:
    target = indexing.slices_at(call, x, dim, indices, values)
    if isinstance(alpha, Scalar):
        require(x.dtype is not BOOL and alpha.dtype.kind <= x.dtype.kind, "unusual scalar")
        values = call.map(lambda a, b: a * b, x.dtype, values, alpha, rounded=True)
    return accumulated(call, x, values, target)


@lowers("index_reduce", shrink=zeroed("index"))
def index_reduce(
    call: LoweringCall,
    x: Array,
    dim: int,
    indices: Operand,
    values: Array,
    reduce: str,
    *,
    include_self: bool,
) -> Array | Scatter:
    target = indexing.slices_at(call, x, dim, indices, values)
    return _reduced(call, x, values, target, reduce, include_self)


@lowers("scatter_reduce", shrink=zeroed("index"))
def scatter_reduce(
    call: LoweringCall,
    x: Array,
    dim: int,
    indices: Operand,
    values: Array,
    reduce: str,
    *,
    include_self: bool,
) -> Array | Scatter:
    target = indexing.per_element(call, x, dim, indices)
    return _reduced(call, x, indexing.cut_to(values, indices), target, reduce, include_self)


@lowers("scatter_add", shrink=zeroed("index"))
def scatter_add(
    call: LoweringCall, x: Array, dim: int, indices: Operand, values: Array
) -> Array | Scatter:
    return scatter_reduce(call, x, dim, indices, values, "sum", include_self=True)


@lowers("index_put", "_index_put_impl", exact=True, shrink=zeroed("indices"))
def index_put(
    call: LoweringCall, x: Array, indices: Any, values: Any, accumulate: bool, unsafe: bool = False
) -> Array | Scatter:
    if not accumulate:
        return indexing.assigned(call, x, indices, values)
    keep_eagers_order(call, x.dtype)
    if not x.dtype.is_integral:
        call.approximate()
    shape, target = indexing.advanced(call, x, indices)
    values = Array((), values.node(x.dtype)) if isinstance(values, Scalar) else values
    return accumulated(call, x, values.expand(shape), target)


@lowers("put", shrink=zeroed("index"))
def put(
    call: LoweringCall, x: Array, indices: Operand, values: Array, accumulate: bool
) -> Array | Scatter:
    require(accumulate and x.rank and same_shape(indices.shape, values.shape), "unusual write")
    positions = call.positions(indices, x.numel, negative=True)
    return accumulated(
        call, x, values, lambda at: unflatten(lookup(positions[at], x.numel), x.shape)
    )


def _few_weights(named: dict[str, Any]) -> None:
    named["indices"].zero_()
    named.update(num_weights=min(named["num_weights"], 2), padding_idx=-1)


@lowers("embedding_dense_backward.default", shrink=_few_weights)
def embedding_backward(
    call: LoweringCall, grad: Array, indices: Operand, rows: Int, padding: Int, by_frequency: bool
) -> Array | Scatter:
    keep_eagers_order(call, grad.dtype)
    require(grad.rank and same_shape(grad.shape[:-1], indices.shape))
    positions = call.positions(indices, rows)

    def row(at: Any) -> Int:
        return lookup(positions[at], rows)

    wide = grad.widened()
    if by_frequency:
        counts = _counts(call, (rows,), indices.shape, lambda at: [row(at)]).to(wide.dtype)
        wide = Array.of(wide.shape, lambda at: wide[at] / counts[[row(at[:-1])]])
    kept = each(
        lambda g, p: where(p.eq(index(padding)), 0, g), wide, positions.unsqueeze(indices.rank)
    )
    start = zeros((rows, grad.shape[-1]), wide.dtype)
    result = accumulated(call, start, kept, lambda at: [row(at[:-1]), at[-1]])
    return result if wide.dtype is grad.dtype else as_array(call, result)


def _few_bins(named: dict[str, Any]) -> None:
    named["self"].zero_()
    named["minlength"] = min(named["minlength"], 2)


@lowers("bincount.default", shrink=_few_bins)
def bincount(
    call: LoweringCall, values: Operand, weights: Array | None, bins: Int
) -> Array | Scatter:
    # The result is longer if a value is not below `minlength`. Only a check can rule that out.
    is_known = call.features.checks_operands_at_once and decide(1, bins)
    require(is_known, "its shape depends on data")
    require(values.rank == 1 and (weights is None or same_shape(weights.shape, values.shape)))
    positions = call.positions(values, bins)
    terms = Array(values.shape, const(1, call.dtype)) if weights is None else weights
    start = zeros((bins,), call.dtype)
    return accumulated(call, start, terms, lambda at: [lookup(positions[at], bins)])
