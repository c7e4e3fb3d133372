"""Choose each kernel's tile: which axes form its dimensions, and how much of each it takes."""

from collections.abc import Sequence
from dataclasses import replace

from ruda_fusion.ir.graph import Dim, Graph, Kernel, extent
from ruda_fusion.ir.node import Node, Value
from ruda_fusion.ir.target import SECTOR_BYTES, VECTOR_BYTES, Target
from ruda_fusion.passes.analysis.cost import elements, loaded_bytes
from ruda_fusion.passes.analysis.memory import Touch, heavy_touches, is_interleaved
from ruda_fusion.symbolic import Int, Var, decide, hint

# A run of this many bytes streams as well as any longer one.
RUN_BYTES = 256
# A length that changes gets one of few blocks, so that it needs few kernels.
SYMBOLIC_ROWS = (128, 1024)

# What a thread can keep of its inputs, and still have registers to compute with.
HELD_BYTES = 256

Tile = list[Dim]


def choose_tiles(graph: Graph, target: Target) -> Graph:
    def tile(kernel: Kernel) -> Kernel:
        schedule = (_pointwise, _reduction, _rows_and_columns)[len(kernel.reduced)]
        copies = _copies(kernel)
        # Unrolled halves of a plain stream still want whole vectors.
        plain = not kernel.reduced and not is_interleaved(kernel.stages)
        dims = schedule(kernel, target if plain else _scaled(target, copies))
        kernel = replace(kernel, tile=tuple(dim for dim in dims if dim.axes))
        return replace(kernel, share=_share(kernel, 1 if plain else copies))

    return graph.each_kernel(tile)


def _ceiling(size: int) -> int:
    """The next power of two."""
    return 1 << (size - 1).bit_length()


def _dim(axes: Sequence[Var], block: int) -> Dim:
    size = extent(axes)
    return Dim(tuple(axes), max(1, min(block, _ceiling(size)) if isinstance(size, int) else block))


def _copies(kernel: Kernel) -> int:
    """The most elements that a lane reads of one tensor, up to a power of two."""
    loads: dict[Value, list[Node]] = {}
    for node in kernel.loads:
        loads.setdefault(node.detail.value, []).append(node)
    most = max((loaded_bytes(own) // own[0].dtype.itemsize for own in loads.values()), default=1)
    return max(_ceiling(max(1, most // elements(kernel.axes))), 4 * is_interleaved(kernel.stages))


def _scaled(target: Target, copies: int) -> Target:
    sizes = target.stream_tile, target.square_tile, target.longest_row
    stream, square, row = (max(2, size // copies) for size in sizes)
    return replace(target, stream_tile=stream, square_tile=square, longest_row=row)


def _share(kernel: Kernel, copies: int) -> int:
    """Eight elements a thread fill its vector loads. More than 32 fill its registers."""
    lanes = kernel.lanes
    spanning = [load for load in kernel.loads if load.axes == set(kernel.axes)]
    if len(kernel.tile) == 2 and kernel.tile[0].mode == "whole":
        # Columns that one warp holds whole are reduced without a trip through shared memory.
        held = sum(load.dtype.itemsize for load in spanning)
        return min(_ceiling(HELD_BYTES // max(held, 2) + 1) // 2, max(1, lanes // 32))
    share = 8 if lanes * copies <= 1024 else 16 if lanes * copies <= 4096 else 32
    if is_interleaved(kernel.stages):
        return max(1, share // copies)
    vector = VECTOR_BYTES // min((load.dtype.itemsize for load in spanning), default=4)
    return max(share // copies, min(vector, 8))


def _pointwise(kernel: Kernel, target: Target) -> Tile:
    *outer, inner = kernel.axes or [None]
    if inner is None or not outer:
        return [_dim(kernel.axes, target.stream_tile)]
    heavy = heavy_touches(kernel.stages)
    for touch in heavy:
        steps = touch.strides
        if touch.inner and steps[touch.inner] < SECTOR_BYTES <= steps.get(inner, 0) < 2**62:
            return _transposed(kernel, touch, heavy, target)
    # With a dimension of its own the inner axis needs no division, and whatever is the same along
    # either dimension is computed once. The more of that there is, the more rows a tile takes.
    per_column = sum(node.axes == {inner} for node in kernel.nodes)
    size = target.square_tile if per_column > 4 else target.stream_tile
    block = _even_block(inner.size, size // 8 if per_column > 4 else size)
    if block and (block == inner.size or block * heavy[0].itemsize >= RUN_BYTES):
        return [_dim([a for a in outer if a], size // block), _dim([inner], block)]
    return [_dim(kernel.axes, target.stream_tile)]


def _even_block(size: Int, most: int) -> int | None:
    """The largest block that leaves at most a sixteenth of its lanes idle."""
    blocks = (most >> shift for shift in range(most.bit_length()))
    return next((b for b in blocks if isinstance(size, int) and -size % b * 16 <= size), None)


def _transposed(kernel: Kernel, other: Touch, heavy: list[Touch], target: Target) -> Tile:
    """One side of the tile runs along the kernel's inner axes, and one along the other access's."""
    side = _ceiling(round(target.square_tile**0.5))
    across: list[Var] = []
    for axis in reversed(kernel.axes):
        if axis == other.inner or (across and elements(across) >= side):
            break
        across.insert(0, axis)
    steps = other.strides
    rest = sorted((a for a in kernel.axes if a not in across), key=lambda a: -steps.get(a, 2**63))

    narrowest = min(touch.itemsize for touch in heavy)
    area = target.square_tile * (2 if narrowest == 1 else 1)
    # A stored run that starts inside a sector shares two with other tiles, so it must be long.
    unaligned = elements(across) * narrowest % SECTOR_BYTES != 0
    second = _dim(across, area // max(1, side // 4 if unaligned else side))
    if second.block <= 4:
        area = max(target.stream_tile, second.block)
    first = _dim(rest[-1:], area // second.block)
    if _even_block(first.size, first.block) == first.block and first.block >= min(side, 16):
        rows = _dim(rest[:-1], area // (first.block * second.block))
        return [rows, first, second]
    first = _dim(rest, area // second.block)
    return [first, _dim(across, area // first.block)]


def _row(axes: Sequence[Var], longest: int, step: int) -> Dim:
    """A reduced dimension: held whole if it is no longer than `longest`."""
    size = extent(axes)
    blocks = [_ceiling(size)] if isinstance(size, int) else SYMBOLIC_ROWS
    for block in blocks:
        if block <= longest and decide(size, block):
            return Dim(tuple(axes), block, "whole")
    return Dim(tuple(axes), step, "loop")


def _reduction(kernel: Kernel, target: Target) -> Tile:
    (reduced,) = kernel.reduced
    inner = [axis for axis in kernel.axes if axis in reduced]
    outer = [axis for axis in kernel.axes if axis not in reduced]
    leader = heavy_touches(kernel.stages)[0]
    if leader.inner in outer:
        # Columns: the tile must be wide enough to use the sectors that it reads.
        outer.sort(key=lambda axis: axis == leader.inner)
        width = _dim(outer, min(2 * SECTOR_BYTES // leader.itemsize, target.square_tile // 4)).block
        row = _row(inner, 2 * target.square_tile // width, target.square_tile // width // 2)
        least = min(width, SECTOR_BYTES // leader.itemsize)
        block = max(width, target.square_tile // row.block)
    else:
        row = _row(inner, target.longest_row, 2 * target.stream_tile)
        least, block = 1, 2 * target.stream_tile // row.block
    while block > least and elements(outer) < block * target.parallel_tiles:
        if row.mode == "loop":
            row = replace(row, block=2 * row.block)
        elif block * row.block <= target.stream_tile // 4:
            break
        block //= 2
    dims = [_dim(outer, block), row]
    return dims[::-1] if leader.inner in outer else dims


def _rows_and_columns(kernel: Kernel, target: Target) -> Tile:
    """Rows are whole, since their results are used. Column sums grow as the tile steps on."""
    used = {source for node in kernel.nodes for source in node.inputs}
    uses = [frozenset(node.detail.axes) for node in kernel.reductions if node in used]
    rows = uses[0] if uses else min(kernel.reduced, key=elements)
    (columns,) = (axes for axes in kernel.reduced if axes != rows)
    row, steps = (tuple(a for a in kernel.axes if a in part) for part in (rows, columns))
    block = _ceiling(hint(extent(row)))
    decide(extent(row), block)
    return [
        Dim(tuple(axis for axis in kernel.axes if axis not in rows | columns), 1),
        Dim(steps, max(1, target.stream_tile // block), "loop"),
        Dim(row, block, "whole"),
    ]
