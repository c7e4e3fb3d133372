"""Run a trace's entries as plain PyTorch calls, with nothing of ours in between.

This is what an entry means. Verification holds the executor against it, a dry run computes the
values that are read with it, and a saved graph falls back on it where there is no engine.
"""

from typing import Any

import torch

from ruda_fusion.engine import memory
from ruda_fusion.trace.ops import SizeArg, StandIn, TensorArg
from ruda_fusion.trace.trace import Entry, SlotState, Trace


def run_trace(trace: Trace, storages: list[Any]) -> None:
    """Run all the entries. Each storage that is not alive is dropped after its last use."""
    last_use = {slot: at for at, entry in enumerate(trace.entries) for slot in entry.slots}
    for at, entry in enumerate(trace.entries):
        run_entry(entry, storages)
        for slot in entry.slots:
            if last_use[slot] == at and not trace.states[slot] & SlotState.ALIVE:
                storages[slot] = None


def run_entry(entry: Entry, storages: Any) -> None:
    """Run one entry on the storages of its slots, and put a new storage in each result's slot."""
    op = entry.op

    def fill(arg: StandIn) -> Any:
        at = arg.position
        if isinstance(arg, TensorArg):
            return memory.tensor_on(storages[entry.slots[at]], op.operands[at], entry.offsets[at])
        if isinstance(arg, SizeArg):
            return op.sizes[at]
        return torch.tensor(entry.scalars[at], dtype=arg.dtype) if arg.dtype else entry.scalars[at]

    args, kwargs = op.signature.bind(fill)
    with memory.default_dtype(op.signature.default_dtype):
        returned = op.signature.func(*args, **kwargs)
    values = returned if isinstance(returned, tuple | list) else (returned,)
    results = (value for value in values if isinstance(value, torch.Tensor))
    slots = entry.slots[len(op.operands) :]
    for slot, layout, result in zip(slots, op.results, results, strict=False):
        if layout.span:
            storages[slot] = memory.storage_laid_out(result, layout)
