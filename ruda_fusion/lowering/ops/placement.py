"""Ops that place a tensor at regular positions inside a larger one, or cut it into patches."""

from collections.abc import Sequence
from typing import Any

from ruda_fusion.ir.node import Node, const, inside, where
from ruda_fusion.ir.rewrite import choose
from ruda_fusion.lowering.array import Array, Index, replaced, require, same_shape
from ruda_fusion.lowering.call import LoweringCall
from ruda_fusion.lowering.table import lowers
from ruda_fusion.symbolic import Int, decide, divide, floordiv, within


def _placed(x: Array, values: Array, dim: int, start: Int, step: Int) -> Array:
    """`x`, with `values` in place of the slice that has this start and step along `dim`."""

    def element(at: Index) -> Node:
        own, between = divide(at[dim] - start, step)
        conditions = [*within(own, values.shape[dim]), -between]
        return choose(conditions, values[replaced(at, dim, own)], x[at])

    return Array.of(x.shape, element)


def _slice_end(position: Int, size: Int) -> Int:
    """A slice's start or end as Python reads it: from the end if negative, and clamped."""
    if decide(0, position):
        return size if decide(size, position) else position
    return position + size if decide(0, position + size) else 0


def _small_slice(named: dict[str, Any]) -> None:
    named.update(start=0, end=named["src"].shape[named["dim"]], step=1)


@lowers("slice_scatter.default", exact=True, shrink=_small_slice)
def slice_scatter(
    call: LoweringCall,
    x: Array,
    values: Array,
    dim: int,
    start: Int | None,
    end: Int | None,
    step: Int,
) -> Array:
    dim = x.axis(dim)
    size = x.shape[dim]
    start = 0 if start is None else _slice_end(start, size)
    end = size if end is None else _slice_end(end, size)
    require(decide(1, step) and decide(start + 1, end), "nothing is written")
    length = floordiv(end - start - 1, step) + 1
    require(same_shape(values.shape, replaced(x.shape, dim, length)))
    return _placed(x, values.to(x.dtype), dim, start, step)


@lowers("select_scatter.default", exact=True, shrink=lambda named: named.update(index=0))
def select_scatter(call: LoweringCall, x: Array, values: Array, dim: int, position: Int) -> Array:
    dim = x.axis(dim)
    size = x.shape[dim]
    require(decide(-size, position) and decide(position, size - 1))
    require(same_shape(values.shape, replaced(x.shape, dim)))
    return _placed(x, values.to(x.dtype).unsqueeze(dim), dim, _slice_end(position, size), 1)


def _on_diagonal(row: Int, column: Int) -> list[Int]:
    """The conditions, each of the form `expression >= 0`, for `row == column`."""
    return [row - column, column - row]


def _small_offset(named: dict[str, Any]) -> None:
    named["offset"] = int(named["offset"] != 0)


@lowers("diag_embed", exact=True, shrink=_small_offset)
def diag_embed(call: LoweringCall, x: Array, offset: int, *dims: int) -> Array:
    require(x.rank and 0 not in x.shape, "an axis is empty")
    side = x.shape[-1] + abs(offset)

    def element(at: Index) -> Node:
        row, column = at[-2] - max(-offset, 0), at[-1] - max(offset, 0)
        conditions = [*within(row, x.shape[-1]), *_on_diagonal(row, column)]
        return choose(conditions, x[(*at[:-2], row)], const(0, x.dtype))

    matrices = Array.of((*x.shape[:-1], side, side), element)
    moved = dict(zip(map(matrices.axis, dims), (x.rank - 1, x.rank), strict=True))
    batch = iter(range(x.rank - 1))
    return matrices.permute([moved[d] if d in moved else next(batch) for d in range(x.rank + 1)])


def _small_sides(named: dict[str, Any]) -> None:
    named.update({name: min(named[name], 2) for name in ("n", "m") if name in named})


@lowers("eye", exact=True, shrink=_small_sides)
def eye(call: LoweringCall, *sides: Int, **_: Any) -> Array:
    one = const(1, call.dtype)
    return Array.of((sides[0], sides[-1]), lambda at: where(inside(_on_diagonal(*at)), one, 0))


def _small_patches(named: dict[str, Any]) -> None:
    named.update(kernel_size=[2, 2], dilation=[1, 1], padding=[1, 1], stride=[1, 1])


@lowers("im2col", exact=True, shrink=_small_patches)
def im2col(call: LoweringCall, x: Array, *settings: Sequence[int]) -> Array:
    require(all(len(setting) == 2 for setting in settings))
    widths, dilations, paddings, strides = settings
    require(min(*widths, *dilations, *strides) > 0 and min(paddings) >= 0)
    counts = []
    for size, width, dilation, padding, stride in zip(x.shape[-2:], *settings, strict=True):
        room = size + 2 * padding - dilation * (width - 1) - 1
        require(decide(0, room))
        counts.append(floordiv(room, stride) + 1)

    def element(at: Index) -> Node:
        channel, tap = divide(at[-2], widths[0] * widths[1])
        taps, patches = divide(tap, widths[1]), divide(at[-1], counts[1])
        row, column = (
            patches[d] * strides[d] + taps[d] * dilations[d] - paddings[d] for d in (0, 1)
        )
        conditions = [*within(row, x.shape[-2]), *within(column, x.shape[-1])]
        return choose(conditions, x[(*at[:-2], channel, row, column)], const(0, x.dtype))

    shape = (*x.shape[:-3], x.shape[-3] * widths[0] * widths[1], counts[0] * counts[1])
    return Array.of(shape, element)
