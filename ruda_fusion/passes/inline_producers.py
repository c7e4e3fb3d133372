"""Producer-consumer fusion: compute a value in its readers instead of storing it.

    before:  a[i] = x[i] * 2;  y[i] = a[7 - i] + 1
    after:   y[i] = x[7 - i] * 2 + 1

A value is recomputed where the cost model, which counts bytes and operations, prefers that to a
trip through memory. Inlining moves a stage's loads to the position of its reader, so it stops at
any write to what they read. Reductions and scatters are not inlined: `group_into_kernels` fuses
them.
"""

import bisect
import sys
from dataclasses import replace

from ruda_fusion.ir.graph import Graph, Stage
from ruda_fusion.ir.node import Node, Value
from ruda_fusion.ir.rewrite import Rewriter, walk
from ruda_fusion.ir.target import Target
from ruda_fusion.passes.analysis.cost import cost
from ruda_fusion.passes.analysis.memory import covers, load_of, recompute, store_of
from ruda_fusion.symbolic import nesting

# The nodes that a stage may grow to. Compile time and register use grow with them.
MAX_NODES = 400
# The loads that a stage may grow to. Both limits also stop a repeated stencil from exploding.
MAX_LOADS = 48
# A stage whose index divisions nest deeper is not inlined. Each level can triple an index's length.
MAX_DIVISION_DEPTH = 2


def inline_producers(graph: Graph, target: Target) -> Graph:
    inliner = _Inliner(graph, target)
    for position in range(len(graph.stages)):
        inliner.visit(position)
    return graph.with_stages(inliner.stages.values())


class _Inliner:
    """The stages by position as inlining changes them, and who reads or overwrites each value."""

    def __init__(self, graph: Graph, target: Target) -> None:
        self.stages = dict(enumerate(graph.stages))
        self._target = target
        self._call_origins = sorted([*graph.replaced_calls, *(own.origin for own in graph.calls)])
        self._observed, self._updated_by_calls = graph.observed, graph.updated_by_calls
        self._overwriter = {stage.base: at for at, stage in self.stages.items() if stage.base}
        self._readers: dict[Value, dict[int, None]] = {}
        for at, stage in self.stages.items():
            for load in stage.loads:
                self._readers.setdefault(load.detail.value, {})[at] = None

    def visit(self, position: int) -> None:
        """Inline one stage into all of its readers and drop it, if that pays.

        Otherwise inline it only into the readers that become no more costly.
        """
        stage = self.stages[position]
        if (
            stage.reductions
            or stage.is_scatter
            or max(map(nesting, stage.indices)) > MAX_DIVISION_DEPTH
        ):
            return
        readers = list(self._readers.get(stage.value, ()))
        inlined = {
            at: new for at in readers if (new := _inline(stage, self.stages[at], self._target))
        }
        extra = {
            at: cost(new, self._target) - cost(self.stages[at], self._target)
            for at, new in inlined.items()
        }
        later = self._overwriter.get(stage.value)
        needed = stage.value in self._observed or len(inlined) < len(readers)
        needed |= later is not None and not covers(self.stages[later], stage)
        # Saving a launch justifies some extra work, but not work that every layer would repeat.
        launch = 0 if self._span_a_call(readers) else self._target.launch_cost
        if not needed and sum(extra.values()) <= cost(stage, self._target) + launch:
            # Once the stage is gone, its base stays intact until the next in-place write.
            moved = {stage.base: sys.maxsize if later is None else later}
            if all(self._is_safe(stage, at, new, moved) for at, new in inlined.items()):
                self.stages.update(inlined)
                self._drop(position, later)
                return
        for at, new in inlined.items():
            if extra[at] <= 0 and self._is_safe(stage, at, new, {}):
                self.stages[at] = new

    def _span_a_call(self, readers: list[int]) -> bool:
        """Whether a library call, or a generated matmul, comes between two of the readers."""
        latest = (
            max(self.stages[at].source_ops, default=0) for at in readers if self._call_origins
        )
        return len({bisect.bisect(self._call_origins, origin) for origin in latest}) > 1

    def _is_safe(
        self, stage: Stage, at: int, reader: Stage, moved: dict[Value | None, int]
    ) -> bool:
        """Whether all that the stage loads is still intact when the reader, at position `at`, runs.

        `moved` overrides the positions at which values are overwritten.
        """
        for value in {load.detail.value for load in stage.loads}:
            overwritten_at = moved.get(value, self._overwriter.get(value, at + 1))
            if overwritten_at < at or value in self._updated_by_calls:
                return False
            loads = (load_of(load) for load in reader.loads if load.detail.value is value)
            if overwritten_at == at and not all(map(store_of(reader).coincides, loads)):
                return False
        return True

    def _drop(self, position: int, later: int | None) -> None:
        """Remove a stage. Its overwriter, at `later`, writes in place of its base instead."""
        base = self.stages.pop(position).base
        if later is not None:
            self.stages[later] = replace(self.stages[later], base=base)
        if base is not None:
            del self._overwriter[base]
            self._overwriter.update({} if later is None else {base: later})


def _inline(producer: Stage, reader: Stage, target: Target) -> Stage | None:
    """The reader with the producer's expression in place of each load of it, if that is allowed."""
    if reader.is_matmul:
        return None
    refused: list[Node] = []
    loads: set[Node] = set()

    def rule(node: Node) -> Node | None:
        if refused or node.op != "load" or node.detail.value is not producer.value:
            return None
        new = recompute(producer, node)
        loads.update(part for part in walk([] if new is None else [new]) if part.op == "load")
        if new is None or len(loads) > MAX_LOADS:
            refused.append(node)
        return new

    new = reader.rewrite(Rewriter(rule))
    new = replace(new, source_ops=reader.source_ops | producer.source_ops)
    too_large = len(new.nodes) > MAX_NODES or len(new.loads) > MAX_LOADS
    too_large |= len({load.detail.value for load in new.loads}) >= target.max_buffers
    return None if refused or too_large else new
