"""What the compiler decided. Running it makes no decision."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from ruda_fusion.symbolic.evaluator import Evaluator


@dataclass(frozen=True, eq=False)
class CudaEntry:
    """A CUDA function. `layout` has a letter of `struct`'s for each of its parameters."""

    image: bytes
    symbol: str
    layout: str
    threads: int
    shared_bytes: int


@dataclass(frozen=True, eq=False)
class Code:
    """A generated kernel. A Python entry takes storages, numbers and scalars, each as a list."""

    name: str
    source: str
    entry: CudaEntry | Callable[..., None]


class Launch(NamedTuple):
    """One run of a kernel. Its arguments are positions among a plan's buffers and numbers, and
    among the trace's scalars."""

    code: Code
    buffers: tuple[int, ...]
    numbers: tuple[int, ...]
    # With each, whether the kernel takes its reciprocal.
    scalars: tuple[tuple[int, bool], ...]
    grid: int
    # For dumps: the entries that it computes, the buffers that it writes, and why it stands alone.
    origins: tuple[int, ...]
    written: tuple[int, ...]
    boundary: str


@dataclass(frozen=True)
class Template:
    """A plan for every trace of one family whose numbers pass its guards.

    Buffers are the trace's slots, and after them the plan's scratch memory.
    """

    # From a trace's numbers to the plan's, or None where a guard fails.
    evaluate: Evaluator
    # Each buffer to allocate, with the number that gives its bytes.
    allocations: tuple[tuple[int, int], ...] = ()
    launches: tuple[Launch, ...] = ()
    # Entries whose results stay pending, although the kernels may have used their values.
    carried: frozenset[int] = frozenset()
    # Entries that no kernel needed.
    unused: frozenset[int] = frozenset()
    # If set, the entries run in PyTorch instead, for this reason.
    replay: str | None = None


class Plan(NamedTuple):
    template: Template
    numbers: tuple[int, ...]


class Compiled(NamedTuple):
    template: Template
    # How many of its kernels were in no cache.
    new_kernels: int = 0
