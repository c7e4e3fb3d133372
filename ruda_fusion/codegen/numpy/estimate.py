"""Estimates whether the numpy kernels beat eager.

They do on long chains of ops over tensors that are too large for the CPU's caches. The unit of cost
is one pass over a cached tile of floats.
"""

from collections.abc import Sequence

import torch

from ruda_fusion.codegen.costs import PageCosts, cost
from ruda_fusion.ir.graph import Graph
from ruda_fusion.ir.node import PRIMITIVES, Node
from ruda_fusion.symbolic import affine, linear

# Our threads share the GIL, so beyond this many only eager gains from more cores.
MAX_USEFUL_THREADS = 4
PAGES = PageCosts(fresh=3.0, used=0.25)
# The estimate is rough, so our cost must be below this fraction of eager's.
MARGIN = 0.9
# The cost of ops that numpy does not vectorize on most processors, or that take several calls.
_SLOW_OPS = {
    **dict.fromkeys(("expm1", "log1p", "log10", "tan", "asin", "acos", "atan", "atan2"), 100),
    **dict.fromkeys(("sinh", "cosh", "asinh", "acosh", "atanh", "pow", "quot", "rem"), 100),
    **{"erf": 50, "where": 5, "fma": 10, "reduce": 3, "scan": 15, "quick_exp": 5, "exp": 5},
}


def beats_eager(graph: Graph, eager_writes: Sequence[tuple[int, bool]]) -> bool:
    ours = cost(graph, _passes, PAGES) * max(1, torch.get_num_threads() / MAX_USEFUL_THREADS)
    return ours < MARGIN * sum(PAGES.writing(*write) for write in eager_writes)


def _passes(node: Node) -> float:
    """Return the cost of a node, in passes over its tile."""
    if node.op == "load":
        strides = affine(node.detail.at)
        plain = len(strides) == len(linear(node.detail.at)[0]) and 1 in strides.values()
        return 2 if plain else 15
    if node.op == "cast" and (node.dtype.is_half or node.args[0].dtype.is_half):
        return 10
    return _SLOW_OPS.get(node.op, max(1, PRIMITIVES.get(node.op, 1) / 4))
