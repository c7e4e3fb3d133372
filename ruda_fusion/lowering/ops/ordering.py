"""Searches in sorted or short lists, and running extremes."""

from typing import Any

from ruda_fusion.ir.dtypes import FLOAT32, FLOAT64, INT32, INT64
from ruda_fusion.ir.node import Node, apply, const, index, where
from ruda_fusion.lowering.array import Array, Index, Scalar, each, require, same_shape
from ruda_fusion.lowering.call import LoweringCall, lookup
from ruda_fusion.lowering.ops.logic import isnan, signbit
from ruda_fusion.lowering.ops.reductions import only_with_threads, scanned
from ruda_fusion.lowering.table import lowers
from ruda_fusion.symbolic import decide, hint

# `isin` compares each element with up to this many choices.
MAX_CHOICES = 64
# Up to this many, so does eager. With more it may sort, and then trusts `assume_unique`.
MAX_UNSORTED_CHOICES = 9
# A binary search is unrolled, and takes at most this many steps.
MAX_SEARCH_STEPS = 24


def sort_key(x: Node, combine: str) -> Node:
    """An integer that sorts as the float `x` does. A NaN gets the key that wins under `combine`."""
    key = _flipped_if_negative(x.bitcast(INT32 if x.dtype is FLOAT32 else INT64))
    return where(isnan(x), key.dtype.highest if combine == "max" else key.dtype.lowest, key)


def from_sort_key(key: Node) -> Node:
    return _flipped_if_negative(key).bitcast(FLOAT32 if key.dtype is INT32 else FLOAT64)


def _flipped_if_negative(bits: Node) -> Node:
    return where(bits < 0, bits ^ bits.dtype.highest, bits)


def _running_extreme(call: LoweringCall, combine: str, x: Array, dim: int) -> list[Array]:
    """The extreme so far, and the position of the last element that equals it."""
    only_with_threads(call)
    dim, x = x.axis(dim), x.widened()
    # Adding zero makes the two zeros equal.
    keys = each(lambda a: sort_key(a + 0, combine), x) if x.dtype.is_float else x
    best = scanned(call, combine, keys, dim)

    def mark(at: Index) -> Node:
        """An element's position, with its sign in the lowest bit."""
        own = index(at[dim] if at else 0) * 2 + signbit(x[at]).to(INT64)
        return where(keys[at].eq(best[at]), own, 0)

    def value(key: Node, last: Node) -> Node:
        size = abs(from_sort_key(key))
        return where((last & 1).eq(1), -size, size)

    marks = scanned(call, "max", Array.of(x.shape, mark), dim)
    values = each(value, best, marks) if x.dtype.is_float else best
    return [values, each(lambda last: apply("shr", last, 1), marks)]


lowers("cummax", exact=True)(lambda call, x, dim: _running_extreme(call, "max", x, dim))
lowers("cummin", exact=True)(lambda call, x, dim: _running_extreme(call, "min", x, dim))


@lowers("searchsorted", exact=True)
def searchsorted(
    call: LoweringCall,
    rows: Array,
    x: Any,
    *,
    out_int32: bool,
    right: bool,
    side: str | None = None,
    sorter: Any = None,
) -> Array:
    """Eager's binary search, step for step, so that rows which are not sorted give its result."""
    require(sorter is None, "a sorter must be checked")
    require(isinstance(rows, Array) and rows.rank and 0 not in rows.shape, "an axis is empty")
    dtype, length = call.promoted(rows, x), rows.shape[-1]
    if isinstance(x, Scalar):
        require(dtype.lowest <= x.sample <= dtype.highest, "scalar out of range")
        x = Array((), x.node(dtype))
    require(rows.rank == 1 or same_shape(rows.shape[:-1], x.shape[:-1]))
    steps = hint(length).bit_length()
    require(steps <= MAX_SEARCH_STEPS and decide(length, 2**steps - 1), "a long search")
    rows, x = rows.to(dtype).widened(), x.to(dtype).widened()
    is_right = right or side == "right"

    def element(at: Index) -> Node:
        size = index(length).to(INT32)
        value, start, stop = x[at], const(0, INT32), size
        for _ in range(steps):
            middle = apply("shr", start + stop, 1)
            # Once a search has ended, `start`, `stop` and `middle` are equal and stay so.
            pivot = rows[(*at[:-1], lookup(apply("min", middle, size - 1).to(INT64), length))]
            is_before = (pivot > value) if is_right else (pivot >= value)
            start = where(is_before, start, apply("min", middle + 1, stop))
            stop = where(is_before, middle, stop)
        return start.to(call.dtype)

    return Array.of(x.shape, element)


@lowers("bucketize", exact=True)
def bucketize(call: LoweringCall, x: Any, bounds: Array, *, out_int32: bool, right: bool) -> Array:
    return searchsorted(call, bounds, x, out_int32=out_int32, right=right)


@lowers("isin.Tensor_Tensor", exact=True)
def isin(
    call: LoweringCall, x: Array, choices: Array, *, assume_unique: bool, invert: bool
) -> Array:
    most = MAX_UNSORTED_CHOICES if assume_unique else MAX_CHOICES
    require(decide(choices.numel, most), "many choices")
    dtype = call.promoted(x, choices)
    require(not dtype.is_float or x.dtype is choices.dtype, "unusual promotion")
    require(dtype.holds(x.dtype) and dtype.holds(choices.dtype), "unusual promotion")
    hits = call.map(Node.eq, dtype, x.unsqueeze(x.rank), choices.reshape([choices.numel]))
    found = call.reduce("max", hits, [x.rank]).squeeze([x.rank])
    return each(lambda hit: ~hit, found) if invert else found
