"""Tiles for a target that moves words, where a tile is one workgroup of a fixed number of threads.

`pack_narrow_accesses` has already made each point of the nest a vector's worth of work. A thread
takes a few points, one in each *turn*, and adjacent threads go along the tile's last dimension.

- A transpose needs no shared memory, since a point is a small block that is loaded as vectors in
  one direction and stored as vectors in the other. Its tile is narrow, to cover sectors in both.
- A narrow store that is not made of whole words, as in an odd row, is staged in shared memory.
- In a reduction, as few threads share a row as can hold it, or as keep the machine busy.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

from ruda_fusion.ir.graph import Dim, Kernel
from ruda_fusion.ir.target import SECTOR_BYTES, WORD_BYTES, WORKGROUP, Target
from ruda_fusion.passes.analysis.cost import is_negligible, loaded_bytes, moved_bytes
from ruda_fusion.passes.analysis.memory import dominant_accesses, load_of
from ruda_fusion.passes.tiles import pointwise
from ruda_fusion.passes.tiles.lanes import LaneProfile, Schedule
from ruda_fusion.symbolic import Var, affine, elements, power_above, power_below

# The turns of a thread, and the nodes that they may have in all. They are unrolled.
MAX_TURNS, MAX_UNROLLED_NODES = 8, 1200
# The bytes that a thread of a stream should move. With fewer, too little is in flight.
STREAM_BYTES = 64
# The bytes that a thread of a reduction loads at a time. More would take too many registers.
HELD_BYTES = 128
# The threads across a transpose.
TRANSPOSE_THREADS = 16
# The elements across a staged tile, at the least. That of a transpose has no more.
STAGED_WIDTH = 64
# The elements of a thread's run in a scan, or in a kernel too small to be worth any barrier.
RUN_LENGTH = 16
# Where rows lie side by side in memory, a tile takes this many, so that its loads coalesce.
ADJACENT_ROWS = 32


def tiled(kernel: Kernel, target: Target) -> Kernel:
    is_staged = not kernel.reductions and _pays_to_stage(kernel, target)
    schedule = _reduction if kernel.reductions else _staged if is_staged else _pointwise
    dims, turns = schedule(kernel, target)
    tile = tuple(dim for dim in dims if dim.axes)
    return replace(kernel, tile=tile, elements_per_thread=turns, is_staged=is_staged)


def _most_turns(kernel: Kernel, target: Target) -> int:
    """The turns that are worth their time to compile."""
    if is_negligible(kernel.axes, target):
        return 1
    return min(MAX_TURNS, power_below(max(1, MAX_UNROLLED_NODES // len(kernel.nodes))))


def _busy_threads(target: Target) -> int:
    """Each multiprocessor runs several workgroups at once."""
    return 4 * target.parallel_tiles * WORKGROUP


def _transposed_axis(kernel: Kernel, across: Sequence[Var]) -> Var | None:
    """The inner axis of an access that is strided along these axes, if there is one."""
    strided = (
        access.inner
        for access in dominant_accesses(kernel.stages)
        if access.inner not in across and access.strides.get(across[-1], 0) >= SECTOR_BYTES
    )
    return next(strided, None)


def _pointwise(kernel: Kernel, target: Target) -> Schedule:
    """The dimensions of any GPU's tile, with blocks that fit a workgroup."""
    dims = [
        own
        for own in pointwise.schedule(kernel, LaneProfile(kernel, target), target)[0]
        if own.axes
    ]
    across = dims[-1].axes if len(dims) > 1 else ()
    down = tuple(axis for dim in dims for axis in dim.axes if axis not in across)
    points, width = elements(kernel.axes), min(WORKGROUP, power_above(elements(across)))
    turns = power_below(max(1, STREAM_BYTES * points // max(1, moved_bytes(kernel))))
    if across and _transposed_axis(kernel, across):
        width = min(width, TRANSPOSE_THREADS)
    elif across:  # the turns share whatever is the same in every row
        width = min(width, dims[-1].block)
        turns = max(turns, math.prod(dim.block for dim in dims) // WORKGROUP)
    spare = min(points // _busy_threads(target), elements(down) * width // WORKGROUP)
    turns = min(turns, _most_turns(kernel, target), power_below(max(1, spare)))
    return [Dim(down, WORKGROUP * turns // width), Dim(across, width)], turns


def _pays_to_stage(kernel: Kernel, target: Target) -> bool:
    stage, *others = kernel.stages
    if others or stage.is_scatter or stage.expr.dtype.itemsize >= WORD_BYTES:
        return False
    if _most_turns(kernel, target) == 1 or not stage.axes or {*stage.axes} != {*kernel.axes}:
        return False
    inner = kernel.axes[-1]
    return affine(stage.at).get(inner) == 1 and 2 * elements([inner]) >= STAGED_WIDTH


def _staged(kernel: Kernel, target: Target) -> Schedule:
    *down, across = kernel.axes
    area = WORKGROUP * (turns := _most_turns(kernel, target))
    if inner := _transposed_axis(kernel, [across]):
        down.sort(key=lambda axis: axis == inner)
        return [Dim((across,), STAGED_WIDTH), Dim(tuple(down), area // STAGED_WIDTH)], turns
    # A row may start and end within a word.
    width = min(area, max(STAGED_WIDTH, power_above(elements([across]) + 2 * WORD_BYTES)))
    return [Dim(tuple(down), area // width), Dim((across,), width)], turns


def _reduction(kernel: Kernel, target: Target) -> Schedule:
    (reduced,) = kernel.reduced
    largest = max(map(load_of, kernel.loads), key=lambda access: access.nbytes, default=None)
    inner = largest and largest.inner
    along = tuple(axis for axis in kernel.axes if axis in reduced)
    kept = sorted((axis for axis in kernel.axes if axis not in reduced), key=lambda a: a == inner)
    length, rows = elements(along), elements(kept)
    most = WORKGROUP // min(ADJACENT_ROWS, power_above(rows) if inner in kept else 1)
    if any(node.op == "scan" for node in kernel.reductions) or is_negligible(kernel.axes, target):
        team, turns = min(most, power_above(max(1, length // RUN_LENGTH))), 1
    else:
        each = max(1, loaded_bytes(kernel.loads) // (rows * length))
        turns = min(_most_turns(kernel, target), power_below(max(1, HELD_BYTES // each)))
        wanted = max(-(-length // turns), min(length, _busy_threads(target) // rows))
        team = min(most, power_above(wanted))
        turns = min(turns, -(-length // team))
    dims = [Dim(tuple(kept), WORKGROUP // team), Dim(along, team * turns, "loop")]
    return dims[::-1] if inner in kept else dims, turns
