"""The interface behind the device: what holds its memory, and runs its traces."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from ruda_fusion.replay.recording.graph import RecordedOp
from ruda_fusion.tensors.slots import MAX_BYTES
from ruda_fusion.tensors.traces import TraceRun
from ruda_fusion.trace.ops import Layout
from ruda_fusion.trace.plan import Template
from ruda_fusion.trace.trace import Trace


class PlanRun(NamedTuple):
    """The kernels that a run came to, for stats and dumps."""

    trace: Trace
    template: Template
    # For each entry of the trace, the position of its step in the run.
    positions: Sequence[int]
    # For those of the trace's slots that outlive it, the device's slot.
    slots: Mapping[int, int]
    new_kernels: int


class Runtime(ABC):
    """Keeps the memory of numbered slots, and works on them in the order of its calls.

    Only one thread calls it at a time. An op that fails there fails the slots that it writes, and
    those raise when they are read.
    """

    # The hardware, for people.
    name: str
    # Whether its kernels follow the conventions of PyTorch's GPU kernels, and not the CPU's.
    is_gpu: bool
    # The most bytes that one tensor may have.
    max_bytes: int = MAX_BYTES - 1
    # The types that no tensor on it may have.
    missing_types: tuple[torch.dtype, ...] = ()
    # Whether it compiles in this process, so that `run` can tell which kernels it has launched.
    reports_plans = False

    # What it runs. Any other op runs on the CPU.

    @abstractmethod
    def knows(self, func: Any) -> bool:
        """Whether it has this op."""

    @abstractmethod
    def takes(self, step: RecordedOp) -> bool:
        """Whether it has the types and the other arguments of this call of a known op."""

    def check_type(self, dtype: torch.dtype) -> None:
        if dtype in self.missing_types:
            raise TypeError(f"{self.name} has no {dtype}; convert the tensor on the CPU")

    def check_types(self, step: RecordedOp) -> None:
        for ref in (*step.operands, *step.made):
            self.check_type(ref.layout.dtype)

    # These only queue their work, and never wait.

    @abstractmethod
    def run(self, run: TraceRun, dead: Sequence[int]) -> PlanRun | None:
        """Run a trace, and free the `dead` slots once it has no more use for them.

        The caller lets no signal interrupt this.
        """

    @abstractmethod
    def free(self, slots: Sequence[int]) -> None: ...

    @abstractmethod
    def grow(self, slot: int, nbytes: int) -> None:
        """Give a slot this size. It keeps the bytes that it has, and the others are zeros."""

    @abstractmethod
    def seed(self, seed: int) -> None: ...

    @abstractmethod
    def set_generator_state(self, state: bytes) -> None: ...

    # These may wait.

    @abstractmethod
    def submit(self) -> None:
        """Start the work that is queued."""

    @abstractmethod
    def write(self, slot: int, data: memoryview, is_parameter: bool) -> None:
        """Fill a slot from its start. The caller may change `data` afterwards."""

    @abstractmethod
    def read(self, slot: int, start: int, into: memoryview) -> None: ...

    @abstractmethod
    def run_for_layouts(self, run: TraceRun, slots: Sequence[int]) -> list[Layout]:
        """Run one op whose results' shapes depend on the data, and put those in these slots."""

    @abstractmethod
    def generator_state(self) -> bytes: ...

    @abstractmethod
    def synchronize(self) -> None:
        """Wait until all work is done."""

    @abstractmethod
    def empty_cache(self) -> None:
        """Hand the memory that no slot has back to the system."""

    @abstractmethod
    def counts(self) -> dict[str, int]:
        """Its own counts by name, `memory_allocated` among them."""

    @abstractmethod
    def close(self) -> None:
        """Free everything. From then on, whatever would wait raises."""
