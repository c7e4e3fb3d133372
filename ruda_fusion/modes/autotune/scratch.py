"""Time a plan's kernels, and its ops in PyTorch, without touching the program's memory."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

from torch import UntypedStorage

from ruda_fusion.devices import device_for
from ruda_fusion.engine.executor import PlanRunner
from ruda_fusion.engine.memory import copy_of, flat_tensor
from ruda_fusion.planning.eager import eager_template
from ruda_fusion.trace.plan import LibraryStep, Plan
from ruda_fusion.trace.trace import Trace

# A timing is the best of this many rounds, each of this many calls.
ROUNDS, CALLS = 3, 4


class Scratch:
    """A plan's buffers: new ones for what it allocates, and copies of the inputs that it writes.

    Plans that differ from it only in their kernels' schedules can run on them too.
    """

    def __init__(self, plan: Plan, trace: Trace, storages: Sequence[UntypedStorage | None]) -> None:
        self._trace, self._device = trace, device_for(trace.signature.device)
        self._inputs: dict[int, Any] = {slot: storages[slot] for slot in trace.inputs()}
        written = {buffer for step in plan.template.steps for buffer in step.written}
        self._buffers = self._inputs | _copies(self._inputs, written)
        for buffer, size in plan.template.allocations:
            self._buffers[buffer] = self._device.allocate(plan.numbers[size])

    def run(self, plan: Plan, position: int) -> None:
        """Run one step for real, so that the steps after it find their inputs."""
        step, execution = plan.template.steps[position], self._execution(plan, position)
        execution.run_step(0)
        if isinstance(step, LibraryStep):
            self._buffers |= {view.buffer: execution.storage(view.buffer) for view in step.results}
        for buffer in step.frees:
            self._buffers.pop(buffer, None)

    def seconds(self, plan: Plan, position: int) -> float:
        """The time of one kernel. Its inputs are left as they were."""
        step, execution = plan.template.steps[position], self._execution(plan, position)
        updated = set(step.read) & set(step.written)
        return _timed(lambda: execution.run_step(0), self._buffers, updated, self._device.seconds)

    def seconds_unfused(self) -> float:
        """The time of the ops in PyTorch, on the device or on the host, whichever is longer."""
        trace = self._trace
        runner = PlanRunner(Plan.of(eager_template(trace, "it is being timed"), trace), trace)
        written = {entry.slots[at] for entry in trace.entries for at in entry.op.written}
        own = self._inputs | _copies(self._inputs, written)

        def run() -> None:
            runner.run([own.get(slot) for slot in range(len(trace.states))])

        clocks = (self._device.seconds, self._device.host_seconds)
        return max(_timed(run, own, written, clock) for clock in clocks)

    def _execution(self, plan: Plan, position: int) -> Any:
        """An execution whose only step is this one, so that no other kernel has to be loaded."""
        alone = replace(plan.template, steps=plan.template.steps[position : position + 1])
        runner = PlanRunner(Plan(alone, plan.numbers), self._trace)
        return runner.start([self._buffers.get(at) for at in range(alone.buffer_count)])


def _timed(
    call: Callable[[], None], buffers: dict[int, Any], updated: set[int], clock: Any
) -> float:
    """Each call starts from the same values, since an index that grew would leave its tensor."""
    saved = _copies(buffers, updated)

    def restore() -> None:
        for buffer, before in saved.items():
            flat_tensor(buffers[buffer]).copy_(flat_tensor(before))

    def both() -> None:
        call()
        restore()

    seconds: float = clock(both, CALLS, ROUNDS)
    return seconds - (clock(restore, CALLS, ROUNDS) if saved else 0)


def _copies(buffers: dict[int, Any], wanted: Iterable[int]) -> dict[int, UntypedStorage]:
    return {at: copy_of(buffers[at]) for at in wanted if at in buffers}
