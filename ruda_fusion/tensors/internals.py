"""Every use that the device makes of PyTorch's private API, but for the guard in `guard.py`."""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch._C import DispatchKey, DispatchKeySet
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from ruda_fusion.engine import dispatcher
from ruda_fusion.tensors import guard
from ruda_fusion.tensors.traces import OpSettings
from ruda_fusion.trace.ops import Layout

_C: Any = torch._C
_set = torch.ops.aten.set_.source_Storage_storage_offset
_DEFAULT_KEYS = (
    DispatchKeySet(DispatchKey.BackendSelect).add(DispatchKey.ADInplaceOrView),
    DispatchKeySet(DispatchKey.AutocastCPU).add(DispatchKey.AutocastCUDA),
)
_COMPOSITE_KEYS = (
    DispatchKey.CompositeExplicitAutograd,
    DispatchKey.CompositeExplicitAutogradNonFunctional,
    DispatchKey.CompositeImplicitAutograd,
)
# A tensor of up to so many elements is fetched whole to be printed.
MAX_PRINTED_AT_ONCE = 2**20
# A part of the assertion that fails when autograd meets a node on another accelerator.
_NO_STREAM = "opt_parent_stream INTERNAL ASSERT"

storage_at = _C._construct_storage_from_data_pointer
names_registered_for = _C._dispatch_get_registrations_for_dispatch_key
# Whether a call of the op with this name may have a Python number in place of a tensor.
takes_numbers_as_tensors = _C._should_allow_numbers_as_tensors
set_deterministic = _C._set_deterministic_algorithms


def tensor_on(storage: UntypedStorage, layout: Layout, offset: int = 0) -> Tensor:
    """A tensor on one of the device's storages. The CPU's kernel sets only its metadata."""
    return place_on(_C._acc.create_empty_tensor((0,), layout.dtype), storage, layout, offset)


def place_on(tensor: Tensor, storage: UntypedStorage, layout: Layout, offset: int) -> Tensor:
    _set._op_dk(DispatchKey.CPU, tensor, storage, offset, layout.shape, layout.strides)
    return tensor


def cpu_kernel(func: Any) -> Callable[..., Any]:
    return functools.partial(func._op_dk, DispatchKey.CPU)


def composite_kernel(func: Any) -> Callable[..., Any]:
    """The op as PyTorch makes it of others, for a device that has no kernel of its own."""
    key = next(filter(func.has_kernel_for_dispatch_key, _COMPOSITE_KEYS))
    return functools.partial(func._op_dk, key)


def runs_on_meta(func: Any) -> bool:
    return any(map(func.has_kernel_for_dispatch_key, (DispatchKey.Meta, *_COMPOSITE_KEYS)))


def current_settings() -> OpSettings:
    precision = _C._get_fp32_precision_getter
    return OpSettings(
        torch.get_default_dtype(),
        precision("cuda", "matmul"),
        precision("cuda", "conv"),
        _C._get_deterministic_algorithms(),
    )


def without_autocast() -> Any:
    return _C._ExcludeDispatchKeyGuard(DispatchKeySet(_C.DispatchKey.AutocastPrivateUse1))


def with_autograd() -> Any:
    """A guard for use within a kernel, under which autograd works again."""
    return _C._ForceDispatchKeyGuard(*_DEFAULT_KEYS)


def register_device(
    name: str, module: ModuleType, new_storage: Callable[[int], UntypedStorage]
) -> None:
    """Name the device, and stand in for the C++ that a device made in Python cannot have."""
    if (taken := _C._get_privateuse1_backend_name()) != "privateuseone":
        raise RuntimeError(f"PyTorch has room for one custom device, and {taken!r} has taken it")
    _setup_privateuseone_for_python_backend(name, module, device_guard=guard.DeviceGuard())
    _replace_storage_constructors(name, new_storage)
    _replace_backward(name)
    _replace_printing(name)
    _C._accelerator_synchronizeDevice = module.synchronize


def _replace_storage_constructors(name: str, new_storage: Callable[[int], UntypedStorage]) -> None:
    """The device has no allocator, so PyTorch's own would follow a null pointer."""

    def construct(cls: Any, *args: Any, **kwargs: Any) -> UntypedStorage:
        if (device := kwargs.get("device")) is None or torch.device(device).type != name:
            return _C.StorageBase.__new__(cls, *args, **kwargs)
        if not args or isinstance(args[0], int):
            return new_storage(args[0] if args else 0)
        return new_storage(len(args[0])).copy_(UntypedStorage(args[0]))

    def new(storage: UntypedStorage) -> UntypedStorage:
        return new_storage(0) if storage.device.type == name else _C.StorageBase.new(storage)

    UntypedStorage.__new__ = staticmethod(construct)  # type: ignore[assignment,method-assign]
    UntypedStorage.new = new  # type: ignore[assignment,method-assign]


def _replace_backward(name: str) -> None:
    """Run backward passes on the caller's thread, and raise the errors that the guard has held.

    Autograd makes its threads at the first pass, and has none for a device that comes later.
    """
    autograd: Any = torch.autograd
    run_backward = autograd._engine_run_backward

    @functools.wraps(run_backward)
    def run_on_this_thread(*args: Any, **kwargs: Any) -> Any:
        try:
            with torch.autograd.set_multithreading_enabled(False):
                return run_backward(*args, **kwargs)
        except SystemError as unexplained:
            raise guard.take_error() or unexplained from None
        except RuntimeError as error:
            if _NO_STREAM not in str(error):
                raise
            raise RuntimeError(
                "PyTorch runs backward passes on only one kind of accelerator in a process, and "
                f"`ruda_fusion.device` has made that {name!r}. Detach the tensors that come from "
                "the local GPU, or train on it in another process"
            ) from None

    autograd._engine_run_backward = run_on_this_thread


def _replace_printing(name: str) -> None:
    """PyTorch would read a tensor back in dozens of pieces, and wait for each."""
    printing: Any = torch._tensor_str
    to_text = printing._tensor_str

    @functools.wraps(to_text)
    def fetched_to_text(tensor: Tensor, indent: int) -> str:
        is_plain = dispatcher.kind_of(tensor) is dispatcher.TensorKind.PLAIN
        if is_plain and tensor.device.type == name and tensor.numel() <= MAX_PRINTED_AT_ONCE:
            tensor = tensor.cpu()
        return to_text(tensor, indent)

    printing._tensor_str = fetched_to_text
