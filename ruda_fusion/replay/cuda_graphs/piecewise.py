"""When the segments of a graph are run in pieces, and when those are made anew."""

import functools
from collections.abc import Collection

from ruda_fusion.engine.executor import Storages
from ruda_fusion.replay.cuda_graphs.borrowing import BorrowingPlan
from ruda_fusion.replay.cuda_graphs.memory import may_hold
from ruda_fusion.replay.cuda_graphs.pieces import KeepingPlan, PinnedInputs
from ruda_fusion.replay.cuda_graphs.splitting import Splitter
from ruda_fusion.replay.cuda_graphs.workspace import Workspace, try_capturing
from ruda_fusion.replay.execution.compiled import CompiledGraph, RunSegment
from ruda_fusion.replay.execution.plans import CompiledSegment

# So many plain runs come before a capture. They also set up the libraries.
RUNS_BEFORE_CAPTURE = 2
# After so many captures a segment is left as it is. Each has found that more of its inputs move.
MAX_CAPTURES = 4
_MAX_RUNS = RUNS_BEFORE_CAPTURE * MAX_CAPTURES


class Piecewise:
    """The piecewise plans of one compiled graph. `staying` are the inputs that may be pinned."""

    def __init__(self, staying: Collection[int], workspace: Workspace) -> None:
        self.workspace, self._staying = workspace, set(staying)
        # By the position of the segment: its plan, and how often it has run without one.
        self._plans: dict[int, tuple[KeepingPlan | BorrowingPlan, PinnedInputs]] = {}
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
        if at in self._plans:
            plan, pinned = self._plans[at]
            if not (moved := pinned.moved(storages)):
                self.workspace.take_turn()
                self.ran_graphs |= plan.run(segment, storages)
                return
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
        if compiled.graph.symbolic:
            split = splitter.with_a_kept_arena()
        else:  # a graph of the whole call would have cost too much memory or time
            split = splitter.with_a_borrowed_arena(may_hold(compiled))
        if split is None:
            return False
        inputs = PinnedInputs(segment, split, given)

        def capture() -> None:
            self._plans[at] = KeepingPlan(segment, split, given, self.workspace), inputs

        if split.borrowed is None:
            try_capturing(capture)
        else:
            self._plans[at] = BorrowingPlan(segment, split, self.workspace), inputs
        return at in self._plans
