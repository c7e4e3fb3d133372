"""Choose an adapter by its name, and register the process's device."""

import contextlib
import functools
import os
import re
import threading
from collections.abc import Iterator
from typing import Any

import torch
import wgpu
from wgpu.backends.wgpu_native.extras import set_instance_extras

from ruda_fusion.engine import dispatcher
from ruda_fusion.tensors.module import DeviceModule
from ruda_fusion.webgpu import NAME
from ruda_fusion.webgpu.runtime import WebGpuRuntime

# Hardware is numbered in this order. OpenGL's compute shaders lack too much.
_TYPES = "DiscreteGPU", "IntegratedGPU", "VirtualGPU", "Unknown"
_INTERFACES = "Vulkan", "Metal", "D3D12"

_lock = threading.Lock()
_chosen: list[Any] = []


@functools.cache
def adapters() -> dict[str, Any]:
    """This machine's adapters, by the names that `device` takes."""
    # Even to list OpenGL's adapters makes Mesa's LLVM visible to every library, and Triton then
    # crashes on import. The choice is refused if the program has used wgpu already.
    with contextlib.suppress(RuntimeError):
        set_instance_extras(backends=["Primary"])
    with _lavapipe_without_avx512():
        listed = wgpu.gpu.enumerate_adapters_sync()
    found = [own for own in listed if own.info["backend_type"] in _INTERFACES]
    hardware = (own for kind in _TYPES for own in found if own.info["adapter_type"] == kind)
    software = [own for own in found if own.info["adapter_type"] == "CPU"]
    named = {f"{NAME}:{at}": own for at, own in enumerate(hardware)}
    return named | {f"{NAME}:cpu": own for own in software[:1]}


@contextlib.contextmanager
def _lavapipe_without_avx512() -> Iterator[None]:
    """LLVM miscompiles a masked `vpternlog`, as in a selected `copysign` (llvm-project, 157929).

    Mesa reads the variable once, when it is loaded.
    """
    name = "GALLIUM_OVERRIDE_CPU_CAPS"
    if name in os.environ or torch.backends.cpu.get_cpu_capability() != "AVX512":
        yield
        return
    os.environ[name] = "avx"
    try:
        yield
    finally:
        del os.environ[name]


def device(name: str) -> torch.device:
    if not re.fullmatch(rf"{NAME}(:(\d+|cpu))?", name):
        raise ValueError(f"{name!r} is none of 'wgpu', 'wgpu:1' and its like, or 'wgpu:cpu'")
    with _lock, dispatcher.without_tracing_mode():
        if (adapter := adapters().get(name if ":" in name else f"{NAME}:0")) is None:
            others = ", ".join(f"{key!r} ({own.summary})" for key, own in adapters().items())
            remedy = f"it has {others}" if others else "install a Vulkan, Metal or DirectX driver"
            raise RuntimeError(f"this machine has no GPU or software adapter {name!r}; {remedy}")
        if not _chosen:
            DeviceModule(NAME, WebGpuRuntime(adapter))
            _chosen.append(adapter)
        elif adapter is not _chosen[0]:
            raise RuntimeError(
                f"this process uses {_chosen[0].summary}, and PyTorch has room for one such device"
            )
    return torch.device(NAME, 0)
