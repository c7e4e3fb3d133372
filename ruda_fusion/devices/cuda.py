"""NVIDIA GPUs. Kernels are loaded and launched through the CUDA driver itself.

Triton's own launcher costs more and needs a C compiler. This way, a process that finds all of its
kernels in the disk cache never imports Triton.
"""

import ctypes
import functools
import struct
from typing import Any

import torch

from ruda_fusion.devices.gpu import GpuDevice
from ruda_fusion.devices.launchers import DriverLauncher, GraphLauncher, LoadedKernel, address_of
from ruda_fusion.trace.plan import Code, DeviceBinary, DeviceGraph

# Constants of the driver's interface.
_MAX_DYNAMIC_SHARED_BYTES = 8
_NON_BLOCKING = 1
# The threads in a block of PyTorch's random kernels.
_RANDOM_BLOCK = 256


class CudaDevice(GpuDevice):
    """One NVIDIA GPU, in its primary context, which is PyTorch's too."""

    has_graphs = True
    _remedy = (
        "If it is older than Triton's assembler, update it, or set TRITON_PTXAS_PATH to a ptxas "
        "that is as old"
    )

    @functools.cached_property
    def random_threads(self) -> int:
        gpu = torch.cuda.get_device_properties(self.place)
        blocks = gpu.max_threads_per_multi_processor // _RANDOM_BLOCK
        return gpu.multi_processor_count * blocks * _RANDOM_BLOCK

    def load(self, code: Code) -> LoadedKernel:
        if isinstance(graph := code.compiled, DeviceGraph):
            return LoadedKernel(GraphLauncher(graph.handle, **self._launching("cuGraphLaunch")))
        return super().load(code)

    def _load(self, binary: DeviceBinary) -> DriverLauncher:
        module, function = ctypes.c_void_p(), ctypes.c_void_p()
        self._call("cuModuleLoadData", ctypes.byref(module), binary.image)
        self._call("cuModuleGetFunction", ctypes.byref(function), module, binary.symbol.encode())
        self._call("cuFuncSetAttribute", function, _MAX_DYNAMIC_SHARED_BYTES, binary.shared_bytes)
        return DriverLauncher(
            function.value or 0,
            threads=binary.threads,
            shared_bytes=binary.shared_bytes,
            scratch_bytes=binary.scratch_bytes,
            scratch_offset=struct.calcsize(f"{binary.parameters[: binary.scratch_parameter]}0P"),
            **self._launching("cuLaunchKernel"),
        )

    def _launching(self, name: str) -> dict[str, int]:
        """The fields with which a launcher calls this function of the driver's, in our context."""
        return {
            "launch": address_of(getattr(driver(), name)),
            "context": self._context.value or 0,
            "push_context": address_of(driver().cuCtxPushCurrent_v2),
            "pop_context": address_of(driver().cuCtxPopCurrent_v2),
        }

    def current_stream(self) -> int:
        return torch._C._cuda_getCurrentRawStream(self.place.index)

    def new_stream(self) -> torch.cuda.Stream:
        """A stream that nothing else uses. PyTorch's own come round again, from a pool."""
        stream = ctypes.c_void_p()
        self._call("cuStreamCreate", ctypes.byref(stream), _NON_BLOCKING)
        return torch.cuda.ExternalStream(stream.value or 0, self.place)

    @property
    def capture_query(self) -> int:
        return address_of(driver().cuStreamIsCapturing)

    @functools.cached_property
    def _context(self) -> ctypes.c_void_p:
        handle, context = ctypes.c_int(), ctypes.c_void_p()
        _check(driver().cuDeviceGet(ctypes.byref(handle), self.place.index))
        _check(driver().cuDevicePrimaryCtxRetain(ctypes.byref(context), handle))
        return context

    def _call(self, name: str, *arguments: Any) -> None:
        """Call the driver in this device's context. Another may be current, or none."""
        _check(driver().cuCtxPushCurrent_v2(self._context))
        try:
            _check(getattr(driver(), name)(*arguments))
        finally:
            driver().cuCtxPopCurrent_v2(None)


@functools.cache
def driver() -> Any:
    return ctypes.CDLL("libcuda.so.1")


def _check(status: int) -> None:
    if status:
        text = ctypes.c_char_p()
        driver().cuGetErrorString(status, ctypes.byref(text))
        raise RuntimeError(f"CUDA error: {(text.value or b'').decode()} ({status})")
