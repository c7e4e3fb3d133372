"""A recorded graph, compiled: a plan for each segment, and the value guards between them."""

from collections import Counter
from collections.abc import Callable, Sequence

from torch import Tensor

from ruda_fusion import compiler
from ruda_fusion.devices import device_for
from ruda_fusion.engine import binary, executor, reference
from ruda_fusion.engine.executor import PlanRunner, Storages
from ruda_fusion.engine.kinds import OpKind, traits_of
from ruda_fusion.engine.memory import as_bytes, tensor_on
from ruda_fusion.replay.execution.segments import ValueGuard, cut
from ruda_fusion.replay.execution.traces import OpTable, make_trace
from ruda_fusion.replay.recording.graph import RecordedGraph, RecordedOp
from ruda_fusion.trace.events import Counts, Flushed
from ruda_fusion.trace.options import Options
from ruda_fusion.trace.plan import Plan
from ruda_fusion.trace.trace import SlotState, Trace

# It runs one segment on the graph's storages, and fills in the slots that the segment makes.
RunSegment = Callable[[Storages], None]


class GuardFailed(Exception):
    """A value guard has failed, and all is as it was before the call."""


class CompiledSegment:
    """A segment's plan. `slots` has the graph's slot for each of the trace's."""

    def __init__(self, plan: Plan, trace: Trace, slots: list[int]) -> None:
        self.plan, self.trace, self.slots = plan, trace, slots
        # Only a saved graph runs where there is no engine.
        self.runner = PlanRunner(plan, trace) if binary.module else None
        made = SlotState.DEMANDED
        self._results = [(at, slots[at]) for at, state in enumerate(trace.states) if state & made]

    def __call__(self, storages: Storages) -> None:
        own = self.gather(storages)
        if self.runner is None:
            reference.run_trace(self.trace, own)
        elif not self.runner.run(own):
            unfused = compiler.eager_template(self.trace, "too little memory for the fused plan")
            PlanRunner(Plan.of(unfused, self.trace), self.trace).run(own)
        self.scatter(own, storages)

    def gather(self, storages: Storages) -> Storages:
        """The graph's storages, by the trace's slots."""
        return list(map(storages.__getitem__, self.slots))

    def scatter(self, own: Storages, storages: Storages) -> None:
        """Hand the results that are needed later back to the graph's slots."""
        for at, slot in self._results:
            storages[slot] = own[at]


class CompiledGraph:
    """A graph with a plan for each of its segments."""

    def __init__(self, graph: RecordedGraph, options: Options) -> None:
        self.graph = graph
        self.ops = OpTable(graph, options)
        segments = cut(graph, self.ops)
        self.guards = [segment.guards for segment in segments]
        self._are_tentative = [segment.is_tentative for segment in segments]
        # A segment without ops has None.
        self.segments: list[CompiledSegment | None] = []
        self.new_kernels = 0
        wanted = {ref.slot for ref in graph.outputs}
        for steps, guards, *_ in reversed(segments):
            wanted.update(guard.ref.slot for guard in guards)
            self.segments.insert(0, self._compile(steps, wanted) if steps else None)
            wanted.update(*(step.reads for step in steps))

        # What a guard depends on may write to outside state, or draw. A failed guard undoes that.
        early = [step for segment in segments if segment.is_tentative for step in segment.steps]
        self._written_early = graph.updated & frozenset().union(*(step.writes for step in early))
        draws = any(step.is_random for step in graph.calls)
        self._generator = device_for(graph.device).generator if draws else None

        self.reads = frozenset().union(*(step.reads for step in graph.calls))
        self.tail = self.segments[-1] if segments[-1].is_tail else None
        late = segments[-1].steps if self.tail else []
        # The results that a CUDA graph would make in its own memory.
        self.copied_results = graph.returned - {ref.slot for step in late for ref in step.made}
        self.step_count = sum(len(own.plan.template.steps) for own in self.segments if own)
        self.counts = self._count([segment.steps for segment in segments])

    def _compile(self, steps: list[RecordedOp], wanted: set[int]) -> CompiledSegment:
        trace, slots = make_trace(steps, self.ops, wanted)
        template, new_kernels = compiler.compile_trace(trace, [trace.numbers()])
        self.new_kernels += new_kernels
        if not executor.can_load(template, self.graph.device):
            template = compiler.eager_template(trace, executor.REFUSED)
        return CompiledSegment(Plan.of(template, trace), trace, slots)

    def run(self, storages: Storages, segments: Sequence[RunSegment | None]) -> None:
        """Run the graph, and fill in the slots that it makes.

        `segments` are its own, or CUDA graphs that stand in for them.
        """
        early = [as_bytes(storages[slot], self.graph.sizes[slot]) for slot in self._written_early]
        saved = [(tensor, tensor.clone()) for tensor in early]
        generator_state = self._generator.get_state() if self._generator else None
        try:
            for segment, guards, is_tentative in zip(
                segments, self.guards, self._are_tentative, strict=True
            ):
                if segment:
                    self._attempt(segment, storages, is_tentative)
                for guard in guards:
                    if not guard.accepts(_tensor(guard, storages)):
                        raise GuardFailed(guard.complaint)
        except GuardFailed:
            for tensor, copy in saved:
                tensor.copy_(copy)
            if self._generator and generator_state is not None:
                self._generator.set_state(generator_state)
            raise

    def _attempt(self, segment: RunSegment, storages: Storages, is_tentative: bool) -> None:
        """While all can be undone, an op's error is left for the function itself to raise."""
        try:
            segment(storages)
        except Exception as error:
            if not is_tentative and self.graph.updated:
                raise
            raise GuardFailed(f"an op raised {type(error).__name__}") from error

    def events(self) -> list[Flushed]:
        """Its plans, as a dump shows them."""
        causes = [
            "a value guard"
            if guards
            else "an op that may raise"
            if is_tentative
            else "a large result ahead"
            for guards, is_tentative in zip(self.guards[:-1], self._are_tentative, strict=False)
        ]
        causes.append("the end of the function")
        return [
            Flushed(segment.trace, segment.plan.template, cause, tuple(segment.slots))
            for segment, cause in zip(self.segments, causes, strict=True)
            if segment
        ]

    def _count(self, all_steps: list[list[RecordedOp]]) -> Counts:
        """What one replay adds to the stats."""
        kernels = fused = discarded = library = 0
        eager = Counter[tuple[str, str]]()
        for steps, segment in zip(all_steps, self.segments, strict=True):
            if segment is None:
                continue
            template = segment.plan.template
            kernels += len(template.kernel_steps)
            for position, step in enumerate(steps):
                if step.is_library:
                    library += 1
                elif traits_of(step.func).kind is OpKind.UNCOUNTED:
                    pass
                elif reason := self.ops.infer(step).eager_reason or template.eager_reason:
                    eager[step.name, reason] += 1
                elif position in template.unused:
                    discarded += 1
                else:
                    fused += 1
        return Counts(kernels, 0, fused, discarded, library, eager)


def _tensor(guard: ValueGuard, storages: Storages) -> Tensor:
    return tensor_on(storages[guard.ref.slot], guard.ref.layout, guard.ref.offset)
