"""The CPU backend that needs no compiler: numpy on tiles that fit the cache, on several threads."""

import marshal
import sys
from collections.abc import Sequence
from typing import Any

import torch

from ruda_fusion.codegen.backend import Backend, KernelArguments, Obstacle, Source
from ruda_fusion.codegen.cache import KernelCache
from ruda_fusion.codegen.costs import host_fingerprint
from ruda_fusion.codegen.numpy.emit import emit
from ruda_fusion.codegen.numpy.estimate import beats_eager
from ruda_fusion.ir.graph import Graph, Kernel
from ruda_fusion.ir.target import Target
from ruda_fusion.trace.ops import FRESH_BYTES
from ruda_fusion.trace.plan import Code


class NumpyBackend(Backend):
    """Generates Python source that calls numpy."""

    device_type = "cpu"
    # Smaller results stay in the allocator's hands, where eager is the faster.
    min_op_bytes = FRESH_BYTES
    # An operation is a pass over a tile in the second-level cache, about as dear as a byte
    # from memory. A tile of 2**16 floats leaves room there for a few temporaries.
    target = Target(
        byte_cost=1,
        launch_cost=2e5,
        stream_tile=2**16,
        square_tile=2**16,
        longest_row=2**17,
        parallel_tiles=1,
        loops=False,
        half_arithmetic=False,
        is_gpu=False,
    )

    def __init__(self) -> None:
        self._cache = KernelCache()

    def unavailable(self, device: torch.device | None = None) -> Obstacle | None:
        return None

    def fingerprint(self, device: torch.device) -> str | None:
        return f"numpy {host_fingerprint()}"

    def pays(self, graph: Graph, eager_writes: Sequence[tuple[int, bool]]) -> bool:
        return beats_eager(graph, eager_writes)

    def emit(self, name: str, kernel: Kernel, arguments: KernelArguments) -> Source:
        return Source(name, emit(name, kernel, arguments, self.target.stream_tile), arguments)

    def build(self, sources: Sequence[Source], device: torch.device) -> tuple[list[Code], int]:
        return self._cache.build(sources, f"numpy {sys.version}", _compile, _load)


def _compile(source: Source) -> bytes:
    return marshal.dumps(compile(source.text, f"<{source.name}>", "exec"))


def _load(source: Source, data: bytes) -> Code:
    scope: dict[str, Any] = {}
    exec(marshal.loads(data), scope)
    kernel = scope[source.name]  # it makes its own tiles, and so needs no grid
    return Code(source.name, source.text, lambda *arguments: kernel(*arguments[:-1]))
