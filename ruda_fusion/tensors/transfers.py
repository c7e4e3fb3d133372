"""Copies to and from the device, and the ops that run on the CPU because the runtime lacks them."""

import ctypes
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from ruda_fusion.engine import binary, dispatcher
from ruda_fusion.engine.calls import arguments, tensors_in
from ruda_fusion.engine.kinds import traits_of
from ruda_fusion.engine.memory import layout_of, storage_of
from ruda_fusion.notices import warn_once
from ruda_fusion.replay.recording.graph import HOST
from ruda_fusion.replay.saved.known_ops import SYMBOLS
from ruda_fusion.tensors import internals
from ruda_fusion.tensors.recorder import DeviceRecorder
from ruda_fusion.tensors.slots import place_of
from ruda_fusion.tensors.traces import dense_like
from ruda_fusion.trace.call import HostScalar

aten = torch.ops.aten
# A tensor with gaps is fetched with them, unless they have this many bytes and outweigh it.
MAX_GAP_BYTES = 2**12
_COMMON_TYPES = {own for own in SYMBOLS.values() if isinstance(own, torch.dtype)}
_INTEGERS = {own.itemsize: own for own in (torch.int8, torch.int16, torch.int32, torch.int64)}
_data_ptr = Tensor.data_ptr


def address_of(tensor: Tensor) -> int:
    return dispatcher.without_barrier(_data_ptr)(tensor)


def as_declared(func: Any, args: Any, parameter: Any, arg: Any) -> Any:
    """One of the `args`. C++ may pass a number as a tensor, which only a few ops let Python do."""
    is_number = type(arg) in (bool, int, float, complex) and "Tensor" in str(parameter.type)
    if not is_number or internals.takes_numbers_as_tensors(dispatcher.name_of(func)):
        return arg
    dtype = functools.reduce(torch.promote_types, (own.dtype for own in tensors_in(args)))
    like = torch.empty(1, dtype=dtype, device=HOST)
    return torch.tensor(arg, dtype=torch.result_type(like, arg), device=HOST)


class Transfers:
    """Moves tensors. `record` records a call of an op on the device, and returns its result."""

    def __init__(self, recorder: DeviceRecorder, record: Callable[..., Any]) -> None:
        self._recorder, self._record = recorder, record

    def is_ours(self, value: Any) -> bool:
        return isinstance(value, Tensor) and value.device == self._recorder.device

    def copy(self, target: Tensor, source: Any, non_blocking: bool = False) -> Tensor:
        """The kernel of `copy_`. Any other device is reached by way of the CPU."""
        with self._recorder.lock, dispatcher.BelowDispatch():
            if not isinstance(source, Tensor):
                source = torch.tensor(source, dtype=torch.result_type(target, source), device=HOST)
            if not self.is_ours(target):
                target.copy_(self.download(source))
            elif target.is_conj() or target.is_neg():
                # The cast comes first, since an unsigned source would wrap when negated.
                flipped = source.to(target.dtype)
                flipped = flipped.conj() if target.is_conj() else flipped
                self.copy(_as_stored(target), flipped.neg() if target.is_neg() else flipped)
            elif self.is_ours(source) and {target.dtype, source.dtype} <= _COMMON_TYPES:
                self._record(aten.copy_.default, target, source)
            else:
                self._store(target, source)
        return target

    def item(self, tensor: Tensor) -> Any:
        with self._recorder.lock, dispatcher.BelowDispatch():
            return self.download(tensor).item()

    def download(self, tensor: Tensor) -> Tensor:
        """A copy on the CPU."""
        layout, nbytes = layout_of(tensor), tensor.numel() * tensor.itemsize
        if not nbytes:
            return torch.empty_strided(*layout[:2], dtype=layout.dtype, device=HOST)
        if layout.span > max(MAX_GAP_BYTES, 2 * nbytes) and layout.dtype in _COMMON_TYPES:
            return self.download(self._record(aten.clone.default, tensor))
        flat = torch.empty(layout.span // tensor.itemsize, dtype=layout.dtype, device=HOST)
        self._recorder.read(*place_of(address_of(tensor)), _memory_of(flat))
        copy = flat.as_strided(layout.shape, layout.strides)
        copy = copy.conj_physical() if tensor.is_conj() else copy
        return copy.neg() if tensor.is_neg() else copy

    def upload(self, tensor: Tensor) -> Tensor:
        """A copy on the device."""
        made, slot = self._recorder.slots.new_tensor(dense_like(layout_of(tensor)))
        self._recorder.slots.blank.add(slot)
        self._store(made, tensor)
        return made

    def resolved(self, tensor: Tensor) -> Tensor:
        """The values of a conjugated or negated view, in memory of their own."""
        values = _as_stored(tensor)
        values = self._record(aten._conj_physical.default, values) if tensor.is_conj() else values
        return self._record(aten.neg.default, values) if tensor.is_neg() else values

    def run_on_cpu(self, func: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Fetch an op's operands, run it here, and send back what it has written and made."""
        copies: dict[int, tuple[Tensor, Tensor]] = {}

        def to_host(arg: Any) -> Any:
            if self.is_ours(arg):
                if id(arg) not in copies:
                    copies[id(arg)] = self.download(arg), arg
                return copies[id(arg)][0]
            if type(arg) is HostScalar:
                return torch.tensor(arg.value, dtype=arg.dtype, device=HOST)
            return HOST if isinstance(arg, torch.device) else arg

        def to_device(value: Any) -> Any:
            if not isinstance(value, Tensor):
                return value
            if dispatcher.kind_of(value) is dispatcher.TensorKind.HIDDEN or value.is_quantized:
                raise NotImplementedError(
                    f"{name} makes a sparse, nested or quantized tensor, which {device} lacks"
                )
            own = (original for copy, original in copies.values() if copy is value)
            return self.upload(value) if (original := next(own, None)) is None else original

        (_, name, written, _), device = traits_of(func), self._recorder.device
        with self._recorder.lock, dispatcher.BelowDispatch():
            parameters = dispatcher.schema_of(func).arguments
            declared = map(functools.partial(as_declared, func, args), parameters, args)
            host_args, host_kwargs = pytree.tree_map(to_host, (list(declared), kwargs))
            returned = func(*host_args, **host_kwargs)
            changed = tensors_in([arg for at, arg in arguments(args, kwargs) if at in written])
            for target in filter(self.is_ours, changed):
                copy = copies[id(target)][0]
                self.copy(target if target.shape == copy.shape else target.resize_as_(copy), copy)
            returned = pytree.tree_map(to_device, returned)
            self._recorder.cpu_ops[name] += 1
            if binary.module:  # the engine counts it, although a copy back may have claimed it
                binary.module.disclaim_op()
        if not dispatcher.schema_of(func).returns:
            torch.autograd.graph.increment_version(changed)
        warn_once(f"{name} runs on this machine's CPU, since {device} cannot run this call")
        return returned

    def _store(self, target: Tensor, source: Tensor) -> None:
        """Copy by way of the CPU. A tensor that is all of a blank slot is written directly."""
        source.expand(target.shape)  # it raises if the shapes do not fit
        if not target.numel():
            return
        is_parameter = isinstance(source, nn.Parameter) or isinstance(target, nn.Parameter)
        source = self.download(source) if self.is_ours(source) else source
        layout, slots = layout_of(target), self._recorder.slots
        slot, _ = place_of(address_of(target))
        is_whole = slot in slots.blank and slots.nbytes(slot) == layout.span == target.nbytes
        is_direct = is_whole and source.numel() == target.numel() and not layout.may_overlap_itself
        if not is_direct:
            layout = dense_like(layout_of(source))._replace(dtype=target.dtype)
            staged, slot = slots.new_tensor(layout)
            slots.blank.add(slot)
        is_plain = source.is_cpu and not (source.is_conj() or source.is_neg())
        if not is_plain or layout_of(source) != layout:
            source = torch.empty_strided(*layout[:2], dtype=layout.dtype, device=HOST).copy_(source)
        self._recorder.write(slot, _memory_of(source), is_parameter)
        if not is_direct:
            self._record(aten.copy_.default, _as_common(target), _as_common(staged))


def _memory_of(tensor: Tensor) -> memoryview:
    """The bytes of a dense tensor on the CPU. The caller keeps the tensor alive."""
    return memoryview((ctypes.c_char * tensor.nbytes).from_address(address_of(tensor))).cast("B")


def _as_stored(tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """A view of a tensor's memory that is neither conjugated nor negated."""
    layout = layout_of(tensor)._replace(dtype=dtype or tensor.dtype)
    return internals.tensor_on(storage_of(tensor), layout, int(tensor.storage_offset()))


def _as_common(tensor: Tensor) -> Tensor:
    """The tensor, or its bits as integers if its type is one that a runtime may not know."""
    is_common = tensor.dtype in _COMMON_TYPES
    return tensor if is_common else _as_stored(tensor, _INTEGERS[tensor.itemsize])
