"""A dependence graph whose nodes can be merged, and which tells quickly whether two may be."""

from collections import deque
from collections.abc import Iterable
from typing import Any

# A search assumes that there is a path once it has seen this many nodes between its two ends. So
# its time does not grow with the trace, and to merge nodes so far apart would gain little anyway.
MAX_SEARCH = 128


class Dependences:
    """A directed graph without cycles. An edge leads to the node that must run later."""

    def __init__(self) -> None:
        import networkx as nx

        self.graph: nx.DiGraph[Any] = nx.DiGraph()
        # Each node is deeper than all that it depends on, which tells a search where to stop.
        self._depths: dict[float, int] = {}

    def add(self, key: float, earlier: Iterable[float]) -> None:
        self.graph.add_node(key)
        self.graph.add_edges_from((other, key) for other in sorted(earlier))
        depths = map(self._depths.__getitem__, self.graph.predecessors(key))
        self._depths[key] = 1 + max(depths, default=0)

    def latest_first(self) -> list[Any]:
        """The nodes, each before all that it depends on."""
        return sorted(self._depths, key=self._depths.__getitem__, reverse=True)

    def delayed_by_merging(self, a: float, b: float) -> list[Any]:
        """The nodes that follow the shallower of the two, and would have to wait for the deeper."""
        first, last = sorted((a, b), key=self._depths.__getitem__)
        following = self.graph.successors(first)
        return [own for own in following if self._depths[own] <= self._depths[last]]

    def may_lie_between(self, a: float, b: float) -> bool:
        """Whether another node may have to run between the two, so that they must stay apart."""
        first, last = sorted((a, b), key=self._depths.__getitem__)
        stack, seen = [first], {first}
        while stack and len(seen) <= MAX_SEARCH:
            for following in self.graph.successors(key := stack.pop()):
                if following == last and key != first:
                    return True
                if following not in seen and self._depths[following] < self._depths[last]:
                    seen.add(following)
                    stack.append(following)
        return bool(stack)

    def merge(self, kept: float, other: float) -> None:
        """Give one node the edges of another, which goes. Nothing may lie between them."""
        import networkx as nx

        nx.contracted_nodes(self.graph, kept, other, self_loops=False, copy=False)
        self._depths[kept] = max(self._depths[kept], self._depths.pop(other))
        deepened = deque([kept])
        while deepened:
            depth = self._depths[key := deepened.popleft()] + 1
            for following in self.graph.successors(key):
                if self._depths[following] < depth:
                    self._depths[following] = depth
                    deepened.append(following)
