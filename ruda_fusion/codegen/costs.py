"""The cost model that the CPU backends share. Each backend gives its own units and rates."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from ruda_fusion.ir.graph import Graph, extent
from ruda_fusion.ir.node import Node
from ruda_fusion.symbolic import hint
from ruda_fusion.trace.ops import FRESH_BYTES


class PageCosts(NamedTuple):
    """The cost of writing one byte to freshly mapped pages, which fault, and to used pages."""

    fresh: float
    used: float

    def writing(self, nbytes: int, new: bool) -> float:
        """Return the cost of one write. Only a large new allocation gets fresh pages."""
        return nbytes * (self.fresh if new and nbytes >= FRESH_BYTES else self.used)


def host_fingerprint() -> str:
    """What a plan for the CPU knows of PyTorch: its threads, and which kernels it has chosen."""
    return f"{torch.get_num_threads()} threads, {torch.backends.cpu.get_cpu_capability()}"


def cost(graph: Graph, per_element: Callable[[Node], float], pages: PageCosts) -> float:
    """Return the cost of computing each node at each point of its loops, and of all stores."""
    total = 0.0
    for kernel in graph.kernels:
        for node in kernel.nodes:
            spans = node.args[0].axes if node.op == "reduce" else node.axes
            total += per_element(node) * hint(extent(spans))
        for stage in kernel.stages:
            nbytes = hint(extent(stage.axes)) * stage.expr.dtype.itemsize
            total += pages.writing(nbytes, stage.base is None)
    return total
