"""From a trace to its plan: remembered, filled in from a template, or compiled."""

from collections.abc import Callable, Hashable, Sequence

from ruda_fusion.caching.lru import Lru
from ruda_fusion.caching.shapes import ShapeCache
from ruda_fusion.engine import execute
from ruda_fusion.trace.plan import Compiled, Plan, Template
from ruda_fusion.trace.trace import SlotState, Trace

Compile = Callable[[Trace, Sequence[Sequence[int]]], Compiled]

MAX_PLANS = 8192
MAX_FAMILIES = 2048


class PlanCache:
    def __init__(self, compile_: Compile) -> None:
        self._compile = compile_
        self.forget()

    def forget(self) -> None:
        self._plans: Lru[Hashable, tuple[list[tuple[int, ...]], Plan]] = Lru(MAX_PLANS)
        self._families: Lru[Hashable, ShapeCache[Template]] = Lru(MAX_FAMILIES)

    def plan(self, trace: Trace) -> tuple[Plan, int]:
        """Also how many kernels had to be compiled."""
        key = trace.states, *[(entry.op.id, entry.slots) for entry in trace.entries]
        offsets = [entry.offsets for entry in trace.entries]
        known = self._plans.get(key)
        if known is not None and known[0] == offsets:
            return known[1], 0
        plan, new_kernels = self._fill_in(trace)
        if plan.template.before_run is None:
            self._plans[key] = offsets, plan
        return plan, new_kernels

    def run(
        self,
        plan: Plan | None,
        trace: Trace,
        storages: execute.Storages,
        errors: dict[int, BaseException],
    ) -> str | None:
        """As `execute.run`. A provisional plan still runs the time that its tuner replaces it."""
        if plan and plan.template.before_run:
            self.tune(plan, trace, storages)
        return execute.run(plan, trace, storages, errors)

    def tune(self, plan: Plan, trace: Trace, storages: execute.Storages) -> bool:
        """Whether a provisional plan has now been replaced."""
        if final := plan.template.before_run and plan.template.before_run(plan, trace, storages):
            self._family(trace).replace(plan.template, final.evaluate, final)
        return final is not None

    def _family(self, trace: Trace) -> ShapeCache[Template]:
        ops = tuple((entry.op.shape_free_key, entry.slots) for entry in trace.entries)
        family = self._families.get((trace.states, ops))
        if family is None:
            # An input counts as dying only from some size on. The sizes before that still tell.
            alive = tuple(s | SlotState.ALIVE if s == SlotState.REAL else s for s in trace.states)
            family = self._families[trace.states, ops] = ShapeCache(
                self._families.get((alive, ops))
            )
        return family

    def _fill_in(self, trace: Trace) -> tuple[Plan, int]:
        family = self._family(trace)
        numbers = trace.numbers()
        if found := family.find(numbers):
            return Plan(*found), 0
        pattern = _pattern(trace)
        template, new_kernels = self._compile(trace, family.samples(numbers, pattern))
        return Plan(*family.add(template.evaluate, template, numbers, pattern)), new_kernels


def _pattern(trace: Trace) -> bytes:
    """Which axes broadcast and how the others are ordered. Only like traces share symbols."""
    marks: list[int] = []
    for entry in trace.entries:
        marks += [(size > 0) + (size >= 0) for size in entry.op.sizes]
        for shape, strides, _ in entry.op.layouts:
            steps = sorted({0, 1, *(step for n, step in zip(shape, strides, strict=True) if n > 1)})
            for size, stride in zip(shape, strides, strict=True):
                marks.append(2 + steps.index(stride) if size > 1 else size)
    return bytes(marks)
