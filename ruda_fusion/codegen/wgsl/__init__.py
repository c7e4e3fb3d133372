"""The backend for WebGPU, which prints kernels in its shading language, WGSL.

It serves the `wgpu` device, which has no eager kernels, so a context cannot name it. The source
needs no optional feature of WebGPU, and uses subgroups only where the adapter has them. Memory is
read as 32-bit words, and every other type is unpacked from those.

    emit.py         the whole shader: its bindings, its parameters, its entry point
    elementwise.py  reductions.py  matmul.py    map each kind of kernel onto workgroups
    staged.py       narrow stores in odd rows   workgroups.py   what all of those share
    rows.py         a team's loops over a row   teams.py        combines the lanes' totals
    values.py       nodes, loads and stores     buffers.py      the type of each buffer
    primitives.py   each primitive and cast     functions.py    mathematical functions
    library.wgsl    helpers that work on bits   shortcuts.wgsl  faster forms, for some drivers
    helpers.py      picks the helpers that a shader calls
"""

from collections.abc import Sequence

import torch

from ruda_fusion.caching.lru import Lru
from ruda_fusion.codegen.backend import Backend, KernelArguments, Obstacle, Source
from ruda_fusion.codegen.cache import MAX_KERNELS_IN_MEMORY
from ruda_fusion.codegen.wgsl.emit import emit
from ruda_fusion.codegen.wgsl.workgroups import Abilities
from ruda_fusion.ir.graph import Graph, Kernel
from ruda_fusion.ir.target import Target
from ruda_fusion.trace.plan import Code, Shader

# WebGPU promises a kernel this many buffers. One of them is the flag for bad indices.
MIN_BINDINGS = 8
_CORE = Abilities()


class WgslBackend(Backend):
    """Generates WGSL for an adapter that binds so many buffers. Its driver compiles that."""

    device_type = "wgpu"
    min_op_bytes = 0

    def __init__(self, bindings: int = MIN_BINDINGS, abilities: Abilities = _CORE) -> None:
        self._abilities = abilities
        self.target = Target(
            byte_cost=5,
            launch_cost=6e7,
            stream_tile=1024,
            square_tile=4096,
            longest_row=16384,
            parallel_tiles=16 if abilities.is_software else 128,
            loops=True,
            half_arithmetic=False,
            is_gpu=True,
            max_buffers=bindings - 1,
            moves_words=True,
            mixes_reductions=False,
        )
        self._known: Lru[str, Code] = Lru(MAX_KERNELS_IN_MEMORY)

    def unavailable(self, device: torch.device | None = None) -> Obstacle | None:
        return None

    def fingerprint(self, device: torch.device) -> str | None:
        return None

    def pays(self, graph: Graph, eager_writes: Sequence[tuple[int, bool]]) -> bool:
        return True

    def emit(self, name: str, kernel: Kernel, arguments: KernelArguments) -> Source:
        return emit(name, kernel, arguments, self.target, self._abilities)

    def build(self, sources: Sequence[Source], device: torch.device) -> tuple[list[Code], int]:
        codes, new = [], 0
        for source in sources:
            if (code := self._known.get(source.text)) is None:
                code = Code(source.name, source.text, Shader(**source.options))
                self._known[source.text], new = code, new + 1
            codes.append(code)
        return codes, new
