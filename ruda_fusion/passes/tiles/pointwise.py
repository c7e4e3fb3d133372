"""Tiles for kernels that reduce nothing.

- A stream has a flat tile, so only the last tile of an odd length is masked.
- A stencil or an outer product takes several rows in a tile, and the rows share their loads.
- A transpose takes a tile of 16 KB, with one side along the store and one along the load, so that
  both coalesce.
"""

from collections.abc import Sequence

from ruda_fusion.ir.graph import Kernel
from ruda_fusion.ir.target import SECTOR_BYTES, STAGED_BYTES, Target
from ruda_fusion.passes.analysis.memory import UNKNOWN_STRIDE, MemoryAccess, load_of
from ruda_fusion.passes.tiles.lanes import (
    HEAVY_OPERATIONS,
    MAX_HELD_BYTES,
    PLAIN_PER_THREAD,
    LaneProfile,
    Schedule,
    dim,
    even_block,
    is_vectorised,
)
from ruda_fusion.symbolic import Var, elements, hint, linear, power_below

# A run of this many bytes streams as well as any longer one.
RUN_BYTES = 256
# A kernel with this many nodes that are the same in every row is tiled as an outer product.
MIN_COLUMN_NODES = 5
# The rows in a tile of an outer product.
OUTER_PRODUCT_ROWS = 8
# The rows in a tile of a stencil. A five-point stencil takes 1.20x with one, and 1.06x with four.
STENCIL_ROWS = 4


def schedule(kernel: Kernel, lane: LaneProfile, target: Target) -> Schedule:
    if len(kernel.axes) < 2:
        return _flat(kernel, lane, target)
    *outer, inner = kernel.axes
    for access in lane.dominant:
        steps = access.strides
        is_strided = SECTOR_BYTES <= steps.get(inner, 0) < UNKNOWN_STRIDE
        if is_strided and access.inner and steps[access.inner] < SECTOR_BYTES:
            return _transposed(kernel, access, lane, target)
    # With a dimension of its own the inner axis needs no division, and whatever is the same along
    # either dimension is computed once.
    lanes, per_thread = _size(kernel, lane, [inner], target)
    rows = 1
    if sum(node.axes == {inner} for node in kernel.nodes) >= MIN_COLUMN_NODES:
        rows = OUTER_PRODUCT_ROWS
    elif _rows_overlap(kernel, outer[-1]):
        rows = STENCIL_ROWS
    if rows > 1 and target.is_gpu:
        lanes = max(lanes, 2 * target.stream_tile)
        spanning = sum(len(load.axes) > 1 for load in kernel.loads)
        if min(spanning, lane.scattered([inner])) < 4:
            per_thread = max(per_thread, 2 * rows)
    block = even_block(inner.size, max(1, lanes // rows))
    long = block and (block == inner.size or block * lane.dominant[0].itemsize >= RUN_BYTES)
    if not block or not long or (target.is_gpu and _is_better_flat(kernel, lane, rows)):
        return _flat(kernel, lane, target)
    return [dim(outer, lanes // block), dim([inner], block)], per_thread


def _is_better_flat(kernel: Kernel, lane: LaneProfile, rows: int) -> bool:
    """Whether a flat tile beats a tile of two dimensions, on a GPU.

    In two dimensions, loads of different widths meet through shared memory, and a gather's threads
    lie along the first dimension. In a flat tile, rows of an odd length are aligned, as they lie
    end to end.
    """
    inner = kernel.axes[-1:]
    if lane.is_interleaved:
        return lane.loaded > lane.stored / OUTER_PRODUCT_ROWS
    if _gathers_along(kernel, inner):
        return True
    if rows == OUTER_PRODUCT_ROWS or any(load.inputs for load in kernel.loads):
        return False
    odd = not all(is_vectorised(access, inner) for access in lane.stores)
    return odd or (rows == 1 and lane.scattered(inner) > 0)


def _gathers_along(kernel: Kernel, axes: Sequence[Var]) -> bool:
    lookups = (source for load in kernel.loads for source in load.inputs)
    return any(not source.axes.isdisjoint(axes) for source in lookups)


def _rows_overlap(kernel: Kernel, row: Var) -> bool:
    """Whether one row of the tile reads what the next one does."""
    loads = [load_of(node) for node in kernel.loads if row in node.axes]
    starts = {(access.value, access.at) for access in loads}
    return any((t.value, t.at + linear(t.at)[0].get((row,), -t.at)) in starts for t in loads)


def _flat(kernel: Kernel, lane: LaneProfile, target: Target) -> Schedule:
    lanes, per_thread = _size(kernel, lane, list(kernel.axes), target)
    return [dim(kernel.axes, lanes)], per_thread


def _size(kernel: Kernel, lane: LaneProfile, inner: list[Var], target: Target) -> tuple[int, int]:
    """The lanes and the elements per thread of a tile whose last dimension has these axes."""
    if not target.is_gpu:
        per_lane = lane.loads_per_tensor if lane.is_interleaved else 1
        return max(2, target.stream_tile // per_lane), 1
    threads, per_thread = max(2, target.stream_tile // PLAIN_PER_THREAD), lane.vector_lanes
    scattered = lane.scattered(inner)
    if _gathers_along(kernel, inner[-1:]) and not lane.is_interleaved:
        # A larger tile finds more of what it gathers in the cache.
        threads, per_thread = 2 * threads, min(per_thread, 4)
    elif lane.is_interleaved:
        held_bytes = sum(load.dtype.itemsize for load in kernel.loads)
        per_thread = 1 if held_bytes >= MAX_HELD_BYTES / 3 else 2
        threads //= per_thread
    elif lane.operations > HEAVY_OPERATIONS and lane.loaded + lane.stored <= 16 and not scattered:
        per_thread = min(per_thread, 2)
    elif scattered >= 4:
        # With few elements each, adjacent threads load adjacent elements, which coalesces.
        per_thread = min(per_thread, 4)
    elif lane.operations >= target.byte_cost * (lane.loaded + lane.stored) and lane.loaded <= 4:
        # The kernel is compute-bound, so more elements amortize what each thread does once.
        more = 2 if scattered else 4 if lane.operations < HEAVY_OPERATIONS / 2 else 1
        threads, per_thread = threads // 2, more * min(per_thread, PLAIN_PER_THREAD)
    else:
        per_thread = max(per_thread, lane.min_tile_lanes // threads)
    per_thread = lane.spread(per_thread, min(per_thread, PLAIN_PER_THREAD))
    return max(threads * per_thread, min(lane.min_tile_lanes, target.stream_tile)), per_thread


def _transposed(kernel: Kernel, other: MemoryAccess, lane: LaneProfile, target: Target) -> Schedule:
    """A tile with one side along the kernel's inner axes, and one along those of `other`."""
    narrowest = min(access.itemsize for access in lane.dominant)
    area = max(4, target.square_tile * 4 // narrowest // lane.loads_per_tensor)
    if not target.is_gpu or lane.count < area * target.parallel_tiles:
        area = min(area, target.square_tile)
    if target.is_gpu:
        area = min(area, STAGED_BYTES // max(access.itemsize for access in lane.dominant))
    side = power_below(area**0.5)
    across: list[Var] = []
    for axis in reversed(kernel.axes):
        if axis == other.inner or (across and elements(across) >= side):
            break
        across.insert(0, axis)
    steps = other.strides
    rest = sorted((a for a in kernel.axes if a not in across), key=lambda a: -steps.get(a, 2**63))

    # A stored run that starts inside a sector shares two with other tiles, so it must be long.
    unaligned = elements(across) * narrowest % SECTOR_BYTES != 0
    second = dim(across, area // side if unaligned else side)
    if second.block <= 4:
        area = max(target.stream_tile, second.block)
    per_thread = lane.spread(
        (2 if unaligned else 4) * lane.vector_lanes, min(lane.vector_lanes, PLAIN_PER_THREAD)
    )
    if target.is_gpu and sum(bool(load.detail.mask) for load in kernel.loads) > 2:
        # The pieces of a `cat` each take registers, and a trip through shared memory.
        area, per_thread = max(area // 4, second.block), 8 * lane.vector_lanes
    first = dim(rest[-1:], area // second.block)
    whole = even_block(first.size, first.block) == first.block
    if whole and hint(first.size) >= min(side // 2, 16):
        return [dim(rest[:-1], area // (first.block * second.block)), first, second], per_thread
    first = dim(rest, area // second.block)
    return [first, dim(across, area // first.block)], per_thread
