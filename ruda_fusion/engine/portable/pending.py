"""The ops that have not run yet, and the storages that they touch."""

import weakref
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass

from torch import UntypedStorage

from ruda_fusion.devices.memory import is_orphan
from ruda_fusion.engine import limits
from ruda_fusion.trace.events import Listener
from ruda_fusion.trace.lines import Line
from ruda_fusion.trace.trace import Entry, Number, Op, SlotState, Trace


class Slot:
    """A storage. Once it is real it is held, since pending ops need what is in it."""

    __slots__ = ("error", "kept", "nbytes", "real", "source_bytes", "storage", "written")

    def __init__(self, storage: UntypedStorage, real: bool) -> None:
        self.storage: Callable[[], UntypedStorage | None] = weakref.ref(storage)
        self.real = storage if real else None
        # Whether a pending op writes to it.
        self.written = False
        # Whether a kept item reads or writes it.
        self.kept = False
        self.nbytes = storage.nbytes()
        # For a pending result, the bytes of the largest tensor in memory that it is computed from.
        self.source_bytes = 0
        self.error: BaseException | None = None

    @property
    def alive(self) -> bool:
        return self.real is not None or self.storage() is not None


@dataclass(slots=True, eq=False)
class Item:
    op: Op
    slots: list[Slot]
    offsets: tuple[int, ...]
    scalars: tuple[Number, ...]
    listeners: Sequence[Listener]
    line: Line | None
    # A carried entry takes part in several flushes, and is counted in the first that uses it.
    counted: bool = False
    # Whether it was carried to save memory. See `limits.MAX_KEPT`.
    kept: bool = False

    @property
    def outputs(self) -> list[Slot]:
        return [self.slots[at] for at in self.op.outputs]


class Pending:
    def __init__(self) -> None:
        self.items: list[Item] = []
        self._slots: dict[int, Slot] = {}
        self._held_bytes = self._kept = 0

    def find(self, storage: UntypedStorage) -> Slot | None:
        slot = self._slots.get(id(storage))
        return slot if slot is not None and slot.storage() is storage else None

    def slot(self, storage: UntypedStorage, real: bool) -> Slot:
        slot = self.find(storage)
        if slot is None:
            slot = self._slots[id(storage)] = Slot(storage, real)
            self._held_bytes += slot.nbytes * real
        return slot

    def add(self, item: Item) -> None:
        for slot in item.outputs:
            slot.written = True
        self.items.append(item)

    def note_source(self, op: Op, slots: Sequence[Slot]) -> None:
        read = zip(slots, op.operands, strict=False)
        source = max((s.source_bytes if s.real is None else x.span for s, x in read), default=0)
        for slot in slots[len(op.operands) :]:
            slot.source_bytes = source

    def is_unpacked(self, storage: UntypedStorage) -> bool:
        slot = self.find(storage)
        return (
            slot is not None and slot.real is None and 0 < 3 * slot.source_bytes <= 2 * slot.nbytes
        )

    def overflow(self, following: Op) -> str | None:
        """Why all but the kept items should be flushed before this op is added, if they should."""
        length = len(self.items) - self._kept - limits.SLACK * (len(following.outputs) > 1)
        if length >= limits.WINDOW:
            first = next(item for item in self.items if not item.kept)
            if first.op is following or length >= limits.LONGEST_WINDOW:
                return "many pending ops"
        if following.library and sum(item.op.library for item in self.items) >= limits.MAX_CALLS:
            return "many pending ops"
        if self._held_bytes > limits.ORPHAN_BYTES and self._holds_too_much():
            return "much memory held by pending ops"
        return None

    def _holds_too_much(self) -> bool:
        slots = [slot for slot in self._slots.values() if not slot.kept]
        sizes = [slot.nbytes for slot in slots if slot.real is not None and is_orphan(slot.real)]
        held, saved = sum(sizes), sum(s.nbytes for s in slots if s.real is None and s.alive)
        outweigh = len(sizes) >= limits.ORPHANS and held - saved >= 2 * max(sizes)
        many = outweigh or len(sizes) >= limits.MAX_ORPHANS
        return held > (limits.ORPHAN_BYTES if many else limits.MAX_ORPHAN_BYTES)

    def results(self, kept: bool = True) -> list[Slot]:
        items = (item for item in self.items if kept or not item.kept)
        return [slot for item in items for slot in item.outputs if slot.alive]

    def split(
        self, read: Iterable[Slot], written: Iterable[Slot]
    ) -> tuple[list[Item], list[Item], set[Slot], set[Slot]]:
        """What must run before these slots are read and written, and what can never matter.

        Also the slots that must have memory then, and those that the items in neither list use.
        """
        overwritten = set(written)
        demanded = overwritten | set(read)
        needed, used_later = set(demanded), set()
        due, dead = [], []
        for item in reversed(self.items):
            outputs = item.outputs
            if not any(slot.alive or slot in needed or slot in used_later for slot in outputs):
                dead.append(item)
            elif needed.isdisjoint(outputs) and overwritten.isdisjoint(item.slots):
                used_later.update(item.slots)
            else:
                due.append(item)
                # It cannot wait past a write. And what is read again is likely to be read often.
                if not overwritten.isdisjoint(item.slots):
                    demanded.update(slot for slot in outputs if slot.alive or slot in used_later)
                elif item.kept:
                    demanded.update(slot for slot in outputs if slot.alive)
                needed.update(item.slots)
                overwritten.update(outputs)
        return due[::-1], dead[::-1], demanded, used_later

    def remove(self, items: Collection[Item]) -> None:
        left = [item for item in self.items if item not in items]
        slots = {slot for item in left for slot in item.slots}
        self.items, self._kept = [], 0
        self._slots = {key: slot for key, slot in self._slots.items() if slot in slots}
        for slot in slots:
            slot.written = slot.kept = False
        for item in left:
            self.add(item)
            item.kept = item.counted and self._kept < limits.MAX_KEPT and _saves_memory(item)
            self._kept += item.kept
            for slot in item.slots if item.kept else ():
                slot.kept = True
        self._held_bytes = sum(s.nbytes for s in slots if s.real is not None and not s.kept)


def _saves_memory(carried: Item) -> bool:
    *operands, result = carried.slots
    most = limits.KEPT_RATIO * result.nbytes
    return bool(operands) and all(
        s.kept or (s.real is not None and s.nbytes <= most) for s in operands
    )


def make_trace(
    items: Sequence[Item],
    demanded: Collection[Slot],
    used_later: Collection[Slot],
    is_dying: Callable[[Slot], bool],
) -> tuple[Trace, list[Slot]]:
    """Slots are numbered by first use, so that every layer of a model gives the same trace."""
    numbers: dict[Slot, int] = {}
    states = []
    for item in items:
        for slot, layout in zip(item.slots, item.op.layouts, strict=True):
            if slot in numbers:
                continue
            numbers[slot] = len(numbers)
            if slot.real is None:
                alive = slot in used_later or slot.alive
                states.append(_DEMANDED if slot in demanded else _ALIVE * alive)
            else:
                dying = slot not in used_later and is_dying(slot)
                states.append(_DYING if dying and slot.real.nbytes() == layout.span else _REAL)
    entries = tuple(
        Entry(item.op, tuple([numbers[slot] for slot in item.slots]), item.offsets, item.scalars)
        for item in items
    )
    return Trace(entries, tuple(states), tuple(item.line for item in items)), list(numbers)


_ALIVE, _DYING = int(SlotState.ALIVE), int(SlotState.REAL)
_REAL, _DEMANDED = int(SlotState.REAL | SlotState.ALIVE), int(SlotState.DEMANDED | SlotState.ALIVE)
