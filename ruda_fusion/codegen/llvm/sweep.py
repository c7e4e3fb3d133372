"""A pass over a tile, and the values that one leaves on the stack for another."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from ruda_fusion.codegen.llvm.matmul import Product
from ruda_fusion.codegen.llvm.pieces import Piece, cut_loops
from ruda_fusion.codegen.llvm.reductions import in_memory_order
from ruda_fusion.codegen.llvm.transposes import square_for
from ruda_fusion.ir.graph import Kernel, Stage
from ruda_fusion.ir.node import PRIMITIVES, Node
from ruda_fusion.ir.rewrite import walk
from ruda_fusion.symbolic import Int, Var, affine, hint, product

FAR_BYTES = 512
# Each of these takes a tile's worth of the stack.
MAX_HELD = 4
# A value that is the same for each row is held if so many share it, and if it costs so much.
MIN_ROWS, MIN_COST = 4, 4
MAX_SHARED, LONGEST_SHARED = 8, 4096


class Sweep(NamedTuple):
    """One nest of loops over a tile, outermost first."""

    axes: list[Var]
    reductions: Sequence[Node] = ()
    stages: Sequence[Stage] = ()
    # What it leaves on the stack for a later sweep.
    held: Sequence[Node] = ()
    # Matmuls have a sweep to themselves.
    product: Product | None = None
    # Whether masks take the place of pieces and tails. Beside a matmul, other work is short.
    is_compact: bool = False

    @property
    def roots(self) -> list[Node]:
        stored = (root for stage in self.stages for root in (*stage.lookups, stage.expr))
        return [*(node.args[0] for node in self.reductions), *self.held, *stored]

    def nodes(self, finished: Collection[Node] = ()) -> list[Node]:
        """What it computes itself, given what earlier sweeps have held."""
        return _own(self.roots, finished)

    def pieces(self, finished: Collection[Node] = ()) -> dict[Var, list[Piece]]:
        return {} if self.is_compact else cut_loops(self.axes, self.nodes(finished))


def _own(roots: Sequence[Node], finished: Collection[Node]) -> list[Node]:
    def is_known(node: Node) -> bool:
        return node.op == "reduce" or node in finished

    return [node for node in walk(roots, is_known) if not is_known(node)]


def with_exponentials_held(sweeps: list[Sweep]) -> list[Sweep]:
    """Softmax sums them, and then stores them."""
    stored = (node for sweep in sweeps if sweep.stages for node in sweep.nodes())
    wanted = set([node for node in stored if node.op in ("exp", "quick_exp")][:MAX_HELD])
    found = []
    for sweep in sweeps:
        spanning = (node for node in sweep.nodes() if node.axes == set(sweep.axes))
        held = [node for node in spanning if sweep.reductions and node in wanted]
        wanted.difference_update(held)
        found.append(sweep._replace(held=held))
    return found


def with_transposes_held(
    sweeps: list[Sweep], kernel: Kernel, blocks: dict[Var, int]
) -> list[Sweep]:
    """Turned, if they can be. Else rows that lie far apart, and would evict one another from the
    cache, are at least read once and whole."""
    first = []
    for load in kernel.loads if kernel.axes else ():
        axes = [axis for axis in kernel.axes if axis in load.axes]
        steps = {axis: abs(hint(step)) for axis, step in affine(load.detail.at).items()}
        far = steps.get(kernel.axes[-1], 0) * load.dtype.itemsize >= FAR_BYTES
        if kernel.axes[-1] in axes and square_for(load, axes, blocks):
            first.append(Sweep(axes, held=[load]))
        elif far and 1 in steps.values() and not load.inputs:
            first.append(Sweep(in_memory_order(axes, [load]), held=[load]))
    return first[:MAX_HELD] + sweeps


def with_columns_held(sweeps: list[Sweep], blocks: dict[Var, int]) -> list[Sweep]:
    """No loop can hoist what changes along the inner axis alone, such as a channel's scale."""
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
    if len(sweep.axes) < 2 or sweep.product:
        return []
    inner, nodes = sweep.axes[-1], sweep.nodes(finished)

    def area(axes: Collection[Var]) -> Int:
        return product(blocks.get(axis, axis.size) for axis in axes)

    def is_shared(node: Node) -> bool:
        size, rows = area(node.axes), hint(area(set(sweep.axes) - node.axes))
        fits = isinstance(size, int) and size <= LONGEST_SHARED
        return inner in node.axes and rows >= MIN_ROWS and fits

    def cost(node: Node) -> int:
        if node.op == "load":
            return 0 if affine(node.detail.at).get(inner) == 1 else MIN_COST
        return PRIMITIVES.get(node.op, 0)

    def pays(node: Node) -> bool:
        own = [part for part in _own([node], finished) if inner in part.axes]
        return sum(map(cost, own)) >= MIN_COST

    if any(node.op == "scan" for node in nodes):
        return []
    used = [*sweep.roots, *(x for node in nodes if not is_shared(node) for x in node.inputs)]
    return [node for node in dict.fromkeys(used) if is_shared(node) and pays(node)]
