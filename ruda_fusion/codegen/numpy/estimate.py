"""Whether numpy beats eager. It does on long chains over tensors that are too large to cache."""

from collections.abc import Sequence

import torch

from ruda_fusion.codegen.costs import Pages, cost
from ruda_fusion.ir.graph import Graph
from ruda_fusion.ir.node import PRIMITIVES, Node
from ruda_fusion.symbolic import affine, linear

# The threads share the interpreter's lock, so beyond these only eager gains from more cores.
USEFUL_THREADS = 4
# In passes over a cached tile of floats.
PAGES = Pages(fresh=3.0, used=0.25)
# The estimate is rough, so it must promise a clear gain.
MARGIN = 0.9
# numpy has no vector code for these on most processors, or we compose them.
_SLOW = {
    **dict.fromkeys(("expm1", "log1p", "log10", "tan", "asin", "acos", "atan", "atan2"), 100),
    **dict.fromkeys(("sinh", "cosh", "asinh", "acosh", "atanh", "pow", "quot", "rem"), 100),
    **{"erf": 50, "where": 5, "fma": 10, "reduce": 3, "scan": 15, "quick_exp": 5, "exp": 5},
}


def beats_eager(graph: Graph, eager_writes: Sequence[tuple[int, bool]]) -> bool:
    ours = cost(graph, _passes, PAGES) * max(1, torch.get_num_threads() / USEFUL_THREADS)
    return ours < MARGIN * sum(PAGES.writing(*write) for write in eager_writes)


def _passes(node: Node) -> float:
    if node.op == "load":
        strides = affine(node.detail.at)
        plain = len(strides) == len(linear(node.detail.at)[0]) and 1 in strides.values()
        return 2 if plain else 15
    if node.op == "cast" and (node.dtype.is_half or node.args[0].dtype.is_half):
        return 10
    return _SLOW.get(node.op, max(1, PRIMITIVES.get(node.op, 1) / 4))
