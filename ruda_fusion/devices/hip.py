"""AMD GPUs under ROCm. Kernels are loaded and launched through HIP's runtime.

This has run only against a stand-in for that runtime. So a card serves only after it has passed
the checks of `trial.py`, and its replays make no graphs.
"""

import ctypes
import functools
from dataclasses import replace
from typing import Any

import torch

from ruda_fusion.devices.gpu import GpuDevice
from ruda_fusion.devices.launchers import HipLauncher, address_of
from ruda_fusion.trace.plan import DeviceBinary


class HipDevice(GpuDevice):
    """One AMD GPU."""

    # PyTorch builds the same kernels for both vendors. These habits belong to NVIDIA's libraries
    # and instructions.
    features = replace(
        GpuDevice.features,
        complex_abs_is_scaled_fma=False,
        matmul_prefers_aligned_rows=False,
        convolution_prefers_channels_last=False,
        gelu_prefers_polynomial=False,
    )
    _remedy = "Check that Triton is the one that came with this build of torch"

    def _load(self, binary: DeviceBinary) -> HipLauncher:
        hip, module, function = runtime(), ctypes.c_void_p(), ctypes.c_void_p()
        with torch.cuda.device(self.place):
            _check(hip.hipModuleLoadData(ctypes.byref(module), binary.image))
            _check(hip.hipModuleGetFunction(ctypes.byref(function), module, binary.symbol.encode()))
        return HipLauncher(
            function.value or 0,
            device=self.place.index,
            threads=binary.threads,
            shared_bytes=binary.shared_bytes,
            launch=address_of(hip.hipModuleLaunchKernel),
            get_device=address_of(hip.hipGetDevice),
            set_device=address_of(hip.hipSetDevice),
        )

    @property
    def capture_query(self) -> int:
        return address_of(runtime().hipStreamIsCapturing)


@functools.cache
def runtime() -> Any:
    """PyTorch's own copy of the runtime, since a second one would not know its streams.

    A lookup in a library that is loaded also searches those that it links.
    """
    return ctypes.CDLL("libtorch_hip.so")


def _check(status: int) -> None:
    if status:
        describe = runtime().hipGetErrorString
        describe.restype = ctypes.c_char_p
        raise RuntimeError(f"HIP error: {describe(status).decode()} ({status})")
