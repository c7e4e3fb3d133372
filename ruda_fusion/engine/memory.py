"""Going between tensors and their storages."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor, UntypedStorage

from ruda_fusion.engine import binary, dispatcher
from ruda_fusion.trace.ops import Layout

_untyped_storage, _data_ptr = Tensor.untyped_storage, UntypedStorage.data_ptr


def storage_of(tensor: Tensor) -> UntypedStorage:
    """The tensor's storage. Unlike the method, this passes no barrier, and so flushes nothing."""
    return dispatcher.without_barrier(_untyped_storage)(tensor)


def address_of(storage: UntypedStorage) -> int:
    """The storage's address. Unlike the method, this passes no barrier."""
    return dispatcher.without_barrier(_data_ptr)(storage)


def slice_of(storage: UntypedStorage, start: int = 0, end: int | None = None) -> UntypedStorage:
    """A second storage on the same memory. Unlike the program's own slices, it is no export."""
    return super(UntypedStorage, storage).__getitem__(slice(start, end))


def without_memory(nbytes: int, device: torch.device) -> UntypedStorage:
    """A storage that has only a size. Views of it can be made, but nothing may touch an element."""
    return binary.module.storage_without_memory(nbytes, device)


def layout_of(tensor: Tensor) -> Layout:
    return Layout(tuple(tensor.shape), tensor.stride(), tensor.dtype)


def tensor_on(storage: UntypedStorage, layout: Layout, offset: int = 0) -> Tensor:
    tensor = torch.empty(0, dtype=layout.dtype, device=storage.device)
    return tensor.set_(storage, offset, layout.shape, layout.strides)


def flat_tensor(storage: UntypedStorage, dtype: torch.dtype = torch.uint8) -> Tensor:
    """All of a storage, as a vector."""
    return tensor_on(storage, Layout((storage.nbytes() // dtype.itemsize,), (1,), dtype))


def as_bytes(storage: UntypedStorage, count: int | None = None) -> Tensor:
    """The first bytes of a storage, or all of them."""
    return tensor_on(storage, Layout((count or storage.nbytes(),), (1,), torch.uint8))


def copy_of(storage: UntypedStorage) -> UntypedStorage:
    return storage_of(flat_tensor(storage).clone())


def laid_out(result: Tensor, layout: Layout) -> Tensor:
    """A new tensor if its storage holds its elements in this layout, or else a copy that does."""
    axes = zip(layout.shape, layout.strides, result.stride(), strict=True)
    is_alike = all(wanted == stride for size, wanted, stride in axes if size > 1)
    if is_alike and (result.storage_offset(), storage_of(result).nbytes()) == (0, layout.span):
        return result
    return result.new_empty_strided(layout.shape, layout.strides).copy_(result)


def storage_laid_out(result: Tensor, layout: Layout) -> UntypedStorage:
    return storage_of(laid_out(result, layout))


def has_memory(storage: UntypedStorage) -> bool:
    """Whether its contents can be read. Those of a pending or a failed result cannot."""
    try:
        return bool(address_of(storage))
    except RuntimeError:
        return False


@contextlib.contextmanager
def default_dtype(dtype: torch.dtype) -> Iterator[None]:
    """Run an op under the default type that it was recorded under."""
    previous = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(previous)
