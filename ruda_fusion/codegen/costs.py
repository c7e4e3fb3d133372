"""What a graph costs on the CPU, in the units and at the rates that a backend gives."""

from collections.abc import Callable
from typing import NamedTuple

from ruda_fusion.ir.graph import Graph, extent
from ruda_fusion.ir.node import Node
from ruda_fusion.symbolic import hint
from ruda_fusion.trace.trace import FRESH_BYTES


class Pages(NamedTuple):
    """The cost of a byte that is written to new pages, and to used ones."""

    fresh: float
    used: float

    def writing(self, nbytes: int, new: bool) -> float:
        return nbytes * (self.fresh if new and nbytes >= FRESH_BYTES else self.used)


def cost(graph: Graph, per_element: Callable[[Node], float], pages: Pages) -> float:
    total = 0.0
    for kernel in graph.kernels:
        for node in kernel.nodes:
            spans = node.args[0].axes if node.op == "reduce" else node.axes
            total += per_element(node) * hint(extent(spans))
        for stage in kernel.stages:
            nbytes = hint(extent(stage.axes)) * stage.expr.dtype.itemsize
            total += pages.writing(nbytes, stage.base is None)
    return total
