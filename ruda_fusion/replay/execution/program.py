"""A graph, compiled: a plan for each stage, and the guards between them."""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from ruda_fusion import compiler
from ruda_fusion.devices.memory import generator_of, tensor_on
from ruda_fusion.engine import execute
from ruda_fusion.engine.kinds import Kind
from ruda_fusion.engine.plans import PlanCache
from ruda_fusion.replay.execution.stages import Guard, cut
from ruda_fusion.replay.execution.traces import Judge, make_trace
from ruda_fusion.replay.recording.arguments import as_bytes
from ruda_fusion.replay.recording.graph import Graph, Step, traits_of
from ruda_fusion.trace.events import Counts, Flushed
from ruda_fusion.trace.plan import Plan
from ruda_fusion.trace.trace import Options, Trace

Storages = list[Any]


class Miss(Exception):
    """A value guard failed, and all is as it was before the call."""


class Part(NamedTuple):
    """A stage with its plan. `slots` has the graph's slot for each of the trace's."""

    plan: Plan
    trace: Trace
    slots: list[int]

    def __call__(self, storages: Storages) -> None:
        with self.buffers(storages) as own:
            execute.run(self.plan, self.trace, own, errors=None)

    @contextlib.contextmanager
    def buffers(self, storages: Storages) -> Iterator[Storages]:
        """The storages by the trace's slots. What is made there and still needed is taken back."""
        own = [storages[slot] for slot in self.slots]
        yield own
        for slot, storage, state in zip(self.slots, own, self.trace.states, strict=True):
            if state:
                storages[slot] = storage


Run = Callable[[Storages], None]


class Program:
    def __init__(self, graph: Graph, options: Options) -> None:
        self.graph = graph
        judge, plans = Judge(graph, options), PlanCache(compiler.compile_trace)
        self.judge, stages = judge, cut(graph, judge)
        self.guards = [stage.guards for stage in stages]
        # Stages that have no steps have no part.
        self.parts: list[Part | None] = []
        self.new_kernels = 0
        wanted = {output.ref.slot for output in graph.outputs}
        for steps, guards, _ in reversed(stages):
            wanted.update(guard.ref.slot for guard in guards)
            self.parts.insert(0, self._compile(steps, judge, plans, wanted) if steps else None)
            wanted.update(*(step.reads for step in steps))
        # What a guard depends on may write to outside state, or draw. A miss must undo that.
        early = [step for stage in stages if stage.guards for step in stage.steps]
        self._written_early = graph.updated & frozenset().union(*(step.writes for step in early))
        self._draws = any(step.is_random for step in graph.calls)
        self.reads = frozenset().union(*(step.reads for step in graph.calls))
        self.tail = self.parts[-1] if stages[-1].is_tail else None
        late = stages[-1].steps if self.tail else []
        # The results that a CUDA graph would make in its own memory.
        self.copied_results = graph.returned - {ref.slot for step in late for ref in step.made}
        templates = [part.plan.template for part in self.parts if part]
        self.launches = sum(len(template.steps) for template in templates)
        self.counts = _counts([stage.steps for stage in stages], self.parts, judge)

    def _compile(self, steps: list[Step], judge: Judge, plans: PlanCache, wanted: set[int]) -> Part:
        trace, slots = make_trace(steps, judge, wanted)
        plan, new_kernels = plans.plan(trace)
        self.new_kernels += new_kernels
        return Part(plan, trace, slots)

    def run(self, storages: Storages, parts: Sequence[Part | Run | None]) -> None:
        """Fills in the slots that it makes. `parts` are its own, or stand in for them."""
        early = [as_bytes(storages[slot], self.graph.sizes[slot]) for slot in self._written_early]
        saved = [(tensor, tensor.clone()) for tensor in early]
        generator = generator_of(self.graph.device)
        drawn_to = generator.get_state() if self._draws else None
        try:
            for part, guards in zip(parts, self.guards, strict=True):
                if part:
                    self._attempt(part, storages, is_past_guards=not guards)
                for guard in guards:
                    if not guard.accepts(_tensor(guard, storages)):
                        raise Miss(guard.complaint)
        except Miss:
            for tensor, copy in saved:
                tensor.copy_(copy)
            if drawn_to is not None:
                generator.set_state(drawn_to)
            raise

    def _attempt(self, part: Part | Run, storages: Storages, is_past_guards: bool) -> None:
        """While all can be undone, an op's error is left for the function itself to raise."""
        try:
            part(storages)
        except Exception as error:
            if is_past_guards and self.graph.updated:
                raise
            raise Miss(f"an op raised {type(error).__name__}") from error

    def events(self) -> list[Flushed]:
        causes = ["a value guard" if own else "a large result ahead" for own in self.guards[:-1]]
        causes.append("the end of the function")
        return [
            Flushed(part.trace, part.plan.template, cause, 0, 0, 0, tuple(part.slots))
            for part, cause in zip(self.parts, causes, strict=True)
            if part
        ]


def _tensor(guard: Guard, storages: Storages) -> Tensor:
    return tensor_on(storages[guard.ref.slot], guard.ref.layout, guard.ref.offset)


def _counts(stages: list[list[Step]], parts: list[Part | None], judge: Judge) -> Counts:
    """Of one replay."""
    kernels = fused = discarded = library = 0
    eager = Counter[tuple[str, str]]()
    for steps, part in zip(stages, parts, strict=True):
        if part is None:
            continue
        template = part.plan.template
        kernels += len(template.launches)
        for position, step in enumerate(steps):
            kind = traits_of(step.func).kind
            if step.is_library:
                library += 1
            elif kind is Kind.UNCOUNTED:
                pass
            elif reason := judge(step).reason or template.eager_reason:
                eager[step.name, reason] += 1
            elif position in template.unused:
                discarded += 1
            else:
                fused += 1
    return Counts(kernels, 0, fused, discarded, library, eager)
