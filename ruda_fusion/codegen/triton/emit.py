"""Writes a kernel as the source of a Triton function.

Small independent kernels may share one launch, as its *parts* (horizontal fusion). Each part then
takes its own range of program ids, behind an `if`.
"""

import itertools
from collections.abc import Collection, Mapping

from ruda_fusion.codegen.backend import KernelArguments, Source
from ruda_fusion.codegen.triton.attention import AttentionWriter
from ruda_fusion.codegen.triton.body import Body
from ruda_fusion.codegen.triton.helpers import definitions
from ruda_fusion.codegen.triton.indexing import program_count
from ruda_fusion.codegen.triton.matmul import MatmulWriter
from ruda_fusion.codegen.triton.persistent import PersistentMatmulWriter
from ruda_fusion.codegen.triton.primitives import signature_name
from ruda_fusion.codegen.triton.sweeps import SweepWriter
from ruda_fusion.codegen.triton.tile import TileWriter
from ruda_fusion.codegen.widths import fits_int32
from ruda_fusion.ir.graph import Kernel
from ruda_fusion.ir.target import WARP
from ruda_fusion.symbolic import Int

# A thread block has at most 1,024 threads.
MAX_WARPS = 32
# The features of a head whose rows fill 128 bytes.
MIN_WIDE_HEAD = 64
_HEADER = """\
import triton
import triton.language as tl
from triton.language.extra import libdevice
"""


def emit(name: str, kernel: Kernel, arguments: KernelArguments) -> Source:
    """Return the kernel's source, with its grid and the options that `toolchain` compiles by."""
    parts, body = kernel.parts or (kernel,), Body()
    wide = not all(map(fits_int32, parts))
    warps = max(
        min(max(1, part.lanes // part.elements_per_thread // WARP), MAX_WARPS) for part in parts
    )
    ends: list[Int] = list(itertools.accumulate(map(program_count, parts), initial=0))
    multiples, likely = dict[str, int](), dict[str, int]()
    for part, (first, stop) in zip(parts, itertools.pairwise(ends), strict=True):
        writer_class = MatmulWriter if part.has_dots else TileWriter
        writer_class = AttentionWriter if part.attends else writer_class
        writer_class = SweepWriter if part.scores else writer_class
        writer_class = PersistentMatmulWriter if part.programs else writer_class
        writer = writer_class(part, arguments, body, wide, WARP * warps)
        if kernel.parts:
            start, end = arguments.variable(first) if first else 0, arguments.variable(stop)
            with body.block(f"if (tl.program_id(0) >= {start}) & (tl.program_id(0) < {end}):"):
                writer.write(f"(tl.program_id(0) - {start})")
        else:
            writer.write("tl.program_id(0)")
        multiples |= writer.multiples()
        likely |= writer.indexer.likely_multiples

    types = {
        **{text: f"*{signature_name(dtype)}" for (_, dtype), text in arguments.buffers.items()},
        **dict.fromkeys(arguments.numbers.values(), "i64" if wide else "i32"),
        **{text: signature_name(node.dtype) for node, text in arguments.scalars.items()},
    }
    lines = "\n".join(body.lines)
    functions, parameters = definitions(lines), ", ".join(types)
    if likely:
        functions.append(f"def tile({parameters}):\n{lines}")
        lines = _versioned(types, likely)
    functions.append(f"def {name}({parameters}):\n{lines}")
    options = {
        "types": types,
        "multiples": multiples,
        "warps": warps,
        "older_dots": _has_narrow_dots(kernel),
        "asserts": any(node.op == "check" for node in kernel.nodes),
    }
    text = _HEADER + "".join(f"\n\n@triton.jit\n{function}\n" for function in functions)
    return Source(name, text, arguments, kernel.programs or ends[-1], options)


def _has_narrow_dots(kernel: Kernel) -> bool:
    """Whether `toolchain` must keep the kernel's dots from the newest instructions."""
    heads = (dim.block for dim in kernel.tile if dim.mode == "whole")
    return bool(kernel.scores) or (kernel.attends and min(heads) < MIN_WIDE_HEAD)


def _versioned(parameters: Collection[str], likely: Mapping[str, int]) -> str:
    """A body that calls `tile` in two versions. In one, Triton can see the likely multiples."""
    test = " & ".join(f"({name} % {factor} == 0)" for name, factor in likely.items())
    rounded = (f"{n} // {likely[n]} * {likely[n]}" if n in likely else n for n in parameters)
    lines = f"if {test}:", f"    tile({', '.join(rounded)})", "else:"
    return "\n".join(f"    {line}" for line in (*lines, f"    tile({', '.join(parameters)})"))
