"""Whether numpy beats eager. It does on long chains over tensors that are too large to cache."""

import math
from collections.abc import Sequence

import torch

from ruda_fusion.ir.graph import Graph
from ruda_fusion.ir.node import PRIMITIVES, Node
from ruda_fusion.symbolic import affine, hint, linear

# Smaller results stay in the cache and in the allocator's hands, where eager is as fast.
SMALLEST_GAIN_BYTES = 2**23
# The threads share the interpreter's lock, so beyond these only eager gains from more cores.
USEFUL_THREADS = 4
# In passes over a cached tile of floats: eager's cost for each byte of a result, and ours.
EAGER_PASSES_PER_BYTE = 1.0
STORE_PASSES_PER_BYTE = 1.5
_SLOW = {"erf": 40, "where": 5, "fma": 8, "pow": 40, "reduce": 3, "scan": 15, "quot": 40, "rem": 40}


def beats_eager(graph: Graph, eager_bytes: Sequence[int]) -> bool:
    ours = 0.0
    for kernel in graph.kernels:
        for node in kernel.nodes:
            spans = node.args[0].axes if node.op == "reduce" else node.axes
            ours += _passes(node) * math.prod(hint(axis.size) for axis in spans)
        for stage in kernel.stages:
            count = math.prod(hint(axis.size) for axis in stage.axes)
            ours += STORE_PASSES_PER_BYTE * count * stage.expr.dtype.itemsize
    ours *= max(1, torch.get_num_threads() / USEFUL_THREADS)
    return ours < EAGER_PASSES_PER_BYTE * sum(eager_bytes)


def _passes(node: Node) -> float:
    if node.op == "load":
        strides = affine(node.detail.at)
        plain = len(strides) == len(linear(node.detail.at)[0]) and 1 in strides.values()
        return 2 if plain else 15
    if node.op == "cast" and (node.dtype.is_half or node.args[0].dtype.is_half):
        return 10
    return _SLOW.get(node.op, max(1, PRIMITIVES.get(node.op, 1) / 4))
