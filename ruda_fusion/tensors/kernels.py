"""The device's kernel for each op, and their registration with PyTorch's dispatcher."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from ruda_fusion.engine import dispatcher
from ruda_fusion.engine.memory import address_of, layout_of, storage_of
from ruda_fusion.replay.saved.known_ops import lookup
from ruda_fusion.tensors import autocast, internals
from ruda_fusion.tensors.calls import DeviceCalls
from ruda_fusion.tensors.composites import composites_for
from ruda_fusion.tensors.recorder import DeviceRecorder
from ruda_fusion.tensors.slots import place_of

aten = torch.ops.aten
KernelFunction = Callable[..., Any]

# These touch only metadata, so the CPU's kernels serve.
_VIEWS = """as_strided view _reshape_alias unfold view_as_real view_as_complex is_set_to
    set_.source_Storage set_.source_Storage_storage_offset set_.source_Tensor""".split()
# PyTorch makes these of other ops in a way that suits us, although the CPU has kernels for them.
_LEFT_TO_PYTORCH = "_stack", "narrow_copy", "native_channel_shuffle"
# This composite op refuses every device that it does not know.
_CPU_ONLY = "aten::mode.values"
_MASKS = torch.bool, torch.uint8


def _op(name: str) -> Any:
    return lookup(name if "." in name else f"{name}.default")


class DeviceKernels:
    """The kernels of one device. PyTorch has them for as long as this object lives."""

    def __init__(self, recorder: DeviceRecorder) -> None:
        self._recorder, self.calls = recorder, DeviceCalls(recorder)
        self._transfers = self.calls.transfers
        self._composites = composites_for(recorder.runtime)

    def register(self) -> None:
        ops, others = self._libraries = [
            torch.library.Library(own, "IMPL") for own in ("aten", "_")
        ]
        for name, kernel in (dict(self._computing()) | self._special()).items():
            ops.impl(name, kernel, "PrivateUse1")
        others.fallback(self._any_other, "PrivateUse1")
        for name, kernel in self._composites.items():
            ops.impl(name, kernel, "AutogradPrivateUse1")
        for name, kernel in autocast.kernels(self._recorder.device.type):
            ops.impl(name, kernel, "AutocastPrivateUse1")
        others.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
        # PyTorch would ask this device for pinned memory, and it has no allocator.
        ops.impl("_pin_memory", lambda tensor, device=None: tensor.clone(), "CPU")

    def _computing(self) -> Iterator[tuple[str, KernelFunction]]:
        """The ops that PyTorch would take apart, as `add` into `empty` and `add.out`."""
        having = internals.names_registered_for
        composite = having("CompositeExplicitAutograd")
        composite += having("CompositeExplicitAutogradNonFunctional")
        on_the_cpu = {*having("CPU"), _CPU_ONLY}
        for full_name in {*composite, *on_the_cpu}:
            namespace, _, name = full_name.partition("::")
            if namespace != "aten" or name.startswith(_LEFT_TO_PYTORCH) or not (func := _op(name)):
                continue
            if not self._recorder.runtime.knows(func):
                if full_name in on_the_cpu:
                    yield name, functools.partial(self._transfers.run_on_cpu, func)
            elif any(own.name == "device" for own in dispatcher.schema_of(func).arguments):
                yield name, functools.partial(self._make, func)
            else:
                yield name, functools.partial(self.calls.record, func)

    def _special(self) -> dict[str, KernelFunction]:
        return {
            **{name: internals.cpu_kernel(_op(name)) for name in _VIEWS},
            **self._composites,
            "empty.memory_format": functools.partial(self._allocate, aten.empty.memory_format),
            "empty_strided": functools.partial(self._allocate, aten.empty_strided.default),
            "resize_": self._resize,
            "set_": lambda tensor: tensor.set_(self.new_storage(0)),
            "copy_": self._transfers.copy,
            "_local_scalar_dense": self._transfers.item,
            "equal": lambda a, b: a.shape == b.shape and bool((a == b).all()),
            "index.Tensor": self._index,
            "convolution_overrideable": torch.convolution,
            "_efficientzerotensor": aten.zeros.default,
            "record_stream": lambda tensor, stream: None,
            # Else `Module.to` makes new parameters, and so unties weights.
            "_has_compatible_shallow_copy_type": _may_share_metadata,
            # Else `TransformerEncoder` makes nested tensors.
            "_nested_tensor_from_mask_left_aligned": lambda tensor, mask: False,
        }

    def new_storage(self, nbytes: int) -> UntypedStorage:
        with self._recorder.lock:
            self._recorder.note_allocation()
            storage, slot = self._recorder.slots.new_storage(nbytes)
            self._recorder.slots.blank.add(slot)
        return storage

    def _any_other(self, func: Any, /, *args: Any, **kwargs: Any) -> Any:
        """An op of another library, or one that only GPUs have."""
        return self._transfers.run_on_cpu(func, *args, **kwargs)

    def _allocate(self, func: Any, /, *args: Any, device: torch.device, **options: Any) -> Tensor:
        self._check_index(device)
        with dispatcher.BelowDispatch():
            layout = layout_of(func(*args, **options | {"device": "meta", "pin_memory": None}))
        self._recorder.runtime.check_type(layout.dtype)
        return internals.tensor_on(self.new_storage(layout.span), layout)

    def _make(self, func: Any, /, *args: Any, **kwargs: Any) -> Any:
        """An op that takes a device. If two devices are involved, it is `empty` and a copy."""
        ours = self._recorder.device
        device = kwargs.get("device") or ours
        operands = (arg for arg in args if isinstance(arg, Tensor))
        if device.type == ours.type and all(map(self._transfers.is_ours, operands)):
            self._check_index(device)
            return self.calls.record(func, *args, **kwargs | {"device": ours})
        # There is no pinned memory to copy to.
        kwargs.pop("non_blocking", None)
        return internals.composite_kernel(func)(*args, **kwargs)

    def _check_index(self, device: torch.device) -> None:
        if device.index:
            raise RuntimeError(f"there is no {device}: a process has only {self._recorder.device}")

    def _resize(self, tensor: Tensor, size: Any, *, memory_format: Any = None) -> Tensor:
        if tensor.shape == tuple(size) and memory_format is None:
            return tensor
        recorder = self._recorder
        with recorder.lock, dispatcher.BelowDispatch():
            options = {"dtype": tensor.dtype, "device": "meta", "memory_format": memory_format}
            layout = layout_of(torch.empty(size, **options))
            storage, offset = storage_of(tensor), int(tensor.storage_offset())
            nbytes = layout.span and offset * tensor.itemsize + layout.span
            if nbytes > storage.nbytes():
                storage = self._grown(storage, nbytes)
            return internals.place_on(tensor, storage, layout, offset)

    def _grown(self, storage: UntypedStorage, nbytes: int) -> UntypedStorage:
        if not storage.nbytes():
            return self.new_storage(nbytes)
        recorder, (slot, start) = self._recorder, place_of(address_of(storage))
        if start:
            raise RuntimeError("Trying to resize storage that is not resizable")
        larger = recorder.slots.grown(storage, slot, nbytes)
        if slot not in recorder.slots.blank:
            recorder.seal()
            recorder.runtime.grow(slot, recorder.slots.nbytes(slot))
        return larger

    def _index(self, tensor: Tensor, indices: list[Tensor | None]) -> Tensor:
        """A mask becomes the positions at which it is set, since those decide the shape."""
        plain: list[Tensor | None] = []
        for index in indices:
            if index is None or index.dtype not in _MASKS:
                plain.append(index)
                continue
            if index.shape != tensor.shape[len(plain) : len(plain) + index.dim()]:
                raise IndexError(
                    f"The shape of the mask {[*index.shape]} does not match the shape of the "
                    f"indexed tensor {[*tensor.shape]} at index {len(plain)}"
                )
            plain += index.nonzero().unbind(1)
        return self.calls.record(aten.index.Tensor, tensor, plain)


def _may_share_metadata(a: Tensor, b: Tensor) -> bool:
    return all(
        own.layout == torch.strided and not (own.is_meta or own.is_quantized) for own in (a, b)
    )
