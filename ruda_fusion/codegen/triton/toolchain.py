"""All calls into Triton's compiler. Compiling needs no GPU."""

import hashlib
import linecache
import re
import threading
from dataclasses import replace
from typing import Any, NamedTuple

from ruda_fusion.codegen.backend import Source
from ruda_fusion.codegen.triton.helpers import portable

# Triton's defaults contract to FMA and flush denormals, and either changes eager's bits.
OPTIONS = {"enable_fp_fusion": False, "enable_reflect_ftz": False, "sanitize_overflow": False}
# Some releases of Python cannot safely parse source on several threads at once.
_parsing = threading.Lock()


class CudaBinary(NamedTuple):
    """A compiled kernel: its cubin (`image`), its PTX, and what a launch must know of it."""

    image: bytes
    ptx: str
    symbol: str
    parameters: int
    threads: int
    shared_bytes: int


def _jit_function(source: Source) -> Any:
    """Return the kernel's `triton.jit` function. Triton reads its source through `linecache`."""
    path = f"<{source.name} {hashlib.sha256(source.text.encode()).hexdigest()[:16]}>"
    linecache.cache[path] = (len(source.text), None, source.text.splitlines(keepends=True), path)
    scope: dict[str, Any] = {"__name__": __name__}
    with _parsing:
        try:
            exec(compile(source.text, path, "exec"), scope)
        finally:
            del linecache.cache[path]
    return scope[source.name]


def compile_for_cuda(source: Source, capability: int) -> CudaBinary:
    """Compile for an NVIDIA GPU. `capability` is 90 for sm_90."""
    kernel = _compile(source, "cuda", capability, 32)
    ptx, metadata = kernel.asm["ptx"], kernel.metadata
    declaration = ptx[ptx.index(".entry") :].partition(")")[0]
    parameters = len(re.findall(r"\.param\s", declaration))
    threads = 32 * metadata.num_warps
    return CudaBinary(kernel.asm["cubin"], ptx, metadata.name, parameters, threads, metadata.shared)


def compile_for_rocm(source: Source, architecture: str) -> bytes:
    """Compile the portable form to a code object for an AMD GPU. Nothing launches it yet."""
    kernel = _compile(replace(source, text=portable(source.text)), "hip", architecture, 64)
    return kernel.asm["hsaco"]


def _compile(source: Source, vendor: str, architecture: int | str, warp_size: int) -> Any:
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    types, multiples = source.options["types"], source.options["multiples"]
    hints = {
        (at,): [["tt.divisibility", multiples[name]]]
        for at, name in enumerate(types)
        if name in multiples
    }
    warps = max(1, source.options["warps"] * 32 // warp_size)
    return triton.compile(
        ASTSource(_jit_function(source), types, {}, hints),
        target=GPUTarget(vendor, architecture, warp_size),
        options={"num_warps": warps, "debug": source.options["asserts"], **OPTIONS},
    )
