"""A trace with its inputs, and parts of it that can run alone."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from torch import Tag, Tensor, UntypedStorage

from ruda_fusion.devices import device_for
from ruda_fusion.engine.memory import copy_of
from ruda_fusion.trace.trace import SlotState, Trace


class Case(NamedTuple):
    """A trace with its inputs, which can be run any number of times."""

    trace: Trace
    # For each real slot. Nothing writes to these.
    inputs: dict[int, Any]
    # If it has random ops: the state of the generator that each run starts from.
    drawn_to: Tensor | None = None

    @staticmethod
    def of(trace: Trace, storages: Sequence[UntypedStorage | None]) -> "Case":
        return Case(trace, {slot: storages[slot] for slot in trace.inputs()})

    def scratch(self, also_written: Collection[int] = ()) -> list[Any]:
        """A storage or None for each slot, with copies of the inputs that get written."""
        if self.drawn_to is not None:
            device_for(self.trace.signature.device).generator.set_state(self.drawn_to)
        written = {e.slots[at] for e in self.trace.entries for at in e.op.written}
        copied = written.union(also_written).intersection(self.inputs)
        own = self.inputs | {slot: copy_of(self.inputs[slot]) for slot in copied}
        return [own.get(slot) for slot in range(len(self.trace.states))]

    def leading_to(self, position: int) -> "Case":
        """The case of one entry and of those that it depends on."""
        entries = self.trace.entries
        kept, needed = [], set(entries[position].slots)
        for at in reversed(range(position + 1)):
            op, slots = entries[at].op, entries[at].slots
            draws = Tag.nondeterministic_seeded in op.signature.func.tags
            if draws or needed.intersection(slots[i] for i in op.outputs):
                kept.append(at)
                needed.update(slots)
        last = entries[position]
        return self._part(kept[::-1], {last.slots[at] for at in last.op.outputs})

    def first(self, count: int) -> "Case":
        """The case of the first entries. Its results are those that the later ones read."""
        later = {slot for entry in self.trace.entries[count:] for slot in entry.slots}
        return self._part(range(count), later)

    def _part(self, positions: Sequence[int], wanted: Collection[int]) -> "Case":
        entries = [self.trace.entries[at] for at in positions]
        slots = list(dict.fromkeys(slot for entry in entries for slot in entry.slots))
        number = {slot: at for at, slot in enumerate(slots)}
        real, demanded = SlotState.REAL | SlotState.ALIVE, SlotState.DEMANDED | SlotState.ALIVE
        trace = Trace(
            tuple(e._replace(slots=tuple(map(number.__getitem__, e.slots))) for e in entries),
            tuple(
                real if slot in self.inputs else demanded if slot in wanted else 0 for slot in slots
            ),
            tuple(map(self.trace.line, positions)),
        )
        inputs = {number[slot]: self.inputs[slot] for slot in slots if slot in self.inputs}
        return Case(trace, inputs, self.drawn_to)
