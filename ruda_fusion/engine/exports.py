"""Keep track of the memory that PyTorch has lent to other libraries, and for how long.

Another library may read or write such memory at any time, so no op on it can stay pending. An
export through DLPack leaves no mark on its storage, and may come long before the engine is built.
So this module watches from `import ruda_fusion` on. It needs neither the engine nor torch.
"""

import ctypes
import functools
import mmap
import weakref
from collections.abc import Callable
from types import ModuleType
from typing import Any

from ruda_fusion.engine.cpython.redirect import redirect
from ruda_fusion.engine.imports import ImportWatcher


class Loan(weakref.ref[Any]):
    """A weak reference to a borrower: an object that lives as long as the other library's view."""

    storage: weakref.ref[Any]
    # The engine counts the storage as lent for as long as this handle lives.
    handle: Any = None


# By the id of their borrowers.
_loans: dict[int, Loan] = {}
_engine: Any = None
_torch: Any = None
# C holds pointers to these.
_pinned: list[Any] = []


def watch() -> None:
    """Note every export from now on, or from when the program imports torch."""
    ImportWatcher(["torch"], _wrap_exporters)


def report_to(engine: ModuleType) -> None:
    """Tell the engine of the loans so far, and of each later one as it is made."""
    global _engine
    _engine = engine
    for loan in list(_loans.values()):
        if (storage := loan.storage()) is not None:
            loan.handle = engine.lend(storage, False)
    _note_loaded_storages()


def _note_loaded_storages() -> None:
    """Tell the engine that what `torch.load` reads from now on is PyTorch's own memory.

    Such a storage is unresizable, so it looks as if `numpy()` had lent it. One that was loaded
    before the engine started must go on counting as lent, since nothing watched `numpy()` then.
    """
    reader = _torch._C.PyTorchFileReader
    read = reader.get_storage_from_record

    @functools.wraps(read)
    def read_and_note(*args: Any, **kwargs: Any) -> Any:
        tensor = read(*args, **kwargs)
        _engine.lend(_storage_of(tensor), True)  # the loan ends at once, with its handle
        return tensor

    reader.get_storage_from_record = read_and_note


def lend(storage: Any, borrower: Any = None, was_resizable: bool = False) -> None:
    """Note that the storage is lent while `borrower` lives, or without one for good."""
    borrower = storage if borrower is None else borrower
    key, forget = id(borrower), _loans.pop
    if key not in _loans:
        loan = _loans[key] = Loan(borrower, lambda _: forget(key, None))
        loan.storage = weakref.ref(storage)
        loan.handle = _engine and _engine.lend(storage, was_resizable)


def lent() -> list[Any]:
    """The storages that are lent now."""
    return [own for loan in list(_loans.values()) if (own := loan.storage()) is not None]


def noting_arrays(numpy: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `Tensor.numpy`.

    PyTorch marks such a storage for good, and a loan says when that ends.
    """

    @functools.wraps(numpy)
    def export(tensor: Any, /, *args: Any, **kwargs: Any) -> Any:
        storage = _storage_of(tensor)
        was_resizable = storage is not None and storage.resizable()
        array = numpy(tensor, *args, **kwargs)
        base = getattr(array, "base", None)
        if storage is not None:
            lend(storage, base if _storage_of(base) is storage else None, was_resizable)
        return array

    return export


def _storage_of(tensor: Any) -> Any:
    """A tensor's storage, or None for anything that has none."""
    if not isinstance(tensor, _torch.Tensor):
        return None
    with _torch._C.DisableTorchFunction():
        return tensor.untyped_storage() if _torch._C._has_storage(tensor) else None


def _export_alias(export: Callable[[Any], Any], tensor: Any) -> Any:
    """Export a new alias of the tensor.

    DLPack holds on to it, so it lives as long as the export.
    """
    if (storage := _storage_of(tensor)) is None:
        return export(tensor)
    with _torch._C.DisableTorchFunction():
        alias = tensor.detach()
    lend(storage, alias)
    borrower, result = weakref.ref(alias), export(alias)
    del alias
    if borrower() is None:
        lend(storage)
    return result


def _wrap_exporters(torch: Any, _: str) -> None:
    global _torch
    _torch = torch
    for name in filter(vars(torch._C).get, ("_to_dlpack", "_to_dlpack_versioned")):
        redirect(getattr(torch._C, name), _noting_capsules)
    for name in filter(vars(torch._C).get, ("_dlpack_exchange_api", "_const_dlpack_exchange_api")):
        _wrap_exchange_table(getattr(torch._C, name)())
    describe, index = torch.Tensor.__cuda_array_interface__.fget, torch.UntypedStorage.__getitem__

    @functools.wraps(describe)
    def describe_and_lend(tensor: Any) -> Any:
        description = describe(tensor)
        if (storage := _storage_of(tensor)) is not None:
            lend(storage)
        return description

    @functools.wraps(index)
    def index_and_lend(storage: Any, key: Any) -> Any:
        """A slice is a second storage on the same memory."""
        if not isinstance(key, slice):
            return index(storage, key)
        lend(storage, meanwhile := set[None]())  # this also computes the storage
        lend(storage, part := index(storage, key))
        del meanwhile
        return part

    torch.Tensor.__cuda_array_interface__ = property(describe_and_lend)
    torch.UntypedStorage.__getitem__ = index_and_lend


def _noting_capsules(to_dlpack: Callable[..., Any]) -> Callable[..., Any]:
    def export(*args: Any, **kwargs: Any) -> Any:
        if not args and "data" in kwargs:
            args = (kwargs.pop("data"),)
        if not args or kwargs.get("copy"):
            return to_dlpack(*args, **kwargs)
        return _export_alias(lambda alias: to_dlpack(alias, *args[1:], **kwargs), args[0])

    return export


# ---- DLPack's table of C functions, which libraries call in place of `__dlpack__`.

_Exporter = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_void_p)


class _ExchangeTable(ctypes.Structure):
    """The start of `DLPackExchangeAPI`, in version 1 of DLPack."""

    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        *((name, ctypes.c_void_p) for name in ("previous", "allocate", "export", "wrap", "view")),
    )


def _wrap_exchange_table(capsule: Any) -> None:
    """The table is changed where it is, since libraries keep its address."""
    get_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    address = get_pointer(("PyCapsule_GetPointer", ctypes.pythonapi))(
        capsule, b"dlpack_exchange_api"
    )
    table = _ExchangeTable.from_address(address)
    if table.version[0] != 1 or not _make_writable(address, ctypes.sizeof(table)):
        return
    export, view = _Exporter(table.export), _Exporter(table.view)

    def lend_and_view(tensor: Any, out: int) -> int:
        if (storage := _storage_of(tensor)) is not None:
            lend(storage)  # nothing tells when such a view ends
        return view(tensor, out)

    table.export = _for_c(lambda tensor, out: _export_alias(lambda own: export(own, out), tensor))
    table.view = table.view and _for_c(lend_and_view)


def _for_c(function: Callable[[Any, int], int]) -> int | None:
    """The address of a C function that calls this one. No exception can pass through ctypes."""

    def call(tensor: Any, out: int) -> int:
        try:
            return function(tensor, out)
        except BaseException:
            import traceback

            traceback.print_exc()
            return -1

    _pinned.append(_Exporter(call))
    return ctypes.cast(_pinned[-1], ctypes.c_void_p).value


def _make_writable(address: int, nbytes: int) -> bool:
    """Constant data may lie on a page that is read-only. There is no engine on Windows."""
    if not hasattr(mmap, "PROT_WRITE"):
        return False
    before = address % mmap.PAGESIZE
    pages = ctypes.c_void_p(address - before), ctypes.c_size_t(before + nbytes)
    return not ctypes.CDLL(None).mprotect(*pages, mmap.PROT_READ | mmap.PROT_WRITE)
