"""Run a trace op by op under `fuse()`. An op that fails here fails only what it writes."""

import math
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from ruda_fusion.engine import dispatcher
from ruda_fusion.engine.memory import address_of, laid_out, layout_of, storage_of, tensor_on
from ruda_fusion.remote import ops
from ruda_fusion.remote.checks import CheckResult
from ruda_fusion.remote.memory import FailedSlot, SlotFailure, SlotMemory
from ruda_fusion.replay.recording.graph import EMPTY, RecordedOp, TensorRef
from ruda_fusion.tensors.traces import TraceRun, dense_like
from ruda_fusion.trace.call import HostScalar
from ruda_fusion.trace.ops import OVERWRITING, Layout


class LazyRun:
    """One run. The slots that begin and end within it have negative numbers in `memory`."""

    def __init__(self, run: TraceRun, memory: SlotMemory) -> None:
        self._run, self._memory = run, memory
        self._slots = dict(zip((*run.form.inputs, *run.form.kept), run.slots, strict=True))
        # A tensor on each slot that is in use. A pending storage can only be reached by a view.
        self._tensors: dict[int, Tensor] = {}
        # Whether each op has run, and has returned tensors just where the trace has them.
        self.was_regular = True
        # The failure of an op that writes nothing, such as an assertion.
        self.stray_failure: SlotFailure | None = None

    def execute(self, checks: Sequence[CheckResult], dead: Collection[int], context: Any) -> None:
        """`checks` has a result for each step. Each `dead` slot is freed after its last use."""
        form, memory = self._run.form, self._memory
        last_uses = {self._slot(own): at for at, row in enumerate(form.steps) for own in row[1:]}
        spare, written = form.slot_count, set[int]()
        with context:
            for at, step in enumerate(form.filled(self._run.integers, self._run.floats)):
                if failure := self._attempt(step, checks[at], spare):
                    self._fail(step, failure)
                written |= step.writes
                used = map(self._slot, form.steps[at][1:])
                ended = (own for own in used if last_uses[own] == at and (own < 0 or own in dead))
                for slot in (-spare, *ended):
                    memory.free([slot])
                    self._tensors.pop(slot, None)
        for slot in map(self._slot, written):
            self._note_late_failure(slot)

    def measure(self, check: CheckResult, slots: Sequence[int]) -> list[Layout]:
        """Run the one op, put its results in these slots, and return their layouts."""
        if type(check) is SlotFailure:
            raise FailedSlot(check)
        (step,) = self._run.form.filled(self._run.integers, self._run.floats)
        layouts = []
        for slot, made in zip(slots, self._call(step), strict=True):
            layouts.append(layout := dense_like(layout_of(made)))
            self._memory.reserve(layout.span)
            self._memory[slot] = storage_of(laid_out(made.clone(), layout))
        return layouts

    def _slot(self, own: int) -> int:
        return self._slots.get(own, -own)

    def _attempt(self, step: RecordedOp, check: CheckResult, spare: int) -> SlotFailure | None:
        if type(check) is SlotFailure:
            return check
        try:
            self._clear_if_overwritten(step)
            for own in ops.with_safe_indices(step, spare):
                self._memory.reserve(sum(ref.layout.span for ref in own.made))
                self._keep(own, self._call(own))
        except FailedSlot as failed:
            return failed.args[0] if step.writes else None
        except Exception as error:
            return SlotFailure.of(error, step.name)
        return None

    def _call(self, step: RecordedOp) -> Sequence[Any]:
        args, kwargs = step.mapped(self._argument)
        returned = step.func(*args, **kwargs)
        return returned if isinstance(returned, tuple | list) else [returned]

    def _argument(self, arg: Any) -> Any:
        if type(arg) is HostScalar:
            return torch.tensor(arg.value, dtype=arg.dtype, device="cpu")
        if type(arg) is not TensorRef:
            return arg
        shape, strides, dtype = arg.layout
        if 0 in shape:
            return torch.empty_strided(shape, strides, dtype=dtype, device=self._memory.device)
        storage = self._memory[slot := self._slot(arg.slot)] if arg.slot != EMPTY else None
        if storage is None or arg.offset < 0 or arg.end > storage.nbytes():
            raise RuntimeError("a tensor reaches beyond its storage")
        if (base := self._tensors.get(slot)) is None:
            with dispatcher.BelowDispatch():  # else all that is pending would run first
                base = self._tensors[slot] = tensor_on(storage, arg.layout, arg.offset)
        if base.dtype is not dtype:
            base = base.as_strided((0,), (1,), 0).view(dtype)
        return base.as_strided(shape, strides, arg.offset)

    def _keep(self, step: RecordedOp, returned: Sequence[Any]) -> None:
        memory = self._memory
        operands = [memory.storages.get(self._slot(ref.slot)) for ref in step.operands]
        for ref, made in zip(step.results, returned if step.results else (), strict=True):
            if ref is None or not ref.layout.span:
                self.was_regular &= isinstance(made, Tensor) is (ref is not None)
                continue
            is_tensor = isinstance(made, Tensor) and made.device == memory.device
            if not is_tensor or made.shape != ref.layout.shape or ref.slot == EMPTY:
                raise RuntimeError("its results have other shapes than the client has found")
            is_shared = any(storage_of(made) is own for own in operands)
            made = made.resolve_conj().resolve_neg().to(ref.layout.dtype, copy=is_shared)
            made = self._tensors[self._slot(ref.slot)] = laid_out(made, ref.layout)
            operands.append(storage := storage_of(made))
            memory[self._slot(ref.slot)] = storage

    def _clear_if_overwritten(self, step: RecordedOp) -> None:
        if step.name in OVERWRITING and step.written and len(step.reads) == len(step.operands):
            target, memory = step.operands[0], self._memory
            slot, layout = self._slot(target.slot), target.layout
            nbytes = math.prod(layout.shape) * layout.dtype.itemsize
            is_whole = target.end == nbytes == memory.nbytes(slot) and not layout.may_overlap_itself
            if is_whole and slot not in memory.storages:
                memory[slot] = memory.zeros(target.end)
                self._tensors.pop(slot, None)

    def _fail(self, step: RecordedOp, failure: SlotFailure) -> None:
        self.was_regular = False
        sizes = {ref.slot: ref.layout.span for ref in step.made}
        for own in step.writes:
            self._memory.fail(self._slot(own), failure, sizes.get(own))
        if not step.written and not step.results:
            self.stray_failure = self.stray_failure or failure

    def _note_late_failure(self, slot: int) -> None:
        """An op that was pending has failed in a flush, and the engine has left it no memory."""
        try:
            if slot in self._memory.storages:
                address_of(self._memory[slot])
        except RuntimeError as error:
            self.was_regular = False
            self._memory.fail(slot, SlotFailure.of(error))
