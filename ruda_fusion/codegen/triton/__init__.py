"""The backend for NVIDIA's and AMD's GPUs. Triton is imported only when a kernel is in no cache."""

import functools
import importlib.util
import json
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from ruda_fusion.codegen import pool
from ruda_fusion.codegen.backend import Backend, KernelArguments, Obstacle, Source
from ruda_fusion.codegen.cache import KernelCache
from ruda_fusion.codegen.triton import first_use
from ruda_fusion.codegen.triton.emit import emit
from ruda_fusion.codegen.triton.helpers import portable
from ruda_fusion.codegen.triton.toolchain import OPTIONS, compile_to_entry, versions
from ruda_fusion.ir.graph import Graph, Kernel
from ruda_fusion.ir.target import Target
from ruda_fusion.trace.plan import Code, DeviceBinary

TURING, AMPERE, HOPPER = 75, 80, 90
# PyTorch does not tell how much shared memory a block may have on an AMD GPU. Each has this much.
_AMD_SHARED_BYTES = 2**16


class TritonBackend(Backend):
    """Generates Triton source, and compiles it to machine code."""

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
            return Obstacle("Triton is not installed", "a CUDA or ROCm build of torch brings it")
        if not torch.cuda.is_available():
            remedy = "if there is one, check its driver, and install a CUDA or ROCm build of torch"
            return Obstacle("PyTorch sees no GPU", remedy)
        gpus: Any = [device] if device else range(torch.cuda.device_count())
        if not any(isinstance(own, str) or own >= TURING for own in map(_architecture, gpus)):
            cause = "Triton needs a GPU of compute capability 7.5 or later"
            return Obstacle(cause, "to fuse on a GPU, use a Turing card or a newer one")
        if device and _needs_portable_form(device):
            return first_use.objection(device.index or 0, self.fingerprint(device))
        return None

    def for_device(self, device: torch.device) -> Backend:
        if _architecture(device) == HOPPER:
            return _hopper_backend(torch.cuda.get_device_properties(device).multi_processor_count)
        return _portable_backend() if _needs_portable_form(device) else self

    def fingerprint(self, device: torch.device) -> str | None:
        # A convolution's layout depends on which kernel cuDNN picks for this card.
        card = torch.cuda.get_device_name(device)
        return f"{versions()} {_architecture(device)} {card} {_library_versions()}"

    def pays(self, graph: Graph, eager_writes: Sequence[tuple[int, bool]]) -> bool:
        return True

    def emit(self, name: str, kernel: Kernel, arguments: KernelArguments) -> Source:
        return emit(name, kernel, arguments)

    def expect(self, kernels: int, device: torch.device) -> None:
        pool.expect(_tool(device), kernels)

    def compile_ahead(self, sources: Sequence[Source], device: torch.device) -> None:
        self._cache.compile_ahead(sources, _environment(device), _tool(device))

    def build(self, sources: Sequence[Source], device: torch.device) -> tuple[list[Code], int]:
        codes, compiled = self._cache.build(sources, _environment(device), _tool(device), _load)
        properties = torch.cuda.get_device_properties(device)
        # At this point the ops can still run in PyTorch. After a failed launch their results are
        # lost.
        most = getattr(properties, "shared_memory_per_block_optin", math.inf)
        most = _AMD_SHARED_BYTES if torch.version.hip else most
        for code in codes:
            if isinstance(code.compiled, DeviceBinary) and code.compiled.shared_bytes > most:
                raise RuntimeError(f"{code.name} needs more shared memory than this GPU has")
        return codes, compiled


class PortableBackend(TritonBackend):
    """Generates kernels with none of the instructions that came with Ampere, for Turing and AMD.

    It uses no matrix units, so dense matmuls and most attention stay with the libraries.
    """

    target = replace(TritonBackend.target, half_arithmetic=False, matrix_units=False)

    def emit(self, name: str, kernel: Kernel, arguments: KernelArguments) -> Source:
        source = super().emit(name, kernel, arguments)
        return replace(source, text=portable(source.text))


class HopperBackend(TritonBackend):
    """Also generates large matmuls, which beat the library only with this card's copy engine."""

    def __init__(self, multiprocessors: int) -> None:
        super().__init__()
        self.target = replace(self.target, persistent_tiles=2 * multiprocessors)


_portable_backend = functools.cache(PortableBackend)
_hopper_backend = functools.cache(HopperBackend)
# This names cuDNN's version. `cudnn.version()` would raise if any of the machine's GPUs is too old.
_library_versions = functools.cache(torch.__config__.show)


def _architecture(device: torch.device | int) -> int | str:
    """A compute capability, such as 90, or the name of an AMD chip, such as "gfx942"."""
    properties: Any = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        return properties.gcnArchName.partition(":")[0]
    return 10 * properties.major + properties.minor


def _tool(device: torch.device) -> pool.Tool:
    return pool.Tool(compile_to_entry, _architecture(device))


def _environment(device: torch.device) -> str:
    return f"{versions()} {OPTIONS} {_architecture(device)}"


def _needs_portable_form(device: torch.device) -> bool:
    return isinstance(architecture := _architecture(device), str) or architecture < AMPERE


def _load(source: Source, data: bytes) -> Code:
    header, _, image = data.partition(b"\n")
    return Code(source.name, source.text, DeviceBinary(image, *json.loads(header)))
