"""Tiles for a matmul on the matrix units.

In a thin matmul, a tile takes 64 rows of the weight and a block of the other factor's rows, and
loops over the depth. While the tiles are too few to fill the machine, the depth is split among them
(split-K). A large matmul has square tiles, two of which fit a multiprocessor. One can then multiply
while the other is in its epilogue.
"""

import math
from dataclasses import replace

from ruda_fusion.ir.graph import Dim, Kernel, Stage, extent, splitting
from ruda_fusion.ir.node import Node, sides
from ruda_fusion.ir.rewrite import walk
from ruda_fusion.ir.target import PERSISTENT_SIDE, WARP, Target
from ruda_fusion.passes.analysis.memory import UNKNOWN_STRIDE, load_of
from ruda_fusion.symbolic import Int, Var, divisor, favours, hint, is_general, quotient

# The blocks for the other factor's rows. A tile takes the first that holds them all, or the last.
ROW_BLOCKS = (16, 64, 128)
# The rows of the weight in one tile.
WEIGHT_ROWS = 64
# The warps of one tile.
WARPS = 4
# The depth that one step of the loop covers.
DEPTH = 128
# The least depth that the matrix units accept.
MIN_DEPTH = 16
# The parts that split-K may cut the depth into.
MAX_PARTS = 8
# The depth of each part is a multiple of this.
PART_DEPTH = 256
# The depth that one step of a large matmul covers.
PERSISTENT_DEPTH = 64


def _row_block(rows: Int) -> int:
    """Rows that change in a whole model's compilation may grow, so they skip the smallest block."""
    blocks = ROW_BLOCKS[is_general(rows) : -1]
    return next((block for block in blocks if favours(rows, block)), ROW_BLOCKS[-1])


def parts(rows: Int, weight_rows: Int, depth: Int, target: Target) -> int:
    """The split-K factor: the number of parts of the depth that gives the machine enough tiles."""
    block = _row_block(rows)
    tiles = math.ceil(hint(rows) / block) * math.ceil(hint(weight_rows) / WEIGHT_ROWS)
    wanted = target.parallel_tiles * (1 if block == ROW_BLOCKS[-1] else 2)
    count = 1
    while count < MAX_PARTS and count * tiles < wanted and quotient(depth, 2 * count * PART_DEPTH):
        count *= 2
    return count


def loads_of(stage: Stage, side: int) -> list[Node]:
    """The loads of one side of the stage's `dot`. Side 0 is the weight."""
    return [node for node in walk(sides(stage.expr.args[0])[side]) if node.op == "load"]


def fits(stage: Stage) -> bool:
    """Whether the stage's `dot` has a shape that the matrix units accept."""
    reduction = stage.expr
    width, (_, step) = len(reduction.args[0].args) // 2, _step(reduction)
    # A step's depth is a `step` by `width` plane. Both must be powers of two, and `step` above 1.
    is_plane = step > 1 and width.bit_count() == 1
    return all(roles(reduction)) and is_plane and step * width >= MIN_DEPTH


def roles(reduction: Node) -> tuple[frozenset[Var], frozenset[Var]]:
    """The axes along which only the weight varies, and those along which only the other does."""
    weight, other = (
        frozenset().union(*(n.axes for n in side)) for side in sides(reduction.args[0])
    )
    return (weight - other) & reduction.axes, (other - weight) & reduction.axes


def _step(reduction: Node, depth: int = DEPTH) -> tuple[Var, int]:
    """The reduced axis that one step of the loop spans, and by how many positions.

    A step spans only this one axis, so a quantization scale is constant within it.
    """
    other = sides(reduction.args[0])[1]
    strides = load_of(other[0]).strides
    inner = min(reduction.detail.axes, key=lambda axis: strides.get(axis, UNKNOWN_STRIDE))
    size = inner.size if isinstance(inner.size, int) else divisor(inner.size)
    return inner, math.gcd(size, depth // len(other))


def tiled(kernel: Kernel) -> Kernel:
    """The kernel with its tile.

    The five dimensions are the split-K parts, the weight's rows, the other factor's rows, the steps
    of the loop, and the depth within a step.
    """
    first, *others = kernel.reductions
    rows = _row_block(extent(roles(first)[1]))
    # At full depth, two dots of the largest block outgrow the 99 KB of shared memory of some GPUs.
    inner, width = _step(first, DEPTH // 2 if others and rows == ROW_BLOCKS[-1] else DEPTH)
    if inner.size != width:
        steps = quotient(inner.size, width)
        assert steps is not None
        rewriter, _, inner = splitting(inner, steps, width)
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


def persistent(kernel: Kernel, target: Target) -> Kernel:
    """A large matmul with its tile, whose dimensions are the rows, the columns and the depth."""
    (reduction,), (reduced,) = kernel.reductions, kernel.reduced
    rows, columns, depth = (
        tuple(axis for axis in kernel.axes if axis in own) for own in (*roles(reduction), reduced)
    )
    sides = Dim(rows, PERSISTENT_SIDE), Dim(columns, PERSISTENT_SIDE)
    kernel = replace(kernel, tile=(*sides, Dim(depth, PERSISTENT_DEPTH, "loop")))
    per_thread = kernel.lanes // (WARPS * WARP)
    return replace(kernel, elements_per_thread=per_thread, programs=target.persistent_tiles)
