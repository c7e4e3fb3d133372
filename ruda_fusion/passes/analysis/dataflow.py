"""Use-def chains of a graph that still has stages."""

from collections import defaultdict

from ruda_fusion.ir.graph import Graph, Stage
from ruda_fusion.ir.library import LibraryCall
from ruda_fusion.ir.node import Value


class DataFlow:
    """Who writes and who reads each value."""

    def __init__(self, graph: Graph) -> None:
        self.outputs = set(graph.outputs.values())
        self.stages = {stage.value: stage for stage in graph.stages}
        self.matmuls = {c.results[0].value: c for c in graph.calls if c.is_batched_matmul}
        self.overwritten = {stage.base for stage in graph.stages} | graph.updated_by_calls
        self.readers = defaultdict[Value | None, list[Stage]](list)
        for stage in graph.stages:
            for value in {stage.base, *(node.detail.value for node in stage.loads)}:
                self.readers[value].append(stage)
        self.callers = defaultdict[Value, list[LibraryCall]](list)
        for call in graph.calls:
            for value in call.read:
                self.callers[value].append(call)

    def computed_from(self, source: Value) -> set[Value]:
        """The value, and all that stages make of it."""
        found, waiting = {source}, [source]
        while waiting:
            new = {stage.value for stage in self.readers[waiting.pop()]} - found
            found |= new
            waiting += new
        return found

    def is_only_narrowed(self, value: Value) -> bool:
        is_observed = value in self.outputs or self.callers[value]
        formulas = (stage.expr for stage in self.readers[value])
        return not is_observed and all(
            own.op == "cast" and own.dtype.is_half and own.args[0].op == "load" for own in formulas
        )
