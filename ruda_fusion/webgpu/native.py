"""The calls that are made for each launch, through wgpu's C interface.

The library's own methods check and convert their arguments in Python, which takes several times as
long as the calls do. Its handles are private, so the `wgpu` extra pins its version. An error here
is raised when the pass ends, which goes through the library.
"""

from collections.abc import Sequence
from typing import Any

from wgpu.backends.wgpu_native._ffi import ffi, lib

_NULL = ffi.NULL


def handle_of(made: Any) -> Any:
    """The C handle of one of the library's objects. It is valid while that object lives."""
    return made._internal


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
