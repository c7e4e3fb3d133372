"""Whether the kernels beat eager, in nanoseconds on one core with AVX2."""

from collections.abc import Sequence

from ruda_fusion.codegen.llvm.mathematics import FUNCTIONS
from ruda_fusion.codegen.llvm.primitives import is_scalar_call
from ruda_fusion.ir.graph import Graph, extent
from ruda_fusion.ir.node import Node
from ruda_fusion.program.trace import FRESH_BYTES
from ruda_fusion.symbolic import affine, hint, linear

# For each byte that is written to new pages, small ones in eager and huge ones here, or to old.
SMALL_PAGES, HUGE_PAGES, USED_PAGES = 0.8, 0.22, 0.12
SIMPLE, FUNCTION, MASKED_LOAD, SINGLE_LOAD, CALL = 0.04, 0.7, 0.3, 0.8, 10
_ACROSS_LANES = {"reduce": 0.2, "scan": 1.5}
# The estimate knows nothing of the cache, and eager's kernel for a lone op is often the better.
MARGIN = 0.5


def beats_eager(graph: Graph, eager_writes: Sequence[tuple[int, bool]]) -> bool:
    ours = 0.0
    for kernel in graph.kernels:
        for node in kernel.nodes:
            spans = node.args[0].axes if node.op == "reduce" else node.axes
            ours += _time(node) * hint(extent(spans))
        for stage in kernel.stages:
            nbytes = hint(extent(stage.axes)) * stage.expr.dtype.itemsize
            ours += _writing(nbytes, stage.base is None, HUGE_PAGES)
    return ours < MARGIN * sum(_writing(*write, SMALL_PAGES) for write in eager_writes)


def _writing(nbytes: int, new: bool, fresh: float) -> float:
    return nbytes * (fresh if new and nbytes >= FRESH_BYTES else USED_PAGES)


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
