"""A flush in a dry run. Its plan has been compiled, and each of its ops becomes a lazy value."""

from collections import defaultdict
from functools import partial
from typing import Any

from ruda_fusion.engine import binary, limits, memory, reference
from ruda_fusion.modes.dry_run.contents import Contents
from ruda_fusion.modes.dry_run.values import LazyValue, SkippedWork
from ruda_fusion.trace.trace import Entry, SlotState, Trace


def skip_trace(contents: Contents, trace: Trace, storages: list[Any]) -> None:
    """Note what each slot would hold.

    A result that later ops need gets a storage, if it has none.
    """
    values = {slot: contents.read(storages[slot]) for slot in trace.inputs()}
    written = set()
    for entry in trace.entries:
        operands = entry.slots[: len(entry.op.operands)]
        work = SkippedWork(partial(_run, entry), {slot: values[slot] for slot in operands})
        for at in entry.op.outputs:
            slot, layout = entry.slots[at], entry.op.layouts[at]
            if not layout.span:
                continue
            values[slot] = LazyValue(work, slot)
            written.add(slot)
            if storages[slot] is None and trace.states[slot]:
                dropped = binary.module.dry_tensor(layout, trace.signature.device)
                storages[slot] = memory.storage_of(dropped)
    for slot in written:
        if storages[slot] is not None:
            if not trace.states[slot] & SlotState.REAL:
                contents.made.add(storages[slot])
            contents.write(storages[slot], values[slot])
    for op, slots, _, _ in trace.entries:
        for at in op.outputs if limits.flushes_immediately(op) else ():
            if storages[slots[at]] is not None:
                contents.fill(storages[slots[at]])


def _run(entry: Entry, inputs: dict[int, Any]) -> dict[int, Any]:
    """Run an entry in PyTorch, on copies of what it writes."""
    storages: Any = defaultdict(lambda: None, inputs)
    for slot in {entry.slots[at] for at in entry.op.written}:
        storages[slot] = memory.copy_of(inputs[slot])
    reference.run_entry(entry, storages)
    return {entry.slots[at]: storages[entry.slots[at]] for at in entry.op.outputs}
