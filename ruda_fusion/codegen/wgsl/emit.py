"""Writes a kernel as a whole shader.

Bind group 0 has the kernel's buffers. Group 1 has its parameters, eight bytes each after a zero,
and the flag that a bad index raises. If the kernel has several parts, each takes its own range of
the launch's workgroups.
"""

import functools
import inspect
import re
from importlib import resources

from ruda_fusion.codegen.backend import KernelArguments, Source
from ruda_fusion.codegen.wgsl import matmul
from ruda_fusion.codegen.wgsl.functions import FUNCTIONS
from ruda_fusion.codegen.wgsl.primitives import function_name, type_name
from ruda_fusion.codegen.wgsl.values import Statements, needs_atomics, variable
from ruda_fusion.codegen.wgsl.workgroups import (
    LANES,
    WIDTH,
    ReductionWriter,
    TooLarge,
    write_elementwise,
)
from ruda_fusion.codegen.widths import fits_int32
from ruda_fusion.ir.dtypes import FLOAT32
from ruda_fusion.ir.graph import Kernel
from ruda_fusion.ir.target import Target
from ruda_fusion.symbolic import Int
from ruda_fusion.trace.plan import Shader

_FAILURE = "@group(1) @binding(1) var<storage, read_write> failure: atomic<u32>;\n"
# A zero that the driver cannot know. It depends on the lane, since some drivers compile in the
# value of a uniform that decides a branch.
_ZERO, _SET_ZERO = "var<private> zero: u32;\n", "zero = given.zero & ~lane;"
_EXCHANGE = f"var<workgroup> exchange: array<vec2u, {LANES}>;\n"
_WIDTH = f"var<private> {WIDTH}: i32;\n"
_INPUTS = "@builtin(workgroup_id) id: vec3u, @builtin(local_invocation_index) lane: u32"
_SUBGROUP_INPUTS = (
    "@builtin(workgroup_id) id: vec3u, @builtin(subgroup_id) subgroup: u32, "
    "@builtin(subgroup_size) width: u32, @builtin(subgroup_invocation_id) member: u32"
)


def emit(
    name: str, kernel: Kernel, arguments: KernelArguments, target: Target, has_subgroups: bool
) -> Source:
    parts, backing = kernel.parts or (kernel,), arguments.backing_buffer
    if not all(map(fits_int32, parts)):
        raise TooLarge("WebGPU cannot index more than 2**31 elements")
    atomic = {backing(stage.value) for stage in kernel.stages if needs_atomics(stage)}
    code = Statements(arguments, atomic)
    ends: list[Int] = [0]
    for at, part in enumerate(parts):
        with code.block(f"fn part{at}(group: i32, lane: i32)"):
            ends.append(ends[-1] + _write_part(part, code, has_subgroups))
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
            call = f"part{at}(group - ({first}), i32(lane));"
            code.add(f"if (group >= {first} && group < {stop}) {{ {call} }}")
    body = re.sub(r"\b[nc]\d+\b", r"given.\g<0>", "\n".join(code.lines)) + "\n"

    if len(arguments.buffers) > target.max_buffers:
        raise TooLarge(f"this adapter cannot give one kernel {len(arguments.buffers)} tensors")
    written = {backing(stage.value) for stage in kernel.stages}
    head = [_parameters(arguments), _ZERO]
    for at, ((value, _), buffer) in enumerate(arguments.buffers.items()):
        access = "read_write" if value in written else "read"
        word = "atomic<u32>" if value in atomic else "u32"
        head.append(f"@group(0) @binding({at}) var<storage, {access}> {buffer}: array<{word}>;\n")
    has_checks = "&failure" in body
    head += [_FAILURE * has_checks, _EXCHANGE * ("exchange[" in body), _WIDTH * shuffles]
    head.append(matmul.DECLARATIONS * kernel.has_dots)
    letters = ("f" if node.dtype.is_float else "q" for node in arguments.scalars)
    options = {
        "writes": tuple(value in written for value, _ in arguments.buffers),
        "parameters": "q" * len(arguments.numbers) + "".join(letters),
        "has_checks": has_checks,
    }
    text = "\n".join([f"// {name}\n{''.join(head)}", *_helpers_of(body), body])
    return Source(name, text, arguments, ends[-1], options)


def _write_part(part: Kernel, code: Statements, has_subgroups: bool) -> Int:
    if part.has_dots:
        return matmul.TiledProduct(part, code).write()
    if part.reductions:
        return ReductionWriter(part, code, has_subgroups).write()
    return write_elementwise(part, code)


def _parameters(arguments: KernelArguments) -> str:
    fields = {"zero": "u32", **dict.fromkeys(arguments.numbers.values(), "i32")}
    fields |= {name: type_name(node.dtype) for node, name in arguments.scalars.items()}
    listed = ", ".join(f"@size(8) {name}: {kind}" for name, kind in fields.items())
    return f"struct Given {{ {listed} }}\n@group(1) @binding(0) var<uniform> given: Given;\n"


def _helpers_of(body: str) -> list[str]:
    """The source of each helper that the body calls, directly or not."""
    found: dict[str, str] = {}
    texts = [body]
    while texts:
        for name in re.findall(r"\b(\w+)\(", texts.pop()):
            if name not in found and (text := _helper(name)):
                found[name] = text
                texts.append(text)
    return [found[name] for name in sorted(found)]


@functools.cache
def _library() -> dict[str, str]:
    paragraphs = (resources.files(__package__) / "library.wgsl").read_text().split("\n\n")
    named = ((re.search(r"^fn (\w+)", text, re.MULTILINE), text) for text in paragraphs)
    return {match[1]: text[match.start() :].strip() + "\n" for match, text in named if match}


@functools.cache
def _helper(name: str) -> str | None:
    """A function of `library.wgsl`, or one of `FUNCTIONS` printed as WGSL, or else None."""
    op = next((op for op in FUNCTIONS if function_name(op) == name), None)
    if op is None:
        return _library().get(name)
    inputs = "xy"[: len(inspect.signature(FUNCTIONS[op]).parameters)]
    code = Statements(KernelArguments(lambda value: value))
    with code.block(f"fn {name}({', '.join(f'{own}: f32' for own in inputs)}) -> f32"):
        result = FUNCTIONS[op](*(variable(own, FLOAT32) for own in inputs))
        code.add(f"return {code.value(result)};")
    return "\n".join(code.lines) + "\n"
