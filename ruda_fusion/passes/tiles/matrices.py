"""Tiles for a matmul on the matrix units, whose first factor is an unpacked weight."""

import math
from dataclasses import replace

from ruda_fusion.ir.graph import Dim, Kernel, Stage, extent, splitting
from ruda_fusion.ir.node import Node, sides
from ruda_fusion.ir.rewrite import walk
from ruda_fusion.ir.target import WARP, Target
from ruda_fusion.passes.analysis.memory import load_of
from ruda_fusion.symbolic import Int, Var, decide, divisor, hint, quotient

ROW_BLOCKS = (16, 64, 128)
WEIGHT_ROWS, WARPS = 64, 4
# The depth of one step, and the least that the units take.
DEPTH, MIN_DEPTH = 128, 16
# Where tiles are too few, each takes a part of the depth, which is a multiple of this.
MAX_PARTS, PART_DEPTH = 8, 256


def _row_block(rows: Int) -> int:
    return next((block for block in ROW_BLOCKS[:-1] if decide(rows, block)), ROW_BLOCKS[-1])


def parts(rows: Int, weight_rows: Int, depth: Int, target: Target) -> int:
    block = _row_block(rows)
    tiles = math.ceil(hint(rows) / block) * math.ceil(hint(weight_rows) / WEIGHT_ROWS)
    wanted = target.parallel_tiles * (1 if block == ROW_BLOCKS[-1] else 2)
    count = 1
    while count < MAX_PARTS and count * tiles < wanted and quotient(depth, 2 * count * PART_DEPTH):
        count *= 2
    return count


def loads_of(stage: Stage, side: int) -> list[Node]:
    return [node for node in walk(sides(stage.expr.args[0])[side]) if node.op == "load"]


def fits(stage: Stage) -> bool:
    reduction = stage.expr
    width, (_, step) = len(reduction.args[0].args) // 2, _step(reduction)
    # The sides of a plane are powers of two, and a step of one would be no side at all.
    is_plane = step > 1 and width.bit_count() == 1
    return all(roles(reduction)) and is_plane and step * width >= MIN_DEPTH


def roles(reduction: Node) -> tuple[frozenset[Var], frozenset[Var]]:
    """The axes along which only the weight varies, and only the other factor."""
    weight, other = (
        frozenset().union(*(n.axes for n in side)) for side in sides(reduction.args[0])
    )
    return (weight - other) & reduction.axes, (other - weight) & reduction.axes


def _step(reduction: Node, depth: int = DEPTH) -> tuple[Var, int]:
    """The reduced axis that a tile spans, and by how much. A scale is then the same along it."""
    other = sides(reduction.args[0])[1]
    strides = load_of(other[0]).strides
    inner = min(reduction.detail.axes, key=lambda axis: strides.get(axis, 2**62))
    size = inner.size if isinstance(inner.size, int) else divisor(inner.size)
    return inner, math.gcd(size, depth // len(other))


def tiled(kernel: Kernel) -> Kernel:
    """Its dimensions are the parts, the weight's rows, the other's, the steps and their depth."""
    first, *others = kernel.reductions
    rows = _row_block(extent(roles(first)[1]))
    # At their full depth, two dots of the most rows outgrow the 99 KB that some GPUs can share.
    inner, width = _step(first, DEPTH // 2 if others and rows == ROW_BLOCKS[-1] else DEPTH)
    if inner.size != width:
        rewriter, _, inner = splitting(inner, quotient(inner.size, width) or 1, width)
        kernel = kernel.rewrite(rewriter)
    (reduced,), (weight, other) = kernel.reduced, roles(kernel.reductions[0])

    def among(axes: frozenset[Var]) -> tuple[Var, ...]:
        return tuple(axis for axis in kernel.axes if axis in axes)

    tile = (
        Dim(among(frozenset(kernel.axes) - weight - other - reduced), 1),
        Dim(among(weight), WEIGHT_ROWS),
        Dim(among(other), rows),
        Dim(among(reduced - {inner}), 1, "loop"),
        Dim((inner,), width, "whole"),
    )
    kernel = replace(kernel, tile=tile)
    return replace(kernel, elements_per_thread=kernel.lanes // (WARPS * WARP))
