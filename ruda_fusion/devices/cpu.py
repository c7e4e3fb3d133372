"""Run a compiled kernel on as many threads as PyTorch uses."""

import ctypes
import functools
import struct
import sys
from collections.abc import Sequence
from concurrent.futures import wait
from typing import Any

import torch

from ruda_fusion.codegen.threads import pool
from ruda_fusion.devices.cuda import Bound, places
from ruda_fusion.trace.plan import CpuEntry, KernelStep
from ruda_fusion.trace.trace import FRESH_BYTES

_FUNCTION = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
_FIELD_BYTES = 8
# Shows a kernel to `torch.profiler` as an op. On a GPU the profiler finds its name by itself.
profiled = torch._C._profiler._RecordFunctionFast


def launch(entry: CpuEntry, useful_threads: int, arguments: Sequence[Any]) -> None:
    _let_malloc_keep_blocks()
    team = torch.get_num_threads()
    threads = max(1, min(team, useful_threads))
    record = ctypes.create_string_buffer(struct.pack(f"{entry.layout}qq", *arguments, 0, threads))
    function = _FUNCTION(entry.address)
    if threads == 1:
        function(record)
    elif parallel := openmp():
        # All of it, since the team would be made anew for each change of its size.
        parallel(function, record, team, 0)
    else:
        others = [pool().submit(function, record) for _ in range(1, threads)]
        try:
            function(record)
        finally:
            wait(others)


@functools.cache
def openmp() -> Any:
    """The entry to PyTorch's own threads, if it has this one. They would spin beside any others."""
    if not torch.backends.openmp.is_available():
        return None
    return getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)


@functools.cache
def _let_malloc_keep_blocks() -> None:
    """glibc keeps only as much free memory as twice the largest block that it has had back.

    Faulting the rest in again takes longer than most kernels. This block is never touched.
    """
    if sys.platform == "linux":
        libc = ctypes.CDLL(None)
        libc.malloc.restype = ctypes.c_void_p
        libc.free(ctypes.c_void_p(libc.malloc(ctypes.c_size_t(FRESH_BYTES - 2**20))))


def bind(step: KernelStep) -> Bound:
    """With no threads of its own, and `openmp()` in the place of a context."""
    _let_malloc_keep_blocks()
    entry: Any = step.code.entry
    handles = entry.address, ctypes.cast(openmp(), ctypes.c_void_p).value or 0
    sizes = step.grid, 0, 0, len(entry.layout) * _FIELD_BYTES
    numbers, scalars = places(step, lambda at: at * _FIELD_BYTES)
    return Bound(*handles, *sizes, step.buffers, numbers, scalars, step.code.name)
