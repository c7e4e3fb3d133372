"""Collects the device's ops into traces, and hands those to the runtime.

Where a trace ends depends only on the ops, never on timing, so a loop makes the same traces again.
"""

import functools
import os
import threading
from collections import Counter
from collections.abc import Iterable, Sequence

import torch

from ruda_fusion.engine.interrupts import uninterrupted
from ruda_fusion.replay.recording.graph import EMPTY, RecordedOp, TensorRef
from ruda_fusion.tensors import internals
from ruda_fusion.tensors.audience import NOBODY, Audience
from ruda_fusion.tensors.runtime import Runtime
from ruda_fusion.tensors.slots import DeviceSlots
from ruda_fusion.tensors.traces import SizedCall, TraceRun, TraceStep, assemble, split
from ruda_fusion.trace.lines import Line
from ruda_fusion.trace.ops import Layout
from ruda_fusion.trace.origins import current_origin

# So that the runtime works while the program records, a trace ends once it has this many ops and
# its first call comes round again. A loop is then cut at the same place each time.
WINDOW = 512
# It ends in any case at this many ops, or at this many operands and results.
MAX_WINDOW, MAX_TENSORS = 1024, 2**16
# Pending ops keep what they read alive. So they run once this much has been written meanwhile, or
# once this many storages have died.
MAX_WRITTEN_BYTES, MAX_DEAD = 2**28, 2**16


class DeviceRecorder:
    """The pending ops, and the way to the runtime. Whoever uses either holds `lock`."""

    def __init__(self, device: torch.device, runtime: Runtime) -> None:
        self.device, self.runtime, self.process = device, runtime, os.getpid()
        self.slots = DeviceSlots(device, runtime.max_bytes)
        self.lock = threading.RLock()
        # How many ops have gone to the runtime, and how often each op has run on the CPU instead.
        self.op_count, self.cpu_ops = 0, Counter[str]()
        self._steps: list[TraceStep] = []
        self._settings, self._audience = internals.current_settings(), NOBODY
        # Where each step was recorded, if the audience asks.
        self._lines: list[Line | None] = []
        self._tensor_count = self._written_bytes = 0

    def make_room(self, call: SizedCall) -> None:
        """End the trace if this call should begin the next. Its results do not exist yet."""
        settings, audience, steps = internals.current_settings(), self.audience(), self._steps
        is_full = len(steps) >= MAX_WINDOW or self._tensor_count >= MAX_TENSORS
        comes_round = len(steps) >= WINDOW and call is steps[0].call
        if steps and (is_full or comes_round or settings != self._settings):
            self.flush("a full window of pending ops")
        elif steps and audience != self._audience:
            self.flush("a change of context")
        if not self._steps:
            for journal in audience.journals:
                journal.run_pending = self._run_pending
        self._settings, self._audience = settings, audience

    def audience(self) -> Audience:
        return Audience.of_running_op() if self.runtime.reports_plans else NOBODY

    def append(self, step: TraceStep) -> None:
        self._steps.append(step)
        if self._audience.notes_lines:
            self._lines.append(current_origin())
        self._tensor_count += len(step.slots)

    def fill_blanks(self, slots: Iterable[int], dtype: torch.dtype = torch.uint8) -> None:
        """Record zeros for those of the slots that nothing has written.

        The compiler drops zeros that are overwritten, if they have the type of what replaces them.
        """
        for slot in sorted(self.slots.blank.intersection(slots)):
            self.slots.blank.remove(slot)
            if nbytes := self.slots.nbytes(slot):
                call = _zeros(nbytes, torch.uint8 if nbytes % dtype.itemsize else dtype)
                self.append(TraceStep(call, (slot,), (), ()))

    def seal(self, cause: str = "a wait for the device, or a copy") -> bool:
        """Queue the pending ops with the runtime, and the frees. Returns whether there were ops."""
        has_ops = bool(self._steps)
        if has_ops or self.slots.dead_count:
            uninterrupted(lambda: self._seal(cause))
        return has_ops

    def flush(self, cause: str) -> None:
        self.seal(cause)
        self.runtime.submit()

    def run(
        self,
        run: TraceRun,
        dead: Sequence[int],
        audience: Audience,
        cause: str,
        lines: Sequence[Line | None],
    ) -> None:
        """Hand a trace to the runtime, and tell the audience what it became."""
        self.op_count += len(run.form.steps)
        if (ran := self.runtime.run(run, dead)) and audience.journals:
            audience.tell(ran, self.device, cause, lines)

    def note_allocation(self) -> None:
        if self.slots.dead_count >= MAX_DEAD:
            self.flush("many dead tensors")

    def write(self, slot: int, data: memoryview, is_parameter: bool) -> None:
        """Fill a blank slot. No pending op has used it, so they may stay pending."""
        self._written_bytes += len(data)
        if not self._steps or self._written_bytes > MAX_WRITTEN_BYTES:
            self.seal()
            self._written_bytes = 0
        self.slots.blank.remove(slot)
        self.runtime.grow(slot, self.slots.nbytes(slot))
        self.runtime.write(slot, data, is_parameter)

    def read(self, slot: int, start: int, into: memoryview) -> None:
        self.fill_blanks([slot])
        self.seal("a read")
        self.runtime.read(slot, start, into)

    def _run_pending(self) -> None:
        if os.getpid() != self.process:
            return
        with self.lock:
            if self._audience.journals:
                self.flush("a look at the stats")

    def _seal(self, cause: str) -> None:
        steps, lines, audience = self._steps, self._lines, self._audience
        self._steps, self._lines, self._audience = [], [], NOBODY
        self._tensor_count = self._written_bytes = 0
        dead = self.slots.take_dead()
        if not steps:
            return self.runtime.free(sorted(dead))
        run = assemble(self._settings, steps, lambda slot: slot not in dead)
        # The runtime never hears of the slots that begin and end within the trace.
        dead.difference_update(*(step.slots[len(step.offsets) :] for step in steps))
        self.run(run, sorted(dead), audience, cause, lines)


@functools.lru_cache(maxsize=1024)
def _zeros(nbytes: int, dtype: torch.dtype) -> SizedCall:
    shape = (nbytes // dtype.itemsize,)
    # A runtime takes any device for its own.
    options = ("dtype", dtype), ("device", torch.device("meta"))
    result = TensorRef(EMPTY, Layout(shape, (1,), dtype))
    form, integers, _ = split(
        RecordedOp(torch.ops.aten.zeros.default, (shape,), options, (result,))
    )
    return SizedCall(form, integers)
