"""`sort` and `topk`, as a stable merge sort in which each element finds its own place."""

from typing import Any

from ruda_fusion.ir.dtypes import BOOL, INT32, INT64
from ruda_fusion.ir.node import Node, apply, const, index, inside, where
from ruda_fusion.lowering.array import Array, Index, Scatter, each, require
from ruda_fusion.lowering.call import LoweringCall, lookup
from ruda_fusion.lowering.ops.ordering import sort_key
from ruda_fusion.lowering.table import generates
from ruda_fusion.symbolic import Int, decide, floordiv

# Runs of this length are sorted by counting, for each element, those that come before it.
FIRST_RUN = 256


def sorted_positions(call: LoweringCall, x: Array, descending: bool) -> Array:
    """The int32 positions that sort the last axis. NaN is the largest value."""
    require(0 not in x.shape and not x.dtype.is_complex, "unusual elements")
    keys = x.to(INT32) if x.dtype is BOOL or x.dtype.lowest == 0 else x.widened()
    if x.dtype.is_float:
        keys = each(lambda a: sort_key(where(a.eq(0), 0, a), "max"), keys)
    keys = each(lambda key: ~key, keys) if descending else keys
    order, width = _sorted_runs(call, keys), FIRST_RUN
    while not decide(x.shape[-1], width):
        order, width = _merged(call, keys, order, width), 2 * width
    return order


def _placed(call: LoweringCall, positions: Array, places: Array) -> Array:
    """The array that has each of the positions at its place along the last axis."""

    def target(at: Index) -> Index:
        return (*at[:-1], lookup(places[at].to(INT64), places.shape[-1]))

    return call.scattered(Scatter(Array(places.shape, const(0, INT32)), positions, target))


def _sorted_runs(call: LoweringCall, keys: Array) -> Array:
    length = keys.shape[-1]
    width = length if decide(length, FIRST_RUN) else FIRST_RUN

    def start(position: Int) -> Int:
        return 0 if width == length else floordiv(position, FIRST_RUN) * FIRST_RUN

    def comes_before(at: Index) -> Node:
        own, other = at[-2], start(at[-2]) + at[-1]
        clamped = lookup(apply("min", index(other), index(length - 1)), length)
        a, b = keys[(*at[:-2], clamped)], keys[at[:-1]]
        is_first = where(inside([own - 1 - other]), a <= b, a < b)
        return (is_first & inside([length - 1 - other])).to(INT32)

    ranks = call.reduce("add", Array.of((*keys.shape, width), comes_before), [keys.rank])
    places = Array.of(keys.shape, lambda at: index(start(at[-1])).to(INT32) + ranks[(*at, 0)])
    return _placed(call, Array.of(keys.shape, lambda at: index(at[-1]).to(INT32)), places)


def _merged(call: LoweringCall, keys: Array, order: Array, width: int) -> Array:
    """Merge each pair of sorted runs. An element searches the other run for its rank there."""
    length = keys.shape[-1]

    def place(at: Index) -> Node:
        size, own = index(length).to(INT32), index(at[-1]).to(INT32)

        def key_at(position: Node) -> Node:
            source = order[(*at[:-1], lookup(apply("min", position, size - 1).to(INT64), length))]
            return keys[(*at[:-1], lookup(source.to(INT64), length))]

        first, is_left, key = (own & -width) ^ width, (own & width).eq(0), key_at(own)
        count, rank = apply("min", size - first, width), const(0, INT32)
        for step in (width >> shift for shift in range(width.bit_length())):
            other = key_at(first + rank + (step - 1))
            is_before = (rank + step <= count) & where(is_left, other < key, other <= key)
            rank = where(is_before, rank + step, rank)
        return (own & ~width) + rank

    return _placed(call, order, Array.of(keys.shape, place))


@generates("topk")
def topk(
    call: LoweringCall, x: Array, k: Int, dim: int, largest: bool, is_sorted: bool
) -> list[Array]:
    require(x.rank, "0-dim tensor")
    dim = x.axis(dim)
    to_the_end = [*range(dim), *range(dim + 1, x.rank), dim]
    rows = x.permute(to_the_end)
    order = sorted_positions(call, rows, largest).to(INT64)
    shape = (*rows.shape[:-1], k)
    values = Array.of(shape, lambda at: rows[(*at[:-1], lookup(order[at], x.shape[dim]))])
    back = sorted(range(x.rank), key=to_the_end.__getitem__)
    return [own.permute(back) for own in (values, Array.of(shape, order.__getitem__))]


@generates("sort")
def sort(
    call: LoweringCall, x: Array, dim: int = -1, descending: bool = False, *, stable: Any = None
) -> list[Array]:
    require(x.rank, "0-dim tensor")
    return topk(call, x, x.shape[x.axis(dim)], dim, descending, True)
