"""The interface of a device, with the behaviour of one that we know nothing about."""

import math
import os
import platform
import time
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import UntypedStorage

from ruda_fusion.devices.launchers import LoadedKernel, PythonLauncher
from ruda_fusion.trace.features import DeviceFeatures
from ruda_fusion.trace.plan import Code

Work = Callable[[], object]


class KernelRefused(RuntimeError):
    """A device cannot load a kernel. The message gives the cause and the remedy."""


class Device:
    """One of PyTorch's devices, as the executor, the tuner and replays use it."""

    # What it supports.

    # How its eager kernels round. With None, no op on it is recorded.
    features: DeviceFeatures | None = None
    # Whether it records its own ops, and has them compiled elsewhere, as `tensors/` does. An op on
    # it never raises for the values of its operands.
    is_lazy = False
    # Whether its work is queued on streams, and is not yet done when a call returns.
    has_streams = False
    # Whether a plan can be captured as a CUDA graph.
    has_graphs = False
    # The address of a storage must be a multiple of this, for a kernel to take it.
    alignment = 1
    # Buffers of this size or more ask the system for huge pages.
    huge_page_bytes: int | None = None

    def __init__(self, place: torch.device) -> None:
        self.place = place

    @property
    def name(self) -> str:
        """The hardware, for people."""
        return f"{platform.machine()}, {torch.get_num_threads()} threads"

    @property
    def timing_key(self) -> tuple[object, ...]:
        """All that a timing on it depends on, so that a stale one is never looked at."""
        return platform.node(), platform.machine(), torch.get_num_threads()

    @property
    def missing_types(self) -> tuple[torch.dtype, ...]:
        """The types that no tensor on it may have."""
        return ()

    @property
    def generator(self) -> torch.Generator:
        """The generator that its random ops draw from by default."""
        return torch.default_generator

    @property
    def random_threads(self) -> int | None:
        """The most threads of its eager random kernels, if ours can give their numbers."""
        return None

    # Allocating.

    def allocate(self, nbytes: int) -> UntypedStorage:
        """New memory from PyTorch's allocator, which the executor uses too."""
        return UntypedStorage(nbytes, device=self.place)

    @property
    def total_bytes(self) -> float:
        if not hasattr(os, "sysconf"):
            return math.inf
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")

    @property
    def spare_bytes(self) -> float:
        """About how much memory a measurement may take."""
        return self.total_bytes / 2

    def empty_cache(self) -> None:
        """Hand the memory that no tensor has back to the system."""

    # Loading and launching.

    def load(self, code: Code) -> LoadedKernel:
        """Make a compiled kernel ready, and say how the executor launches it."""
        if not callable(code.compiled):
            raise TypeError(f"{self.place} cannot run a {type(code.compiled).__name__}")
        return LoadedKernel(PythonLauncher(code.compiled))

    # Replaying on a lazy device. The steps are `RecordedOp`s, which may have symbols.

    def why_not_replayed(self, steps: Sequence[Any]) -> str | None:
        """Why it cannot take a call's steps at once, if it cannot."""
        return None

    def prepare(self, steps: Sequence[Any], wanted: Collection[int]) -> Callable[[Any, Any], None]:
        """A function that takes a binding and a graph's storages, and records all the steps.

        It fills in the `wanted` slots that the steps make.
        """
        raise NotImplementedError

    # Ordering.

    def synchronize(self) -> None:
        """Wait until all queued work is done."""
        torch.accelerator.synchronize(self.place)

    def is_capturing(self) -> bool:
        """Whether the current stream is being captured into a graph."""
        return False

    @property
    def capture_query(self) -> int:
        """The address of a C function like `cuStreamIsCapturing`, for the engine, or zero."""
        return 0

    # Timing.

    def seconds(self, work: Work, calls: int = 10, rounds: int = 3) -> float:
        """How long a call keeps the device busy, in the best round of calls back to back.

        One more call comes first, to warm up. Caches are not flushed.
        """
        work()
        return min(self._wall_seconds(work, calls)[1] for _ in range(rounds))

    def host_seconds(self, work: Work, calls: int = 100, rounds: int = 3) -> float:
        """How long a call takes to return, in the best round. The device may still be working."""
        work()
        return min(self._wall_seconds(work, calls)[0] for _ in range(rounds))

    def _wall_seconds(self, work: Work, calls: int) -> tuple[float, float]:
        """The seconds per call until the last has returned, and until the device has finished."""
        self.synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            work()
        returned = time.perf_counter()
        self.synchronize()
        return (returned - start) / calls, (time.perf_counter() - start) / calls
