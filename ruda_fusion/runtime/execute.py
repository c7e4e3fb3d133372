"""Run a plan, or run its trace in PyTorch instead.

`storages` has an item for each slot: None where the program has dropped a pending result.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import UntypedStorage

from ruda_fusion.program.plan import CudaEntry, Invocation, Launch, Place, Plan
from ruda_fusion.program.trace import (
    Entry,
    Form,
    Layout,
    Number,
    ScalarArg,
    SizeArg,
    State,
    TensorArg,
    Trace,
)
from ruda_fusion.runtime import cpu, cuda, memory

Storages = list[UntypedStorage | None]


def run(
    plan: Plan | None, trace: Trace, storages: Storages, errors: dict[int, BaseException]
) -> str | None:
    """Returns why the ops ran in PyTorch, if they did. `errors` holds the failed slots.

    The template's `moves` are left to the recorder: Python cannot make them in every version.
    """
    reason = "an operand was never computed" if plan is None else plan.template.replay
    if plan is not None and reason is None:
        if _run_steps(plan, trace, storages):
            return None
        reason = "too little memory for the fused plan"
    replay(trace, storages, errors)
    return reason


def raised_again(error: BaseException) -> BaseException:
    """For whoever reads a failed result. A traceback on the stored one would hold tensors."""
    if isinstance(error, torch.OutOfMemoryError):
        return torch.OutOfMemoryError(*error.args)
    return RuntimeError(f"this tensor was never computed: {type(error).__name__}: {error}")


def _run_steps(plan: Plan, trace: Trace, storages: Storages) -> bool:
    """False if memory ran out, with the inputs as they were."""
    buffers: dict[int, Any] = dict(enumerate(storages))
    scalars, device = trace.scalars(), trace.form.device
    try:
        for buffer, size in plan.template.allocations:
            buffers[buffer] = memory.allocate(buffers.get(buffer), plan.numbers[size], device)
    except RuntimeError:
        return False
    for step in plan.template.steps:
        if isinstance(step, Launch):
            launch(step, plan.numbers, scalars, buffers, device)
            continue
        try:
            invoke(step, plan.numbers, buffers)
        except torch.OutOfMemoryError:
            if not step.restartable:
                raise
            return False
    storages[:] = [buffers[slot] for slot in range(len(storages))]
    return True


def invoke(step: Invocation, numbers: Sequence[int], buffers: dict[int, Any]) -> None:
    def layout(place: Place) -> Layout:
        shape, strides = ([numbers[at] for at in own] for own in (place.shape, place.strides))
        return Layout(tuple(shape), tuple(strides), place.dtype)

    def operand(arg: TensorArg) -> torch.Tensor:
        place = step.operands[arg.position]
        return memory.tensor_on(buffers[place.buffer], layout(place), numbers[place.offset])

    for buffer in step.frees:
        buffers.pop(buffer, None)
    for place, result in zip(step.results, _apply(step.form, operand), strict=False):
        buffers[place.buffer] = memory.adopt(buffers.get(place.buffer), layout(place), result)


def launch(
    step: Launch,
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


def replay(trace: Trace, storages: Storages, errors: dict[int, BaseException]) -> None:
    """An op that fails, or reads a slot in `errors`, puts its outputs there. The rest go on."""
    last_use = {slot: entry for entry in trace.entries for slot in entry.slots}
    for entry in trace.entries:
        error = next((errors[slot] for slot in entry.slots if slot in errors), None)
        if error is None:
            try:
                _call(entry, storages)
            except Exception as failure:
                error = failure.with_traceback(None)
        if error is not None:
            errors.update({entry.slots[at]: error for at in entry.op.outputs})
        for slot in entry.slots:
            if last_use[slot] is entry and not trace.states[slot] & State.ALIVE:
                storages[slot] = None


def _apply(form: Form, fill: Callable[[Any], Any]) -> list[torch.Tensor]:
    """The tensors that the op returns."""
    args, kwargs = form.bind(fill)
    previous = torch.get_default_dtype()
    torch.set_default_dtype(form.default_dtype)
    try:
        returned = form.func(*args, **kwargs)
    finally:
        torch.set_default_dtype(previous)
    results = returned if isinstance(returned, tuple | list) else (returned,)
    return [result for result in results if isinstance(result, torch.Tensor)]


def _call(entry: Entry, storages: list[Any]) -> None:
    op = entry.op

    def fill(arg: TensorArg | ScalarArg | SizeArg) -> Any:
        at = arg.position
        if isinstance(arg, TensorArg):
            return memory.tensor_on(storages[entry.slots[at]], op.operands[at], entry.offsets[at])
        if isinstance(arg, SizeArg):
            return op.sizes[at]
        return torch.tensor(entry.scalars[at], dtype=arg.dtype) if arg.dtype else entry.scalars[at]

    results = _apply(op.form, fill)
    for slot, layout, result in zip(
        entry.slots[len(op.operands) :], op.results, results, strict=False
    ):
        if layout.span:
            storages[slot] = memory.adopt(storages[slot], layout, result)
