"""All calls into Triton's compiler. Compiling needs no GPU.

Workers run this too, so it imports nothing of the package's until a function needs it.
"""

from __future__ import annotations

import functools
import hashlib
import importlib.metadata
import importlib.util
import json
import linecache
import os
import re
import subprocess
import threading
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from ruda_fusion.codegen.backend import Source

# Triton's defaults contract to FMA and flush denormals, and either changes eager's bits.
OPTIONS = {"enable_fp_fusion": False, "enable_reflect_ftz": False, "sanitize_overflow": False}
# The variables that name other assemblers than those that come with Triton.
_ASSEMBLERS = {"TRITON_PTXAS_PATH": "ptxas", "TRITON_PTXAS_BLACKWELL_PATH": "ptxas-blackwell"}
# ptxas 12.8 and 12.9 can lose the constant operand of an instruction on two 16-bit integers, and
# LLVM makes such instructions of small indices. So each becomes two instructions on one integer.
_PACKED_INTEGERS = re.compile(r"\b(add|min|max)\.([su]16)x2\s+([^,]+),\s*([^,]+),\s*([^;]+);")
_ONE_HALF_AT_A_TIME = (
    r"{ .reg .b16 a, b, c, d; mov.b32 {a, b}, \4; mov.b32 {c, d}, \5; "
    r"\1.\2 a, a, c; \1.\2 b, b, d; mov.b32 \3, {a, b}; }"
)
# Triton loads the operands of a `tl.dot` in a loop so many steps ahead, through shared memory. A
# kernel that then needs more than a block can have, by compute capability, gets fewer.
MAX_STAGES, _SHARED_KB = 3, {80: 163, 87: 163, 90: 227, 100: 227, 103: 227}
# Before version 13.1, ptxas can get the operands of Hopper's `wgmma` wrong, in kernels with several
# narrow dots. Such a kernel gets the instructions of this architecture, which later ones have too.
_WITHOUT_WGMMA = "sm80"
_LETTERS = {"i32": "i", "i64": "q", "fp32": "f", "fp64": "d"}
# Some releases of Python cannot safely parse source on several threads at once.
_parsing = threading.Lock()


class GpuBinary(NamedTuple):
    """A compiled kernel: its machine code (`image`), its assembly, and what a launch must know."""

    image: bytes
    assembly: str
    symbol: str
    parameters: int
    threads: int
    shared_bytes: int
    # The global memory in which each block keeps its tensor descriptors.
    scratch_bytes: int = 0


def import_compiler() -> None:
    # The package itself comes first. Threads that began with its parts would see those half made.
    import triton
    import triton.compiler  # noqa: F401


def _jit_function(source: Source) -> Any:
    """Return the kernel's `triton.jit` function. Triton reads its source through `linecache`."""
    path = f"<{source.name} {hashlib.sha256(source.text.encode()).hexdigest()[:16]}>"
    lines = source.text.splitlines(keepends=True)
    scope: dict[str, Any] = {"__name__": __name__}
    with _parsing:
        linecache.cache[path] = (len(source.text), None, lines, path)
        try:
            exec(compile(source.text, path, "exec"), scope)
        finally:
            del linecache.cache[path]
    return scope[source.name]


def compile_for_cuda(source: Source, capability: int) -> GpuBinary:
    """Compile for an NVIDIA GPU. `capability` is 90 for sm_90."""
    older = {"arch": _WITHOUT_WGMMA} if source.options["older_dots"] and capability >= 90 else {}
    # Line numbers would make a binary three times as large, for a source that is in no file.
    more = {"ptx_options": "-suppress-debug-info", **older}
    for stages in range(MAX_STAGES, 0, -1):
        outputs, metadata = _compile(source, "cuda", capability, 32, num_stages=stages, **more)
        if metadata["shared"] <= _SHARED_KB.get(capability, 99) * 1024:
            break
    ptx = outputs["ptx"]
    declaration = ptx[ptx.index(".entry") :].partition(")")[0]
    parameters = len(re.findall(r"\.param\s", declaration))
    symbol, threads = metadata["name"], 32 * metadata["num_warps"]
    memory = metadata["shared"], metadata["global_scratch_size"]
    return GpuBinary(outputs["cubin"], ptx, symbol, parameters, threads, *memory)


def compile_for_rocm(source: Source, architecture: str) -> GpuBinary:
    """Compile a kernel's portable form for an AMD GPU, such as "gfx942"."""
    # The cards for data centres are the gfx9 family, whose wavefronts are twice as wide.
    lanes = 64 if architecture.startswith("gfx9") else 32
    outputs, metadata = _compile(source, "hip", architecture, lanes)
    assembly = outputs["amdgcn"]
    parameters = len(re.findall(r"\.value_kind:\s+(?:global_buffer|by_value)", assembly))
    symbol, threads = metadata["name"], lanes * metadata["num_warps"]
    return GpuBinary(outputs["hsaco"], assembly, symbol, parameters, threads, metadata["shared"])


def compile_to_entry(architecture: Any, source: Source) -> bytes:
    """Compile to an entry of the kernel cache: a line of what a launch must know, and the image.

    The architecture is a number for NVIDIA, and a name for AMD.
    """
    compile_ = compile_for_rocm if isinstance(architecture, str) else compile_for_cuda
    binary = compile_(source, architecture)
    letters = "".join(_LETTERS.get(kind, "P") for kind in source.options["types"].values())
    # Triton's own parameters come last. The first is the address of the scratch memory.
    layout = letters.ljust(binary.parameters, "P")
    header = [binary.symbol, layout, binary.threads, binary.shared_bytes]
    header += [binary.scratch_bytes, len(letters)]
    return json.dumps(header).encode() + b"\n" + binary.image


@functools.cache
def versions() -> str:
    """The versions of Triton, of its assemblers and of our repairs, found without an import."""
    # Some builds of PyTorch give Triton another name.
    names = "triton", "pytorch-triton", "triton-windows", "triton-rocm", "pytorch-triton-rocm"
    found = (own.version for name in names for own in importlib.metadata.distributions(name=name))
    spec: Any = importlib.util.find_spec("triton")
    bundled = Path(spec.origin).with_name("backends") / "nvidia" / "bin"
    tools = [os.environ.get(name) or bundled / tool for name, tool in _ASSEMBLERS.items()]
    triton = next(found, None) or importlib.import_module("triton").__version__
    return " ".join([f"triton {triton}", *map(_version_of, tools), _PACKED_INTEGERS.pattern])


def _version_of(tool: str | Path) -> str:
    try:
        return subprocess.run([tool, "--version"], capture_output=True, text=True).stdout
    except OSError:
        return ""


def _compile(
    source: Source, vendor: str, architecture: int | str, warp_size: int, **more: Any
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Run Triton's stages, and return the output of each, and the kernel's metadata.

    `triton.compile` would also store every stage in Triton's own cache, which has no bound.
    """
    import_compiler()
    from triton._C.libtriton import ir
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource, make_backend

    types, multiples = source.options["types"], source.options["multiples"]
    hints = {
        (at,): [["tt.divisibility", multiples[name]]]
        for at, name in enumerate(types)
        if name in multiples
    }
    warps = max(1, source.options["warps"] * 32 // warp_size)
    kernel = ASTSource(_jit_function(source), types, {}, hints)
    target = GPUTarget(vendor, architecture, warp_size)
    backend, context, stages, outputs = make_backend(target), ir.context(), dict[str, Any](), {}
    asked = {"num_warps": warps, "debug": source.options["asserts"], **OPTIONS, **more}
    options = backend.parse_options(asked)
    metadata = {"target": target, **vars(options)}
    backend.add_stages(stages, options, kernel.language)
    ir.load_dialects(context)
    backend.load_dialects(context)
    helpers = backend.get_codegen_implementation(options), backend.get_module_map()
    module = kernel.make_ir(target, options, *helpers, context)
    for name, stage in stages.items():
        module = stage(module, metadata)
        if name == "ptx":
            module = _PACKED_INTEGERS.sub(_ONE_HALF_AT_A_TIME, module)
        # The earlier stages give modules that must not outlive their context.
        if isinstance(module, str | bytes):
            outputs[name] = module
    return outputs, metadata
