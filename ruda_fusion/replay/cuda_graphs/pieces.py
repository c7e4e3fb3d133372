"""A plan in which CUDA graphs stand in for some runs of steps. The executor's own loop runs it."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from torch import UntypedStorage

from ruda_fusion.engine import binary
from ruda_fusion.engine.executor import PlanRunner, Storages
from ruda_fusion.engine.memory import address_of
from ruda_fusion.replay import internals
from ruda_fusion.replay.cuda_graphs import lanes
from ruda_fusion.replay.cuda_graphs.memory import Places, arena_bytes, touched
from ruda_fusion.replay.cuda_graphs.splitting import PlanPiece, Split, captured
from ruda_fusion.replay.cuda_graphs.workspace import Workspace
from ruda_fusion.replay.execution.plans import CompiledSegment
from ruda_fusion.trace.plan import Code, DeviceGraph, KernelStep, Plan, Step


class PinnedInputs:
    """The inputs that a split's graphs read, which must keep the addresses they have in `given`."""

    def __init__(self, segment: CompiledSegment, split: Split, given: Storages) -> None:
        pinned = touched(captured(split.pieces)).intersection(segment.trace.inputs())
        self._slots = [segment.slots[at] for at in sorted(pinned)]
        self._addresses = binary.module.addresses(given, self._slots)

    def moved(self, storages: Storages) -> list[int]:
        """The graph's slots that are no longer where its graphs read them."""
        if (now := binary.module.addresses(storages, self._slots)) == self._addresses:
            return []
        pairs = zip(*(memoryview(own).cast("P") for own in (now, self._addresses)), strict=True)
        return [slot for slot, (a, b) in zip(self._slots, pairs, strict=True) if a != b]


class CapturedPieces:
    """Some pieces as one plan. `placed` has the storage of each temporary that lies in an arena."""

    def __init__(
        self,
        segment: CompiledSegment,
        pieces: Sequence[PlanPiece],
        given: Storages,
        placed: Mapping[int, UntypedStorage],
        workspace: Workspace,
        lane_count: int,
    ) -> None:
        buffers = buffers_of(segment, given, placed)
        fixed = touched(captured(pieces)).difference(segment.trace.inputs())
        steps: list[Step] = []
        for at, piece in enumerate(pieces):
            if piece.is_graph:
                later = touched([step for other in pieces[at + 1 :] for step in other.steps])
                own = [keeping_places(step, placed) for step in piece.steps]
                graph = _captured(segment, own, buffers, later, workspace, lane_count)
                steps.append(keeping_places(graph, fixed))
            else:
                steps += (keeping_places(step, fixed) for step in piece.steps)
        self.steps = steps
        # The storages that some buffers have in every run.
        self.fixed = {at: buffers[at] for at in fixed if buffers[at] is not None}


class KeepingPlan:
    """A segment's plan in pieces, which keeps its arena. It serves all the segment's sizes."""

    def __init__(
        self, segment: CompiledSegment, split: Split, given: Storages, workspace: Workspace
    ) -> None:
        self._arena = workspace.arena(arena_bytes(split.kept))
        placed = storages_in(self._arena, split.kept)
        pieces = CapturedPieces(segment, split.pieces, given, placed, workspace, lanes.LANES)
        self._runner = runner_of(segment, pieces.steps, existing=pieces.fixed)
        self._fixed = [*map(pieces.fixed.get, range(segment.plan.template.buffer_count))]
        inputs = touched(pieces.steps).intersection(segment.trace.inputs())
        self._inputs = [(at, segment.slots[at]) for at in sorted(inputs)]

    def run(self, segment: CompiledSegment, storages: Storages) -> bool:
        """Returns whether graphs ran. `segment` is its own, at the sizes of this call."""
        runner, buffers = self._runner, self._fixed.copy()
        for at, slot in self._inputs:
            buffers[at] = storages[slot]
        plan = Plan(runner.plan.template, segment.plan.numbers)
        if has_run := runner.with_numbers(plan, segment.scalars).run(buffers):
            segment.scatter(buffers, storages)
        else:
            segment(storages)
        return has_run


def storages_in(arena: UntypedStorage, places: Places) -> dict[int, UntypedStorage]:
    """A storage for each place. They do not keep the arena alive."""
    start = address_of(arena)
    return {
        buffer: internals.storage_at(start + own.start, own.stop - own.start, arena.device)
        for buffer, own in places.items()
    }


def buffers_of(
    segment: CompiledSegment, storages: Storages, placed: Mapping[int, UntypedStorage]
) -> Storages:
    """A storage or None for each of the plan's buffers, from the graph's slots and from arenas."""
    buffers = segment.gather(storages)
    buffers += [None] * (segment.plan.template.buffer_count - len(buffers))
    for buffer, storage in placed.items():
        buffers[buffer] = storage
    return buffers


def runner_of(
    segment: CompiledSegment, steps: Sequence[Step], existing: Collection[int] = ()
) -> PlanRunner:
    """A runner of these steps alone. It allocates what they write, but for the existing buffers."""
    template, new = segment.plan.template, touched(steps).difference(existing)
    allocations = tuple(own for own in template.allocations if own.buffer in new)
    own = replace(template, steps=tuple(steps), allocations=allocations)
    return PlanRunner(Plan(own, segment.plan.numbers), segment.trace)


def _captured(
    segment: CompiledSegment,
    steps: list[Step],
    buffers: Storages,
    later: Collection[int],
    workspace: Workspace,
    lane_count: int,
) -> KernelStep:
    """A step that launches these as a graph. Their results that are used `later` join `buffers`."""
    runner = runner_of(segment, steps, existing=touched(steps))
    written = {buffer for step in steps for buffer in step.written}
    graph = workspace.capture_steps(runner, buffers, written.intersection(later), lane_count)
    code = Code("graph", "", DeviceGraph(graph.raw_cuda_graph_exec(), owner=(graph, runner)))
    sources = tuple(at for step in steps for at in step.source_ops)
    frees = tuple(buffer for step in steps for buffer in step.frees)
    return KernelStep(code, (), (), (), 0, sources, (), tuple(written), "a graph", frees=frees)


def keeping_places(step: Step, fixed: Collection[int]) -> Step:
    """The step, changed so that it frees no fixed buffer, and gives none other memory."""
    frees = tuple(buffer for buffer in step.frees if buffer not in fixed)
    if isinstance(step, KernelStep):
        return step._replace(frees=frees)
    kept = tuple(view.buffer for view in step.results if view.buffer in fixed)
    return step._replace(frees=frees, copied_results=kept)
