"""A tile of a matmul. Both factors are copied to the stack, a slab of their depth at a time.

Each slab is summed from zero and then added to the totals, so the error grows as slowly as BLAS's.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch

from ruda_fusion.codegen.llvm import toolchain
from ruda_fusion.codegen.llvm.function import ROLLED, Function
from ruda_fusion.codegen.llvm.values import Array, Values
from ruda_fusion.ir.graph import extent
from ruda_fusion.ir.node import Node
from ruda_fusion.symbolic import Int, Var, affine, decide, hint, product

# The totals that are in registers: 24 of AVX-512's 32.
ROWS, VECTORS = 6, 4
SLAB = 128
# Both slabs and the totals then fit the second-level cache.
MAX_ROWS, MAX_COLUMNS = 264, 256
# Smaller tiles copy more, so there are only enough to even out the threads.
TILES_PER_THREAD = 3
# From this size on, a side is cut in the same way.
LARGE = 2**13
LINE_BYTES = 64

# Copies a node to an array, for the current ranges.
Hold = Callable[[Node, Array], None]


class Product(NamedTuple):
    """Dots that share their left factor, and their axes."""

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
    """The left one, and the right."""
    right, left = dot.args[0].args
    return left, right


def _rounded_up(size: int, unit: int) -> int:
    return math.ceil(size / unit) * unit


def plan_product(axes: Sequence[Var], dots: Sequence[Node]) -> Product:
    left, (depth,) = _factors(dots[0])[0], dots[0].detail.axes
    right = frozenset().union(*(_factors(dot)[1].axes for dot in dots))
    kept = [axis for axis in axes if axis != depth]
    rows = [axis for axis in kept if axis not in right]
    columns = [axis for axis in kept if axis in right - left.axes]
    batch = [axis for axis in kept if axis in right & left.axes]
    blocks, whole = dict.fromkeys(batch, 1) | {depth: SLAB}, set()
    for group, room in zip((rows, columns), _sides(batch, rows, columns), strict=True):
        for axis in reversed(group):
            bound = _bound(axis.size, room) if axis != group[0] else None
            blocks[axis] = bound or (min(room, axis.size) if isinstance(axis.size, int) else room)
            room = room // bound if bound else 1
            whole.update([axis] * bool(bound))
    return Product(dots, batch, rows, columns, depth, blocks, whole)


def _bound(size: Int, room: int) -> int | None:
    """What a size will not exceed, if it fits. One that changes has a kernel for each doubling."""
    bounds = [size] if isinstance(size, int) else [2**n for n in range(room.bit_length())]
    return next((bound for bound in bounds if bound <= room and decide(size, bound)), None)


def _sides(*groups: list[Var]) -> tuple[int, int]:
    """The rows and the columns of a tile. No sum depends on these."""
    batch, *sizes = (_bound(extent(group), LARGE) or LARGE for group in groups)
    units = ROWS, VECTORS * _lanes()
    counts = [math.ceil(sizes[0] / MAX_ROWS), math.ceil(sizes[1] / MAX_COLUMNS)]

    def side(at: int) -> int:
        return _rounded_up(math.ceil(sizes[at] / counts[at]), units[at])

    while batch * math.prod(counts) < TILES_PER_THREAD * torch.get_num_threads():
        longer = [at for at in (1, 0) if side(at) > max(units)]
        if not longer:
            break
        counts[max(longer, key=side)] += 1
    return side(0), side(1)


def multiply(code: Function, values: Values, plan: Product, hold: Hold) -> dict[Node, Array]:
    """The totals of each dot."""
    lanes, blocks = _lanes(), plan.blocks
    height = _rounded_up(math.prod(blocks[axis] for axis in plan.rows), ROWS)
    # With a power of two, the rows would all fall into a few sets of the cache.
    pitch = lanes * (math.ceil(math.prod(blocks[axis] for axis in plan.columns) / lanes) | 1)

    def steps(axes: list[Var], unit: int = 1) -> dict[Var, Int]:
        sides = [axis.size if axis in plan.whole else blocks[axis] for axis in axes]
        return {axis: unit * product(sides[at + 1 :]) for at, axis in enumerate(axes)}

    def array(count: int, layout: dict[Var, Int]) -> Array:
        return Array(code.variable("float", str(count)), layout, "float")

    left = array(height * SLAB, steps(plan.rows, SLAB) | {plan.depth: 1})
    right = array(SLAB * pitch, {plan.depth: pitch} | steps(plan.columns))
    layout = steps(plan.rows, pitch) | steps(plan.columns)
    totals = {dot: array(height * pitch, layout) for dot in plan.dots}
    code.names.update({axis: values.ranges[axis][0] for axis in plan.batch})
    rows = _groups(code, values, steps(plan.rows), ROWS)
    vectors = _groups(code, values, steps(plan.columns), lanes)
    groups = code.assign(f"udiv i64 {vectors}, {VECTORS}")
    turns = code.assign(f"mul i64 {groups}, {rows}")
    # What is left of a row after its whole groups goes a vector at a time.
    parts = ("0", groups, VECTORS), (code.assign(f"mul i64 {groups}, {VECTORS}"), vectors, 1)

    with code.loop("slab", "0", values.count_tiles([plan.depth]), ROLLED) as slab:
        values.enter_tile([plan.depth], slab)
        length = _groups(code, values, {plan.depth: 1}, 1)
        is_later = code.assign(f"icmp ne i64 {slab}, 0")
        hold(_factors(plan.dots[0])[0], left)
        for dot, total in totals.items():
            hold(_factors(dot)[1], right)
            for start, stop, width in parts:
                with (
                    code.when(code.assign(f"icmp slt i64 {start}, {stop}")),
                    code.loop("columns", start, stop, ROLLED) as j,
                    code.loop("rows", "0", rows, ROLLED) as i,
                ):
                    if width == VECTORS:
                        turn = code.assign(f"add i64 {code.assign(f'mul i64 {j}, {rows}')}, {i}")
                        _fetch_ahead(code, values, plan, _factors(dot)[1], turn, turns)
                    a = code.offset(f"[{ROWS * SLAB} x float]", left.address, i)
                    c = code.offset(f"[{ROWS * pitch} x float]", total.address, i)
                    group = f"[{width * lanes} x float]"
                    b, c = (code.offset(group, at, j) for at in (right.address, c))
                    _add_slab(code, (a, b, c), pitch, width, length, is_later)
    return totals


def _fetch_ahead(
    code: Function, values: Values, plan: Product, load: Node, turn: str, turns: str
) -> None:
    """A share of the next slab in each turn, so that copying it will wait for nothing."""
    steps = affine(load.detail.at) if load.op == "load" else {}
    spanned = sorted((a for a in steps if plan.blocks[a] > 1), key=lambda a: hint(steps[a]))
    if len(spanned) != 2 or steps[spanned[0]] != 1:
        return
    length, runs = (plan.blocks[axis] for axis in spanned)
    share = code.assign(f"add i64 {code.assign(f'udiv i64 {runs - 1}, {turns}')}, 1")
    first = code.assign(f"mul i64 {turn}, {share}")
    last = code.end(first, share, str(runs))
    with (
        code.when(code.assign(f"icmp slt i64 {first}, {last}")),
        code.loop("ahead", first, last, ROLLED) as run,
    ):
        code.names.update({axis: values.ranges[axis][0] for axis in load.axes})
        code.names[plan.depth] = values.ranges[plan.depth][1]
        code.names[spanned[1]] = code.assign(f"add i64 {code.names[spanned[1]]}, {run}")
        start = values.address(load.detail.value, load.dtype, load.detail.at)
        for at in range(0, length, LINE_BYTES // load.dtype.itemsize):
            code.prefetch(code.offset("float", start, at))


def _groups(code: Function, values: Values, steps: Mapping[Var, Int], size: int) -> str:
    """How many of this size reach the last element of the tile."""
    reach = str(size)
    for axis, step in steps.items():
        start, stop = values.ranges[axis]
        last = code.assign(f"sub nsw i64 {stop}, {code.assign(f'add nsw i64 {start}, 1')}")
        span = code.assign(f"mul nsw i64 {last}, {values.index(step)}")
        reach = code.assign(f"add nsw i64 {reach}, {span}")
    return code.assign(f"udiv i64 {reach}, {size}")


def _add_slab(
    code: Function, corners: Sequence[str], pitch: int, width: int, length: str, is_later: str
) -> None:
    """To a few rows of so many vectors. Beyond the tile's edges is junk, which nothing reads."""
    (left, right, totals), lanes = corners, _lanes()
    vector = f"<{lanes} x float>"
    sums = {(i, j): code.variable(vector) for i in range(ROWS) for j in range(width)}
    for register in sums.values():
        code.store(vector, "zeroinitializer", register)
    with code.loop("depth", "0", length, ROLLED) as k:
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
