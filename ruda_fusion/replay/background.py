"""`background=True` for a replay: the call runs lazily, while another thread compiles its graph."""

from collections.abc import Callable
from typing import Any

from ruda_fusion.compiler import warn_of
from ruda_fusion.engine.calls import switches_for
from ruda_fusion.modes.background import WAITING, worker
from ruda_fusion.replay.execution.compiled import CompiledGraph, GuardFailed
from ruda_fusion.replay.recording.graph import RecordedGraph


class StillCompiling(Exception):
    """A variant fits, and its plans are not ready."""


class BackgroundCompilation:
    """The compilation of one graph, on the thread that compiles the traces of flushes."""

    def __init__(
        self, graph: RecordedGraph, compile_: Callable[[RecordedGraph], CompiledGraph]
    ) -> None:
        self._graph, self._compile = graph, compile_
        self._is_done = False
        self._switches = switches_for(graph.device)
        self._compiled: CompiledGraph | None = None
        self._given_to: Any = None

    def result(self) -> CompiledGraph:
        """The compiled graph. It raises `StillCompiling` until then, and never waits."""
        if not self._is_done and self._given_to is not worker() and worker().offer(self._run):
            self._given_to = worker()
        if not self._is_done:
            raise StillCompiling(WAITING)
        if self._compiled is None:
            raise GuardFailed("it could not be compiled in the background")
        return self._compiled

    def _run(self) -> None:
        try:
            compiled = self._compile(self._graph)
            # Inference has read the switches on this thread, and later than the call did.
            signatures = (e.op.signature for own in compiled.event.plans for e in own.trace.entries)
            if all(signature.switches == self._switches for signature in signatures):
                self._compiled = compiled
        except Exception as error:
            warn_of(error)
        finally:
            self._is_done = True
