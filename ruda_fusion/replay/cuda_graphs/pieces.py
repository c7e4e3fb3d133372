"""CUDA graphs for a plan whose sizes change: each run of steps without symbols becomes one.

In a decoder's layer only the cache's `cat` and the attention depend on the length. Those are
launched one by one, between the graphs, from the executor's own loop:

    graph(norm, q, k, v)   cat   attention   graph(o, norm, mlp, norm, q, k, v)   cat   ...

A graph has addresses built in. So the buffers that it touches are *fixed*: they are inputs that
have stayed where they are, such as weights, or temporaries that keep their memory between calls.
"""

import itertools
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

from ruda_fusion.engine import binary
from ruda_fusion.engine.executor import PlanRunner, Storages
from ruda_fusion.replay.cuda_graphs.workspace import Workspace
from ruda_fusion.replay.execution.plans import CompiledSegment
from ruda_fusion.trace.plan import Code, DeviceGraph, KernelStep, LibraryStep, Plan, Step

# Launching a graph takes the host about as long as this many steps do.
MIN_STEPS = 3
# The fixed temporaries of one plan have at most this many bytes. Larger ones keep a GPU busy.
MAX_FIXED_BYTES = 2**26


class PlanPiece(NamedTuple):
    """Some steps that follow each other, and whether they become a graph."""

    steps: list[Step]
    is_graph: bool


def touched(steps: Sequence[Step]) -> set[int]:
    kernels = (buffer for step in steps if isinstance(step, KernelStep) for buffer in step.buffers)
    return {buffer for step in steps for buffer in (*step.read, *step.written)}.union(kernels)


def constant_temporaries(segment: CompiledSegment) -> dict[int, int]:
    """The bytes of each buffer that only this plan uses, and whose size is no symbol."""
    template, numbers, states = segment.plan.template, segment.plan.numbers, segment.trace.states
    sizes = {
        own.buffer: numbers[own.size]
        for own in template.allocations
        if segment.is_constant([own.size])
    }
    for view in (view for step in template.library_steps for view in step.results):
        if segment.is_constant([*view.shape, *view.strides]):
            last = sum(
                (numbers[n] - 1) * numbers[s] for n, s in zip(view.shape, view.strides, strict=True)
            )
            sizes[view.buffer] = max(0, last + 1) * view.dtype.itemsize
    return {at: size for at, size in sizes.items() if at >= len(states) or not states[at]}


def split(segment: CompiledSegment, fixed: Collection[int]) -> list[PlanPiece]:
    """The plan's pieces, if these buffers may be fixed."""

    def may_be_captured(step: Step) -> bool:
        return segment.repeats(step) and all(buffer in fixed for buffer in touched([step]))

    runs = itertools.groupby(segment.plan.template.steps, may_be_captured)
    pieces = (PlanPiece(list(steps), is_graph) for is_graph, steps in runs)
    return [PlanPiece(steps, is_graph and len(steps) >= MIN_STEPS) for steps, is_graph in pieces]


class PiecewisePlan:
    """A segment's plan with graphs in place of some steps. It serves all the segment's sizes.

    The trace's slots in `pinned` must have the addresses that they have in `given`.
    """

    def __init__(
        self,
        segment: CompiledSegment,
        pieces: Sequence[PlanPiece],
        pinned: Collection[int],
        given: Storages,
        workspace: Workspace,
    ) -> None:
        template, sizes = segment.plan.template, constant_temporaries(segment)
        captured = touched([step for piece in pieces if piece.is_graph for step in piece.steps])
        launched = touched([step for piece in pieces if not piece.is_graph for step in piece.steps])
        self._pinned = [segment.slots[at] for at in sorted(captured.intersection(pinned))]
        self._addresses = binary.module.addresses(given, self._pinned)

        buffers: Storages = segment.gather(given)
        buffers += [None] * (template.buffer_count - len(buffers))
        made_in_graphs = {
            view.buffer
            for piece in pieces
            for step in (piece.steps if piece.is_graph else ())
            if isinstance(step, LibraryStep)
            for view in step.results
        }
        fixed = captured & sizes.keys()
        for buffer in fixed - made_in_graphs:
            buffers[buffer] = workspace.device.allocate(sizes[buffer])

        steps: list[Step] = []
        for at, piece in enumerate(pieces):
            if piece.is_graph:
                later = touched([step for other in pieces[at + 1 :] for step in other.steps])
                graph = _captured(segment, piece.steps, buffers, later, workspace)
                steps.append(_keeping_places(graph, fixed))
            else:
                steps += (_keeping_places(step, fixed) for step in piece.steps)
        allocations = tuple(own for own in template.allocations if own.buffer not in fixed)
        self._template = replace(template, steps=tuple(steps), allocations=allocations)
        self._runner = PlanRunner(Plan(self._template, segment.plan.numbers), segment.trace)
        self._fixed = [own if at in fixed else None for at, own in enumerate(buffers)]
        inputs = launched.intersection(segment.trace.inputs())
        self._inputs = [(at, segment.slots[at]) for at in sorted(inputs)]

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
) -> KernelStep:
    """A step that launches these as a graph. Their results that are used `later` join `buffers`."""
    template = replace(segment.plan.template, steps=tuple(steps), allocations=())
    runner = PlanRunner(Plan(template, segment.plan.numbers), segment.trace)
    written = {buffer for step in steps for buffer in step.written}
    graph = workspace.capture_steps(runner, buffers, written.intersection(later))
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
