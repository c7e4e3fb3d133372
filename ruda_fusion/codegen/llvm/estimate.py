"""Whether the kernels beat eager, in nanoseconds on one core with AVX2.

Vector arithmetic costs both the same, so only memory counts, and what is not vector code here.
"""

from collections.abc import Sequence

import torch

from ruda_fusion.codegen.costs import Pages, cost
from ruda_fusion.codegen.llvm.pieces import conditions_of
from ruda_fusion.codegen.llvm.primitives import is_scalar_call
from ruda_fusion.codegen.llvm.schedule import schedule
from ruda_fusion.ir.graph import Graph, Kernel, extent
from ruda_fusion.ir.node import Node
from ruda_fusion.ir.target import Target
from ruda_fusion.symbolic import hint, variables

# Eager's new pages are small ones, and ours are huge.
SMALL_PAGES = Pages(fresh=0.8, used=0.12)
HUGE_PAGES = SMALL_PAGES._replace(fresh=0.22)
CALL, SCATTERED = 10, 1
# For each multiplication of a `dot`, against the library.
SAVED_ON_A_PRODUCT = 0.015
# By the bytes of an element. Narrow ones are loaded one by one.
MASKED_LOAD = {1: 0.8, 2: 0.8, 4: 0.2, 8: 0.3}
# By now an op has been recorded, so PyTorch would be called from Python.
REPLAYED_OP = 30_000


def beats_eager(graph: Graph, eager_writes: Sequence[tuple[int, bool]], target: Target) -> bool:
    threads = torch.get_num_threads()
    eager = sum(SMALL_PAGES.writing(*write) + REPLAYED_OP * threads for write in eager_writes)
    ours = cost(graph, lambda node: CALL * is_scalar_call(node), HUGE_PAGES)
    for kernel in graph.kernels:
        ours += _masks(kernel, graph, target)
        if kernel.has_dots:
            ours -= SAVED_ON_A_PRODUCT * len(kernel.reductions) * hint(extent(kernel.axes))
        # It keeps the order of its writes, so the other threads stand idle.
        scatters = (stage for stage in kernel.stages if stage.lookups)
        ours += sum(SCATTERED * (threads - 1) * hint(extent(stage.axes)) for stage in scatters)
    return ours < eager


def _masks(kernel: Kernel, graph: Graph, target: Target) -> float:
    """The time of the loads that are still masked along an inner loop."""
    if not any(map(conditions_of, kernel.loads)):
        return 0
    masked: set[Node] = set()
    for sweep in schedule(kernel, target, graph.backing_buffer).sweeps:
        for inner in sweep.axes[-1:]:
            known = {c for piece in sweep.pieces().get(inner, ()) for c in piece.facts}
            for load in (node for node in sweep.nodes() if node.op == "load"):
                if any(inner in variables(c) for c in set(conditions_of(load)) - known):
                    masked.add(load)
    return sum(MASKED_LOAD[load.dtype.itemsize] * hint(extent(load.axes)) for load in masked)
