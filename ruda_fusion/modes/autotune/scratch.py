"""Timing a plan's launches, and its ops in PyTorch, without touching the program's memory."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torch import UntypedStorage

from ruda_fusion.devices.memory import copy_of, flat_tensor
from ruda_fusion.engine import execute
from ruda_fusion.modes.autotune.clock import device_seconds, host_seconds
from ruda_fusion.trace.plan import KernelStep, Plan
from ruda_fusion.trace.trace import SlotState, Trace

CALLS, ROUNDS = 4, 3


class Scratch:
    """A plan's buffers: new ones for what it allocates, and copies of the inputs that it writes."""

    def __init__(self, plan: Plan, trace: Trace, storages: Sequence[UntypedStorage | None]) -> None:
        self._plan, self._trace, self._device = plan, trace, trace.signature.device
        real = (slot for slot, state in enumerate(trace.states) if state & SlotState.REAL)
        self._inputs: dict[int, Any] = {slot: storages[slot] for slot in real}
        written = {buffer for step in plan.template.steps for buffer in step.written}
        self._buffers = self._inputs | _copies(self._inputs, written)
        for buffer, size in plan.template.allocations:
            self._buffers[buffer] = UntypedStorage(plan.numbers[size], device=self._device)

    def run(self, step: KernelStep, numbers: Sequence[int]) -> None:
        execute.launch(step, numbers, self._trace.scalars(), self._buffers, self._device)

    def run_calls(self, after: int) -> None:
        """Those that follow so many launches."""
        for call in self._plan.template.calls:
            if call.after == after:
                execute.invoke(call, self._plan.numbers, self._buffers)

    def seconds(self, step: KernelStep, numbers: Sequence[int]) -> float:
        """Of one launch. Its inputs are left as they were."""
        updated = set(step.read) & set(step.written)
        return self._timed(lambda: self.run(step, numbers), self._buffers, updated, device_seconds)

    def seconds_unfused(self) -> float:
        """Of the ops in PyTorch, on the device or on the host, whichever takes longer."""
        trace = self._trace
        written = {entry.slots[at] for entry in trace.entries for at in entry.op.written}
        own = self._inputs | _copies(self._inputs, written)

        def replay() -> None:
            errors: dict[int, BaseException] = {}
            execute.replay(trace, [own.get(slot) for slot in range(len(trace.states))], errors)
            for error in errors.values():
                raise error

        clocks = (device_seconds, host_seconds)
        return max(self._timed(replay, own, written, clock) for clock in clocks)

    def _timed(
        self, call: Callable[[], None], buffers: dict[int, Any], updated: set[int], clock: Any
    ) -> float:
        """Each call starts from the same values: an index that grew would leave its tensor."""
        saved = _copies(buffers, updated)

        def restore() -> None:
            for buffer, before in saved.items():
                flat_tensor(buffers[buffer]).copy_(flat_tensor(before))

        def both() -> None:
            call()
            restore()

        seconds: float = clock(both, self._device, CALLS, ROUNDS)
        return seconds - (clock(restore, self._device, CALLS, ROUNDS) if saved else 0)


def _copies(buffers: dict[int, Any], wanted: Iterable[int]) -> dict[int, UntypedStorage]:
    return {at: copy_of(buffers[at]) for at in wanted if at in buffers}
