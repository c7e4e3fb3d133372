"""Estimates whether the LLVM kernels beat eager, in nanoseconds on one core with AVX2.

Vector arithmetic costs the same in both. So the estimate counts only memory traffic, and the work
that our kernels do not vectorize.
"""

from collections.abc import Sequence

import torch

from ruda_fusion.codegen.costs import PageCosts, cost
from ruda_fusion.codegen.llvm.pieces import conditions_of
from ruda_fusion.codegen.llvm.primitives import is_scalar_call
from ruda_fusion.codegen.llvm.scatters import is_serial
from ruda_fusion.codegen.llvm.schedule import schedule
from ruda_fusion.ir.graph import Graph, Kernel, extent
from ruda_fusion.ir.node import Node
from ruda_fusion.ir.target import Target
from ruda_fusion.symbolic import hint, variables

# The time to write a byte. Eager's results get small pages. Ours ask for huge pages from 4 MB on.
SMALL_PAGES = PageCosts(fresh=0.8, used=0.12)
HUGE_PAGES = SMALL_PAGES._replace(fresh=0.22)
# The time of one call to a scalar math function.
SCALAR_CALL_NS = 10
# The time to scatter one element.
SCATTER_NS = 1
# The time that our matmul saves over the library's, for each multiplication.
SAVED_NS_PER_PRODUCT = 0.015
# The time of a masked load, by the bytes of its element. Narrow elements are loaded one by one.
MASKED_LOAD_NS = {1: 0.8, 2: 0.8, 4: 0.2, 8: 0.3}
# The overhead of running an op eagerly after all. It has been recorded, so Python would call it.
EAGER_OP_NS = 30_000


def beats_eager(graph: Graph, eager_writes: Sequence[tuple[int, bool]], target: Target) -> bool:
    threads = torch.get_num_threads()
    eager = sum(SMALL_PAGES.writing(*write) + EAGER_OP_NS * threads for write in eager_writes)
    ours = cost(graph, lambda node: SCALAR_CALL_NS if is_scalar_call(node) else 0, HUGE_PAGES)
    for kernel in graph.kernels:
        ours += _masked_load_ns(kernel, graph, target)
        if kernel.has_dots:
            ours -= SAVED_NS_PER_PRODUCT * len(kernel.reductions) * hint(extent(kernel.axes))
        if is_serial(kernel):
            ours += SCATTER_NS * (threads - 1) * hint(extent(kernel.axes))  # for the idle threads
    return ours < eager


def _masked_load_ns(kernel: Kernel, graph: Graph, target: Target) -> float:
    """Return the time of the loads that are still masked after the inner loop has been cut."""
    if not any(map(conditions_of, kernel.loads)):
        return 0
    masked: set[Node] = set()
    for sweep in schedule(kernel, target, graph.backing_buffer).sweeps:
        for inner in sweep.axes[-1:]:
            known = {c for piece in sweep.pieces().get(inner, ()) for c in piece.facts}
            for load in (node for node in sweep.nodes() if node.op == "load"):
                if any(inner in variables(c) for c in set(conditions_of(load)) - known):
                    masked.add(load)
    return sum(MASKED_LOAD_NS[load.dtype.itemsize] * hint(extent(load.axes)) for load in masked)
