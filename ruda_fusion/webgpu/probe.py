"""Finds out which of the shaders' shortcuts a driver computes rightly, by trying them."""

from typing import Any

from ruda_fusion.codegen.wgsl.helpers import helpers_of, shortcut_sets
from ruda_fusion.codegen.wgsl.workgroups import LANES

_DECLARATIONS = """
// The bits of the shortcuts that have failed, and a word that stays zero.
@group(0) @binding(0) var<storage, read_write> words: array<atomic<u32>, 2>;
var<private> zero: u32;
"""


def probe_source() -> str:
    checks = (
        f"    if (!{name}_agrees(id.x + zero)) {{ atomicOr(&words[0], {1 << at}u); }}\n"
        for at, name in enumerate(shortcut_sets())
    )
    body = (
        f"@compute @workgroup_size({LANES})\n"
        "fn main(@builtin(global_invocation_id) id: vec3u) {\n"
        f"    zero = atomicLoad(&words[1]);\n{''.join(checks)}}}\n"
    )
    return "\n".join([_DECLARATIONS, *helpers_of(body), body])


def sound_shortcuts(gpu: Any) -> frozenset[str]:
    """The helpers whose faster forms give the bits of their portable ones on this device."""
    module = gpu.create_shader_module(code=probe_source())
    pipeline = gpu.create_compute_pipeline(layout="auto", compute={"module": module})
    words = gpu.create_buffer(size=8, usage="STORAGE|COPY_SRC")
    entries = [{"binding": 0, "resource": {"buffer": words}}]
    group = gpu.create_bind_group(layout=pipeline.get_bind_group_layout(0), entries=entries)
    encoder = gpu.create_command_encoder()
    launch = encoder.begin_compute_pass()
    launch.set_pipeline(pipeline)
    launch.set_bind_group(0, group)
    launch.dispatch_workgroups(2**16 // LANES)
    launch.end()
    gpu.queue.submit([encoder.finish()])
    failed = gpu.queue.read_buffer(words).cast("I")[0]
    sound = (names for at, names in enumerate(shortcut_sets().values()) if not failed >> at & 1)
    return frozenset[str]().union(*sound)
