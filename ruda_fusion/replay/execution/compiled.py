"""A recorded graph, compiled: a plan for each segment, and the value guards between them."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, partial

from torch import Tensor

from ruda_fusion import compiler
from ruda_fusion.devices import device_for
from ruda_fusion.engine.executor import Storages, shallow_copy
from ruda_fusion.engine.kinds import OpKind, traits_of
from ruda_fusion.engine.memory import as_bytes, tensor_on
from ruda_fusion.replay.execution.plans import CompiledSegment, TracedSegment, traced
from ruda_fusion.replay.execution.segments import ValueGuard, cut
from ruda_fusion.replay.execution.traces import OpTable
from ruda_fusion.replay.recording.graph import RecordedGraph, RecordedOp
from ruda_fusion.replay.sizes.binding import Binding, NumberList, symbols_in
from ruda_fusion.trace.events import Callee, Counts, Flushed, Reason, Replayed
from ruda_fusion.trace.options import Options

# It runs one segment on the graph's storages, and fills in the slots that the segment makes.
RunSegment = Callable[[Storages], None]


class GuardFailed(Exception):
    """A value guard has failed, and all is as it was before the call."""


class TracedGraph:
    """A graph as the compiler takes it: a trace for each segment, at the sizes of one binding."""

    def __init__(self, graph: RecordedGraph, options: Options, binding: Binding) -> None:
        self.ops = OpTable(graph, options, binding)
        self.segments = cut(graph, self.ops)
        # Both are keyed by the segment's position. A lazy device makes its own plans, so for each
        # of its segments there are only the slots that are read afterwards.
        self.traces: dict[int, TracedSegment] = {}
        self.wanted_of_lazy: dict[int, set[int]] = {}
        wanted = {ref.slot for ref in graph.outputs}
        for at, (steps, guards, *_) in reversed(list(enumerate(self.segments))):
            wanted.update(guard.ref.slot for guard in guards)
            if steps and device_for(graph.device_of(steps[0])).is_lazy:
                self.wanted_of_lazy[at] = set(wanted)
            elif steps:
                self.traces[at] = traced(steps, self.ops, wanted, binding)
            wanted.update(*(step.reads for step in steps))

    @property
    def requests(self) -> list[compiler.Request]:
        return [(own.trace, own.pattern) for own in self.traces.values()]


class CompiledGraph:
    """A graph with a plan for each of its segments, at the sizes of one binding.

    `ahead` is as for `compile_traces`.
    """

    def __init__(
        self,
        graph: RecordedGraph,
        options: Options,
        binding: Binding,
        callee: Callee,
        ahead: Iterable[compiler.Request] = (),
    ) -> None:
        self.graph, self.options, self.binding = graph, options, binding
        whole = TracedGraph(graph, options, binding)
        self.ops, segments, traces = whole.ops, whole.segments, whole.traces
        self._sizes = NumberList(graph.sizes)
        self.guards = [segment.guards for segment in segments]
        self._are_tentative = [segment.is_tentative for segment in segments]
        # The segments of a lazy device have these in place of a plan.
        self._recorders: dict[int, Callable[[Binding, Storages], None]] = {}
        for at, wanted in whole.wanted_of_lazy.items():
            steps = segments[at].steps
            self._recorders[at] = device_for(graph.device_of(steps[0])).prepare(steps, wanted)
        compiled = compiler.compile_traces(whole.requests, ahead=ahead)
        self.new_kernels = sum(own.new_kernels for own in compiled)
        # A segment without ops has None.
        self.segments: list[CompiledSegment | None] = [None] * len(segments)
        for (at, own), (template, _) in zip(traces.items(), compiled, strict=True):
            self.segments[at] = CompiledSegment(own, template, self.ops, binding)

        # What a guard depends on may write to outside state, or draw. A failed guard undoes that.
        early = [step for segment in segments if segment.is_tentative for step in segment.steps]
        self._written_early = graph.updated & frozenset().union(*(step.writes for step in early))
        # On a lazy device no op raises, so only a guard can undo a draw.
        undone = early if self._recorders else graph.calls
        drawing = {graph.device_of(step) for step in undone if step.is_random}
        self._generators = [device_for(device).generator for device in drawing]

        # The slots on the graph's own device that it reads.
        self.reads = frozenset().union(*(step.reads for step in graph.calls)) - graph.host_slots
        self._has_tail = segments[-1].is_tail
        late = segments[-1].steps if self._has_tail else []
        # The results that a CUDA graph would make in its own memory.
        outside = graph.host_slots.union(ref.slot for step in late for ref in step.made)
        self.copied_results = graph.returned - outside
        self.step_count = sum(len(own.plan.template.steps) for own in self.segments if own)
        self.event = Replayed(callee, self._plans(), bool(symbols_in(graph.symbolic)))
        self.counts = self._count([segments[at].steps for at in sorted(traces)])

    @property
    def tail(self) -> CompiledSegment | None:
        return self.segments[-1] if self._has_tail else None

    @cached_property
    def sizes(self) -> Sequence[int]:
        """The bytes of each slot."""
        return self._sizes.at(self.binding)

    def at(self, binding: Binding) -> "CompiledGraph | None":
        """The same kernels at other sizes, or None if one of them does not serve those."""
        segments = []
        for segment in self.segments:
            segments.append(segment and segment.at(binding))
            if segment and not segments[-1]:
                return None
        other = shallow_copy(self)
        other.segments, other.binding = segments, binding
        vars(other).pop("sizes", None)
        if self.options.lines:
            other.event = self.event._replace(numbers=partial(self._trace_numbers, binding))
        return other

    def _trace_numbers(self, binding: Binding) -> list[Sequence[int]]:
        return [segment.trace_numbers(binding) for segment in self.segments if segment]

    def run(self, storages: Storages, segments: Sequence[RunSegment | None]) -> None:
        """Run the graph, and fill in the slots that it makes.

        `segments` are its own, or CUDA graphs that stand in for them.
        """
        early = [as_bytes(storages[slot], self.sizes[slot]) for slot in self._written_early]
        saved = [(tensor, tensor.clone()) for tensor in early]
        states = [(generator, generator.get_state()) for generator in self._generators]
        try:
            for at, (segment, guards) in enumerate(zip(segments, self.guards, strict=True)):
                if segment:
                    self._attempt(segment, storages, self._are_tentative[at])
                elif at in self._recorders:
                    self._recorders[at](self.binding, storages)
                for guard in guards:
                    if not guard.accepts(_tensor(guard, storages)):
                        raise GuardFailed(guard.complaint)
        except GuardFailed:
            for tensor, copy in saved:
                tensor.copy_(copy)
            for generator, state in states:
                generator.set_state(state)
            raise

    def _attempt(self, segment: RunSegment, storages: Storages, is_tentative: bool) -> None:
        """While all can be undone, an op's error is left for the function itself to raise."""
        try:
            segment(storages)
        except Exception as error:
            if not is_tentative and self.graph.updated:
                raise
            raise GuardFailed(f"an op raised {type(error).__name__}") from error

    def _plans(self) -> list[Flushed]:
        """Its plans, as a dump shows them."""
        causes = [
            Reason("a value guard", advice=guards[0].complaint.advice)
            if guards
            else "an op that may raise, or work on the CPU"
            if is_tentative or not (segment and segment.has_graphs)
            else "a large result ahead"
            for guards, is_tentative, segment in zip(
                self.guards[:-1], self._are_tentative, self.segments, strict=False
            )
        ]
        causes.append("the end of the function")
        return [
            Flushed(
                segment.trace,
                segment.plan.template,
                cause,
                tuple(segment.slots),
                guards[0].complaint.line if guards and self.options.lines else None,
                eager_reasons=segment.eager_reasons(),
            )
            for segment, cause, guards in zip(self.segments, causes, self.guards, strict=True)
            if segment
        ]

    def _count(self, all_steps: list[list[RecordedOp]]) -> Counts:
        """What one replay adds to the stats."""
        kernels = fused = discarded = library = 0
        eager = Counter[tuple[str, str]]()
        for steps, plan in zip(all_steps, self.event.plans, strict=True):
            template = plan.template
            kernels += len(template.kernel_steps)
            called = {own.source_op for own in template.library_steps}
            for position, step in enumerate(steps):
                if step.is_library and position in called:
                    library += 1
                elif traits_of(step.func).kind is OpKind.UNCOUNTED:
                    pass
                elif reason := plan.eager_reasons.get(position):
                    eager[step.name, reason] += 1
                elif position in template.unused:
                    discarded += 1
                else:
                    fused += 1
        return Counts(kernels, 0, fused, discarded, library, eager)


def _tensor(guard: ValueGuard, storages: Storages) -> Tensor:
    return tensor_on(storages[guard.ref.slot], guard.ref.layout, guard.ref.offset)
