"""Gathers and scatters: loads and stores at positions that are read from other tensors."""

from collections.abc import Sequence
from typing import Any

from ruda_fusion.ir.dtypes import BOOL
from ruda_fusion.ir.node import where
from ruda_fusion.lowering.array import (
    Array,
    Index,
    IndexMap,
    Operand,
    Scalar,
    Scatter,
    Shape,
    broadcast_shapes,
    each,
    replaced,
    require,
    same_shape,
)
from ruda_fusion.lowering.call import LoweringCall, lookup
from ruda_fusion.lowering.probe import zeroed
from ruda_fusion.lowering.table import lowers
from ruda_fusion.symbolic import decide


def advanced(
    call: LoweringCall, x: Array, indices: Sequence[Operand | None], negative: bool = True
) -> tuple[Shape, IndexMap]:
    """Advanced indexing: the shape of `x[indices]`, and where in `x` each of its elements is."""
    require(all(i is None or isinstance(i, Operand) for i in indices), "the index is on the host")
    chosen = {
        dim: call.positions(positions, x.shape[dim], negative)
        for dim, positions in enumerate(indices)
        if positions is not None
    }
    block = broadcast_shapes(*(positions.shape for positions in chosen.values()))
    kept = [dim for dim in range(x.rank) if dim not in chosen]
    # Adjacent indices leave their block in place; separated ones move it to the front.
    start = min(chosen) if max(chosen) - min(chosen) < len(chosen) else 0
    sizes = tuple(x.shape[dim] for dim in kept)

    def source(at: Index) -> Index:
        inner, plain = at[start : start + len(block)], iter(at[:start] + at[start + len(block) :])
        return tuple(
            lookup(chosen[dim][inner], size) if dim in chosen else next(plain)
            for dim, size in enumerate(x.shape)
        )

    return sizes[:start] + block + sizes[start:], source


def _along(
    call: LoweringCall, x: Array, dim: int, indices: Operand, negative: bool = False
) -> tuple[Shape, IndexMap]:
    """Like `advanced`, for a vector of positions along one axis, as in `index_select`."""
    x = x.at_least_1d()
    dim = x.axis(dim)
    positions = call.positions(indices, x.shape[dim], negative).at_least_1d()

    def source(at: Index) -> Index:
        return replaced(at, dim, lookup(positions[[at[dim]]], x.shape[dim]))

    return replaced(x.shape, dim, positions.shape[0]), source


def slices_at(call: LoweringCall, x: Array, dim: int, indices: Operand, values: Array) -> IndexMap:
    """The index map of an op that writes slices of `values` at positions along `dim`."""
    require(x.rank, "0-dim tensor")
    shape, target = _along(call, x, dim, indices)
    require(same_shape(values.shape, shape))
    return target


def cut_to(values: Array, indices: Array) -> Array:
    """The part of a scatter's source that it has indices for."""
    require(values.rank == indices.rank and all(map(decide, indices.shape, values.shape)))
    return Array.of(indices.shape, values.__getitem__)


def per_element(call: LoweringCall, x: Array, dim: int, indices: Operand) -> IndexMap:
    """The index map of `gather` and `scatter`, where each element has a position along `dim`."""
    require(x.rank and x.rank == indices.rank, "0-dim tensor")
    dim = x.axis(dim)
    require(all(d == dim or decide(indices.shape[d], size) for d, size in enumerate(x.shape)))
    positions = call.positions(indices, x.shape[dim])
    return lambda at: replaced(at, dim, lookup(positions[at], x.shape[dim]))


def _take(x: Array, shape: Shape, source: IndexMap) -> Array:
    return Array.of(shape, lambda at: x[source(at)])


@lowers("index", exact=True, shrink=zeroed("indices"))
def index(call: LoweringCall, x: Array, indices: Sequence[Operand | None]) -> Array:
    return _take(x, *advanced(call, x, indices))


@lowers("embedding", exact=True, shrink=zeroed("indices"))
def embedding(call: LoweringCall, weight: Array, indices: Operand, *for_backward: Any) -> Array:
    return _take(weight, *advanced(call, weight, [indices], negative=False))


@lowers("index_select", exact=True, shrink=zeroed("index"))
def index_select(call: LoweringCall, x: Array, dim: int, indices: Operand) -> Array:
    require(x.rank, "0-dim tensor")
    return _take(x, *_along(call, x, dim, indices))


@lowers("gather", exact=True, shrink=zeroed("index"))
def gather(call: LoweringCall, x: Array, dim: int, indices: Operand, *, sparse_grad: bool) -> Array:
    return _take(x, indices.shape, per_element(call, x, dim, indices))


@lowers("take", exact=True, shrink=zeroed("index"))
def take(call: LoweringCall, x: Array, indices: Operand) -> Array:
    return index(call, x.reshape([x.numel]), [indices])


def _scatter(call: LoweringCall, x: Array, values: Any, shape: Shape, target: IndexMap) -> Scatter:
    require(0 not in shape, "nothing is written")
    if isinstance(values, Scalar):
        values = Array((), values.node(x.dtype))
    else:
        call.unordered()  # where an index repeats, the last write wins
    return Scatter(x, values.expand(shape), target)


@lowers("scatter", exact=True, shrink=zeroed("index"))
def scatter(call: LoweringCall, x: Array, dim: int, indices: Operand, values: Any) -> Scatter:
    target = per_element(call, x, dim, indices)
    values = cut_to(values, indices) if isinstance(values, Array) else values
    return _scatter(call, x, values, indices.shape, target)


@lowers("index_copy", exact=True, shrink=zeroed("index"))
def index_copy(call: LoweringCall, x: Array, dim: int, indices: Operand, values: Array) -> Scatter:
    return _scatter(call, x, values, values.shape, slices_at(call, x, dim, indices, values))


@lowers("index_fill.int_Scalar", exact=True, shrink=zeroed("index"))
def index_fill(call: LoweringCall, x: Array, dim: int, indices: Operand, value: Scalar) -> Scatter:
    require(x.rank, "0-dim tensor")
    return _scatter(call, x, value, *_along(call, x, dim, indices, negative=True))


def assigned(
    call: LoweringCall, x: Array, indices: Sequence[Operand | None], values: Any
) -> Array | Scatter:
    """`x` after `x[indices] = values`."""
    mask = indices[0]
    if len(indices) == 1 and mask is not None and mask.dtype is BOOL:
        require(isinstance(mask, Array) and same_shape(mask.shape, x.shape[: mask.rank]))
        require(isinstance(values, Scalar) or values.rank == 0, "mask index")
        fill = Array((), values.node(x.dtype)) if isinstance(values, Scalar) else values.to(x.dtype)
        return each(where, mask.unsqueeze(mask.rank, x.rank - mask.rank), fill, x)
    return _scatter(call, x, values, *advanced(call, x, indices))
