"""The `wgpu` device: any GPU, through the wgpu library's Vulkan, Metal or DirectX.

It is a `Runtime` (`runtime.py`) behind the device layer of `tensors/`. Each op is inferred
(`calls.py`), each trace goes through the one compiler and its WGSL backend (`plans.py`), and the
kernels are launched in batches (`launches.py`) on buffers from a pool (`memory.py`).
"""

import torch

NAME = "wgpu"


def device(name: str) -> torch.device:
    """Open the adapter of this name, as the process's own device."""
    try:
        from ruda_fusion.webgpu import adapters
    except ModuleNotFoundError as missing:
        raise ImportError(f"this device needs {missing.name}: install the `wgpu` extra") from None
    return adapters.device(name)
