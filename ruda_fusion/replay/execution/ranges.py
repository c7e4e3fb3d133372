"""The replayers of one recorded graph. Each has kernels for a range of the graph's symbols."""

from collections.abc import Hashable
from dataclasses import dataclass

from ruda_fusion.caching.lru import Lru
from ruda_fusion.replay.execution.replayer import Replayer
from ruda_fusion.replay.recording.graph import RecordedGraph
from ruda_fusion.replay.sizes.binding import Binding, Formula, position_of, symbols_in

# A graph is compiled for so many ranges at most.
MAX_RANGES = 16
# So many of the latest bindings keep their plans, and their CUDA graphs if they have any.
MAX_BINDINGS = 8
# A CUDA graph has its sizes built in, and takes as long to make as it saves in some ten calls. So a
# binding gets one only when it has come back this often, and so many replays earn the next.
CALLS_BEFORE_GRAPHS, REPLAYS_PER_GRAPH = 3, 64


@dataclass
class RecentBinding:
    """A replayer at the sizes of one binding, and the one for its range."""

    replayer: Replayer
    source: Replayer
    calls: int = 0


class Replayers:
    """Finds the replayer for a call's binding. It is empty until the graph has been compiled."""

    def __init__(self, graph: RecordedGraph) -> None:
        # A symbol that only the effects use makes no difference here.
        self._sizes = sorted(map(position_of, symbols_in([*graph.symbolic, *graph.sizes])))
        self._floats = sorted(own.position for own in graph.symbolic if type(own) is Formula)
        self._ranges: list[Replayer] = []
        # The only replayer, if no op depends on a symbol.
        self.constant: Replayer | None = None
        self._recent: Lru[Hashable, RecentBinding] = Lru(MAX_BINDINGS)
        self._credit = float(MAX_BINDINGS)

    def __len__(self) -> int:
        return len(self._ranges)

    def add(self, replayer: Replayer) -> None:
        self._ranges.append(replayer)
        if not self._sizes and not self._floats:
            self.constant = replayer

    def find(self, binding: Binding) -> Replayer | None:
        if self.constant or not self._ranges:
            return self.constant
        # Unlike `==`, the text tells 0.0 from -0.0.
        floats = [binding.floats[at].hex() for at in self._floats]
        key = *map(binding.sizes.__getitem__, self._sizes), *floats
        if (recent := self._recent.get(key) or self._resized(binding, key)) is None:
            return None
        recent.calls += 1
        self._credit = min(self._credit + 1 / REPLAYS_PER_GRAPH, MAX_BINDINGS)
        if recent.calls == CALLS_BEFORE_GRAPHS and self._credit < 1:
            recent.calls = 0
        elif recent.calls == CALLS_BEFORE_GRAPHS:
            self._credit -= 1
            recent.replayer.use_graphs_like(recent.source)
        return recent.replayer

    def _resized(self, binding: Binding, key: Hashable) -> RecentBinding | None:
        """The oldest range that serves comes first, so the same sizes always get the same bits."""
        for source in self._ranges:
            if compiled := source.compiled.at(binding):
                recent = self._recent[key] = RecentBinding(source.resized(compiled), source)
                return recent
        return None
