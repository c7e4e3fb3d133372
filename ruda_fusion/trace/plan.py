"""What the compiler decided. Running it makes no decision."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import UntypedStorage

from ruda_fusion.symbolic.evaluator import Evaluator
from ruda_fusion.trace.trace import OpSignature, Trace


@dataclass(frozen=True, eq=False)
class CudaEntry:
    """A CUDA function. `layout` has a letter of `struct`'s for each of its parameters."""

    image: bytes
    symbol: str
    layout: str
    threads: int
    shared_bytes: int


@dataclass(frozen=True, eq=False)
class CpuEntry:
    """A C function that each of some threads calls with one record. Its grid is how many can help.

    The record has its parameters, as `layout` says, then a zero to count up, and their number.
    """

    address: int
    layout: str
    # What keeps its code in memory.
    owner: object


@dataclass(frozen=True, eq=False)
class Code:
    """A generated kernel. A Python entry takes storages, numbers and scalars, each as a list."""

    name: str
    source: str
    entry: CudaEntry | CpuEntry | Callable[..., None]


class KernelStep(NamedTuple):
    """One run of a kernel. Its arguments are positions among a plan's buffers and numbers, and
    among the trace's scalars."""

    code: Code
    buffers: tuple[int, ...]
    numbers: tuple[int, ...]
    # With each, whether the kernel takes its reciprocal.
    scalars: tuple[tuple[int, bool], ...]
    grid: int
    # The entries that it computes, the buffers that it reads and writes, and why it stands alone.
    source_ops: tuple[int, ...]
    read: tuple[int, ...]
    written: tuple[int, ...]
    boundary: str
    # The bytes that it moves, as a share of its entries' `traffic`.
    traffic_share: float = 1.0


class BufferView(NamedTuple):
    """A tensor in a buffer. Its sizes, strides and offset are positions among a plan's numbers."""

    buffer: int
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int


class LibraryStep(NamedTuple):
    """One call of PyTorch's. It allocates its results, whose buffers then take that memory."""

    signature: OpSignature
    operands: tuple[BufferView, ...]
    results: tuple[BufferView, ...]
    # How many launches come before it, and the scratch buffers that are of no more use by then.
    after: int
    frees: tuple[int, ...]
    # Whether no step before it has changed an input, so that the trace can still be replayed.
    restartable: bool
    # The entry that it computes, and the buffers that it writes.
    origin: int
    written: tuple[int, ...]

    @property
    def source_ops(self) -> tuple[int]:
        return (self.origin,)

    @property
    def read(self) -> tuple[int, ...]:
        return tuple(place.buffer for place in self.operands)


# Called before each run of a provisional plan, with a storage or None for each slot. It must write
# to none of them; only real slots have memory. It returns the final template, or None for not yet.
BeforeRun = Callable[["Plan", Trace, Sequence[UntypedStorage | None]], "Template | None"]


@dataclass(frozen=True)
class Template:
    """A plan for every trace of one family whose numbers pass its guards.

    Buffers are the trace's slots, and after them the plan's scratch memory.
    """

    # From a trace's numbers to the plan's, or None where a guard fails.
    evaluate: Evaluator
    # Each buffer to allocate, with the number that gives its bytes.
    allocations: tuple[tuple[int, int], ...] = ()
    launches: tuple[KernelStep, ...] = ()
    # Entries whose results stay pending, although the kernels may have used their values.
    rematerialized: frozenset[int] = frozenset()
    # Entries that no kernel needed.
    unused: frozenset[int] = frozenset()
    # If set, the entries run in PyTorch instead, for this reason.
    eager_reason: str | None = None
    # Each dying input that ends up holding a result, and the slot that then takes its memory.
    donations: tuple[tuple[int, int], ...] = ()
    # If set, the template is provisional: its plans are not remembered, and Python runs them.
    before_run: BeforeRun | None = None
    calls: tuple[LibraryStep, ...] = ()

    @cached_property
    def called(self) -> frozenset[int]:
        return frozenset(call.origin for call in self.calls)

    @cached_property
    def steps(self) -> list[KernelStep | LibraryStep]:
        """In the order that they run."""
        steps: list[KernelStep | LibraryStep] = list(self.launches)
        for earlier, call in enumerate(self.calls):
            steps.insert(earlier + call.after, call)
        return steps


class Plan(NamedTuple):
    template: Template
    numbers: tuple[int, ...]


class Compiled(NamedTuple):
    template: Template
    # How many of its kernels were in no cache.
    new_kernels: int = 0
