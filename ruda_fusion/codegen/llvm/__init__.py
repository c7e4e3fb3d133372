"""The compiled CPU backend. llvmlite brings LLVM with it, so no compiler need be installed."""

import functools
import importlib.util
from collections.abc import Sequence

import torch

from ruda_fusion.codegen.backend import Arguments, Source
from ruda_fusion.codegen.cache import KernelCache
from ruda_fusion.codegen.llvm import toolchain
from ruda_fusion.codegen.llvm.emit import emit
from ruda_fusion.codegen.llvm.launch import Entry
from ruda_fusion.codegen.llvm.primitives import is_scalar_call
from ruda_fusion.ir.graph import Graph, Kernel
from ruda_fusion.ir.target import Target
from ruda_fusion.program.plan import Code
from ruda_fusion.program.trace import FRESH_BYTES

# A flush costs the host what writing this many bytes does.
FLUSH_BYTES = 2**20


class LlvmBackend:
    device_type = "cpu"
    # A stream's tile fits the second-level cache, and a transpose's the first.
    target = Target(
        byte_cost=3,
        launch_cost=1e6,
        stream_tile=2**14,
        square_tile=2**12,
        longest_row=2**16,
        parallel_tiles=32,
        loops=True,
        half_arithmetic=False,
        has_threads=False,
    )

    def __init__(self) -> None:
        self._cache = KernelCache()

    def unavailable(self) -> str | None:
        if importlib.util.find_spec("llvmlite") is None:
            return "llvmlite is not installed"
        return toolchain.unsupported()

    def pays(self, graph: Graph, eager_writes: Sequence[tuple[int, bool]]) -> bool:
        """If it spares eager's passes over memory, or its faults on new pages."""
        if any(is_scalar_call(node) for kernel in graph.kernels for node in kernel.nodes):
            return False
        sizes = sorted(nbytes for nbytes, _ in eager_writes)
        spared = sum(sizes[: -len(graph.kernels) or None])
        return spared >= FLUSH_BYTES or any(new and n >= FRESH_BYTES for n, new in eager_writes)

    def pays_to_record(self, nbytes: int) -> bool:
        return nbytes >= FLUSH_BYTES

    def emit(self, name: str, kernel: Kernel, arguments: Arguments) -> Source:
        return emit(name, kernel, arguments, self.target)

    def build(self, sources: Sequence[Source], device: torch.device) -> tuple[list[Code], int]:
        host = toolchain.host()
        compile_ = functools.partial(toolchain.compile_for, host)
        return self._cache.build(sources, f"{toolchain.version()} {host}", compile_, _load)


def _load(source: Source, data: bytes) -> Code:
    owner, address = toolchain.load(data, source.name)
    return Code(source.name, source.text, Entry(owner, address, source.options))
