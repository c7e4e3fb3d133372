"""The device as replay sees it. A replayed call comes to one trace, with no Python for each op."""

import functools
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
from ruda_fusion.engine.memory import storage_laid_out
from ruda_fusion.replay.recording.graph import EMPTY, HOST, RecordedOp, TensorRef
from ruda_fusion.replay.sizes.binding import Binding, NumberList
from ruda_fusion.tensors import internals
from ruda_fusion.tensors.inference import is_shaped_by_data
from ruda_fusion.tensors.recorder import DeviceRecorder
from ruda_fusion.tensors.slots import place_of
from ruda_fusion.tensors.traces import MAX_STEPS, SizedCall, TraceRun, TraceStep, assemble, split
from ruda_fusion.trace.call import HostScalar


class RuntimeGenerator:
    """The state of the runtime's generator, behind the methods of `torch.Generator`."""

    def __init__(self, recorder: DeviceRecorder) -> None:
        self._recorder = recorder

    def manual_seed(self, seed: int) -> None:
        torch.get_device_module(self._recorder.device).manual_seed(seed)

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
    def missing_types(self) -> tuple[torch.dtype, ...]:
        return self.recorder.runtime.missing_types

    @property
    def generator(self) -> Any:
        return RuntimeGenerator(self.recorder)

    @property
    def spare_bytes(self) -> float:
        return min(super().spare_bytes, 4 * self.recorder.runtime.max_bytes)

    def empty_cache(self) -> None:
        torch.get_device_module(self.place).empty_cache()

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
        """A saved graph may have steps that the runtime lacks. The dispatcher gets those."""
        examples = {step.key: step for step in steps}
        is_taken = {
            key: bool(binary.module) and not self.why_not_replayed([step])
            for key, step in examples.items()
        }
        groups = [[*group] for _, group in itertools.groupby(steps, lambda own: is_taken[own.key])]
        parts, wanted = list[Callable[[Binding, Storages], None]](), {*wanted}
        for group in reversed(groups):
            if is_taken[group[0].key]:
                parts.insert(0, PreparedTrace(self.recorder, group, wanted).record)
            else:
                parts.insert(0, functools.partial(self._dispatch, group))
            wanted.update(*(step.reads for step in group))

        def record(binding: Binding, storages: Storages) -> None:
            for part in parts:
                part(binding, storages)

        return record

    def _dispatch(self, steps: Sequence[RecordedOp], binding: Binding, storages: Storages) -> None:
        def argument(arg: Any) -> Any:
            if type(arg) is HostScalar:
                return torch.tensor(arg.value, dtype=arg.dtype, device=HOST)
            if type(arg) is TensorRef:
                return internals.tensor_on(storages[arg.slot], arg.layout, arg.offset)
            return arg

        for step in (own.with_numbers(binding.value_of) for own in steps):
            args, kwargs = step.mapped(argument)
            returned = step.func(*args, **kwargs)
            made = returned if isinstance(returned, tuple | list) else [returned]
            for ref, tensor in zip(step.results, made, strict=False):
                if ref and ref.slot != EMPTY:
                    storages[ref.slot] = storage_laid_out(tensor, ref.layout)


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
        self._lines = [step.line for step in steps] if any(step.line for step in steps) else []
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
            recorder.seal("a replayed call")
            for own, nbytes in zip(self._kept, self._kept_bytes.at(binding), strict=True):
                storages[own], slot = recorder.slots.new_storage(nbytes)
                slots.append(slot)
            run = TraceRun(self._form, integers, self._floats.at(binding), slots)
            told = recorder.audience(), "the end of a replayed call", self._lines
            uninterrupted(lambda: recorder.run(run, (), *told))
            recorder.runtime.submit()
