"""Sweeps, which are passes over a tile, and the choice of what they hold.

A *held* value is computed by one sweep into a scratch array, and read by later sweeps.
"""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from ruda_fusion.codegen.llvm.matmul import MatmulTiling
from ruda_fusion.codegen.llvm.pieces import Piece, cut_loops
from ruda_fusion.codegen.llvm.reductions import in_memory_order
from ruda_fusion.codegen.llvm.transposes import square_for
from ruda_fusion.ir.graph import Kernel, Stage
from ruda_fusion.ir.node import PRIMITIVES, Node
from ruda_fusion.ir.rewrite import walk
from ruda_fusion.symbolic import Int, Var, affine, hint, product

# Rows that lie this far apart tend to evict one another from the cache.
MIN_FAR_STRIDE_BYTES = 512
# The most exponentials or transposed loads to hold. Each takes a whole tile of scratch memory.
MAX_HELD = 4
# A value that is the same for every row is held only if this many rows of a tile share it.
MIN_SHARING_ROWS = 4
# Such a shared value must also cost this much to compute, in the units of `PRIMITIVES`.
MIN_SHARED_COST = 4
# The most shared values to hold, and the most elements of each.
MAX_SHARED, MAX_SHARED_ELEMENTS = 8, 4096


class Sweep(NamedTuple):
    """One loop nest over a tile. `axes` are its loops, outermost first."""

    axes: list[Var]
    reductions: Sequence[Node] = ()
    stages: Sequence[Stage] = ()
    # The nodes that this sweep leaves in scratch arrays for later sweeps.
    held: Sequence[Node] = ()
    # If this is set, the sweep is a matmul and does nothing else.
    matmul: MatmulTiling | None = None
    # Whether its reductions are those of `inner_products.py`, which holds nothing.
    has_inner_products: bool = False
    # Whether to keep the code small, with masks in place of split loops and scalar tails. That is
    # done around a matmul, where the other work takes little time.
    is_compact: bool = False

    @property
    def roots(self) -> list[Node]:
        stored = (root for stage in self.stages for root in (*stage.lookups, stage.expr))
        return [*(node.args[0] for node in self.reductions), *self.held, *stored]

    def nodes(self, finished: Collection[Node] = ()) -> list[Node]:
        """Return the nodes that this sweep computes, given those that earlier sweeps hold."""
        return _computed_nodes(self.roots, finished)

    def pieces(self, finished: Collection[Node] = ()) -> dict[Var, list[Piece]]:
        return {} if self.is_compact else cut_loops(self.axes, self.nodes(finished))


def _computed_nodes(roots: Sequence[Node], finished: Collection[Node]) -> list[Node]:
    def is_known(node: Node) -> bool:
        return node.op == "reduce" or node in finished

    return [node for node in walk(roots, is_known) if not is_known(node)]


def with_exponentials_held(sweeps: list[Sweep]) -> list[Sweep]:
    """Hold the exponentials that one sweep sums and a later one stores, as in a softmax."""
    stored = (node for sweep in sweeps if sweep.stages for node in sweep.nodes())
    wanted = set([node for node in stored if node.op in ("exp", "quick_exp")][:MAX_HELD])
    found = []
    for sweep in sweeps:
        spanning = (node for node in sweep.nodes() if node.axes == set(sweep.axes))
        held = [node for node in spanning if sweep.reductions and node in wanted]
        held = [] if sweep.has_inner_products else held
        wanted.difference_update(held)
        found.append(sweep._replace(held=held))
    return found


def with_transposes_held(
    sweeps: list[Sweep], kernel: Kernel, blocks: dict[Var, int]
) -> list[Sweep]:
    """Add sweeps that first copy transposed loads to scratch arrays.

    Where it can, the copy transposes squares in registers. Otherwise a load is copied only if its
    rows lie far apart and would evict one another from the cache. The copy then reads each row
    once, from start to end.
    """
    first = []
    for load in kernel.loads if kernel.axes else ():
        axes = [axis for axis in kernel.axes if axis in load.axes]
        steps = {axis: abs(hint(step)) for axis, step in affine(load.detail.at).items()}
        far = steps.get(kernel.axes[-1], 0) * load.dtype.itemsize >= MIN_FAR_STRIDE_BYTES
        if kernel.axes[-1] in axes and square_for(load, axes, blocks):
            first.append(Sweep(axes, held=[load]))
        elif far and 1 in steps.values() and not load.inputs:
            first.append(Sweep(in_memory_order(axes, [load]), held=[load]))
    return first[:MAX_HELD] + sweeps


def with_columns_held(sweeps: list[Sweep], blocks: dict[Var, int]) -> list[Sweep]:
    """Add sweeps that compute what all rows share, such as a channel's scale, once for a tile.

    Such a value varies along the inner loop, so it cannot simply be hoisted out of an outer loop.
    """
    found: list[Sweep] = []
    finished: set[Node] = set()
    room = MAX_SHARED
    for sweep in sweeps:
        shared = _shared_by_rows(sweep, blocks, finished)[:room]
        for axes in dict.fromkeys(node.axes for node in shared):
            held = [node for node in shared if node.axes == axes]
            found.append(Sweep([axis for axis in sweep.axes if axis in axes], held=held))
        found.append(sweep)
        finished.update(shared, sweep.held)
        room -= len(shared)
    return found


def _shared_by_rows(sweep: Sweep, blocks: dict[Var, int], finished: set[Node]) -> list[Node]:
    """Return the largest expressions of a sweep that rows share and that are worth holding."""
    if len(sweep.axes) < 2 or sweep.matmul or sweep.has_inner_products:
        return []
    inner, nodes = sweep.axes[-1], sweep.nodes(finished)

    def area(axes: Collection[Var]) -> Int:
        return product(blocks.get(axis, axis.size) for axis in axes)

    def is_shared(node: Node) -> bool:
        size, rows = area(node.axes), hint(area(set(sweep.axes) - node.axes))
        fits = isinstance(size, int) and size <= MAX_SHARED_ELEMENTS
        return inner in node.axes and rows >= MIN_SHARING_ROWS and fits

    def cost(node: Node) -> int:
        if node.op == "load":
            return 0 if affine(node.detail.at).get(inner) == 1 else MIN_SHARED_COST
        return PRIMITIVES.get(node.op, 0)

    def pays(node: Node) -> bool:
        own = [part for part in _computed_nodes([node], finished) if inner in part.axes]
        return sum(map(cost, own)) >= MIN_SHARED_COST

    if any(node.op == "scan" for node in nodes):
        return []
    used = [*sweep.roots, *(x for node in nodes if not is_shared(node) for x in node.inputs)]
    return [node for node in dict.fromkeys(used) if is_shared(node) and pays(node)]
