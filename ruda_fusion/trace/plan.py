"""What the compiler has decided about a trace. Running it makes no decision.

A plan works on numbered buffers: first the trace's slots, and then its own scratch memory. Its
sizes, strides and offsets are positions in one list of numbers, so that one template serves many
sizes.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, NamedTuple

import torch
from torch import UntypedStorage

from ruda_fusion.symbolic.postfix import Evaluator
from ruda_fusion.trace.ops import Number, OpSignature
from ruda_fusion.trace.trace import Trace


@dataclass(frozen=True, eq=False)
class DeviceBinary:
    """A kernel that a device's driver loads. Its grid is the number of its blocks."""

    image: bytes
    symbol: str
    # The type of each parameter, as a letter of `struct`: addresses, then numbers, then scalars.
    parameters: str
    threads: int
    shared_bytes: int
    # The global memory that each block needs for itself, and the parameter that takes its address.
    scratch_bytes: int = 0
    scratch_parameter: int = 0


@dataclass(frozen=True, eq=False)
class DeviceGraph:
    """Launches that a device's driver has recorded, with all their arguments, to repeat as one."""

    handle: int
    # This object keeps the graph, its kernels and its memory alive.
    owner: object


@dataclass(frozen=True, eq=False)
class HostFunction:
    """A C function that several threads call with one record. Its grid is how many can help.

    The record has eight bytes for each parameter, then a counter that starts at zero, and then the
    number of threads.
    """

    address: int
    parameters: str
    # This object keeps the function's code in memory.
    owner: object


@dataclass(frozen=True, eq=False)
class Shader:
    """A kernel in WGSL, which a WebGPU driver compiles. Its grid counts its workgroups."""

    # A launch may have at most 65,535 workgroups in a row, so it is folded into rows of this many.
    GRID_WIDTH: ClassVar[int] = 2**15

    # For each buffer, whether the kernel writes it.
    writes: tuple[bool, ...]
    # The type of each number and each scalar, as a letter of `struct`.
    parameters: str


# A kernel written in Python. It takes its storages, its numbers, its scalars and its grid.
PythonKernel = Callable[[list[UntypedStorage], list[int], list[Number], int], None]


@dataclass(frozen=True, eq=False)
class Code:
    """A generated kernel."""

    name: str
    source: str
    compiled: DeviceBinary | DeviceGraph | HostFunction | Shader | PythonKernel


class KernelStep(NamedTuple):
    """One launch of a generated kernel."""

    code: Code
    # Its arguments: positions among the plan's buffers and numbers, and among the trace's scalars.
    buffers: tuple[int, ...]
    numbers: tuple[int, ...]
    # Each comes with whether the kernel takes its reciprocal.
    scalars: tuple[tuple[int, int], ...]
    grid: int
    # The entries of the trace that it computes.
    source_ops: tuple[int, ...]
    read: tuple[int, ...]
    written: tuple[int, ...]
    # Why it is not part of an earlier kernel.
    boundary: str
    # The bytes that it moves, as a share of its source ops' `traffic`.
    traffic_share: float = 1.0
    # As for a library step.
    frees: tuple[int, ...] = ()
    restartable: bool = False


class BufferView(NamedTuple):
    """A tensor in a buffer. Its shape, strides and offset are positions among a plan's numbers."""

    buffer: int
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int


class LibraryStep(NamedTuple):
    """One call of a PyTorch op. That allocates its results, whose buffers then take the memory."""

    signature: OpSignature
    operands: tuple[BufferView, ...]
    results: tuple[BufferView, ...]
    # The entry of the trace that it computes.
    source_op: int
    written: tuple[int, ...]
    # The buffers that are of no more use by the time that it starts.
    frees: tuple[int, ...]
    # Whether no step before it has changed an input, so that the trace can still run from the top.
    restartable: bool = False
    # Where its `SizeArg`s begin among the plan's numbers, and its `ScalarArg`s among the scalars.
    first_size: int = 0
    first_scalar: int = 0
    # The buffers that keep their memory, and get a copy of the result.
    copied_results: tuple[int, ...] = ()

    @property
    def source_ops(self) -> tuple[int]:
        return (self.source_op,)

    @property
    def read(self) -> tuple[int, ...]:
        return tuple(view.buffer for view in self.operands)


Step = KernelStep | LibraryStep


class Allocation(NamedTuple):
    """A buffer that kernels write, and so needs memory. `size` is the position of its bytes."""

    buffer: int
    size: int


class Donation(NamedTuple):
    """A donatable input that ends up holding a result, and the slot that then takes its memory."""

    donor: int
    receiver: int


# It is called with a storage or None for each slot, of which only the real ones have memory, and it
# must write to none. It returns the template that takes over from the next run on, or None.
BeforeRun = Callable[["Plan", Trace, Sequence[UntypedStorage | None]], "Template | None"]


@dataclass(frozen=True, eq=False)
class Template:
    """The steps for every trace that has the same ops, and whose numbers pass the guards."""

    # From a trace's numbers to the plan's, or to None where a guard fails.
    evaluate: Evaluator
    buffer_count: int
    # In the order that they run.
    steps: tuple[Step, ...]
    allocations: tuple[Allocation, ...] = ()
    donations: tuple[Donation, ...] = ()
    # The entries whose results stay pending, although the kernels may have used their values.
    rematerialized: frozenset[int] = frozenset()
    # The entries that no step needed.
    unused: frozenset[int] = frozenset()
    # If set, the steps are simply the trace's own ops, which run in PyTorch for this reason.
    eager_reason: str | None = None
    # The hook through which verifying, tuning and compiling later see each run.
    before_run: BeforeRun | None = None

    @cached_property
    def kernel_steps(self) -> list[KernelStep]:
        return [step for step in self.steps if isinstance(step, KernelStep)]

    @cached_property
    def library_steps(self) -> list[LibraryStep]:
        return [step for step in self.steps if isinstance(step, LibraryStep)]

    @cached_property
    def allocations_by_step(self) -> dict[int, list[Allocation]]:
        """The allocations that come just before each step, by its position.

        Most come before the first, so that nothing has been written if they fail. But a library
        call needs memory too, so what only kernels after it use is allocated when they run.
        """
        first_use: dict[int, int] = {}
        has_called = False
        for position, step in enumerate(self.steps):
            # A device's graph may hold library calls.
            has_called |= isinstance(step, LibraryStep) or type(step.code.compiled) is DeviceGraph
            is_late = has_called and isinstance(step, KernelStep)
            for buffer in (*step.read, *step.written):
                first_use.setdefault(buffer, position if is_late else 0)
        found: dict[int, list[Allocation]] = {}
        for allocation in self.allocations:
            found.setdefault(first_use.get(allocation.buffer, 0), []).append(allocation)
        return found

    @cached_property
    def called(self) -> frozenset[int]:
        """The entries that a library step computes."""
        return frozenset(step.source_op for step in self.library_steps)


class Plan(NamedTuple):
    """A template with its numbers filled in for one trace."""

    template: Template
    numbers: tuple[int, ...]

    @staticmethod
    def of(template: Template, trace: Trace) -> "Plan":
        numbers = template.evaluate(trace.numbers())
        if numbers is None:
            raise LookupError("the template does not serve the sizes of this trace")
        return Plan(template, numbers)


class Compiled(NamedTuple):
    """A new template, and how many of its kernels were in no cache."""

    template: Template
    new_kernels: int = 0
