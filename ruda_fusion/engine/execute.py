"""Run a plan, or run its trace in PyTorch instead.

`storages` has an item for each slot: None where the program has dropped a pending result.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import UntypedStorage

from ruda_fusion.devices import cpu, cuda, memory
from ruda_fusion.engine.failures import blamed, covers_its_storage
from ruda_fusion.trace.plan import BufferView, CudaEntry, KernelStep, LibraryStep, Plan
from ruda_fusion.trace.trace import (
    OVERWRITING,
    Entry,
    Layout,
    Number,
    OpSignature,
    ScalarArg,
    SizeArg,
    SlotState,
    TensorArg,
    Trace,
)

Storages = list[UntypedStorage | None]


def run(
    plan: Plan | None,
    trace: Trace,
    storages: Storages,
    errors: dict[int, BaseException] | None,
    failed: tuple[int, BaseException] | None = None,
) -> str | None:
    """Returns why the ops ran in PyTorch, if they did. `errors` holds the failed slots;
    without it, the first failure is raised.

    A caller that has run the plan up to a step that `failed` gives its position and its error, and
    all the buffers. The template's `moves` are left to the recorder: Python cannot make them in
    every version.
    """
    reason = "an operand was never computed" if plan is None else plan.template.eager_reason
    if plan is not None and reason is None:
        buffers = dict(enumerate(storages))
        ready = failed or allocate(plan, buffers, trace.signature.device)
        if ready and _run_steps(plan, trace, buffers, errors, *failed or (0, None)):
            storages[:] = map(buffers.get, range(len(storages)))
            return None
        reason = "too little memory for the fused plan"
    replay(trace, storages, errors)
    return reason


def allocate(plan: Plan, buffers: dict[int, Any], device: torch.device) -> bool:
    try:
        for buffer, size in plan.template.allocations:
            buffers[buffer] = memory.allocate(buffers.get(buffer), plan.numbers[size], device)
    except RuntimeError:
        return False
    return True


def _run_steps(
    plan: Plan,
    trace: Trace,
    buffers: dict[int, Any],
    errors: dict[int, BaseException] | None,
    first: int,
    failure: BaseException | None,
) -> bool:
    """False if memory ran out, with the inputs as they were.

    A step that fails spoils what it writes, as do those that touch that. The rest go on.
    """
    scalars, device, spoiled = trace.scalars(), trace.signature.device, dict[int, BaseException]()
    for step in plan.template.steps[first:]:
        touched = (*step.read, *step.written) if spoiled else ()
        error = next((spoiled[buffer] for buffer in touched if buffer in spoiled), None)
        try:
            if error is None and failure is None:
                if isinstance(step, KernelStep):
                    launch(step, plan.numbers, scalars, buffers, device)
                else:
                    invoke(step, plan.numbers, buffers)
        except Exception as raised:
            failure = raised.with_traceback(None)
        if failure is not None:
            restartable = isinstance(step, LibraryStep) and step.restartable
            if restartable and isinstance(failure, torch.OutOfMemoryError):
                return False
            if errors is None:
                raise failure
            error, failure = blamed(failure, trace, max(step.source_ops, default=-1)), None
        if error is not None:
            spoiled = dict.fromkeys(step.written, error) | spoiled
    spoiled |= {
        taker: spoiled[giver] for giver, taker in plan.template.donations if giver in spoiled
    }
    if errors is not None:
        errors |= {slot: error for slot, error in spoiled.items() if slot < len(trace.states)}
    return True


def invoke(step: LibraryStep, numbers: Sequence[int], buffers: dict[int, Any]) -> None:
    def layout(place: BufferView) -> Layout:
        number = numbers.__getitem__
        return Layout((*map(number, place.shape),), (*map(number, place.strides),), place.dtype)

    def operand(arg: TensorArg) -> torch.Tensor:
        place = step.operands[arg.position]
        return memory.tensor_on(buffers[place.buffer], layout(place), numbers[place.offset])

    for buffer in step.frees:
        buffers.pop(buffer, None)
    for place, result in zip(step.results, _apply(step.signature, operand), strict=False):
        buffers[place.buffer] = memory.adopt(buffers.get(place.buffer), layout(place), result)


def launch(
    step: KernelStep,
    numbers: Sequence[int],
    scalars: Sequence[Number],
    buffers: dict[int, Any],
    device: torch.device,
) -> None:
    entry = step.code.entry
    used = [buffers[buffer] for buffer in step.buffers]
    sizes = [numbers[at] for at in step.numbers]
    values = [_inverse(scalars[at]) if invert else scalars[at] for at, invert in step.scalars]
    if callable(entry):
        with cpu.profiled(step.code.name):
            entry(used, sizes, values)
        return
    arguments = [*[storage.data_ptr() for storage in used], *sizes, *values]
    if isinstance(entry, CudaEntry):
        cuda.launch(entry, device.index, numbers[step.grid], arguments)
    else:
        with cpu.profiled(step.code.name):
            cpu.launch(entry, numbers[step.grid], arguments)


def _inverse(value: float) -> float:
    return 1 / float(value) if value else math.copysign(math.inf, value)


def replay(trace: Trace, storages: Storages, errors: dict[int, BaseException] | None) -> None:
    """An op that fails, or reads a slot in `errors`, puts its outputs there. The rest go on."""
    raises, errors = errors is None, {} if errors is None else errors
    last_use = {slot: entry for entry in trace.entries for slot in entry.slots}
    for position, entry in enumerate(trace.entries):
        if errors and _clears_a_failure(entry, trace, storages):
            errors.pop(entry.slots[0], None)
        error = next((errors[slot] for slot in entry.slots if slot in errors), None)
        if error is None:
            try:
                call(entry, storages)
            except Exception as failure:
                if raises:
                    raise
                error = blamed(failure, trace, position)
        if error is not None:
            errors.update({entry.slots[at]: error for at in entry.op.outputs})
        for slot in entry.slots:
            if last_use[slot] is entry and not trace.states[slot] & SlotState.ALIVE:
                storages[slot] = None


def _apply(signature: OpSignature, fill: Callable[[Any], Any]) -> list[torch.Tensor]:
    """The tensors that the op returns."""
    args, kwargs = signature.bind(fill)
    previous = torch.get_default_dtype()
    torch.set_default_dtype(signature.default_dtype)
    try:
        returned = signature.func(*args, **kwargs)
    finally:
        torch.set_default_dtype(previous)
    results = returned if isinstance(returned, tuple | list) else (returned,)
    return [result for result in results if isinstance(result, torch.Tensor)]


def _clears_a_failure(entry: Entry, trace: Trace, storages: list[Any]) -> bool:
    if (
        entry.op.name not in OVERWRITING
        or not trace.states[slot := entry.slots[0]] & SlotState.REAL
    ):
        return False
    written = memory.tensor_on(storages[slot], entry.op.operands[0], entry.offsets[0])
    return slot not in entry.slots[1:] and covers_its_storage(written)


def call(entry: Entry, storages: list[Any]) -> None:
    """One entry in PyTorch. A result whose slot has no storage gets one."""
    op = entry.op

    def fill(arg: TensorArg | ScalarArg | SizeArg) -> Any:
        at = arg.position
        if isinstance(arg, TensorArg):
            return memory.tensor_on(storages[entry.slots[at]], op.operands[at], entry.offsets[at])
        if isinstance(arg, SizeArg):
            return op.sizes[at]
        return torch.tensor(entry.scalars[at], dtype=arg.dtype) if arg.dtype else entry.scalars[at]

    results = _apply(op.signature, fill)
    for slot, layout, result in zip(
        entry.slots[len(op.operands) :], op.results, results, strict=False
    ):
        if layout.span:
            storages[slot] = memory.adopt(storages[slot], layout, result)
