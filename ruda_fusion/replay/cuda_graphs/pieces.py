"""A plan in which CUDA graphs stand in for some runs of steps. The executor's own loop runs it."""

from collections.abc import Collection
from dataclasses import replace

from ruda_fusion.engine import binary
from ruda_fusion.engine.executor import PlanRunner, Storages
from ruda_fusion.engine.memory import slice_of
from ruda_fusion.replay.cuda_graphs import lanes
from ruda_fusion.replay.cuda_graphs.memory import touched
from ruda_fusion.replay.cuda_graphs.splitting import Split, captured
from ruda_fusion.replay.cuda_graphs.workspace import Workspace
from ruda_fusion.replay.execution.plans import CompiledSegment
from ruda_fusion.trace.plan import Code, DeviceGraph, KernelStep, Plan, Step


class PiecewisePlan:
    """A segment's plan with graphs in place of some steps. It serves all the segment's sizes.

    The inputs that its graphs read must keep the addresses that they have in `given`.
    """

    def __init__(
        self,
        segment: CompiledSegment,
        split: Split,
        given: Storages,
        workspace: Workspace,
    ) -> None:
        template, pieces = segment.plan.template, split.pieces
        in_graphs, inputs = touched(captured(pieces)), {*segment.trace.inputs()}
        launched = touched([step for piece in pieces if not piece.is_graph for step in piece.steps])
        self._pinned = [segment.slots[at] for at in sorted(in_graphs & inputs)]
        self._addresses = binary.module.addresses(given, self._pinned)

        buffers: Storages = segment.gather(given)
        buffers += [None] * (template.buffer_count - len(buffers))
        fixed, arena = in_graphs - inputs, workspace.arena(split.arena_bytes)
        for buffer, place in split.places.items():
            buffers[buffer] = slice_of(arena, place.start, place.stop)

        lane_count = 1 if split.is_packed else lanes.LANES
        steps: list[Step] = []
        for at, piece in enumerate(pieces):
            if piece.is_graph:
                later = touched([step for other in pieces[at + 1 :] for step in other.steps])
                graph = _captured(segment, piece.steps, buffers, later, workspace, lane_count)
                steps.append(_keeping_places(graph, fixed))
            else:
                steps += (_keeping_places(step, fixed) for step in piece.steps)
        allocations = tuple(own for own in template.allocations if own.buffer not in fixed)
        self._template = replace(template, steps=tuple(steps), allocations=allocations)
        self._runner = PlanRunner(Plan(self._template, segment.plan.numbers), segment.trace)
        self._fixed = [own if at in fixed else None for at, own in enumerate(buffers)]
        self._inputs = [(at, segment.slots[at]) for at in sorted(launched & inputs)]

    def moved_inputs(self, storages: Storages) -> list[int]:
        """The graph's slots that are no longer where its graphs read them."""
        if (now := binary.module.addresses(storages, self._pinned)) == self._addresses:
            return []
        pairs = zip(*(memoryview(own).cast("P") for own in (now, self._addresses)), strict=True)
        return [slot for slot, (a, b) in zip(self._pinned, pairs, strict=True) if a != b]

    def run(self, segment: CompiledSegment, storages: Storages) -> None:
        """`segment` is the one that it was made of, at the sizes of this call."""
        buffers = self._fixed.copy()
        for at, slot in self._inputs:
            buffers[at] = storages[slot]
        plan = Plan(self._template, segment.plan.numbers)
        if self._runner.with_numbers(plan, segment.scalars).run(buffers):
            segment.scatter(buffers, storages)
        else:
            segment(storages)


def _captured(
    segment: CompiledSegment,
    steps: list[Step],
    buffers: Storages,
    later: Collection[int],
    workspace: Workspace,
    lane_count: int,
) -> KernelStep:
    """A step that launches these as a graph. Their results that are used `later` join `buffers`."""
    template = replace(segment.plan.template, steps=tuple(steps), allocations=())
    runner = PlanRunner(Plan(template, segment.plan.numbers), segment.trace)
    written = {buffer for step in steps for buffer in step.written}
    graph = workspace.capture_steps(runner, buffers, written.intersection(later), lane_count)
    code = Code("graph", "", DeviceGraph(graph.raw_cuda_graph_exec(), owner=(graph, runner)))
    sources = tuple(at for step in steps for at in step.source_ops)
    frees = tuple(buffer for step in steps for buffer in step.frees)
    return KernelStep(code, (), (), (), 0, sources, (), tuple(written), "a graph", frees=frees)


def _keeping_places(step: Step, fixed: Collection[int]) -> Step:
    """The step, changed so that it frees no fixed buffer, and gives none other memory."""
    frees = tuple(buffer for buffer in step.frees if buffer not in fixed)
    if isinstance(step, KernelStep):
        return step._replace(frees=frees)
    kept = tuple(view.buffer for view in step.results if view.buffer in fixed)
    return step._replace(frees=frees, copied_results=kept)
