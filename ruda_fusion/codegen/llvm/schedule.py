"""How a kernel runs on a CPU: the box of loops that is a tile, and its passes over that box."""

from typing import NamedTuple

from ruda_fusion.ir.dtypes import FLOAT32, FLOAT64, INT32, INT64
from ruda_fusion.ir.graph import Kernel, Stage, extent
from ruda_fusion.ir.node import Node, apply, where
from ruda_fusion.ir.rewrite import Rewriter, walk
from ruda_fusion.ir.target import Target
from ruda_fusion.symbolic import Var, affine, hint, product

# Columns that are reduced side by side: enough for vectors, and few enough for the cache.
FEWEST_COLUMNS, MOST_COLUMNS = 64, 1024
FAR_BYTES = 512
# Each value that is held takes a tile's worth of the stack.
MOST_HELD = 4


class Sweep(NamedTuple):
    """One nest of loops over a tile, outermost first."""

    axes: list[Var]
    reductions: list[Node]
    stages: list[Stage]
    # What it leaves on the stack for a later sweep.
    held: list[Node]

    @property
    def roots(self) -> list[Node]:
        stored = (root for stage in self.stages for root in (*stage.lookups, stage.expr))
        return [*(node.args[0] for node in self.reductions), *self.held, *stored]


def with_vector_reductions(kernel: Kernel) -> Kernel:
    """Sums are taken in fp64, where their order hardly matters, and extremes among integers."""

    def rule(node: Node) -> Node | None:
        if node.op != "reduce" or not node.dtype.is_float:
            return None
        (x,) = node.args
        if node.detail.combine in ("add", "mul"):
            wide = FLOAT64 if node.detail.combine == "add" else x.dtype
            return Node("reduce", wide, (x.to(wide),), node.detail).to(x.dtype)
        keys = INT32 if x.dtype is FLOAT32 else INT64
        # These are the bits of a NaN, and they win.
        nan = keys.highest if node.detail.combine == "max" else keys.lowest
        best = Node("reduce", keys, (where(x.ne(x), nan, _ordered(x.bitcast(keys))),), node.detail)
        return _ordered(best).bitcast(x.dtype)

    return kernel.rewrite(Rewriter(rule))


def _ordered(bits: Node) -> Node:
    """From a float's bits to an integer in the same order, and back."""
    return bits ^ (apply("shr", bits, 8 * bits.dtype.itemsize - 1) & bits.dtype.highest)


def blocks(kernel: Kernel, target: Target) -> dict[Var, int]:
    """For each axis that is cut. Reduced axes are not, nor a plain scatter's."""
    if any(stage.lookups for stage in kernel.stages) and not kernel.reductions:
        return {}
    groups = [(dim.axes, dim.block) for dim in kernel.tile]
    if kernel.reductions:
        order = _in_memory_order(list(kernel.axes), kernel.loads)
        kept = tuple(axis for axis in order if not any(axis in part for part in kernel.reduced))
        length = hint(extent(set(order) - set(kept)))
        wanted = max(1, target.stream_tile // length)
        if kept and kept[-1] == order[-1]:
            wanted = min(max(FEWEST_COLUMNS, 4 * wanted), MOST_COLUMNS)
            wanted = min(wanted, target.stream_tile)
        groups = [(kept, wanted)]
    found = {}
    for axes, room in groups:
        for axis in reversed(axes):
            found[axis] = min(room, axis.size) if isinstance(axis.size, int) else room
            room = max(1, room // hint(axis.size)) if isinstance(axis.size, int) else 1
    return found


def sweeps(kernel: Kernel, cut: dict[Var, int], target: Target) -> list[Sweep]:
    """One for reductions that need nothing of each other, in turn, and then the stores."""
    after: dict[Node, int] = {}
    rounds: dict[tuple[int, frozenset[Var]], list[Node]] = {}
    for node in kernel.nodes:
        after[node] = max((after[source] for source in node.inputs), default=0)
        if node.op == "reduce":
            rounds.setdefault((after[node], node.axes.union(node.detail.axes)), []).append(node)
            after[node] += 1
    found = []
    for (_, axes), nodes in sorted(rounds.items(), key=lambda item: item[0][0]):
        loads = [node for node in walk(nodes) if node.op == "load"]
        order = _in_memory_order([axis for axis in kernel.axes if axis in axes], loads)
        found.append(Sweep(order, nodes, [], []))
    stores: dict[frozenset[Var], list[Stage]] = {}
    # What spans more comes first: it may read what a store for each row overwrites.
    for stage in sorted(kernel.stages, key=lambda stage: -len(stage.axes)):
        stores.setdefault(frozenset(stage.axes), []).append(stage)
    for axes, stages in stores.items():
        found.append(Sweep([axis for axis in kernel.axes if axis in axes], [], stages, []))
    size = product(cut.get(axis, axis.size) for axis in kernel.axes)
    if not isinstance(size, int) or size > target.longest_row:
        return found
    return _with_exponentials_held(found) if kernel.reductions else _with_transposes(found, kernel)


def _with_exponentials_held(found: list[Sweep]) -> list[Sweep]:
    def own(sweep: Sweep) -> list[Node]:
        return walk(sweep.roots, lambda node: node.op == "reduce")

    stored = (node for sweep in found if sweep.stages for node in own(sweep))
    wanted = set([node for node in stored if node.op in ("exp", "quick_exp")][:MOST_HELD])
    for sweep in (sweep for sweep in found if sweep.reductions):
        spanning = (node for node in own(sweep) if node.axes == set(sweep.axes))
        sweep.held.extend(node for node in spanning if node in wanted)
        wanted.difference_update(sweep.held)
    return found


def _with_transposes(found: list[Sweep], kernel: Kernel) -> list[Sweep]:
    """Rows that lie far apart evict one another from the cache, so each is read once, whole."""
    first: dict[tuple[Var, ...], list[Node]] = {}
    for load in kernel.loads if kernel.axes else ():
        steps = {axis: abs(hint(step)) for axis, step in affine(load.detail.at).items()}
        far = steps.get(kernel.axes[-1], 0) * load.dtype.itemsize >= FAR_BYTES
        room = sum(map(len, first.values())) < MOST_HELD
        if far and room and 1 in steps.values() and not load.inputs:
            order = _in_memory_order([axis for axis in kernel.axes if axis in load.axes], [load])
            first.setdefault(tuple(order), []).append(load)
    return [Sweep(list(axes), [], [], loads) for axes, loads in first.items()] + found


def _in_memory_order(axes: list[Var], loads: list[Node]) -> list[Var]:
    if not loads:
        return axes
    steps = affine(max(loads, key=lambda load: len(load.axes)).detail.at)
    return sorted(axes, key=lambda axis: -abs(hint(steps.get(axis, 2**62))))
