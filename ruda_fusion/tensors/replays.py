"""The device as replay sees it. A replayed call comes to one trace, with no Python for each op."""

import itertools
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from ruda_fusion.devices.base import Device, Work
from ruda_fusion.engine import binary
from ruda_fusion.engine.executor import Storages
from ruda_fusion.engine.interrupts import uninterrupted
from ruda_fusion.replay.recording.graph import RecordedOp
from ruda_fusion.replay.sizes.binding import Binding, NumberList
from ruda_fusion.tensors import internals
from ruda_fusion.tensors.inference import is_shaped_by_data
from ruda_fusion.tensors.recorder import DeviceRecorder
from ruda_fusion.tensors.slots import place_of
from ruda_fusion.tensors.traces import MAX_STEPS, SizedCall, TraceRun, TraceStep, assemble, split


class RuntimeGenerator:
    """The state of the runtime's generator, behind the methods of `torch.Generator`."""

    def __init__(self, recorder: DeviceRecorder) -> None:
        self._recorder = recorder

    def get_state(self) -> Tensor:
        with self._recorder.lock:
            self._recorder.seal()
            state = self._recorder.runtime.generator_state()
        return torch.frombuffer(bytearray(state), dtype=torch.uint8)

    def set_state(self, state: Tensor) -> None:
        if not isinstance(state, Tensor) or state.dtype is not torch.uint8:
            raise TypeError("RNG state must be a torch.ByteTensor")
        data = bytes(state.tolist())
        with self._recorder.lock:
            self._recorder.seal()
            self._recorder.runtime.set_generator_state(data)
            self._recorder.runtime.submit()


class LazyDevice(Device):
    """The process's own device."""

    is_lazy = True
    recorder: ClassVar[DeviceRecorder]

    @property
    def name(self) -> str:
        return self.recorder.runtime.name

    @property
    def timing_key(self) -> tuple[object, ...]:
        return *super().timing_key, self.name

    @property
    def generator(self) -> Any:
        return RuntimeGenerator(self.recorder)

    @property
    def spare_bytes(self) -> float:
        return min(super().spare_bytes, 4 * self.recorder.runtime.max_bytes)

    def synchronize(self) -> None:
        torch.get_device_module(self.place).synchronize()

    def _wall_seconds(self, work: Work, calls: int) -> tuple[float, float]:
        """Each call is a trace of its own, or the compiler would drop all but the last."""

        def sealed() -> None:
            with self.recorder.lock:
                _held = work()
                self.recorder.seal()

        return super()._wall_seconds(sealed, calls)

    def why_not_replayed(self, steps: Sequence[RecordedOp]) -> str | None:
        runtime = self.recorder.runtime
        if len(steps) > MAX_STEPS:
            return f"it runs more than {MAX_STEPS:,} ops"
        for step in steps:
            if not runtime.knows(step.func) or is_shaped_by_data(step.func):
                return f"{self.place} does not have {step.name} as one op"
            if not runtime.takes(step):
                return f"its call of {step.name} runs on the CPU"
        return None

    def prepare(
        self, steps: Sequence[RecordedOp], wanted: Collection[int]
    ) -> Callable[[Binding, Storages], None]:
        return PreparedTrace(self.recorder, steps, wanted).record


class PreparedTrace:
    """Some steps of a recorded graph as a trace. A replay only computes its numbers."""

    def __init__(
        self, recorder: DeviceRecorder, steps: Sequence[RecordedOp], wanted: Collection[int]
    ) -> None:
        calls: dict[Any, SizedCall] = {}
        rows = []
        for step in steps:
            form, integers, floats = split(replace(step, line=None))
            call = calls.setdefault((form, *integers), SizedCall(form, integers))
            slots = [ref.slot for ref in (*step.operands, *step.made)]
            rows.append(TraceStep(call, slots, [ref.offset for ref in step.operands], floats))
        # A replay is guarded on these settings.
        run = assemble(internals.current_settings(), rows, wanted.__contains__)
        self._recorder, self._form = recorder, run.form
        self._integers, self._floats = NumberList(run.integers), NumberList(run.floats)
        self._inputs, self._kept = (
            run.slots[: len(run.form.inputs)],
            run.slots[len(run.form.inputs) :],
        )
        spans = {ref.slot: ref.layout.span for step in steps for ref in step.made}
        self._kept_bytes = NumberList([spans[slot] for slot in self._kept])
        # For each slot: the positions of its operands' offsets among the integers, and their types.
        self._offsets: dict[int, list[tuple[int, torch.dtype]]] = {}
        operands = itertools.chain.from_iterable(step.operands for step in steps)
        for at, ref in enumerate(operands, run.form.call_starts[-1]):
            self._offsets.setdefault(ref.slot, []).append((at, ref.layout.dtype))

    def record(self, binding: Binding, storages: Storages) -> None:
        recorder, integers = self._recorder, list(self._integers.at(binding))
        addresses: Any = np.frombuffer(binary.module.addresses(storages, self._inputs), np.int64)
        found: Any = place_of(addresses)
        slots, starts = (own.tolist() for own in found)
        # A graph's slot may be a window on a part of the device's.
        for own, start in itertools.compress(zip(self._inputs, starts, strict=True), starts):
            for at, dtype in self._offsets[own]:
                integers[at] += start // dtype.itemsize
        with recorder.lock:
            recorder.fill_blanks(slots)
            recorder.seal()
            for own, nbytes in zip(self._kept, self._kept_bytes.at(binding), strict=True):
                storages[own], slot = recorder.slots.new_storage(nbytes)
                slots.append(slot)
            recorder.op_count += len(self._form.steps)
            run = TraceRun(self._form, integers, self._floats.at(binding), slots)
            uninterrupted(lambda: recorder.runtime.run(run, ()))
            recorder.runtime.submit()
