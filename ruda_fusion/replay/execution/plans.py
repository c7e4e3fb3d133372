"""One segment of a recorded graph, compiled. Its kernels serve a range of the graph's symbols."""

from collections.abc import Collection, Iterable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from ruda_fusion import compiler
from ruda_fusion.devices import device_for
from ruda_fusion.engine import binary, dispatcher, executor, reference
from ruda_fusion.engine.executor import PlanRunner, Storages, picker, shallow_copy
from ruda_fusion.engine.kinds import OpKind, traits_of
from ruda_fusion.replay.execution.segments import may_wait
from ruda_fusion.replay.execution.traces import OpTable, make_trace, symbolic_numbers
from ruda_fusion.replay.recording.graph import RecordedOp
from ruda_fusion.replay.sizes.binding import (
    Binding,
    NumberList,
    Symbolic,
    position_of,
    quick,
    symbols_in,
)
from ruda_fusion.replay.sizes.symbols import LEAST
from ruda_fusion.symbolic import Guards, Int, at_most, replace_symbols
from ruda_fusion.symbolic.fitting import Pattern
from ruda_fusion.symbolic.tape import Tape
from ruda_fusion.trace.call import scalar_range
from ruda_fusion.trace.plan import KernelStep, Plan, Step, Template
from ruda_fusion.trace.trace import SlotState, Trace

# Kernels are tuned for the sizes that they were compiled at. They serve sizes up to this many times
# larger, and all sizes up to `SMALL` count as that.
MAX_GROWTH, SMALL = 8, 128


class TracedSegment(NamedTuple):
    """A segment as the compiler takes it. `slots` has the graph's slot for each of the trace's."""

    steps: Sequence[RecordedOp]
    trace: Trace
    slots: list[int]
    # The trace's, in terms of the graph's symbols.
    numbers: list[Any]
    scalars: list[Any]
    pattern: Pattern


def traced(
    steps: Sequence[RecordedOp], ops: OpTable, wanted: Collection[int], binding: Binding
) -> TracedSegment:
    """The slots in `wanted` are read afterwards."""
    numbers, scalars = symbolic_numbers(steps, ops)
    pattern = _pattern_for(numbers, binding)
    return TracedSegment(steps, *make_trace(steps, ops, wanted), numbers, scalars, pattern)


class CompiledSegment:
    """A segment's plan, at the sizes of one binding."""

    def __init__(
        self, segment: TracedSegment, template: Template, ops: OpTable, binding: Binding
    ) -> None:
        steps, trace, slots, numbers, scalars, pattern = segment
        self.trace, self.slots = trace, slots
        if not executor.can_load(template, trace.signature.device):
            template = compiler.eager_template(trace, executor.REFUSED, pattern)
        self._evaluate, self._binding = quick(template.evaluate.program), binding
        self._numbers, self._scalars = NumberList([0, *numbers]), NumberList(scalars)
        self._steps, self.scalars = steps, self._scalars.at(binding)
        self._changing_scalars = {at for at, own in enumerate(scalars) if isinstance(own, Symbolic)}
        self._ops, self._distinct = ops, {scalars[at]: at for at in self._changing_scalars}.values()
        # For each list of ranges that the changing scalars have been in: whether its kernels serve.
        self._served = {self._ranges_of(self.scalars): True}
        self.plan = Plan(template, self._evaluate(binding.sizes) or ())
        # The few ops that a GPU's graph runs on the CPU have segments of their own.
        self.has_graphs = device_for(trace.signature.device).has_graphs
        # Only a saved graph runs where there is no engine.
        self.runner = PlanRunner(self.plan, trace) if binary.module else None
        self._pick = picker(slots)
        made = SlotState.DEMANDED
        self._results = [(at, slots[at]) for at, state in enumerate(trace.states) if state & made]

    def at(self, binding: Binding) -> "CompiledSegment | None":
        """The same kernels at other sizes, or None if they do not serve those."""
        if self.runner is None or (numbers := self._evaluate(binding.sizes)) is None:
            return None
        scalars = self._scalars.at(binding)
        if (ranges := self._ranges_of(scalars)) not in self._served:
            self._served[ranges] = self._infers_alike(binding)
        if not self._served[ranges]:
            return None
        other = shallow_copy(self)
        other.plan, other._binding = Plan(self.plan.template, numbers), binding
        other.scalars = scalars
        other.runner = self.runner.with_numbers(other.plan, scalars)
        return other

    def trace_numbers(self, binding: Binding) -> Sequence[int]:
        """What `trace.numbers()` would be at these sizes."""
        return self._numbers.at(binding)[1:]

    def eager_reasons(self) -> dict[int, str]:
        """Why each op that was expected to fuse runs in PyTorch, by its position in the trace."""
        unfused = self.plan.template.eager_reason
        return {
            at: reason
            for at, step in enumerate(self._steps)
            if not step.is_library and traits_of(step.func).kind is not OpKind.UNCOUNTED
            if (reason := self._ops.infer(step).eager_reason or unfused)
        }

    def _ranges_of(self, scalars: Sequence[Any]) -> tuple[int, ...]:
        return tuple([scalar_range(scalars[at]) for at in self._distinct])

    def _infers_alike(self, binding: Binding) -> bool:
        """A rule may refuse a scalar in another range, or single it out, as `pow` does with 2."""

        def essence(ops: OpTable, step: RecordedOp) -> tuple[Any, ...]:
            op = ops.infer(step).op
            return op.shape_free_key, op.opaque, ops.may_refuse_a_scalar(step)

        steps, other = (step for step in self._steps if step.symbolic), self._ops.at(binding)
        with dispatcher.BelowDispatch():
            return all(
                essence(self._ops, step) == essence(other, step)
                for step in steps
                if self._ops.infer(step).scalars
            )

    def is_constant(self, positions: Iterable[int]) -> bool:
        """Whether these numbers of the plan's are the same at every binding."""
        return all(type(self._taped_numbers[at]) is int for at in positions)

    def repeats(self, step: Step) -> bool:
        """Whether a step launches the same work at every binding, and never waits for that."""
        if isinstance(step, KernelStep):
            has_changing = not self._changing_scalars.isdisjoint(at for at, _ in step.scalars)
            return not has_changing and self.is_constant([*step.numbers, step.grid])
        source, views = self._steps[step.source_op], (*step.operands, *step.results)
        is_plain = source.is_library and not (source.is_random or may_wait(source))
        places = (at for view in views for at in (*view.shape, *view.strides, view.offset))
        return is_plain and not source.symbolic and self.is_constant(places)

    @cached_property
    def _taped_numbers(self) -> Sequence[Any]:
        taped: Any = Tape(self._binding.sizes).inputs
        return self.plan.template.evaluate(taped) or ()

    def __call__(self, storages: Storages) -> None:
        own = self.gather(storages)
        if self.runner is None:
            reference.run_trace(self.trace, own)
        elif not self.runner.run(own):
            unfused = compiler.eager_template(self.trace, "too little memory for the fused plan")
            plan = Plan(unfused, tuple(self._numbers.at(self._binding)))
            PlanRunner(plan, self.trace).with_numbers(plan, self.scalars).run(own)
        self.scatter(own, storages)

    def gather(self, storages: Storages) -> Storages:
        """The graph's storages, by the trace's slots."""
        return list(self._pick(storages))

    def scatter(self, own: Storages, storages: Storages) -> None:
        """Hand the results that are needed later back to the graph's slots."""
        for at, slot in self._results:
            storages[slot] = own[at]


def _pattern_for(numbers: Sequence[Any], binding: Binding) -> Pattern:
    """The numbers on symbols of their own, since a compilation's guards are about this binding."""
    guards = Guards(is_general=True)
    inputs = [guards.symbol(at, size, LEAST) for at, size in enumerate(binding.sizes)]
    renamed: dict[Int, Int] = {
        size: replace_symbols(size, lambda symbol: inputs[position_of(symbol)])
        for size in dict.fromkeys(numbers)
    }
    for symbol in symbols_in(renamed.values()):
        at_most(symbol.expr, MAX_GROWTH * max(symbol.hint, SMALL))
    return Pattern(guards, [renamed[size] for size in numbers], inputs)
