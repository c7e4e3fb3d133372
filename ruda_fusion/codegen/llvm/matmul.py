"""Writes one tile of an fp32 matmul, for targets on which that beats the BLAS library.

As in BLAS, both factors are packed into scratch arrays, one *slab* of 128 of their depth at a
time, and a microkernel multiplies the packed slabs in registers. Each slab is summed from zero and
then added to the totals, so the rounding error grows as slowly as BLAS's does.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch

from ruda_fusion.codegen.llvm import toolchain
from ruda_fusion.codegen.llvm.function import NO_UNROLL, FunctionBuilder
from ruda_fusion.codegen.llvm.values import ScratchArray, ValueEmitter
from ruda_fusion.ir.graph import extent
from ruda_fusion.ir.node import Node
from ruda_fusion.symbolic import Int, Var, affine, decide, hint, product

# The microkernel's totals: 6 rows of 4 vectors, which take 24 of AVX-512's 32 registers.
ROWS, VECTORS = 6, 4
# The depth of a slab, in elements.
SLAB = 128
# The largest tile for which both slabs and the totals fit in the second-level cache.
MAX_ROWS, MAX_COLUMNS = 264, 256
# Smaller tiles repeat more packing, so tiles shrink only until the threads' loads can even out.
MIN_TILES_PER_THREAD = 3
# Any longer side of a matrix is tiled as if it had this length.
MAX_DISTINCT_SIDE = 2**13
CACHE_LINE_BYTES = 64

# Writes the loops that pack a node's values, within the current tile and slab, into an array.
Hold = Callable[[Node, ScratchArray], None]


class MatmulTiling(NamedTuple):
    """The `dot`s of a kernel, which share their left factor, with their axes and tile."""

    dots: Sequence[Node]
    batch: list[Var]
    rows: list[Var]
    columns: list[Var]
    depth: Var
    blocks: dict[Var, int]
    # The axes that a tile takes whole.
    whole: set[Var]


def _lanes() -> int:
    return toolchain.vector_bytes() // 4


def _factors(dot: Node) -> tuple[Node, Node]:
    """Return the left factor of a reduced `dot`, and the right factor."""
    right, left = dot.args[0].args
    return left, right


def _rounded_up(size: int, unit: int) -> int:
    return math.ceil(size / unit) * unit


def tile_matmul(axes: Sequence[Var], dots: Sequence[Node]) -> MatmulTiling:
    """Sort a kernel's axes into batch, rows, columns and depth, and choose the tile."""
    left, (depth,) = _factors(dots[0])[0], dots[0].detail.axes
    right = frozenset().union(*(_factors(dot)[1].axes for dot in dots))
    kept = [axis for axis in axes if axis != depth]
    rows = [axis for axis in kept if axis not in right]
    columns = [axis for axis in kept if axis in right - left.axes]
    batch = [axis for axis in kept if axis in right & left.axes]
    blocks, whole = dict.fromkeys(batch, 1) | {depth: SLAB}, set()
    for group, room in zip((rows, columns), _tile_sides(batch, rows, columns), strict=True):
        for axis in reversed(group):
            bound = _bound(axis.size, room) if axis != group[0] else None
            blocks[axis] = bound or (min(room, axis.size) if isinstance(axis.size, int) else room)
            room = room // bound if bound else 1
            if bound:
                whole.add(axis)
    return MatmulTiling(dots, batch, rows, columns, depth, blocks, whole)


def _bound(size: Int, room: int) -> int | None:
    """Return an upper bound of the size that is at most `room`, or None if there is none.

    A symbolic size is bounded by a power of two, so each doubling needs a new kernel.
    """
    bounds = [size] if isinstance(size, int) else [2**n for n in range(room.bit_length())]
    return next((bound for bound in bounds if bound <= room and decide(size, bound)), None)


def _tile_sides(*groups: list[Var]) -> tuple[int, int]:
    """Return the rows and the columns of a tile. No order of summation depends on them."""
    batch, *sizes = (
        _bound(extent(group), MAX_DISTINCT_SIDE) or MAX_DISTINCT_SIDE for group in groups
    )
    units = ROWS, VECTORS * _lanes()
    counts = [math.ceil(sizes[0] / MAX_ROWS), math.ceil(sizes[1] / MAX_COLUMNS)]

    def side(at: int) -> int:
        return _rounded_up(math.ceil(sizes[at] / counts[at]), units[at])

    while batch * math.prod(counts) < MIN_TILES_PER_THREAD * torch.get_num_threads():
        longer = [at for at in (1, 0) if side(at) > max(units)]
        if not longer:
            break
        counts[max(longer, key=side)] += 1
    return side(0), side(1)


def emit_matmul(
    code: FunctionBuilder, values: ValueEmitter, tiling: MatmulTiling, hold: Hold
) -> dict[Node, ScratchArray]:
    """Write the matmuls of one tile, and return the array of totals for each `dot`."""
    lanes, blocks = _lanes(), tiling.blocks
    height = _rounded_up(math.prod(blocks[axis] for axis in tiling.rows), ROWS)
    # The pitch is an odd number of vectors. A power of two would put all rows in a few cache sets.
    pitch = lanes * (math.ceil(math.prod(blocks[axis] for axis in tiling.columns) / lanes) | 1)

    def steps(axes: list[Var], unit: int = 1) -> dict[Var, Int]:
        sides = [axis.size if axis in tiling.whole else blocks[axis] for axis in axes]
        return {axis: unit * product(sides[at + 1 :]) for at, axis in enumerate(axes)}

    def array(count: int, layout: dict[Var, Int]) -> ScratchArray:
        return ScratchArray(code.alloca("float", str(count)), layout, "float")

    left = array(height * SLAB, steps(tiling.rows, SLAB) | {tiling.depth: 1})
    right = array(SLAB * pitch, {tiling.depth: pitch} | steps(tiling.columns))
    layout = steps(tiling.rows, pitch) | steps(tiling.columns)
    totals = {dot: array(height * pitch, layout) for dot in tiling.dots}
    code.names.update({axis: values.ranges[axis][0] for axis in tiling.batch})
    rows = _count_groups(code, values, steps(tiling.rows), ROWS)
    vectors = _count_groups(code, values, steps(tiling.columns), lanes)
    groups = code.assign(f"udiv i64 {vectors}, {VECTORS}")
    turns = code.assign(f"mul i64 {groups}, {rows}")
    # A row is taken in groups of VECTORS, and what is left of it one vector at a time.
    parts = ("0", groups, VECTORS), (code.assign(f"mul i64 {groups}, {VECTORS}"), vectors, 1)

    with code.loop("slab", "0", values.count_tiles([tiling.depth]), NO_UNROLL) as slab:
        values.enter_tile([tiling.depth], slab)
        length = _count_groups(code, values, {tiling.depth: 1}, 1)
        is_later = code.assign(f"icmp ne i64 {slab}, 0")
        hold(_factors(tiling.dots[0])[0], left)
        for dot, total in totals.items():
            hold(_factors(dot)[1], right)
            for start, stop, width in parts:
                with (
                    code.when(code.assign(f"icmp slt i64 {start}, {stop}")),
                    code.loop("columns", start, stop, NO_UNROLL) as j,
                    code.loop("rows", "0", rows, NO_UNROLL) as i,
                ):
                    if width == VECTORS:
                        turn = code.assign(f"add i64 {code.assign(f'mul i64 {j}, {rows}')}, {i}")
                        _prefetch_next_slab(code, values, tiling, _factors(dot)[1], turn, turns)
                    a = code.offset(f"[{ROWS * SLAB} x float]", left.address, i)
                    c = code.offset(f"[{ROWS * pitch} x float]", total.address, i)
                    group = f"[{width * lanes} x float]"
                    b, c = (code.offset(group, at, j) for at in (right.address, c))
                    _microkernel(code, (a, b, c), pitch, width, length, is_later)
    return totals


def _prefetch_next_slab(
    code: FunctionBuilder,
    values: ValueEmitter,
    tiling: MatmulTiling,
    load: Node,
    turn: str,
    turns: str,
) -> None:
    """Prefetch part `turn` of `turns` of the next slab, so that packing it will not stall."""
    steps = affine(load.detail.at) if load.op == "load" else {}
    spanned = sorted((a for a in steps if tiling.blocks[a] > 1), key=lambda a: hint(steps[a]))
    if len(spanned) != 2 or steps[spanned[0]] != 1:
        return
    length, runs = (tiling.blocks[axis] for axis in spanned)
    runs_per_turn = code.assign(f"add i64 {code.assign(f'udiv i64 {runs - 1}, {turns}')}, 1")
    first = code.assign(f"mul i64 {turn}, {runs_per_turn}")
    last = code.range_end(first, runs_per_turn, str(runs))
    with (
        code.when(code.assign(f"icmp slt i64 {first}, {last}")),
        code.loop("ahead", first, last, NO_UNROLL) as run,
    ):
        code.names.update({axis: values.ranges[axis][0] for axis in load.axes})
        code.names[tiling.depth] = values.ranges[tiling.depth][1]
        code.names[spanned[1]] = code.assign(f"add i64 {code.names[spanned[1]]}, {run}")
        start = values.address(load.detail.value, load.dtype, load.detail.at)
        for at in range(0, length, CACHE_LINE_BYTES // load.dtype.itemsize):
            code.prefetch(code.offset("float", start, at))


def _count_groups(
    code: FunctionBuilder, values: ValueEmitter, steps: Mapping[Var, Int], size: int
) -> str:
    """Return how many groups of `size` elements it takes to reach the tile's last element."""
    reach = str(size)
    for axis, step in steps.items():
        start, stop = values.ranges[axis]
        last = code.assign(f"sub nsw i64 {stop}, {code.assign(f'add nsw i64 {start}, 1')}")
        span = code.assign(f"mul nsw i64 {last}, {values.index(step)}")
        reach = code.assign(f"add nsw i64 {reach}, {span}")
    return code.assign(f"udiv i64 {reach}, {size}")


def _microkernel(
    code: FunctionBuilder,
    corners: Sequence[str],
    pitch: int,
    width: int,
    length: str,
    is_later: str,
) -> None:
    """Add one slab's products to a block of the totals: ROWS rows of `width` vectors.

    The block may reach beyond the tile's edges. It computes junk there, which nothing reads.
    """
    (left, right, totals), lanes = corners, _lanes()
    vector = f"<{lanes} x float>"
    sums = {(i, j): code.alloca(vector) for i in range(ROWS) for j in range(width)}
    for register in sums.values():
        code.store(vector, "zeroinitializer", register)
    with code.loop("depth", "0", length, NO_UNROLL) as k:
        row = code.offset(f"[{pitch} x float]", right, k)
        columns = [code.load(vector, code.offset(vector, row, j)) for j in range(width)]
        for i in range(ROWS):
            one = code.load("float", code.offset("float", code.offset("float", left, k), i * SLAB))
            first = code.assign(f"insertelement {vector} poison, float {one}, i64 0")
            factor = code.shuffle(vector, first, "poison", [0] * lanes)
            for j, column in enumerate(columns):
                before = code.load(vector, sums[i, j])
                after = code.call(f"llvm.fma.v{lanes}f32", vector, factor, column, before)
                code.store(vector, after, sums[i, j])
    places = {sums[i, j]: code.offset("float", totals, i * pitch + j * lanes) for i, j in sums}
    with code.when(is_later):
        for register, place in places.items():
            added = f"fadd {vector} {code.load(vector, register)}, {code.load(vector, place)}"
            code.store(vector, code.assign(added), register)
    for register, place in places.items():
        code.store(vector, code.load(vector, register), place)
