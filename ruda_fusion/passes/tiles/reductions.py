"""Tiles for kernels that reduce rows, columns, or both.

- A row that fits is held whole, in registers. One warp takes a row of up to 1,024 elements.
- A longer row is a loop. The code generator makes one pass over it for each round of reductions,
  takes a single pass for softmax's two (online softmax), and peels odd rows to align them.
- A lone row of up to 1,024 elements gets one kernel for any length, as its time is the launch's.
- A tile of columns is 128 bytes wide, so that its loads coalesce.
- Where windows overlap, as in pooling or a filter, each thread steps through windows of its own.
- In a packed matrix times a vector, a thread takes 8 bytes of each of 4 rows, and those rows share
  the vector's loads.
- To reduce rows and columns at once, persistent programs hold whole rows, and column sums that grow
  from row to row. The code generator loads ahead (software pipelining) as far as 64 KB of shared
  memory allows.
"""

from collections.abc import Sequence
from dataclasses import replace

from ruda_fusion.ir.graph import Dim, Kernel, extent
from ruda_fusion.ir.target import SECTOR_BYTES, WARP, Target
from ruda_fusion.passes.analysis.memory import column_axis
from ruda_fusion.passes.tiles.lanes import (
    HEAVY_OPERATIONS,
    PLAIN_PER_THREAD,
    LaneProfile,
    Schedule,
    dim,
    even_block,
)
from ruda_fusion.symbolic import Var, decide, elements, favours, hint, is_general, power_above

# A row of symbolic length gets one of these few blocks, so that it needs few kernels.
SYMBOLIC_ROW_BLOCKS = (128, 1024)
# So few rows of symbolic length are always looped over, so that one kernel serves every length.
FEW_ROWS = 64
# In a whole model's compilation, up to so many rows take the longest block. Its idle lanes
# cost a GPU far less than it would to compile the model again when the rows grow.
MAX_ROWS_WITH_IDLE_LANES = 4096
# Each thread pays for each reduction across threads, so it takes up to this many elements.
MAX_PER_THREAD = 32
# A row of up to this many elements is short.
MAX_SHORT_ROW = 128
# The threads that share a short row of odd length. With a whole warp, the kernel would take 4.6x.
SHORT_ROW_THREADS = 8
# The rows that a thread takes in a packed matrix times a vector.
VECTOR_ROWS = 4
# The threads that step along those rows.
VECTOR_THREADS = 128
# So few rows leave nearly all of a GPU idle.
FEW_LONE_ROWS = 4
# The rows of weights that share one computation of the norm before their matmul.
NORM_ROWS = 8


def schedule(kernel: Kernel, lane: LaneProfile, target: Target) -> Schedule:
    if len(kernel.reduced) == 2:
        return _rows_and_columns(kernel, lane, target)
    (reduced,) = kernel.reduced
    # In this file `inner` are the reduced axes and `outer` the others, whatever their strides.
    inner = [axis for axis in kernel.axes if axis in reduced]
    outer = [axis for axis in kernel.axes if axis not in reduced]
    is_filter = kernel.has_filters and not _is_read_again(kernel)
    if target.loops and (is_filter or _has_windows(kernel, outer, lane, target)):
        # Each thread steps through windows of its own, and finds its neighbours' in the cache.
        return [dim(outer, target.stream_tile // 4), Dim(tuple(inner), 1, "loop")], 2
    if column := column_axis(lane.dominant[0], outer):
        return _columns(inner, sorted(outer, key=lambda axis: axis == column), lane, target)
    if target.is_gpu and outer and _rows_share_a_vector(kernel, inner):
        steps = replace(dim(inner, VECTOR_THREADS), mode="loop")
        rows = dim(outer, _shrink_for_occupancy(VECTOR_ROWS, 2, target.stream_tile, outer, target))
        return [steps, rows], rows.block
    weights = sum(bool(own.axes) for own in kernel.reductions)
    if kernel.has_matmuls and 0 < weights < len(kernel.reductions):
        return _rows_beside_a_norm(weights, inner, outer)
    return _rows(kernel, inner, outer, lane, target)


def _rows_beside_a_norm(weights: int, inner: list[Var], outer: list[Var]) -> Schedule:
    """Whole rows of the weights, so that they are loaded while the norm's sum is under way."""
    row = Dim(tuple(inner), power_above(elements(inner)), "whole")
    rows = dim(outer, max(1, NORM_ROWS // weights))
    return [rows, row], min(rows.block * PLAIN_PER_THREAD, row.block)


def _rows_share_a_vector(kernel: Kernel, inner: list[Var]) -> bool:
    """Whether the kernel is like a packed matrix times a vector.

    Each word of such a matrix meets a longer run of the vector, so a thread should take several
    rows.
    """
    if _is_read_again(kernel):
        return False
    stepping = [node for node in kernel.loads if inner[-1] in node.axes]
    shared = [node for node in stepping if node.axes <= set(inner)]
    widest = max((node.dtype.itemsize for node in stepping if node not in shared), default=0)
    return len(shared) >= 4 and 0 < 2 * widest <= sum(node.dtype.itemsize for node in shared)


def _has_windows(kernel: Kernel, outer: list[Var], lane: LaneProfile, target: Target) -> bool:
    """Whether many outputs each reduce a window, and the windows mostly overlap."""
    leader = lane.dominant[0]
    overlaps = leader.nbytes >= 4 * hint(leader.value.nbytes) and set(outer) <= set(leader.strides)
    many = elements(outer) >= target.parallel_tiles * target.stream_tile
    return overlaps and many and not _is_read_again(kernel)


def _is_read_again(kernel: Kernel) -> bool:
    """Whether a row's elements are used with its result, and so must be held or loaded twice."""
    (reduced,) = kernel.reduced
    later = set(kernel.reductions)
    later.update(node for node in kernel.nodes if not later.isdisjoint(node.inputs))
    return any(not reduced.isdisjoint(node.axes) for node in later)


def _whole(axes: Sequence[Var], longest: int, rows: int | None = None) -> Dim | None:
    """A reduced dimension in one block, if it is no longer than `longest`."""
    size = extent(axes)
    blocks: Sequence[int] = [power_above(size)] if isinstance(size, int) else SYMBOLIC_ROW_BLOCKS
    if rows is not None and rows <= MAX_ROWS_WITH_IDLE_LANES and is_general(size):
        blocks = blocks[-1:]
    fitting = (block for block in blocks if block <= longest and decide(size, block))
    return next((Dim(tuple(axes), block, "whole") for block in fitting), None)


def _rows(
    kernel: Kernel, inner: list[Var], outer: list[Var], lane: LaneProfile, target: Target
) -> Schedule:
    held, size = _is_read_again(kernel), extent(inner)
    if not outer and target.is_gpu and not is_general(size) and decide(size, target.stream_tile):
        # A lone short row, such as the mask of one prompt.
        return [Dim(tuple(inner), target.stream_tile, "whole", any_size=True)], PLAIN_PER_THREAD
    if target.is_gpu and not held and len(kernel.reductions) > 2 and lane.scattered(inner) > 1:
        # Each sum and each unaligned load takes registers, as in the gradient of a filter.
        steps = dim(inner, 4 * WARP * (4 if hint(size) > 4 * target.stream_tile else 1))
        return [dim(outer, 1), replace(steps, mode="loop")], min(4, max(1, steps.block // WARP))
    step, per_thread = _loop_step(inner, elements(outer), held, lane, target)
    looped = [dim(outer, 1), replace(dim(inner, step), mode="loop")], per_thread
    if (
        not isinstance(size, int)
        and (target.is_gpu or not held)
        and favours(extent(outer), FEW_ROWS)
    ):
        return looped
    longest = max(2, target.longest_row // lane.loads_per_tensor)
    if target.is_gpu and not held:
        longest = min(longest, 4 * step)
        short = isinstance(size, int) and SHORT_ROW_THREADS < size <= MAX_SHORT_ROW and size % 4
        if short and lane.scattered(inner) and elements(outer) > target.stream_tile:
            steps = Dim(tuple(inner), SHORT_ROW_THREADS, "loop")
            return [dim(outer, target.stream_tile // SHORT_ROW_THREADS), steps], per_thread
    if (row := _whole(inner, longest, elements(outer) if target.is_gpu else None)) is None:
        return looped
    if target.is_gpu:
        lanes = lane.min_tile_lanes
    else:
        lanes = 2 * target.stream_tile // lane.loads_per_tensor
    mostly_reduces = lane.stored < 1 or len(kernel.reductions) > 3
    most = min(lane.max_held_lanes, MAX_PER_THREAD * (2 if mostly_reduces else 1))
    per_thread = lane.spread(most, min(most, PLAIN_PER_THREAD))
    if target.is_gpu and row.block > WARP * PLAIN_PER_THREAD:
        # A second warp would share the first one's rows, and wait for it at each reduction.
        lanes = min(lanes, WARP * per_thread)
    rows = _shrink_for_occupancy(max(1, lanes // row.block), 1, row.block, outer, target)
    return [dim(outer, rows), row], per_thread


def _loop_step(
    inner: list[Var], rows: int, held: bool, lane: LaneProfile, target: Target
) -> tuple[int, int]:
    """The block of a loop through a long row, and its elements per thread."""
    if not target.is_gpu:
        return 2 * target.stream_tile, 1
    threads, per_thread = max(2, target.stream_tile // 4), lane.vector_lanes
    if lane.is_interleaved or lane.operations > HEAVY_OPERATIONS:
        per_thread = min(per_thread, 2 if lane.is_interleaved else 4)
    elif held and lane.stored < 1:
        # A running maximum is reduced at each step.
        threads, per_thread = threads // 2, min(lane.max_held_lanes, MAX_PER_THREAD)
    elif held:
        # With few rows in flight, the second pass finds its row still in the cache.
        threads *= 4
    elif lane.scattered(inner):
        threads, per_thread = 2 * threads, min(per_thread, 4)
    elif rows < 4 * target.parallel_tiles:
        threads *= 2
    if rows <= FEW_LONE_ROWS and elements(inner) >= 4 * target.stream_tile:
        # The time of a lone tile is that of its steps, so it takes a whole multiprocessor.
        threads = max(threads, target.stream_tile)
    return threads * per_thread, per_thread


def _shrink_for_occupancy(
    block: int, minimum: int, across: int, outer: list[Var], target: Target
) -> int:
    """The block of `outer`, halved until there are enough tiles for the whole machine.

    `across` is the tile's extent in its other dimension. The halving stops before tiles become
    tiny.
    """
    while block > minimum and elements(outer) < block * target.parallel_tiles:
        if block * across <= target.stream_tile // 4:
            break
        block //= 2
    return block


def _columns(inner: list[Var], outer: list[Var], lane: LaneProfile, target: Target) -> Schedule:
    """A tile for a reduction of columns, wide enough to use the sectors that it reads."""
    leader = lane.dominant[0]
    area = max(4, target.square_tile // lane.loads_per_tensor)
    is_broadcast = outer[-1] not in leader.strides
    sector = SECTOR_BYTES // (2 if is_broadcast else leader.itemsize)
    narrow, wide = (dim(outer, min(n * sector, area // 4)).block for n in (2, 4))
    # A whole model would compile again when such a column outgrew its block, as a cache does.
    may_grow = target.is_gpu and is_general(extent(inner))
    if not may_grow and (row := _whole(inner, 2 * area // narrow)):
        block = max(wide if row.block * wide <= 2 * area else narrow, area // row.block)
        block = _shrink_for_occupancy(block, min(narrow, sector), row.block, outer, target)
    else:
        block = _shrink_for_occupancy(wide, min(narrow, sector), area, outer, target)
        row = Dim(tuple(inner), max(2, area // block), "loop")
    # A broadcast load is constant along a dimension only if the dimension has no other axis.
    own_block = is_broadcast and even_block(outer[-1].size, block)
    # Triton lays threads along the runs that it sees, and it sees none through a division.
    if lane.scattered(outer) and len(outer) > 1 and hint(outer[-1].size) >= 2 * WARP:
        own_block = min(block, max(even_block(outer[-1].size, block) or 0, WARP))
    columns = [dim(outer[:-1], 1), dim(outer[-1:], own_block)] if own_block else [dim(outer, block)]
    per_thread = lane.max_held_lanes
    if row.mode != "whole":
        per_thread = min(per_thread, PLAIN_PER_THREAD)
    per_thread = lane.spread(per_thread, min(per_thread, PLAIN_PER_THREAD))
    if lane.scattered(outer):
        per_thread = min(per_thread, 2 * PLAIN_PER_THREAD)
    return [*columns, row], per_thread


def _rows_and_columns(kernel: Kernel, lane: LaneProfile, target: Target) -> Schedule:
    """A tile that holds whole rows, since their results are used, and loops from row to row."""
    used = {source for node in kernel.nodes for source in node.inputs}
    uses = [frozenset(node.detail.axes) for node in kernel.reductions if node in used]
    rows = uses[0] if uses else min(kernel.reduced, key=elements)
    (columns,) = (axes for axes in kernel.reduced if axes != rows)
    row, steps = (tuple(a for a in kernel.axes if a in part) for part in (rows, columns))
    block = power_above(hint(extent(row)))
    decide(extent(row), block)  # Leaves the guard that the row fits the block.
    dims = [
        Dim(tuple(axis for axis in kernel.axes if axis not in rows | columns), 1),
        replace(dim(steps, target.square_tile // block), mode="loop"),
        Dim(row, block, "whole"),
    ]
    return dims, min(lane.max_held_lanes, MAX_PER_THREAD)
