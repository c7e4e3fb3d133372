"""The CUDA backend. Triton is imported only when a kernel is in no cache."""

import importlib.metadata
import importlib.util
import json
import math
from collections.abc import Sequence
from typing import Any

import torch

from ruda_fusion.codegen.backend import KernelArguments, Obstacle, Source
from ruda_fusion.codegen.cache import KernelCache
from ruda_fusion.codegen.pool import Tool
from ruda_fusion.codegen.triton.emit import emit
from ruda_fusion.codegen.triton.toolchain import OPTIONS, compile_to_entry, versions
from ruda_fusion.ir.graph import Graph, Kernel
from ruda_fusion.ir.target import Target
from ruda_fusion.trace.plan import Code, DeviceBinary


class TritonBackend:
    """Generates Triton source, and compiles it to a cubin."""

    device_type = "cuda"
    min_op_bytes = 0
    # On an H100 about twenty instructions hide behind four bytes, and a launch costs what
    # 12 MB do. Tiles of 1,024 elements copy fastest.
    target = Target(
        byte_cost=5,
        launch_cost=6e7,
        stream_tile=1024,
        square_tile=4096,
        longest_row=16384,
        parallel_tiles=256,
        loops=True,
        half_arithmetic=True,
        is_gpu=True,
        matrix_units=True,
        recomputed_bytes=2**22,
    )

    def __init__(self) -> None:
        self._cache = KernelCache()

    def unavailable(self, device: torch.device | None = None) -> Obstacle | None:
        if importlib.util.find_spec("triton") is None:
            return Obstacle("Triton is not installed", "a CUDA build of torch brings it")
        if torch.version.cuda is None or not torch.cuda.is_available():
            remedy = "if there is one, check `nvidia-smi` and install a CUDA build of torch"
            return Obstacle("PyTorch sees no NVIDIA GPU", remedy)
        gpus: Any = [device] if device else range(torch.cuda.device_count())
        if max(map(torch.cuda.get_device_capability, gpus)) < (8, 0):
            cause = "Triton needs a GPU of compute capability 8.0 or later"
            return Obstacle(cause, "to fuse on a GPU, use an Ampere card or a newer one")
        return None

    def fingerprint(self, device: torch.device) -> str | None:
        properties = torch.cuda.get_device_properties(device)
        # A convolution's layout depends on which kernel cuDNN picks for this card.
        card = f"{properties.name} cudnn {torch.backends.cudnn.version()}"
        return f"{versions()} sm_{properties.major}{properties.minor} {card}"

    def pays(self, graph: Graph, eager_writes: Sequence[tuple[int, bool]]) -> bool:
        return True

    def emit(self, name: str, kernel: Kernel, arguments: KernelArguments) -> Source:
        return emit(name, kernel, arguments)

    def build(self, sources: Sequence[Source], device: torch.device) -> tuple[list[Code], int]:
        properties: Any = torch.cuda.get_device_properties(device)
        major, minor = properties.major, properties.minor
        environment = f"{versions()} {OPTIONS} sm_{major}{minor}"
        compile_ = Tool(compile_to_entry, 10 * major + minor)
        codes, compiled = self._cache.build(sources, environment, compile_, _load)
        # At this point the ops can still run in PyTorch. After a failed launch their results are
        # lost.
        most = getattr(properties, "shared_memory_per_block_optin", math.inf)
        for code in codes:
            if isinstance(code.compiled, DeviceBinary) and code.compiled.shared_bytes > most:
                raise RuntimeError(f"{code.name} needs more shared memory than this GPU has")
        return codes, compiled


def _load(source: Source, data: bytes) -> Code:
    header, _, image = data.partition(b"\n")
    return Code(source.name, source.text, DeviceBinary(image, *json.loads(header)))
