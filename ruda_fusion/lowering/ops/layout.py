"""Ops that only move elements. Each rule is a formula for where an element comes from."""

import itertools
from collections.abc import Sequence
from functools import partial
from typing import Any

from ruda_fusion.ir.node import Node, apply, const, index, inside, where
from ruda_fusion.ir.rewrite import choose, masked
from ruda_fusion.lowering.array import (
    Array,
    Index,
    Operand,
    Scalar,
    Shape,
    number,
    replaced,
    require,
    same_shape,
)
from ruda_fusion.lowering.call import LoweringCall, lookup
from ruda_fusion.lowering.probe import capped
from ruda_fusion.lowering.table import lowers
from ruda_fusion.symbolic import Int, decide, divide, hint, is_zero, mod, within

# Every element of a concatenation tests each piece, so eager's kernel wins for more pieces.
MAX_FAST_PIECES = 9
# A concatenation of more pieces runs eagerly even if a backend was named.
MAX_PIECES = 64

lowers("clone", "_to_copy", exact=True)(lambda call, x, **_: x.to(call.dtype))


@lowers("copy", exact=True, elementwise=True)
def copy(call: LoweringCall, x: Array, source: Any, non_blocking: bool) -> Array:
    if isinstance(source, Scalar):
        return Array(x.shape, source.node(x.dtype))
    return source.to(x.dtype).expand(x.shape)


@lowers("cat", exact=True)
def cat(call: LoweringCall, tensors: Sequence[Array], dim: int) -> Array:
    require(
        len(tensors) <= MAX_PIECES and all(isinstance(x, Array) for x in tensors), "many pieces"
    )
    call.pays_if(lambda: len(tensors) <= MAX_FAST_PIECES, "many pieces")
    dtype = call.promoted(*tensors)
    # PyTorch lets a tensor of shape [0] be concatenated with any shape.
    pieces = [x.to(dtype) for x in tensors if x.shape != (0,)]
    require(pieces, "the result is empty")
    dim = pieces[0].axis(dim)
    shape = replaced(pieces[0].shape, dim, 0)
    require(all(same_shape(replaced(x.shape, dim, 0), shape) for x in pieces))
    pieces = [x for x in pieces if x.shape[dim] != 0]
    require(pieces, "the result is empty")
    *starts, total = itertools.accumulate((x.shape[dim] for x in pieces), initial=0)

    def element(at: Index) -> Node:
        result = None
        for x, start in zip(pieces[::-1], starts[::-1], strict=True):
            own = at[dim] - start
            piece = masked(within(own, x.shape[dim]), x[replaced(at, dim, own)])
            before_end = inside([x.shape[dim] - 1 - own])
            result = piece if result is None else where(before_end, piece, result)
        assert result is not None
        return result

    return Array.of(replaced(shape, dim, total), element)


@lowers("stack", exact=True)
def stack(call: LoweringCall, tensors: Sequence[Array], dim: int) -> Array:
    require(all(isinstance(x, Array) and same_shape(x.shape, tensors[0].shape) for x in tensors))
    dim %= tensors[0].rank + 1
    return cat(call, [x.unsqueeze(dim) for x in tensors], dim)


def padding(x: Array, pad: Shape) -> tuple[Shape, Shape]:
    """The amount of padding before each axis, and the padded shape.

    `pad` is in PyTorch's order: (before, after) for each padded axis, the last axis first.
    """
    missing = (0,) * (x.rank - len(pad) // 2)
    before, after = (missing + tuple(pad[side::2][::-1]) for side in (0, 1))
    require(0 not in x.shape, "an axis is empty")
    shape = tuple(a + size + b for a, size, b in zip(before, x.shape, after, strict=True))
    for a, size, b in zip(before, x.shape, after, strict=True):
        require(all(decide(1, size + added) for added in (a, b, a + b)), "an axis is cut away")
    return before, shape


def _small_padding(named: dict[str, Any]) -> None:
    name = "pad" if "pad" in named else "padding"
    named[name] = [int(amount > 0) for amount in named[name]]


@lowers("constant_pad_nd", exact=True, shrink=_small_padding)
def constant_pad(call: LoweringCall, x: Array, pad: Shape, value: Any) -> Array:
    before, shape = padding(x, pad)

    def has_known_strides() -> bool:
        # Eager crops by cloning a view, and the strides of its unit axes depend on what is cut.
        only_crops = all(decide(amount, 0) for amount in pad) and not is_zero(sum(pad))
        return not only_crops or all(decide(2, size) for size in shape)

    call.defer_only_if(has_known_strides, "stride order")

    def element(at: Index) -> Node:
        own = [i - start for i, start in zip(at, before, strict=True)]
        conditions = [c for i, size in zip(own, x.shape, strict=True) for c in within(i, size)]
        return choose(conditions, x[own], number(value, x.dtype))

    return Array.of(shape, element)


def _edge_pad(x: Array, pad: Shape, reflect: bool) -> Array:
    """Reflection padding, or else replication padding."""
    before, shape = padding(x, pad)
    require(all(decide(0, amount) for amount in pad), "negative padding")
    for amount, size in zip(pad, (n for n in x.shape[::-1] for _ in range(2)), strict=False):
        require(not reflect or decide(amount, size - 1))

    def source(at: Int, start: Int, size: Int, padded: Int) -> Int:
        if size == padded:
            return at
        own, last = index(at - start), index(size - 1)
        inner = last - abs(last - abs(own)) if reflect else apply("min", apply("max", own, 0), last)
        return lookup(inner, size)

    return Array.of(shape, lambda at: x[list(map(source, at, before, x.shape, shape))])


for _rank in (1, 2, 3):
    lowers(f"reflection_pad{_rank}d", exact=True, shrink=_small_padding)(
        lambda call, x, pad: _edge_pad(x, pad, reflect=True)
    )
    lowers(f"replication_pad{_rank}d", exact=True, shrink=_small_padding)(
        lambda call, x, pad: _edge_pad(x, pad, reflect=False)
    )


@lowers("flip", exact=True)
def flip(call: LoweringCall, x: Array, dims: Sequence[int]) -> Array:
    flipped = set(map(x.axis, dims))
    return Array.of(
        x.shape, lambda at: x[[x.shape[d] - 1 - i if d in flipped else i for d, i in enumerate(at)]]
    )


def _small_shifts(named: dict[str, Any]) -> None:
    """A shrinker that keeps zero shifts zero, since eager's strides can depend on that."""
    named["shifts"] = [int(shift != 0) for shift in named["shifts"]]


def may_be_channels_last(x: Array) -> bool:
    """Whether `x` is an image or a volume whose channel stride is at most its last stride."""
    if not isinstance(x, Operand) or x.rank not in (4, 5):
        return False
    return hint(x.strides[1]) <= hint(x.strides[-1])


def _rolls_as_probed(x: Array, shift: Int, dim: int) -> bool:
    """Whether eager's result has the stride order of the probe's.

    A whole turn or a unit axis can lose a channels-last layout where the probe keeps it.
    """
    if not may_be_channels_last(x):
        return True
    whole_turn = not is_zero(shift) and is_zero(mod(shift, x.shape[dim]))
    return not whole_turn and 1 not in x.shape[1:]


@lowers("roll", exact=True, shrink=_small_shifts)
def roll(call: LoweringCall, x: Array, shifts: Shape, dims: Sequence[int]) -> Array:
    require(0 not in x.shape, "the result is empty")
    if not dims or not x.rank:
        return roll(call, x.reshape([x.numel]), shifts, [0]).reshape(x.shape)
    moved: list[Int] = [0] * x.rank
    for shift, dim in zip(shifts, dims, strict=True):
        moved[x.axis(dim)] += shift
        call.defer_only_if(partial(_rolls_as_probed, x, shift, dim), "stride order")
    return Array.of(
        x.shape, lambda at: x[[mod(i - by, n) for i, by, n in zip(at, moved, x.shape, strict=True)]]
    )


@lowers("repeat", exact=True, shrink=capped("repeats"))
def repeat(call: LoweringCall, x: Array, repeats: Shape) -> Array:
    require(0 not in x.shape, "the result is empty")
    x = x.unsqueeze(0, len(repeats) - x.rank)
    shape = [size * times for size, times in zip(x.shape, repeats, strict=True)]
    return Array.of(shape, lambda at: x[list(map(mod, at, x.shape))])


def _divided(size: Int, factor: Int) -> Int:
    """`size / factor`, which must be a whole number other than zero."""
    whole, rest = divide(size, factor)
    require(size != 0 and is_zero(rest))
    return whole


def _small_factor(name: str) -> Any:
    return lambda named: named.update({name: min(named[name], 2)})


@lowers("pixel_shuffle", exact=True, shrink=_small_factor("upscale_factor"), size_multiple=4)
def pixel_shuffle(call: LoweringCall, x: Array, factor: int) -> Array:
    *batch, channels, height, width = x.shape

    def element(at: Index) -> Node:
        (row, i), (column, j) = divide(at[-2], factor), divide(at[-1], factor)
        return x[(*at[:-3], (at[-3] * factor + i) * factor + j, row, column)]

    return Array.of(
        (*batch, _divided(channels, factor**2), height * factor, width * factor), element
    )


@lowers("pixel_unshuffle", exact=True, shrink=_small_factor("downscale_factor"), size_multiple=2)
def pixel_unshuffle(call: LoweringCall, x: Array, factor: int) -> Array:
    *batch, channels, height, width = x.shape

    def element(at: Index) -> Node:
        rest, j = divide(at[-3], factor)
        channel, i = divide(rest, factor)
        return x[(*at[:-3], channel, at[-2] * factor + i, at[-1] * factor + j)]

    shape = (*batch, channels * factor**2, _divided(height, factor), _divided(width, factor))
    return Array.of(shape, element)


@lowers("channel_shuffle", exact=True, shrink=_small_factor("groups"), size_multiple=2)
def channel_shuffle(call: LoweringCall, x: Array, groups: Int) -> Array:
    # Where nothing moves, eager may return a view.
    require(decide(2, groups) and decide(groups + 1, x.shape[1]), "nothing moves")
    members = _divided(x.shape[1], groups)

    def element(at: Index) -> Node:
        member, group = divide(at[1], groups)
        return x[replaced(at, 1, group * members + member)]

    return Array.of(x.shape, element)


@lowers("rot90", exact=True)
def rot90(call: LoweringCall, x: Array, turns: int, dims: Sequence[int]) -> Array:
    a, b = map(x.axis, dims)
    x = flip(call, x, [[], [b], [a, b], [a]][turns % 4])
    return x.permute([{a: b, b: a}.get(d, d) for d in range(x.rank)]) if turns % 2 else x


def _triangle(x: Array, diagonal: Int, side: int) -> Array:
    """Keep the elements on a diagonal and above it (`side` is 1) or below it (`side` is -1)."""
    zero = const(0, x.dtype)
    return Array.of(x.shape, lambda at: choose([side * (at[-1] - at[-2] - diagonal)], x[at], zero))


lowers("tril", exact=True, elementwise=True)(lambda call, x, diagonal: _triangle(x, diagonal, -1))
lowers("triu", exact=True, elementwise=True)(lambda call, x, diagonal: _triangle(x, diagonal, 1))
