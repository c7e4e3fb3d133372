"""A flush in a dry run: its plan is compiled, and tuned if asked, and never launched."""

from collections import defaultdict
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

from ruda_fusion.devices import memory
from ruda_fusion.engine import execute, limits
from ruda_fusion.engine.plans import PlanCache
from ruda_fusion.modes.autotune.tuner import HOT_RUNS
from ruda_fusion.modes.dry.contents import Contents
from ruda_fusion.modes.dry.values import Step, Value
from ruda_fusion.trace.plan import Plan
from ruda_fusion.trace.trace import Entry, SlotState, Trace


class DryPlans:
    def __init__(
        self, real: PlanCache, contents: Contents, aside: Callable[[], AbstractContextManager[Any]]
    ) -> None:
        self._real, self._contents, self._aside = real, contents, aside

    def plan(self, trace: Trace) -> tuple[Plan, int]:
        with self._aside():
            return self._real.plan(trace)

    def run(
        self, plan: Plan | None, trace: Trace, storages: list[Any], errors: dict[int, BaseException]
    ) -> str | None:
        with self._aside():
            real = (slot for slot, state in enumerate(trace.states) if state & SlotState.REAL)
            values = {slot: self._contents.read(storages[slot]) for slot in real}
            if plan is not None and plan.template.before_run:
                self._tune(plan, trace, values)
            self._skip(trace, storages, values)
        if plan is None:
            return "an operand was never computed"
        # There is no memory to hand over.
        for giver, taker in plan.template.donations:
            storages[giver], storages[taker] = storages[taker], None
        return plan.template.eager_reason

    def _tune(self, plan: Plan, trace: Trace, values: dict[int, Value]) -> None:
        """On real values, since a kernel trusts its indices."""
        inputs = [values[s].computed() if s in values else None for s in range(len(trace.states))]
        any(self._real.tune(plan, trace, inputs) for _ in range(HOT_RUNS))

    def _skip(self, trace: Trace, storages: list[Any], values: dict[int, Value]) -> None:
        contents, device, written = self._contents, trace.signature.device, set()
        for entry in trace.entries:
            operands = entry.slots[: len(entry.op.operands)]
            step = Step(partial(_call, entry), {slot: values[slot] for slot in operands})
            for at in (at for at in entry.op.outputs if entry.op.layouts[at].span):
                slot = entry.slots[at]
                values[slot] = Value(step, slot)
                written.add(slot)
                if storages[slot] is None and trace.states[slot]:
                    dropped = memory.pending_tensor(entry.op.layouts[at], device)
                    storages[slot] = memory.storage_of(dropped)
        for slot in written:
            if storages[slot] is not None:
                if not trace.states[slot] & SlotState.REAL:
                    contents.made.add(storages[slot])
                contents.write(storages[slot], values[slot])
        for op, slots, _, _ in trace.entries:
            for at in op.outputs if limits.is_urgent(op) else ():
                if storages[slots[at]] is not None:
                    contents.fill(storages[slots[at]])


def _call(entry: Entry, inputs: dict[int, Any]) -> dict[int, Any]:
    storages: Any = defaultdict(lambda: None, inputs)
    for slot in {entry.slots[at] for at in entry.op.written}:
        storages[slot] = memory.copy_of(inputs[slot])
    execute.call(entry, storages)
    return {entry.slots[at]: storages[entry.slots[at]] for at in entry.op.outputs}
