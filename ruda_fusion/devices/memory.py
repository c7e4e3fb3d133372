"""Storage that has its size but no memory yet. This needs PyTorch's private API."""

import ctypes
import mmap

import torch
from torch import Tensor, UntypedStorage

from ruda_fusion.trace.trace import HUGE_PAGED_BYTES, Layout

_META = torch._C.DispatchKey.Meta
_set = torch.ops.aten.set_.source_Storage_storage_offset._op_dk
# From PyTorch 2.13 on.
_swap = getattr(UntypedStorage, "_swap_data_ptr_", None)
CAN_HAND_OVER = _swap is not None

# The method as PyTorch defines it, which no barrier of the recorder's stands in front of.
storage_of = torch._C.TensorBase.untyped_storage


def pending_tensor(layout: Layout, device: torch.device) -> Tensor:
    """The meta kernel of `set_` grows a storage's size without allocating."""
    tensor = torch.empty(0, dtype=layout.dtype, device=device)
    _set(_META, tensor, storage_of(tensor), 0, layout.shape, layout.strides)
    return tensor


def tensor_on(storage: UntypedStorage, layout: Layout, offset: int = 0) -> Tensor:
    tensor = torch.empty(0, dtype=layout.dtype, device=storage.device)
    return tensor.set_(storage, offset, layout.shape, layout.strides)


def flat_tensor(storage: UntypedStorage, dtype: torch.dtype = torch.uint8) -> Tensor:
    return tensor_on(storage, Layout((storage.nbytes() // dtype.itemsize,), (1,), dtype))


def copy_of(storage: UntypedStorage) -> UntypedStorage:
    return storage_of(flat_tensor(storage).clone())


def generator_of(device: torch.device) -> torch.Generator:
    if device.type == "cuda":
        return torch.cuda.default_generators[device.index]
    return torch.default_generator


def allocate(storage: UntypedStorage | None, nbytes: int, device: torch.device) -> UntypedStorage:
    """Give a pending storage its memory, or make a storage if the program has dropped it."""
    if storage is None:
        storage = UntypedStorage(nbytes, device=device)
    elif _swap:
        _swap(storage, UntypedStorage(nbytes, device=device))
    else:
        handle = torch.empty(0, dtype=torch.uint8, device=device)
        _set(_META, handle, storage, 0, (0,), (1,))
        torch.ops.inductor.resize_storage_bytes_.default(handle, nbytes)
    if device.type == "cpu" and nbytes >= HUGE_PAGED_BYTES and hasattr(mmap, "MADV_HUGEPAGE"):
        # Faulting in small pages takes as long as a short kernel does.
        start = ctypes.c_void_p(storage.data_ptr() & -mmap.PAGESIZE)
        ctypes.CDLL(None).madvise(start, ctypes.c_size_t(nbytes), mmap.MADV_HUGEPAGE)
    return storage


def adopt(storage: UntypedStorage | None, layout: Layout, result: Tensor) -> UntypedStorage:
    """Make a pending storage hold a result that PyTorch computed."""
    own = storage_of(result)
    axes = zip(layout.shape, layout.strides, result.stride(), strict=True)
    alike = all(wanted == stride for size, wanted, stride in axes if size > 1)
    if alike and (result.storage_offset(), own.nbytes()) == (0, layout.span):
        if storage is None:
            return own
        if _swap:
            _swap(storage, own)
            return storage
    storage = allocate(storage, layout.span, result.device)
    tensor_on(storage, layout).copy_(result)
    return storage


def hand_over(giver: UntypedStorage | None, taker: UntypedStorage | None) -> UntypedStorage | None:
    """The storage that has the giver's memory now."""
    if taker is None or _swap is None:
        return giver
    _swap(taker, giver)
    return taker


def has_memory(storage: UntypedStorage) -> bool:
    try:
        return bool(storage.data_ptr())
    except RuntimeError:
        return False


def is_orphan(storage: UntypedStorage) -> bool:
    """Whether no tensor uses it any more."""
    return torch._C._storage_Use_Count(storage._cdata) == 1
