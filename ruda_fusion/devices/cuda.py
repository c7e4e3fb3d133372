"""Launch through the CUDA driver. Triton's own launcher costs more, and needs a C compiler."""

import ctypes
import functools
import sys
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from ruda_fusion.trace.plan import CudaEntry, KernelStep

_TYPES = {
    "P": ctypes.c_void_p,
    "i": ctypes.c_int32,
    "q": ctypes.c_int64,
    "f": ctypes.c_float,
    "d": ctypes.c_double,
}
# As `Driver` in plans.h.
ENTRY_POINTS = "cuLaunchKernel", "cuCtxPushCurrent_v2", "cuCtxPopCurrent_v2", "cuStreamIsCapturing"
LONGEST_GRID = 2**31 - 1
_MAX_DYNAMIC_SHARED_BYTES = 8
_NON_BLOCKING = 1
_PARAMETER_BUFFER, _PARAMETER_BUFFER_SIZE = 1, 2

_loaded: weakref.WeakKeyDictionary[CudaEntry, dict[int, "_Function"]] = weakref.WeakKeyDictionary()


def current_stream(device: int) -> int:
    return torch._C._cuda_getCurrentRawStream(device)


def new_stream(device: int) -> int:
    """One that nothing else uses. PyTorch's own come round again, from a pool."""
    stream = ctypes.c_void_p()
    _call(_context(device), _driver().cuStreamCreate, ctypes.byref(stream), _NON_BLOCKING)
    return stream.value or 0


def copy(device: int, target: torch.UntypedStorage, source: torch.UntypedStorage) -> None:
    """As many bytes as the smaller has. A replay is short enough to feel the making of tensors."""
    if nbytes := min(target.nbytes(), source.nbytes()):
        arguments = target.data_ptr(), source.data_ptr(), nbytes, current_stream(device)
        _call(_context(device), _driver().cuMemcpyDtoDAsync_v2, *arguments)


def launch(entry: CudaEntry, device: int, grid: int, arguments: Sequence[Any]) -> None:
    _function(entry, device).launch(grid, current_stream(device), arguments)


class Bound(NamedTuple):
    """A step for host.h. Addresses come first among the parameters."""

    function: int
    context: int
    grid: int
    threads: int
    shared_bytes: int
    parameter_bytes: int
    buffers: tuple[int, ...]
    # Each with its offset among the parameters and its letter, then its position and inversion.
    numbers: list[tuple[int, str, int, bool]]
    scalars: list[tuple[int, str, int, bool]]
    name: str


def places(step: KernelStep, offset: Callable[[int], int]) -> tuple[list[Any], list[Any]]:
    """Those of its numbers and its scalars, given each parameter's offset."""
    entry: Any = step.code.entry
    sources = enumerate([*((at, False) for at in step.numbers), *step.scalars], len(step.buffers))
    found = [(offset(at), entry.layout[at], *source) for at, source in sources]
    return found[: len(step.numbers)], found[len(step.numbers) :]


def bind(step: KernelStep, device: int) -> Bound:
    entry: Any = step.code.entry
    function = _function(entry, device)
    handles = function.handle.value or 0, function.context.value or 0
    sizes = step.grid, entry.threads, entry.shared_bytes, ctypes.sizeof(function.record)
    numbers, scalars = places(step, lambda at: getattr(function.record, f"p{at}").offset)
    return Bound(*handles, *sizes, step.buffers, numbers, scalars, step.code.name)


def entry_points() -> list[int]:
    functions = (getattr(_driver(), name) for name in ENTRY_POINTS)
    return [ctypes.cast(function, ctypes.c_void_p).value or 0 for function in functions]


def _function(entry: CudaEntry, device: int) -> "_Function":
    functions = _loaded.get(entry) or _loaded.setdefault(entry, {})
    if device not in functions:
        functions[device] = _Function(entry, device)
    return functions[device]


@functools.cache
def _driver() -> Any:
    driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    pointer = ctypes.c_void_p
    driver.cuLaunchKernel.argtypes = [pointer, *[ctypes.c_uint] * 7, pointer, pointer, pointer]
    driver.cuMemcpyDtoDAsync_v2.argtypes = [pointer, pointer, ctypes.c_size_t, pointer]
    return driver


def _check(status: int) -> None:
    if status:
        text = ctypes.c_char_p()
        _driver().cuGetErrorString(status, ctypes.byref(text))
        raise RuntimeError(f"CUDA error: {(text.value or b'').decode()} ({status})")


def _call(context: ctypes.c_void_p, function: Any, *arguments: Any) -> None:
    """Another device may be current, or on a new thread none."""
    driver = _driver()
    _check(driver.cuCtxPushCurrent_v2(context))
    try:
        _check(function(*arguments))
    finally:
        driver.cuCtxPopCurrent_v2(None)


@functools.cache
def _context(device: int) -> ctypes.c_void_p:
    """The primary context, which is PyTorch's too."""
    handle, context = ctypes.c_int(), ctypes.c_void_p()
    _check(_driver().cuDeviceGet(ctypes.byref(handle), device))
    _check(_driver().cuDevicePrimaryCtxRetain(ctypes.byref(context), handle))
    return context


class _Function:
    """A kernel on one device. Its module stays loaded: a launch may still be in flight."""

    def __init__(self, entry: CudaEntry, device: int) -> None:
        self.context, self.handle = _context(device), ctypes.c_void_p()
        self._block = entry.threads, 1, 1, entry.shared_bytes
        driver, module = _driver(), ctypes.c_void_p()
        call = functools.partial(_call, self.context)
        call(driver.cuModuleLoadData, ctypes.byref(module), entry.image)
        call(driver.cuModuleGetFunction, ctypes.byref(self.handle), module, entry.symbol.encode())
        call(driver.cuFuncSetAttribute, self.handle, _MAX_DYNAMIC_SHARED_BYTES, entry.shared_bytes)

        fields = [(f"p{at}", _TYPES[letter]) for at, letter in enumerate(entry.layout)]
        self.record = type("Parameters", (ctypes.Structure,), {"_fields_": fields})
        self._parameters = self.record()
        self._size = ctypes.c_size_t(ctypes.sizeof(self._parameters))
        self._extra = (ctypes.c_void_p * 5)(
            _PARAMETER_BUFFER,
            ctypes.addressof(self._parameters),
            _PARAMETER_BUFFER_SIZE,
            ctypes.addressof(self._size),
        )

    def launch(self, grid: int, stream: int, arguments: Sequence[Any]) -> None:
        if grid > LONGEST_GRID:
            raise RuntimeError(f"a fused kernel needs {grid} blocks, more than CUDA can launch")
        self._parameters.__init__(*arguments)
        shape = grid, 1, 1, *self._block
        _call(
            self.context, _driver().cuLaunchKernel, self.handle, *shape, stream, None, self._extra
        )
