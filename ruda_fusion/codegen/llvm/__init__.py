"""The compiled CPU backend. llvmlite brings LLVM with it, so no compiler need be installed."""

import functools
from collections.abc import Sequence

import torch

from ruda_fusion.codegen import pool
from ruda_fusion.codegen.backend import Backend, KernelArguments, Obstacle, Source
from ruda_fusion.codegen.cache import KernelCache
from ruda_fusion.codegen.costs import host_fingerprint
from ruda_fusion.codegen.llvm import library, objects, toolchain
from ruda_fusion.codegen.llvm.emit import emit
from ruda_fusion.codegen.llvm.estimate import beats_eager
from ruda_fusion.ir.graph import Graph, Kernel
from ruda_fusion.ir.target import Target
from ruda_fusion.trace.plan import Code, HostFunction

# A smaller matmul gains too little to be worth compiling.
MIN_PRODUCTS = 2**23


class LlvmBackend(Backend):
    """Generates LLVM IR, and compiles it for the host."""

    device_type = "cpu"
    min_op_bytes = 2**16

    def __init__(self) -> None:
        self._cache = KernelCache()

    @functools.cached_property
    def target(self) -> Target:  # type: ignore[override]
        """A stream's tile fits the second-level cache, and a transpose's the first."""
        return Target(
            byte_cost=3,
            launch_cost=1e6,
            stream_tile=2**14,
            square_tile=2**12,
            longest_row=2**16,
            parallel_tiles=32,
            loops=True,
            half_arithmetic=False,
            is_gpu=False,
            vector_lanes=None if toolchain.unsupported() else toolchain.vector_bytes() // 4,
            fewest_dense_products=MIN_PRODUCTS if _blas_is_slow() else None,
        )

    def unavailable(self, device: torch.device | None = None) -> Obstacle | None:
        return toolchain.unsupported()

    def fingerprint(self, device: torch.device) -> str | None:
        machine = toolchain.version(), toolchain.host(), list(library.symbols())
        return f"{machine} {host_fingerprint()}"

    def pays(self, graph: Graph, eager_writes: Sequence[tuple[int, bool]]) -> bool:
        return beats_eager(graph, eager_writes, self.target)

    def emit(self, name: str, kernel: Kernel, arguments: KernelArguments) -> Source:
        return emit(name, kernel, arguments, self.target)

    def expect(self, kernels: int, device: torch.device) -> None:
        pool.expect(_tool(), kernels)

    def compile_ahead(self, sources: Sequence[Source], device: torch.device) -> None:
        self._cache.compile_ahead(sources, _environment(), _tool())

    def build(self, sources: Sequence[Source], device: torch.device) -> tuple[list[Code], int]:
        return self._cache.build(sources, _environment(), _tool(), _load)


def _tool() -> pool.Tool:
    return pool.Tool(objects.compile_for, tuple(toolchain.host()))


def _environment() -> str:
    return f"{toolchain.version()} {toolchain.host()}"


def _blas_is_slow() -> bool:
    """Whether PyTorch uses MKL on an AMD CPU with AVX-512.

    It is half as fast as our matmul there.
    """
    if toolchain.unsupported() or not torch.backends.mkl.is_available():
        return False
    return toolchain.host().cpu.startswith("znver") and toolchain.has_feature("avx512f")


def _load(source: Source, data: bytes) -> Code:
    owner, address = toolchain.load(data, source.name)
    return Code(source.name, source.text, HostFunction(address, source.options, owner))
