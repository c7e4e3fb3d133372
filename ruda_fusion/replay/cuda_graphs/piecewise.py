"""When the segments of a graph are run in pieces, and when those are made anew."""

import functools
import logging
from collections.abc import Collection

import torch

from ruda_fusion.engine import dispatcher
from ruda_fusion.engine.executor import Storages
from ruda_fusion.engine.threads import run_alone
from ruda_fusion.replay.cuda_graphs.memory import spare_bytes
from ruda_fusion.replay.cuda_graphs.pieces import PiecewisePlan
from ruda_fusion.replay.cuda_graphs.splitting import Splitter
from ruda_fusion.replay.cuda_graphs.workspace import Workspace
from ruda_fusion.replay.execution.compiled import CompiledGraph, RunSegment
from ruda_fusion.replay.execution.plans import CompiledSegment

# So many plain runs come before a capture. They also set up the libraries.
RUNS_BEFORE_CAPTURE = 2
# After so many captures a segment is left as it is. Each has found that more of its inputs move.
MAX_CAPTURES = 4
_MAX_RUNS = RUNS_BEFORE_CAPTURE * MAX_CAPTURES

_log = logging.getLogger(__name__)


class Piecewise:
    """The piecewise plans of one compiled graph. `staying` are the inputs that may be pinned."""

    def __init__(self, staying: Collection[int], workspace: Workspace) -> None:
        self.workspace, self._staying = workspace, set(staying)
        # By the position of the segment: its plan, and how often it has run without one.
        self._plans: dict[int, PiecewisePlan] = {}
        self._runs: dict[int, int] = {}
        # Whether the latest call has launched a graph.
        self.ran_graphs = False

    @property
    def has_given_up(self) -> bool:
        return not self._plans and min(self._runs.values(), default=0) >= _MAX_RUNS

    def segments_of(self, compiled: CompiledGraph) -> list[RunSegment | None]:
        """What runs each segment of the graph, at the sizes that it has now."""
        self.ran_graphs = False
        return [
            functools.partial(self._run, compiled, at, own) if own and own.has_graphs else own
            for at, own in enumerate(compiled.segments)
        ]

    def _run(
        self, compiled: CompiledGraph, at: int, segment: CompiledSegment, storages: Storages
    ) -> None:
        if plan := self._plans.get(at):
            if not (moved := plan.moved_inputs(storages)):
                self.ran_graphs = True
                self.workspace.take_turn()
                return plan.run(segment, storages)
            self._staying.difference_update(moved)
            del self._plans[at]
        runs = self._runs[at] = self._runs.get(at, 0) + 1
        is_due = runs % RUNS_BEFORE_CAPTURE == 0 and runs <= _MAX_RUNS
        given = list(storages) if is_due else None
        segment(storages)
        if given and not self._capture(compiled, at, segment, given):
            self._runs[at] = _MAX_RUNS

    def _capture(
        self, compiled: CompiledGraph, at: int, segment: CompiledSegment, given: Storages
    ) -> bool:
        """Whether the segment has got a plan."""
        pinned = {own for own in segment.trace.inputs() if segment.slots[own] in self._staying}
        splitter = Splitter(segment, pinned)
        # A call without symbols is here only as a whole graph would cost too much memory or time.
        split = splitter.roomy() if compiled.graph.symbolic else None
        if (split := split or splitter.within(spare_bytes(compiled))) is None:
            return False

        def capture() -> None:
            with torch.inference_mode(False), dispatcher.BelowDispatch():
                self._plans[at] = PiecewisePlan(segment, split, given, self.workspace)

        try:
            run_alone(capture)
        except RuntimeError as error:
            _log.info("replaying without CUDA graphs: %s", error)
        return at in self._plans
