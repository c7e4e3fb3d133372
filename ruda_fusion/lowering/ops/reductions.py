"""Reductions and scans. All are built from four primitives: sum, product, maximum and minimum."""

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from ruda_fusion.ir.dtypes import BOOL, FLOAT32, FLOAT64, INT32, INT64, promote
from ruda_fusion.ir.graph import make_axes
from ruda_fusion.ir.node import Node, apply, const, index, inside, where
from ruda_fusion.ir.rewrite import choose, walk
from ruda_fusion.lowering.array import Array, Index, each, literal, number, replaced, require
from ruda_fusion.lowering.call import MAX_UNROLLED_REDUCTION, LoweringCall, count
from ruda_fusion.lowering.ops.functions import log
from ruda_fusion.lowering.ops.logic import isnan, signbit
from ruda_fusion.lowering.table import lowers
from ruda_fusion.symbolic import (
    Int,
    affine,
    at_most,
    bounds,
    decide,
    even_chunk,
    flatten,
    floordiv,
    hint,
    power_below,
    product,
)

Dims = int | Sequence[int] | None
# One tile scans a row from end to end, so eager's kernel wins on a few rows longer than this.
MAX_LONE_SCAN = 2**14
# The number of elements that a tile holds with ease.
CHUNK = 2**13
# Fewer elements take less time to read than a launch, so their variance is not taken in chunks.
MIN_TO_CHUNK = 2**22
# This many rows fill a GPU with one tile each.
MIN_PARALLEL_ROWS = 256
# A tile's second pass over a row of up to this many elements then finds the row in the cache.
MAX_CACHED_ROW = 2**15


def axes_of(x: Array, dims: Dims) -> list[int]:
    """The sorted axes that a `dim` argument names. None or an empty list names all of them."""
    chosen = [dims] if isinstance(dims, int) else dims or range(x.rank)
    return sorted(map(x.axis, chosen))


def _finish(x: Array, dims: Sequence[int], keepdim: bool) -> Array:
    return x if keepdim else x.squeeze(dims)


def total(
    call: LoweringCall, x: Array, dims: Sequence[int], unroll: int = MAX_UNROLLED_REDUCTION
) -> Array:
    """The sum over `dims`, which stay with size 1."""
    # A sum starts from +0, so it is never -0.
    return each(lambda s: s + 0, call.reduce("add", x, dims, unroll))


def average(call: LoweringCall, x: Array, dims: Sequence[int]) -> Array:
    return each(lambda s: s / count(x, dims, s.dtype), total(call, x, dims))


@lowers("sum")
def sum_(
    call: LoweringCall, x: Array, dim: Dims = None, keepdim: bool = False, *, dtype: Any
) -> Array:
    dims = axes_of(x, dim)
    return _finish(total(call, x.to(call.dtype).widened(), dims), dims, keepdim)


@lowers("mean")
def mean(
    call: LoweringCall, x: Array, dim: Dims = None, keepdim: bool = False, *, dtype: Any
) -> Array:
    dims = axes_of(x, dim)
    x = x.to(call.dtype).widened() if call.features.mean_rounds_input else x.to(call.dtype.compute)
    return _finish(average(call, x, dims), dims, keepdim)


@lowers("prod")
def prod(
    call: LoweringCall, x: Array, dim: Dims = None, keepdim: bool = False, *, dtype: Any
) -> Array:
    dims = axes_of(x, dim)
    return _finish(call.reduce("mul", x.to(call.dtype).widened(), dims), dims, keepdim)


def _extreme(
    call: LoweringCall, combine: str, x: Array, dim: Dims = None, keepdim: bool = False
) -> Array:
    dims = axes_of(x, dim)
    return _finish(call.reduce(combine, x.widened(), dims), dims, keepdim)


def _any_or_all(
    call: LoweringCall, combine: str, x: Array, dim: Dims = None, keepdim: bool = False
) -> Array:
    # Unlike other reductions, these reduce nothing if the list of dimensions is empty.
    return x.to(BOOL) if dim == [] else _extreme(call, combine, x.to(BOOL), dim, keepdim)


def first_extreme(
    call: LoweringCall, combine: str, x: Array, dim: Dims, keepdim: bool
) -> list[Array]:
    """The first extreme element, or the first NaN, and its position."""
    dims = [d for d in axes_of(x, dim) if d < x.rank]
    x, sizes = x.widened(), [x.shape[d] for d in dims]
    keys = INT32 if decide(product(sizes), 2**30 - 1) else INT64
    places = Array.of(x.shape, lambda at: index(flatten([at[d] for d in dims], sizes)).to(keys))
    # A mark is an element's position, with its sign in the lowest bit to tell equal zeros apart.
    marks = each(lambda value, place: place * 2 + signbit(value).to(keys), x, places)
    if x.dtype is FLOAT32 and keys is INT32 and hint(product(sizes)) > CHUNK:
        best, first = _in_one_pass(call, combine, x, marks, dims)
    else:
        best = call.reduce(combine, x, dims)
        found = each(lambda v, b, m: where(v.eq(b) | isnan(v), m, keys.highest), x, best, marks)
        first = call.reduce("min", found, dims)
    if x.dtype.is_float:
        best = each(lambda b, k: where((k & 1).eq(1), -abs(b), abs(b)), best, first)
    positions = each(lambda k: apply("shr", k, 1).to(INT64), first)
    return [_finish(result, dims, keepdim) for result in (best, positions)]


def _in_one_pass(
    call: LoweringCall, combine: str, x: Array, marks: Array, dims: Sequence[int]
) -> tuple[Array, Array]:
    """The magnitude and the mark of the best fp32 element, from a single reduction.

    Each element becomes an int64 key, with its rank in the high half and its mark in the low half.
    The least key is then the first of the best elements.
    """

    def key(value: Node, mark: Node) -> Node:
        size = abs(value).bitcast(INT32)
        rank = where(value < 0 if combine == "min" else value > 0, -size, size)
        rank = where(isnan(value), -INT32.highest, rank)
        return apply("shl", rank.to(INT64), 32) | mark.to(INT64)

    least = call.reduce("min", each(key, x, marks), dims)
    sizes = each(lambda k: abs(apply("shr", k, 32).to(INT32)).bitcast(FLOAT32), least)
    return sizes, least.to(INT32)


def _add_extremes(combine: str, truth: str) -> None:
    """Register the ops built on `combine`, such as amax, max, argmax and any for "max"."""

    @lowers(f"a{combine}", f"{combine}.default", f"{combine}.unary_out", exact=True)
    def values(call: LoweringCall, x: Array, dim: Dims = None, keepdim: bool = False) -> Array:
        return _extreme(call, combine, x, dim, keepdim)

    @lowers(f"{combine}.dim", f"{combine}.dim_{combine}", exact=True)
    def both(call: LoweringCall, x: Array, dim: int, keepdim: bool) -> list[Array]:
        return first_extreme(call, combine, x, dim, keepdim)

    @lowers(f"arg{combine}", exact=True)
    def positions(call: LoweringCall, x: Array, dim: Dims, keepdim: bool) -> Array:
        return first_extreme(call, combine, x, dim, keepdim)[1]

    lowers(truth, exact=True)(lambda call, *args: _any_or_all(call, combine, *args))


_add_extremes("max", "any")
_add_extremes("min", "all")
lowers("_is_any_true", exact=True)(lambda call, x: _any_or_all(call, "max", x))
lowers("_is_all_true", exact=True)(lambda call, x: _any_or_all(call, "min", x))


@lowers("aminmax", exact=True)
def aminmax(call: LoweringCall, x: Array, *, dim: Dims, keepdim: bool) -> list[Array]:
    return [_extreme(call, combine, x, dim, keepdim) for combine in ("min", "max")]


class Moments(NamedTuple):
    """A mean, and sums over the elements' distances from it."""

    mean: Array
    # The sum of the distances, which shows the mean's rounding error.
    drift: Array
    # Given a factor, it returns the sum of the squares of that factor times each distance.
    squares: Callable[[float], Array]
    # Sums another array of the same shape in the same loops, so that the two share their loads.
    total_of: Callable[[Array], Array]


def moments(call: LoweringCall, x: Array, dims: Sequence[int]) -> Moments:
    """The moments, by the corrected two-pass algorithm, which is accurate far from zero too.

    Over a long row the passes go chunk by chunk, and the chunks' moments are combined, so that
    memory is read once.
    """
    if (chunks := _in_chunks(x, dims)) is None:
        centre = average(call, x, dims)
        offsets = each(operator.sub, x, centre)
        total_of = partial(total, call, dims=dims)
        return Moments(centre, total_of(offsets), partial(_squares, call, offsets, dims), total_of)
    split, exists, counts, within = chunks
    parts = split(x)
    sums = total(call, parts, within)
    centre = each(operator.truediv, sums, counts)
    offsets = each(lambda a, c, exists: where(exists, a - c, 0), parts, centre, exists)
    per_chunk = sums, centre, counts, total(call, offsets, within)
    sums, centre, counts, drift = (y.squeeze([x.rank]) for y in per_chunk)
    # If unrolled, these few sums would be repeated for each element that is normalised.
    mean = each(lambda s: s / count(x, dims, s.dtype), total(call, sums, dims, unroll=1))
    gaps = each(operator.sub, centre, mean)

    def squares(factor: float) -> Array:
        own = _squares(call, offsets, within, factor).squeeze([x.rank])
        scaled = _times(drift, factor), counts, _times(gaps, factor)
        moved = each(lambda s, d, n, gap: s + gap * (2 * d + n * gap), own, *scaled)
        return total(call, moved, dims, unroll=1)

    drifts = each(lambda d, n, gap: d + n * gap, drift, counts, gaps)

    def total_in_chunks(other: Array) -> Array:
        return total(call, total(call, split(other), within).squeeze([x.rank]), dims, unroll=1)

    return Moments(mean, total(call, drifts, dims, unroll=1), squares, total_in_chunks)


def _squares(call: LoweringCall, x: Array, dims: Sequence[int], factor: float) -> Array:
    return total(call, each(lambda a: a * a, _times(x, factor)), dims)


def _times(x: Array, factor: float) -> Array:
    return x if factor == 1 else each(lambda a: a * factor, x)


class _Chunks(NamedTuple):
    """An array with one reduced axis cut into chunks. A new last axis runs along each chunk."""

    # Cuts any array of the same shape. The last chunk may end in zeros.
    split: Callable[[Array], Array]
    # False at those zeros.
    exists: Array
    # The number of real elements in each chunk.
    counts: Array
    # The dimensions that make up a chunk.
    within: list[int]


def _in_chunks(x: Array, dims: Sequence[int]) -> _Chunks | None:
    """Cut an operand's reduction into chunks that fit a tile, or None if that gains nothing."""
    if hint(x.numel) < MIN_TO_CHUNK:
        return None
    (load,) = (node for node in walk([x.element]) if node.op == "load")
    steps = affine(load.detail.at)
    order = sorted(
        (hint(steps[axis]), d) for d, axis in enumerate(make_axes(x.shape)) if axis in steps
    )
    across = [d for _, d in order if d in dims]
    # If the innermost axis is not reduced, a tile reads up to 32 columns side by side.
    room = CHUNK // min(32, math.prod(hint(x.shape[d]) for _, d in order[:1] if d not in dims))
    length = hint(product(x.shape[d] for d in across))
    stays_cached = room == CHUNK and length <= min(
        MAX_CACHED_ROW, hint(x.numel) // MIN_PARALLEL_ROWS
    )
    if length <= 2 * room or stays_cached:
        return None
    within: list[int] = []
    while hint(x.shape[d := across.pop(0)]) <= room:
        within.append(d)
        room //= hint(x.shape[d])
    size = x.shape[d]
    step = even_chunk(size, room, 1 if within else 16) or power_below(room)
    shape = (*replaced(x.shape, d, floordiv(size + step - 1, step)), step)

    def before_end(at: Index) -> list[Int]:
        return [size - 1 - at[d] * step - at[-1]]

    def split(whole: Array) -> Array:
        def part(at: Index) -> Node:
            element = whole[replaced(at[:-1], d, at[d] * step + at[-1])]
            return choose(before_end(at), element, const(0, whole.dtype))

        return Array.of(shape, part)

    def counted(at: Index) -> Node:
        left = size - at[d] * step
        own = index(step) if at_most(step, bounds(left)[0]) else apply("min", index(left), step)
        return own.to(x.dtype) * count(x, within, x.dtype)

    chunks = [size if axis == d else 1 for axis, size in enumerate(shape)]
    exists = Array.of(shape, lambda at: inside(before_end(at)))
    return _Chunks(split, exists, Array.of(tuple(chunks), counted), [*within, x.rank])


def variance_and_mean(
    call: LoweringCall, x: Array, dim: Dims, correction: Any, keepdim: bool
) -> list[Array]:
    dims = axes_of(x, dim)
    correction = 1 if correction is None else correction
    size = product(x.shape[d] for d in dims if d < x.rank)
    # Eager warns if the correction leaves no degrees of freedom, so such a call must run eagerly.
    require(literal(correction) is not None, "unusual correction")
    require(decide(math.floor(literal(correction)) + 1, size), "too few elements")
    x = x.to(FLOAT64) if call.features.accumulates_in_float64 else x.widened()
    centre, drift, squares, total_of = moments(call, x, dims)
    n = count(x, dims, x.dtype)

    def variance(squares: Node, drift: Node) -> Node:
        return apply("max", squares - drift * (drift / n), 0) / (n - number(correction, x.dtype))

    running_mean = each(operator.add, centre, total_of(_nan_unless_finite_or_last(x, dims)))
    results = each(variance, squares(1), drift), running_mean
    return [_finish(result, dims, keepdim) for result in results]


def _nan_unless_finite_or_last(x: Array, dims: Sequence[int]) -> Array:
    """Zeros, but NaN for each infinity that would make eager's running mean (Welford's) a NaN."""

    def zero_or_nan(at: Index) -> Node:
        is_last = [at[d] + 1 - x.shape[d] for d in dims if d < x.rank]
        return where(inside(is_last), 0, x[at] - x[at])

    return Array.of(x.shape, zero_or_nan)


def _add_variance_rules(name: str, finish: Any) -> None:
    """Register `var` or `std`, and its `_mean` variant. `finish` maps a variance to the result."""
    options: Any = {"literal": ("correction",), "shrink": lambda named: named.update(correction=0)}

    @lowers(f"{name}_mean.correction", **options)
    def with_mean(
        call: LoweringCall, x: Array, dim: Dims, *, correction: Any, keepdim: bool
    ) -> list[Array]:
        variance, centre = variance_and_mean(call, x, dim, correction, keepdim)
        return [each(finish, variance), centre]

    lowers(f"{name}.correction", f"{name}.correction_out", **options)(
        lambda *args, **kwargs: with_mean(*args, **kwargs)[0]
    )


_add_variance_rules("var", lambda variance: variance)
_add_variance_rules("std", lambda variance: apply("sqrt", variance))


@lowers("linalg_vector_norm", literal=("ord",))
def norm(
    call: LoweringCall, x: Array, order: Any, dim: Dims, keepdim: bool, *, dtype: Any
) -> Array:
    dims = axes_of(x, dim)
    sizes = each(abs, x.to(call.dtype).widened())
    special = literal(order)
    if special in (math.inf, -math.inf):
        result = call.reduce("max" if special > 0 else "min", sizes, dims)
    elif special == 0:
        result = total(call, each(lambda a: a.ne(0).to(a.dtype), sizes), dims)
    elif special == 1 or decide(product(x.shape[d] for d in dims if d < x.rank), 1):
        result = total(call, sizes, dims)
    elif special == 2:
        result = each(lambda s: apply("sqrt", s), total(call, each(lambda a: a * a, sizes), dims))
    else:
        power = number(order, sizes.dtype)
        powers = total(call, each(lambda a: apply("pow", a, power), sizes), dims)
        result = each(lambda s: apply("pow", s, 1 / power), powers)
    return _finish(result, dims, keepdim)


@lowers("logsumexp")
def logsumexp(call: LoweringCall, x: Array, dim: Dims, keepdim: bool) -> Array:
    require(dim != [], "no dimensions")
    dims = axes_of(x, dim)
    x = x.to(call.floating(x)).widened()
    shift = each(lambda top: where(abs(top).eq(math.inf), 0, top), call.reduce("max", x, dims))
    sums = total(call, each(lambda a, b: apply("quick_exp", a - b), x, shift), dims)
    return _finish(each(lambda s, b: log(s) + b, sums, shift), dims, keepdim)


def scanned(call: LoweringCall, combine: str, x: Array, dim: int) -> Array:
    """The inclusive scan along an axis, unless eager's kernel would be much faster."""
    length = x.shape[dim] if x.rank else 1
    call.pays_if(
        lambda: decide(length, MAX_LONE_SCAN) or decide(128 * length, x.numel), "few long rows"
    )
    return call.scan(combine, x, dim)


def only_with_threads(call: LoweringCall) -> None:
    """For a scan that is dearer than eager's loop, and wins only by running in parallel."""
    call.pays_if(lambda: bool(call.target and call.target.is_gpu), "eager's loop is as fast")


def _scan(call: LoweringCall, combine: str, x: Array, dim: int) -> Array:
    in_float64 = call.features.accumulates_in_float64 and not call.dtype.is_integral
    inner = promote(call.dtype, FLOAT64) if in_float64 else call.dtype.compute
    result = scanned(call, combine, x.to(call.dtype).to(inner), x.axis(dim))
    return each(lambda s: s + 0, result) if combine != "mul" and x.rank else result


lowers("cumsum")(lambda call, x, dim, *, dtype: _scan(call, "add", x, dim))
lowers("cumprod")(lambda call, x, dim, *, dtype: _scan(call, "mul", x, dim))


@lowers("logcumsumexp")
def logcumsumexp(call: LoweringCall, x: Array, dim: int) -> Array:
    only_with_threads(call)
    return _scan(call, "logaddexp", x, dim)
