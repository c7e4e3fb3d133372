"""Whether the kernels beat eager, in nanoseconds on one core with AVX2."""

from collections.abc import Sequence

from ruda_fusion.codegen.costs import Pages, cost
from ruda_fusion.codegen.llvm.mathematics import FUNCTIONS
from ruda_fusion.codegen.llvm.primitives import is_scalar_call
from ruda_fusion.ir.graph import Graph
from ruda_fusion.ir.node import Node
from ruda_fusion.symbolic import affine, linear

# Eager's new pages are small ones, and ours are huge.
SMALL_PAGES = Pages(fresh=0.8, used=0.12)
HUGE_PAGES = SMALL_PAGES._replace(fresh=0.22)
SIMPLE, FUNCTION, MASKED_LOAD, SINGLE_LOAD, CALL = 0.04, 0.7, 0.3, 0.8, 10
_ACROSS_LANES = {"reduce": 0.2, "scan": 1.5}
# The estimate knows nothing of the cache, and eager's kernel for a lone op is often the better.
MARGIN = 0.5


def beats_eager(graph: Graph, eager_writes: Sequence[tuple[int, bool]]) -> bool:
    eager = sum(SMALL_PAGES.writing(*write) for write in eager_writes)
    return cost(graph, _time, HUGE_PAGES) < MARGIN * eager


def _time(node: Node) -> float:
    if node.op == "load":
        _, at, mask = node.detail
        gathers = len(affine(at)) < len(linear(at)[0]) and 1 not in affine(at).values()
        if gathers or (mask and node.dtype.itemsize < 4):
            return SINGLE_LOAD
        return MASKED_LOAD if mask else SIMPLE
    if is_scalar_call(node):
        return CALL
    return FUNCTION if node.op in FUNCTIONS else _ACROSS_LANES.get(node.op, SIMPLE)
