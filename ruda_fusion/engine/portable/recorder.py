"""For each op: record it, or flush what it needs and run it."""

import threading
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from ruda_fusion.caching.lru import Lru
from ruda_fusion.devices.memory import pending_tensor, storage_of
from ruda_fusion.engine import dispatcher, limits
from ruda_fusion.engine.calls import Call, arguments, host_scalars, overlaps, tensors_in
from ruda_fusion.engine.dispatcher import Storing, storing
from ruda_fusion.engine.engine import Exposure, Oracle
from ruda_fusion.engine.kinds import Kind, Traits, traits_of
from ruda_fusion.engine.portable.exposure import Exposed, snapshot
from ruda_fusion.engine.portable.flush import Flusher
from ruda_fusion.engine.portable.pending import Item
from ruda_fusion.engine.portable.threads import Threads
from ruda_fusion.trace.call import ArgumentRoles, OpCall
from ruda_fusion.trace.events import Listener, RanInPyTorch, tell
from ruda_fusion.trace.lines import Line, current_line
from ruda_fusion.trace.trace import Op, Options


class PortableRecorder:
    sees_all_threads = False

    def __init__(self, oracle: Oracle) -> None:
        self.flusher = Flusher(oracle.plans)
        self.exposed = Exposed()
        self.threads = Threads()
        self._roles_of, self._judge = oracle.roles_of, oracle.judge
        self._least_bytes = oracle.least_bytes
        self._known: dict[Any, tuple[Traits, ArgumentRoles | None]] = {}
        self._ops: Lru[OpCall, Op | str] = Lru(limits.MAX_ANSWERS)

    def open(self) -> None:
        self.threads.unlisted = False
        self.threads.forget()

    def close(self) -> None:
        self.exposed.forget_addresses()
        self.flusher.reusable.forget()
        self.flusher.failures.seal()

    def make_mode(self, options: Options | None, listeners: Sequence[Listener]) -> Any:
        return None if options is None else RecordingMode(self, options, listeners)

    def swap_mode(self, mode: Any) -> Any:
        return dispatcher.swap_mode(mode)

    def set_everywhere(self, mode: Any) -> None:
        pass

    def compute(
        self, cause: str, tensors: list[Tensor], for_writing: bool, exposure: Exposure
    ) -> None:
        with dispatcher.without_torch_function():
            storages = [storage_of(t) for t in tensors if storing(t) is not Storing.HIDDEN]
        if len(storages) < len(tensors):
            self.flusher.everything(cause)
        self.flusher.before(cause, storages, storages if for_writing else ())
        if for_writing:
            self.flusher.reusable.forget(storages)
        if exposure:
            for storage in storages:
                self.exposed.add(storage, exposure)

    def everything(self, cause: str) -> None:
        self.flusher.everything(cause)
        self.flusher.reusable.forget()

    def abandon(self) -> None:
        self.flusher.abandon()

    def fail(self, storages: list[UntypedStorage], error: BaseException) -> None:
        for storage in storages:
            self.flusher.failures.add(storage, error)

    def look_around(self, unlisted_thread: bool = False) -> None:
        self.threads.forget()
        self.threads.unlisted |= unlisted_thread

    def before_fork(self) -> None:
        self.flusher.lock.acquire()
        self.everything("fork")

    def after_fork(self, in_child: bool) -> None:
        if in_child:
            self.flusher.lock = threading.RLock()
        else:
            self.flusher.lock.release()

    def handle(self, mode: "RecordingMode", func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if func not in self._known:
            traits = traits_of(func)
            roles = self._roles_of(func) if traits.may_wait else None
            self._known[func] = traits, roles
        traits, roles = self._known[func]
        if traits.kind is Kind.FREE and (not types or types == (Tensor,)):
            return func(*args, **kwargs)

        tensors = tensors_in([*args, *kwargs.values()])
        kinds = {storing(tensor) for tensor in tensors}
        # A mode beneath this one is a tracer, which must see each op run.
        if traits.kind is Kind.OPAQUE or Storing.HIDDEN in kinds or dispatcher.modes_beneath():
            return self._run_opaque(mode, traits, func, args, kwargs)
        if traits.kind is Kind.COMPOSITE:
            return dispatcher.decompose(mode, func, args, kwargs)
        self.flusher.reusable.note_used(map(storage_of, tensors))
        if self.flusher.failures.is_cleared_by(traits.name, tensors):
            # What was recorded before it fails all the same.
            self.flusher.before(traits.name, (), [storage_of(tensors[0])])
            with self.flusher.failures.cleared(storage_of(tensors[0])):
                return self._run(mode, traits, "it clears a failure", func, args, kwargs, tensors)
        reason = "no lowering"
        if Storing.ENCODED in kinds:
            reason = "a negated, conjugated or quantized tensor"
        elif roles is not None:
            numbers = host_scalars(tensors)
            if numbers:
                self.flusher.before(traits.name, list(map(storage_of, numbers)))
            call = Call(func, args, kwargs, roles, mode.options, numbers, self._value_of)
            with self.flusher.lock:
                recorded = self._record(mode, call)
            if not isinstance(recorded, str):
                return recorded
            reason = recorded
        return self._run(mode, traits, reason, func, args, kwargs, tensors)

    def _run(
        self,
        mode: "RecordingMode",
        traits: Traits,
        reason: str,
        func: Any,
        args: Any,
        kwargs: Any,
        tensors: list[Tensor],
    ) -> Any:
        read = list(map(storage_of, tensors))
        changed = [arg for at, arg in arguments(args, kwargs) if at in traits.written]
        written = list(map(storage_of, tensors_in(changed)))
        self.flusher.before(traits.name, read, written)
        with dispatcher.as_in_eager(counting_writes=not func._schema.returns):
            result = self._execute(mode, traits, func, args, kwargs)
        made = [tensor for tensor in tensors_in(result) if storing(tensor) is not Storing.HIDDEN]
        if not written:
            self.flusher.reusable.note_made(s for s in map(storage_of, made) if s not in read)
        idle = made and all(tensor.is_meta or not tensor.numel() for tensor in made)
        if traits.kind is not Kind.UNCOUNTED and not idle:
            outputs = tuple(map(id, (*written, *map(storage_of, made))))
            why = None if traits.kind is Kind.LIBRARY else reason
            inputs = tuple(map(id, read))
            tell(mode.listeners, RanInPyTorch(traits.name, why, inputs, outputs, mode.line()))
        return result

    def _run_opaque(
        self, mode: "RecordingMode", traits: Traits, func: Any, args: Any, kwargs: Any
    ) -> Any:
        self.everything(traits.name)
        plain = (t for t in tensors_in([*args, *kwargs.values()]) if storing(t) is Storing.PLAIN)
        self.flusher.failures.check(map(storage_of, plain))
        is_op = isinstance(func, torch._ops.OpOverload)
        with dispatcher.as_its_caller(func) if is_op else dispatcher.as_in_eager():
            result = self._execute(mode, traits, func, args, kwargs)
        if traits.kind not in (Kind.FREE, Kind.UNCOUNTED) and traits.name != "set_":
            reason = (
                "not an ATen op" if traits.kind is Kind.OPAQUE else "traced, or not a plain tensor"
            )
            why = None if traits.kind is Kind.LIBRARY else reason
            tell(mode.listeners, RanInPyTorch(traits.name, why, (), (), mode.line()))
        return result

    def _execute(self, mode: Any, traits: Traits, func: Any, args: Any, kwargs: Any) -> Any:
        """A dry run differs in this, and in where a flushed tensor's value is."""
        return func(*args, **kwargs)

    def _value_of(self, tensor: Tensor) -> Tensor:
        return tensor

    def _record(self, mode: "RecordingMode", call: Call) -> Any:
        """The pending results, or why the op must run now."""
        least = self._least_worth_recording(call, mode.options)
        if least and limits.broadcast_bytes(call.operands) < least:
            return limits.TOO_SMALL
        op = self._ops.get(call.request)
        if op is None:
            with dispatcher.bare():
                op = self._ops[call.request] = self._judge(call.request, call.scalars)
        if isinstance(op, str):
            return op
        if least and limits.is_too_small(op, least):
            return limits.TOO_SMALL
        flusher, pending = self.flusher, self.flusher.pending
        if op.unpacked is not None and not pending.is_unpacked(
            storage_of(call.operands[op.unpacked])
        ):
            return "nothing to gain"
        hurry = self._other_thread()
        if hurry and mode.options.backend is None:
            return hurry
        storages = list(map(storage_of, call.operands))
        offsets: list[Any] = [tensor.storage_offset() for tensor in call.operands]
        flusher.failures.check(storages)
        if op.written and overlaps(op, map(id, storages), offsets):
            return "the result overlaps an operand"
        if pending.items and flusher.streams.changed():
            flusher.everything("a change of stream")
        if cause := pending.overflow(op):
            flusher.make_room(cause)
        if not flusher.streams.note(op.signature.device):
            return "a CUDA graph is being captured"
        for position, is_valid in op.checks:
            flusher.before(f"{op.name} checks its operand", [storages[position]])
            if not is_valid(self._value_of(call.operands[position])):
                return "an invalid index or divisor"

        targets, most_copied = {id(storages[at]) for at in op.written}, limits.snapshot_bytes(op)
        for position, storage in enumerate(storages):
            layout = op.operands[position]
            if pending.find(storage) is not None:
                continue
            if (
                storage.nbytes() < offsets[position] * layout.dtype.itemsize + layout.span
                and layout.span
            ):
                return "an operand's storage was freed or shrunk"
            if storage not in self.exposed:
                continue
            if layout.span <= most_copied and id(storage) not in targets:
                copy = snapshot(self._value_of(call.operands[position]), layout)
                storages[position], offsets[position] = copy, 0
            elif (
                op.signature.device.type == "cuda" and storage.data_ptr() % limits.KERNEL_ALIGNMENT
            ):
                return "an operand's storage is not aligned"
            else:
                hurry = "memory that others can see"

        results = [pending_tensor(layout, op.signature.device) for layout in op.results]
        fresh = list(map(storage_of, results))
        slots = [pending.slot(storage, real=True) for storage in storages]
        slots += [pending.slot(storage, real=not storage.nbytes()) for storage in fresh]
        pending.note_source(op, slots)
        line = current_line() if limits.notes_its_line(op) else None
        pending.add(Item(op, slots, tuple(offsets), tuple(call.scalars), mode.listeners, line))
        if limits.is_urgent(op):
            hurry = hurry or "a small integer tensor"
        if hurry:
            flusher.before(hurry, [*fresh, *(storages[at] for at in op.written)])
        return _as_declared(op, results or [call.operands[at] for at in op.written])

    def _least_worth_recording(self, call: Call, options: Options) -> int:
        """In bytes. However small, an op on a pending value is recorded, lest it cut a chain."""
        devices = [leaf for leaf in call.request.leaves() if isinstance(leaf, torch.device)]
        if any(device.type != "cpu" for device in (*devices, *(t.device for t in call.operands))):
            return 0
        slots = (self.flusher.pending.find(storage_of(tensor)) for tensor in call.operands)
        return 0 if any(slot and slot.written for slot in slots) else self._least_bytes(options)

    def _other_thread(self) -> str | None:
        name = self.threads.other()
        if name is None:
            return None
        warnings.warn(
            f"ruda_fusion merges no ops while a second thread ({name}) is alive", stacklevel=1
        )
        return "another thread is alive"


def _as_declared(op: Op, tensors: list[Any]) -> Any:
    returns = op.signature.func._schema.returns
    for at in op.undefined:
        tensors.insert(at, None)
    for at, operand, axis in op.integers:
        tensors[at] = op.operands[operand].shape[axis]
    if not returns:
        if op.counts_writes:
            torch.autograd.graph.increment_version(tensors)
        return None
    if isinstance(returns[0].type, torch.ListType):
        return tensors
    return tensors[0] if len(tensors) == 1 else tuple(tensors)


class RecordingMode(dispatcher.Mode):
    """What one thread's contexts ask for. Autograd hands it on to its own threads."""

    def __init__(
        self, recorder: PortableRecorder, options: Options, listeners: Sequence[Listener]
    ) -> None:
        self._recorder, self.options, self.listeners = recorder, options, listeners

    def line(self) -> Line | None:
        return current_line() if self.options.lines else None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with dispatcher.without_torch_function():
            return self._recorder.handle(self, func, types, args, kwargs or {})


dispatcher.hide_from_torch_compile(RecordingMode.__torch_dispatch__)
