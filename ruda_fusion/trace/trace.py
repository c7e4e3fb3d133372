"""A trace: the ops of one flush, and the storages that they read and write."""

from enum import IntEnum
from typing import NamedTuple

from ruda_fusion.trace.lines import Line
from ruda_fusion.trace.ops import Number, Op, OpSignature


class Entry(NamedTuple):
    """One op in a trace. It has a slot for each of its layouts, and an offset for each operand.

    A slot is the number of a storage. Views are never recorded: they are layouts and offsets.
    """

    op: Op
    slots: tuple[int, ...]
    offsets: tuple[int, ...]
    scalars: tuple[Number, ...]


class SlotState(IntEnum):
    """The bits that say what a flush knows of a slot. An `IntFlag` would combine them in Python."""

    # The storage has memory already.
    REAL = 1
    # The program, or an op that stays pending, can still read it. A real slot without this is
    # donatable: its first view in the trace spans it, and the plan may use its memory for anything.
    ALIVE = 2
    # It is about to be read, so it must be in memory after the flush.
    DEMANDED = 4


class Trace(NamedTuple):
    """The entries that one flush needs, all on one device, with slots numbered by first use."""

    entries: tuple[Entry, ...]
    # A `SlotState` for each slot.
    states: tuple[int, ...]
    # Where each entry was recorded, if the context asks.
    lines: tuple[Line | None, ...] = ()

    @property
    def signature(self) -> OpSignature:
        """The first op's signature, which has the device and the options of them all."""
        return self.entries[0].op.signature

    def line(self, position: int) -> Line | None:
        return self.lines[position] if self.lines else None

    def inputs(self) -> list[int]:
        """The slots that have memory before the trace runs."""
        return [slot for slot, state in enumerate(self.states) if state & SlotState.REAL]

    def donatable(self) -> list[int]:
        """The inputs that nothing reads after the trace, so that a result may take their memory."""
        return [slot for slot, state in enumerate(self.states) if state == SlotState.REAL]

    def numbers(self) -> list[int]:
        """All of its sizes, strides and offsets. A template's guards are about these."""
        return [n for entry in self.entries for n in (*entry.op.numbers, *entry.offsets)]

    def scalars(self) -> list[Number]:
        return [scalar for entry in self.entries for scalar in entry.scalars]
