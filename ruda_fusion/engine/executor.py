"""Hand plans to the executor, which is the one loop that runs them (`cpp/execution.h`).

A flush calls the executor from C++. Replays, the tuner, verification and the making of CUDA graphs
call it through `PlanRunner`.
"""

import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Protocol, TypeVar

import torch
from torch import UntypedStorage

from ruda_fusion.devices import Device, device_for
from ruda_fusion.devices.base import KernelRefused
from ruda_fusion.devices.launchers import Launcher, PythonLauncher
from ruda_fusion.engine import binary, dispatcher
from ruda_fusion.notices import warn_once
from ruda_fusion.trace.ops import OVERWRITING, OWN_NAMESPACE, Number, ScalarArg, SizeArg, StandIn
from ruda_fusion.trace.plan import (
    Allocation,
    BufferView,
    Code,
    Donation,
    KernelStep,
    LibraryStep,
    Plan,
    Template,
)
from ruda_fusion.trace.trace import SlotState, Trace

# Why ops run in PyTorch if `can_load` says no.
REFUSED = "the driver refused a kernel"

# A storage for each slot or buffer, or None for one that has not been made.
Storages = list[Any]

Copied = TypeVar("Copied")


def shallow_copy(value: Copied) -> Copied:
    """As `copy.copy`, which takes too long for each replay."""
    made = object.__new__(type(value))
    made.__dict__.update(value.__dict__)
    return made


def picker(indices: list[int]) -> Callable[[list[Any]], Sequence[Any]]:
    """A function that gives these items of a list. `itemgetter` gives a single one bare."""
    if len(indices) > 1:
        return operator.itemgetter(*indices)
    return operator.itemgetter(slice(indices[0], indices[0] + 1) if indices else slice(0))


class Execution(Protocol):
    """One run of a plan, on the current stream. Any step that fails raises."""

    def allocate(self) -> bool:
        """Make the allocations that come before the first step. False means too little memory."""

    def run(self) -> bool:
        """Run every step. False means that memory ran out, with the inputs still as they were."""

    def run_step(self, position: int) -> None:
        """Run one step, after its own allocations if it is not the first. It frees nothing."""

    def storage(self, buffer: int) -> UntypedStorage | None: ...

    def collect(self, storages: Storages, buffers: list[int]) -> None:
        """Put the storage of each of these buffers in its place in the list."""

    def release(self, buffer: int) -> None: ...


class PlanRunner:
    """A plan with its kernels loaded. Any number of threads may run it at once."""

    def __init__(self, plan: Plan, trace: Trace) -> None:
        self.plan, self.trace = plan, trace
        self._executable = load(plan.template, trace.signature.device)
        self._scalars: Sequence[Number] = tuple(trace.scalars())
        # The slots that it fills in.
        self.results = [
            slot
            for slot, state in enumerate(trace.states)
            if state & SlotState.ALIVE and not state & SlotState.REAL
        ]

    def with_numbers(self, plan: Plan, scalars: Sequence[Number]) -> "PlanRunner":
        """A runner for the same template at other sizes. Its trace still has the first ones."""
        other = shallow_copy(self)
        other.plan, other._scalars = plan, scalars
        return other

    def start(self, storages: Storages) -> Execution:
        """An execution whose steps the caller runs. The storages are those of the first buffers."""
        return binary.module.Execution(self._executable, self.plan.numbers, self._scalars, storages)

    def run(self, storages: Storages) -> bool:
        """Run the plan, and fill in its live results. False means that memory was too short."""
        execution = self.start(storages)
        if not (execution.allocate() and execution.run()):
            return False
        self.collect(execution, storages)
        return True

    def collect(self, execution: Execution, storages: Storages) -> None:
        execution.collect(storages, self.results)


# What `cpp/from_python.h` reads into the structs of `cpp/plan.h`, field by field.


class LoadedParameter(NamedTuple):
    """A number or a scalar of a kernel, with its place in the record of parameters."""

    source: int
    # For a scalar, its `ScalarForm`.
    form: int
    type: str
    offset: int


class LoadedKernelStep(NamedTuple):
    """A `KernelStep`, with its kernel loaded."""

    name: str
    code: Code
    launcher: Launcher
    buffers: tuple[int, ...]
    numbers: list[LoadedParameter]
    scalars: list[LoadedParameter]
    record_bytes: int
    grid: int


class LoadedLibraryStep(NamedTuple):
    """A `LibraryStep`, with its arguments by name. Their stand-ins count from the plan's start."""

    name: str
    overload: str
    arguments: dict[str, Any]
    operands: tuple[BufferView, ...]
    results: tuple[BufferView, ...]
    default_dtype: torch.dtype
    copied_results: tuple[int, ...]
    overwrites: bool


class LoadedStep(NamedTuple):
    """What a step does, and what the executor must know of it."""

    action: LoadedKernelStep | LoadedLibraryStep
    frees: tuple[int, ...]
    allocations: Sequence[Allocation]
    restartable: bool
    read: tuple[int, ...]
    written: tuple[int, ...]
    blamed_entry: int


class LoadedTemplate(NamedTuple):
    """A template's steps, loaded on one device."""

    device: torch.device
    has_streams: bool
    huge_page_bytes: int | None
    buffer_count: int
    allocations: Sequence[Allocation]
    steps: list[LoadedStep]
    donations: Sequence[Donation]
    calls_python: bool


def can_load(template: Template, place: torch.device) -> bool:
    """Whether the device takes all of a template's kernels. The first refusal is warned of."""
    try:
        for step in template.kernel_steps:
            device_for(place).load(step.code)
    except KernelRefused as error:
        warn_once(f"ruda_fusion runs ops unfused, because {error}", REFUSED)
        return False
    return True


def load(template: Template, place: torch.device) -> Any:
    """The engine's handle to a template's steps, with their kernels loaded on this device."""
    device = device_for(place)
    allocations = template.allocations_by_step
    steps = [
        LoadedStep(
            _load_kernel(step, device) if isinstance(step, KernelStep) else _load_library(step),
            step.frees,
            allocations.get(position, ()) if position else (),
            step.restartable,
            step.read,
            step.written,
            blamed_entry=max(step.source_ops, default=0),
        )
        for position, step in enumerate(template.steps)
    ]
    launchers = (own.launcher for own, *_ in steps if isinstance(own, LoadedKernelStep))
    loaded = LoadedTemplate(
        place,
        device.has_streams,
        device.huge_page_bytes,
        template.buffer_count,
        allocations.get(0, ()),
        steps,
        template.donations,
        calls_python=any(isinstance(launcher, PythonLauncher) for launcher in launchers)
        or any(own.signature.func.namespace == OWN_NAMESPACE for own in template.library_steps),
    )
    return binary.module.load(loaded)


def _load_kernel(step: KernelStep, device: Device) -> LoadedKernelStep:
    launcher, types, offsets, record_bytes = device.load(step.code)
    sources = [*((number, 0) for number in step.numbers), *step.scalars]
    # A kernel in Python takes objects, and has no record.
    parameters = [
        LoadedParameter(*source, *((types[at], offsets[at]) if types else ("O", 0)))
        for at, source in enumerate(sources, len(step.buffers))
    ]
    return LoadedKernelStep(
        step.code.name,
        step.code,
        launcher,
        step.buffers,
        parameters[: len(step.numbers)],
        parameters[len(step.numbers) :],
        record_bytes,
        step.grid,
    )


def _load_library(step: LibraryStep) -> LoadedLibraryStep:
    def in_plan(arg: Any) -> Any:
        if type(arg) is tuple:  # only one with stand-ins becomes a list, which is built anew
            has_stand_ins = any(isinstance(item, StandIn) for item in arg)
            return list(map(in_plan, arg)) if has_stand_ins else arg
        if isinstance(arg, SizeArg | ScalarArg):
            first = step.first_size if isinstance(arg, SizeArg) else step.first_scalar
            return replace(arg, position=first + arg.position)
        return arg

    signature, schema = step.signature, dispatcher.schema_of(step.signature.func)
    names = dispatcher.argument_names(signature.func)
    given = [*zip(names, signature.args, strict=False), *signature.kwargs]
    return LoadedLibraryStep(
        schema.name,
        schema.overload_name,
        {name: in_plan(arg) for name, arg in given},
        step.operands,
        step.results,
        signature.default_dtype,
        step.copied_results,
        signature.func.overloadpacket.__name__ in OVERWRITING,
    )
