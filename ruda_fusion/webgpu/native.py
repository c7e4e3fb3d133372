"""Calls through wgpu's C interface: those made for each launch, and one that the library lacks.

The library's own methods check and convert their arguments in Python, which takes several times as
long as the calls do. Its handles are private, so the `wgpu` extra pins its version. An error here
is raised when the pass ends, which goes through the library.
"""

from collections.abc import Sequence
from typing import Any

from wgpu.backends.wgpu_native._api import GPUShaderModule, libf
from wgpu.backends.wgpu_native._ffi import ffi, lib

_NULL = ffi.NULL


def handle_of(made: Any) -> Any:
    """The C handle of one of the library's objects. It is valid while that object lives."""
    return made._internal


def shader_module(gpu: Any, source: str) -> Any:
    """A module whose accesses are checked, and whose loops are trusted to end.

    By default wgpu adds a 64-bit counter to every loop, which keeps the driver from unrolling it.
    """
    text = ffi.new("char[]", source.encode())
    fields = {"chain": {"sType": lib.WGPUSType_ShaderSourceWGSL}, "code": [text, len(text) - 1]}
    wgsl = ffi.new("WGPUShaderSourceWGSL *", fields)
    described = ffi.new("WGPUShaderModuleDescriptor *", [ffi.addressof(wgsl.chain)])
    checks = lib.WGPUShaderRuntimeChecks_BoundsChecks
    handle = libf.wgpuDeviceCreateShaderModuleTrusted(handle_of(gpu), described, checks)
    return GPUShaderModule("", handle, gpu)


def bind_group(gpu: Any, layout: Any, buffers: Sequence[Any]) -> Any:
    """The handle of a new group of whole buffers. It is released when nothing refers to it."""
    fields = [
        {"binding": at, "buffer": handle_of(own), "size": own.size}
        for at, own in enumerate(buffers)
    ]
    entries = ffi.new("WGPUBindGroupEntry[]", fields)
    described = {"layout": handle_of(layout), "entryCount": len(fields), "entries": entries}
    group = lib.wgpuDeviceCreateBindGroup(
        handle_of(gpu), ffi.new("WGPUBindGroupDescriptor *", described)
    )
    return ffi.gc(group, lib.wgpuBindGroupRelease)


def dispatch(
    open_pass: Any, pipeline: Any, group: Any, common: Any, offset: int, grid: tuple[int, int]
) -> None:
    """Queue one kernel. Its parameters are at this offset in the group `common`."""
    lib.wgpuComputePassEncoderSetPipeline(open_pass, pipeline)
    lib.wgpuComputePassEncoderSetBindGroup(open_pass, 0, group, 0, _NULL)
    lib.wgpuComputePassEncoderSetBindGroup(open_pass, 1, common, 1, [offset])
    lib.wgpuComputePassEncoderDispatchWorkgroups(open_pass, *grid, 1)
