"""The ways in which the executor can launch a kernel that a device has loaded.

Launching happens for every kernel of every run, so it is in C++, in `engine/cpp/kernel_step.h`.
These records say which C functions it is to call. All such fields are addresses.
"""

import ctypes
from typing import Any, NamedTuple

from ruda_fusion.trace.plan import PythonKernel


class DriverLauncher(NamedTuple):
    """A kernel that is queued on the current stream, through a driver with CUDA's interface."""

    function: int
    context: int
    threads: int
    shared_bytes: int
    # A launch gets so many bytes for each block. Their address goes to this offset in its record.
    scratch_bytes: int
    scratch_offset: int
    launch: int
    push_context: int
    pop_context: int


class GraphLauncher(NamedTuple):
    """A `DeviceGraph`, which is queued in the same way."""

    graph: int
    context: int
    launch: int
    push_context: int
    pop_context: int


class HipLauncher(NamedTuple):
    """A kernel that is queued through HIP, where a thread has a current device and no contexts."""

    function: int
    # The device's index, and not an address.
    device: int
    threads: int
    shared_bytes: int
    launch: int
    get_device: int
    set_device: int


class ThreadLauncher(NamedTuple):
    """A `HostFunction`, which runs on as many threads as PyTorch uses."""

    function: int
    # `GOMP_parallel`, which runs it on PyTorch's own threads. With zero it gets new ones.
    parallel: int


class PythonLauncher(NamedTuple):
    """A kernel that Python launches. It is the slowest way, and needs no C++ of a new device."""

    function: PythonKernel


Launcher = DriverLauncher | GraphLauncher | HipLauncher | ThreadLauncher | PythonLauncher


class LoadedKernel(NamedTuple):
    """How to launch a kernel, and how the record of its parameters is laid out."""

    launcher: Launcher
    # For each parameter: its type as a letter of `struct`, and its offset in bytes.
    types: str = ""
    offsets: tuple[int, ...] = ()
    record_bytes: int = 0


def address_of(function: Any) -> int:
    """The address of a function that ctypes has loaded."""
    return ctypes.cast(function, ctypes.c_void_p).value or 0
