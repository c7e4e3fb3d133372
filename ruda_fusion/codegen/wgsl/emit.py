"""Writes a kernel as a whole shader.

Bind group 0 has the kernel's buffers. Group 1 has its parameters, eight bytes each after a zero,
and the flag that a bad index raises. If the kernel has several parts, each takes its own range of
the launch's workgroups.
"""

import re

from ruda_fusion.codegen.backend import KernelArguments, Source
from ruda_fusion.codegen.wgsl.buffers import buffer_forms
from ruda_fusion.codegen.wgsl.elementwise import ElementwiseWriter
from ruda_fusion.codegen.wgsl.helpers import helpers_of
from ruda_fusion.codegen.wgsl.matmul import TiledProduct
from ruda_fusion.codegen.wgsl.primitives import type_name
from ruda_fusion.codegen.wgsl.reductions import ReductionWriter
from ruda_fusion.codegen.wgsl.staged import StagedWriter
from ruda_fusion.codegen.wgsl.teams import WIDTH
from ruda_fusion.codegen.wgsl.values import Statements
from ruda_fusion.codegen.wgsl.workgroups import LANES, Abilities, TooLarge, Writer
from ruda_fusion.codegen.widths import fits_int32
from ruda_fusion.ir.graph import Kernel
from ruda_fusion.ir.target import Target
from ruda_fusion.symbolic import Int
from ruda_fusion.trace.plan import Shader

_FAILURE = "@group(1) @binding(1) var<storage, read_write> failure: atomic<u32>;\n"
# A zero that the driver cannot know. It depends on the lane, since some drivers compile in the
# value of a uniform that decides a branch.
_ZERO, _SET_ZERO = "var<private> zero: u32;\n", "zero = given.zero & ~lane;"
_WIDTH = f"var<private> {WIDTH}: i32;\n"
_INPUTS = "@builtin(workgroup_id) id: vec3u, @builtin(local_invocation_index) lane: u32"
_SUBGROUP_INPUTS = (
    "@builtin(workgroup_id) id: vec3u, @builtin(subgroup_id) subgroup: u32, "
    "@builtin(subgroup_size) width: u32, @builtin(subgroup_invocation_id) member: u32"
)


def emit(
    name: str, kernel: Kernel, arguments: KernelArguments, target: Target, abilities: Abilities
) -> Source:
    parts, backing = kernel.parts or (kernel,), arguments.backing_buffer
    if not all(map(fits_int32, parts)):
        raise TooLarge("WebGPU cannot index more than 2**31 elements")
    writers = [_writer(part, target, abilities) for part in parts]
    forms = buffer_forms((load for own in writers for load in own.loads), parts, backing)
    code = Statements(arguments, forms)
    ends: list[Int] = [0]
    for at, writer in enumerate(writers):
        with code.block(f"fn part{at}(group: i32, lane: i32)"):
            ends.append(ends[-1] + writer.write(code))
    code.add(f"@compute @workgroup_size({LANES})")
    shuffles = any(WIDTH in line for line in code.lines)
    with code.block(f"fn main({_SUBGROUP_INPUTS if shuffles else _INPUTS})"):
        if shuffles:
            # Nothing promises that a subgroup has adjacent local indices, so it numbers its lanes.
            code.add(f"let lane = subgroup * width + member; {WIDTH} = i32(width);")
        code.add(_SET_ZERO)
        code.add(f"let group = i32(id.x + id.y * {Shader.GRID_WIDTH}u);")
        for at, (first, stop) in enumerate(
            zip(map(code.index, ends), map(code.index, ends[1:]), strict=False)
        ):
            # The remainder tells the driver that no index into workgroup memory needs a clamp.
            call = f"part{at}(group - ({first}), i32(lane % {LANES}u));"
            code.add(f"if (group >= {first} && group < {stop}) {{ {call} }}")
    body = re.sub(r"\b[nc]\d+\b", r"given.\g<0>", "\n".join(code.lines)) + "\n"

    if len(arguments.buffers) > target.max_buffers:
        raise TooLarge(f"this adapter cannot give one kernel {len(arguments.buffers)} tensors")
    written = {backing(stage.value) for stage in kernel.stages}
    head = [_parameters(arguments), _ZERO]
    for at, ((value, _), buffer) in enumerate(arguments.buffers.items()):
        access = "read_write" if value in written else "read"
        item = forms[value].item
        head.append(f"@group(0) @binding({at}) var<storage, {access}> {buffer}: array<{item}>;\n")
    head += [_FAILURE * ("&failure" in body), _WIDTH * shuffles]
    for (array, item), length in code.shared.items():
        head.append(f"var<workgroup> {array}: array<{item}, {length}>;\n")
    letters = ("f" if node.dtype.is_float else "q" for node in arguments.scalars)
    options = {
        "writes": tuple(value in written for value, _ in arguments.buffers),
        "parameters": "q" * len(arguments.numbers) + "".join(letters),
    }
    text = "\n".join([f"// {name}\n{''.join(head)}", *helpers_of(body, abilities.shortcuts), body])
    return Source(name, text, arguments, ends[-1], options)


def _writer(part: Kernel, target: Target, abilities: Abilities) -> Writer:
    if part.has_dots:
        return TiledProduct(part, target)
    if part.reductions:
        return ReductionWriter(part, abilities.has_subgroups)
    return StagedWriter(part) if part.is_staged else ElementwiseWriter(part)


def _parameters(arguments: KernelArguments) -> str:
    fields = {"zero": "u32", **dict.fromkeys(arguments.numbers.values(), "i32")}
    fields |= {name: type_name(node.dtype) for node, name in arguments.scalars.items()}
    listed = ", ".join(f"@size(8) {name}: {kind}" for name, kind in fields.items())
    return f"struct Given {{ {listed} }}\n@group(1) @binding(0) var<uniform> given: Given;\n"
