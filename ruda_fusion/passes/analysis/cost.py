"""The cost model: bytes moved and operations done, in the units of a `Target`."""

from collections.abc import Iterable

from ruda_fusion.ir.graph import Kernel, Stage, extent
from ruda_fusion.ir.node import PRIMITIVES, Node, Value
from ruda_fusion.ir.target import Target
from ruda_fusion.symbolic import FloorDiv, Mod, Var, affine, atoms, elements, hint

# A value that is constant along one dimension of a tile is still computed for this fraction of
# all the elements, since each tile repeats it.
BROADCAST_FRACTION = 1 / 16
# The cost of a `//` or a `%` in an index.
DIVISION_COST = 4
# An axis up to this size can be scalarized: the nine directions of a lattice, or a 3 x 3 matrix.
MAX_TINY_AXIS = 9
# A loop with fewer iterations than this fraction of a launch's cost has nothing to gain from
# optional passes, and compiles faster without them.
NEGLIGIBLE_FRACTION = 1 / 4096


def is_negligible(axes: Iterable[Var], target: Target) -> bool:
    """Whether a loop nest is too short to optimise. A symbolic size may grow, so it never is."""
    size = extent(axes)
    return isinstance(size, int) and size < NEGLIGIBLE_FRACTION * target.launch_cost


def operations(node: Node) -> int:
    """The cost of computing the node for one element, without its inputs."""
    if node.op in ("const", "scalar"):
        return 0
    divisions = (isinstance(a, FloorDiv | Mod) for index in node.indices for a in atoms(index))
    return PRIMITIVES.get(node.op, 1) + DIVISION_COST * sum(divisions)


def loaded_bytes(loads: Iterable[Node]) -> int:
    """The bytes that the loads read. A value counts once at most: a stencil hits the cache."""
    read: dict[Value, int] = {}
    for load in loads:
        value = load.detail.value
        read[value] = read.get(value, 0) + elements(load.axes) * load.dtype.itemsize
    return sum(min(count, hint(value.nbytes)) for value, count in read.items())


def stored_bytes(stage: Stage) -> int:
    return elements(stage.axes) * stage.expr.dtype.itemsize


def moved_bytes(kernel: Kernel) -> int:
    return loaded_bytes(kernel.loads) + sum(map(stored_bytes, kernel.stages))


def cost(stage: Stage, target: Target) -> float:
    """The cost of running the stage as a kernel of its own, without the launch."""
    by_axes: dict[frozenset[Var], int] = {}
    for node in stage.nodes:
        by_axes[node.axes] = by_axes.get(node.axes, 0) + operations(node)
    everything = elements(stage.loops)
    # A short odd inner axis gets no dimension of its own, and a tile then repeats everything.
    steps = affine(stage.at)
    run = elements(axis for axis in stage.axes if hint(steps.get(axis, 0)) == 1)
    repeated = 1 if MAX_TINY_AXIS < run < 1 / BROADCAST_FRACTION and run % 8 else BROADCAST_FRACTION
    work = sum(
        count * max(elements(axes), everything * repeated if axes else 0)
        for axes, count in by_axes.items()
    )
    return work + (loaded_bytes(stage.loads) + stored_bytes(stage)) * target.byte_cost
