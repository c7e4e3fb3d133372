"""Records one call of an op on the device, and makes its results."""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ruda_fusion.caching.lru import Lru
from ruda_fusion.engine import dispatcher
from ruda_fusion.engine.calls import arguments, tensors_in
from ruda_fusion.engine.kinds import traits_of
from ruda_fusion.engine.memory import layout_of
from ruda_fusion.replay.recording.graph import EMPTY, RecordedOp, TensorRef
from ruda_fusion.tensors import inference, internals
from ruda_fusion.tensors.recorder import DeviceRecorder
from ruda_fusion.tensors.slots import FIRST_ADDRESS, place_of
from ruda_fusion.tensors.traces import SizedCall, TraceStep, assemble, is_shaped_by_floats, split
from ruda_fusion.tensors.transfers import Transfers, address_of, as_declared
from ruda_fusion.trace.call import HostScalar, scalar_range
from ruda_fusion.trace.ops import Layout

# So many of the latest calls keep what has been inferred for them.
MAX_CALLS = 4096
_is_deterministic = torch.are_deterministic_algorithms_enabled


@dataclass(eq=False)
class InferredCall(SizedCall):
    """A call with what it returns. It serves all calls that differ only in their floats."""

    # As in `inference.Returned`, and the positions of the operands that it writes.
    values: tuple[Layout | int | None, ...]
    written: tuple[int, ...]
    # How many values its schema declares, and whether the one is a list.
    return_count: int
    returns_list: bool


class CallScan:
    """A call's tensors with their places, its floats, and a key for all the rest."""

    def __init__(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self.tensors: list[Tensor] = []
        self.slots: list[int] = []
        self.offsets: list[int] = []
        self.floats: list[float] = []
        # Whether each tensor is on the device, has elements, and reads as it is stored.
        self.is_plain = True
        keys = self._keys(args), *kwargs, self._keys(kwargs.values())
        exact = repr(self.floats) if self.floats and is_shaped_by_floats(func) else None
        self.key = func, keys, exact, torch.get_default_dtype(), _is_deterministic()

    def _keys(self, args: Iterable[Any]) -> tuple[Any, ...]:
        keys: list[Any] = []
        for arg in args:
            if (kind := type(arg)) is int or arg is None:
                keys.append(arg)
            elif isinstance(arg, Tensor):
                self._add(arg)
                keys.append((arg.shape, arg.stride(), arg.dtype))
            elif kind is list or kind is tuple:
                keys.append(self._keys(arg))
            elif kind is float:
                self.floats.append(arg)
                keys.append((float, scalar_range(arg)))
            else:  # unlike `==`, the text tells True from 1
                keys.append(repr(arg))
        return tuple(keys)

    def _add(self, tensor: Tensor) -> None:
        address = address_of(tensor)
        slot, start = place_of(address) if address >= FIRST_ADDRESS else (EMPTY, 0)
        if not slot or tensor.is_conj() or tensor.is_neg():
            self.is_plain = False
        self.tensors.append(tensor)
        self.slots.append(slot)
        self.offsets.append(start // tensor.itemsize)


class DeviceCalls:
    """The kernel of every op that computes."""

    def __init__(self, recorder: DeviceRecorder) -> None:
        self._recorder = recorder
        self.transfers = Transfers(recorder, self.record)
        self.forget()

    def forget(self) -> None:
        """Drop what has been inferred, which another runtime may see otherwise."""
        self._known: Lru[Any, InferredCall] = Lru(MAX_CALLS)

    def record(self, func: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Record a call of an op that the runtime knows, and return what the op returns."""
        with self._recorder.lock, dispatcher.without_torch_function():
            scan = CallScan(func, args, kwargs)
            if scan.is_plain and (call := self._known.get(scan.key)):
                return self._append(call, scan)
            with dispatcher.BelowDispatch():
                returned = self._record_slowly(func, args, kwargs)
            if not dispatcher.schema_of(func).returns:
                written = traits_of(func).written
                changed = [arg for at, arg in arguments(args, kwargs) if at in written]
                torch.autograd.graph.increment_version(tensors_in(changed))
            return returned

    def _append(self, call: InferredCall, scan: CallScan, counts_writes: bool = True) -> Any:
        recorder, slots = self._recorder, scan.slots
        recorder.make_room(call)
        if not recorder.slots.blank.isdisjoint(slots):
            for tensor, slot in zip(scan.tensors, slots, strict=True):
                recorder.fill_blanks([slot], tensor.dtype)
        values: list[Any] = []
        for value in call.values:
            if type(value) is Layout:
                tensor, slot = recorder.slots.new_tensor(value)
                slots.append(EMPTY if 0 in value.shape else slot)
            values.append(tensor if type(value) is Layout else value)
        recorder.append(TraceStep(call, slots, scan.offsets, scan.floats))
        values = values or [scan.tensors[at] for at in call.written]
        if call.return_count == 1:
            return values if call.returns_list else values[0]
        if not call.return_count and counts_writes:
            # Autograd leaves that to the kernel of an op that returns nothing.
            torch.autograd.graph.increment_version(values)
        return tuple(values[: call.return_count]) or None

    def _record_slowly(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Record a call that is new or unusual."""
        transfers, written = self.transfers, traits_of(func).written
        changed = tensors_in([arg for at, arg in arguments(args, kwargs) if at in written])
        if any(own.is_conj() or own.is_neg() for own in changed):
            return transfers.run_on_cpu(func, *args, **kwargs)
        declared = {own.name: own for own in dispatcher.schema_of(func).arguments}
        plain = functools.partial(self._plain, func, args)
        args = [*map(plain, declared.values(), args)]
        kwargs = {name: plain(declared[name], arg) for name, arg in kwargs.items()}
        scan = CallScan(func, args, kwargs)
        if (call := self._known.get(scan.key)) is None:
            step = _described(func, args, kwargs)
            if not self._recorder.runtime.takes(step):
                return transfers.run_on_cpu(func, *args, **kwargs)
            if inference.is_shaped_by_data(func):
                return self._run_for_layouts(step, scan)
            values, resized = inference.infer(step, self._recorder.runtime.is_gpu)
            if resized and not any(own.is_out for own in declared.values()):
                return transfers.run_on_cpu(func, *args, **kwargs)  # `addbmm_` may grow `self`
            if resized:
                for at, layout in resized.items():
                    scan.tensors[at].resize_(layout.shape).as_strided_(*layout[:2])
                return self._record_slowly(func, args, kwargs)
            refs = (TensorRef(EMPTY, own) if type(own) is Layout else None for own in values)
            step = replace(step, results=tuple(refs))
            if not self._recorder.runtime.takes(step):
                return transfers.run_on_cpu(func, *args, **kwargs)
            (form, integers, _), returns = split(step), dispatcher.schema_of(func).returns
            is_list = bool(returns) and isinstance(returns[0].type, torch.ListType)
            call = InferredCall(form, integers, values, step.written, len(returns), is_list)
            self._known[scan.key] = call
        return self._append(call, scan, counts_writes=False)

    def _plain(self, func: Any, args: Any, parameter: Any, arg: Any) -> Any:
        """One of the `args`, with each tensor plain and on the device, or else a `HostScalar`."""
        transfers, name = self.transfers, parameter.name
        if type(arg) is list:
            return [self._plain(func, args, parameter, item) for item in arg]
        arg = as_declared(func, args, parameter, arg)
        if not isinstance(arg, Tensor):
            return arg
        if transfers.is_ours(arg):
            return transfers.resolved(arg) if arg.is_conj() or arg.is_neg() else arg
        is_scalar = arg.is_cpu and not arg.dim() and name not in traits_of(func).written
        if (arg.is_cpu and name == "indices") or (is_scalar and arg.is_complex()):
            # Autograd keeps a Python number as complex128, although it counts only by its kind.
            is_too_wide = is_scalar and arg.dtype in self._recorder.runtime.missing_types
            return transfers.upload(arg.to(torch.complex64) if is_too_wide else arg)
        if is_scalar:
            return HostScalar(arg.item(), arg.dtype)
        raise RuntimeError(
            "Expected all tensors to be on the same device, but found at least two devices, "
            f"{self._recorder.device} and {arg.device}! (in {name} of {func.__name__})"
        )

    def _run_for_layouts(self, step: RecordedOp, scan: CallScan) -> Any:
        """Run an op at once, since the shapes of its results depend on the data."""
        recorder, (form, integers, _) = self._recorder, split(step)
        recorder.fill_blanks(scan.slots)
        recorder.seal()
        only = TraceStep(SizedCall(form, integers), scan.slots, scan.offsets, scan.floats)
        run = assemble(internals.current_settings(), [only], bool)
        new = [recorder.slots.new_storage(0) for _ in dispatcher.schema_of(step.func).returns]
        layouts = recorder.runtime.run_for_layouts(run, [slot for _, slot in new])
        recorder.op_count += 1
        results = [
            internals.tensor_on(recorder.slots.grown(*own, layout.span), layout)
            for own, layout in zip(new, layouts, strict=True)
        ]
        return tuple(results) if len(results) > 1 else results[0]


def _described(func: Any, args: Any, kwargs: dict[str, Any]) -> RecordedOp:
    """The call with layouts in place of its tensors, and as yet without results."""

    def describe(arg: Any) -> Any:
        if isinstance(arg, list | tuple):
            return tuple(map(describe, arg))
        return TensorRef(EMPTY, layout_of(arg)) if isinstance(arg, Tensor) else arg

    named = tuple((name, describe(arg)) for name, arg in kwargs.items())
    return RecordedOp(func, describe(args), named, ())
