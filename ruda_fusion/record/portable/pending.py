"""The ops that have not run yet, and the storages that they touch."""

import weakref
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass

from torch import UntypedStorage

from ruda_fusion.program.events import Listener
from ruda_fusion.program.trace import Entry, Number, Op, State, Trace
from ruda_fusion.record import limits
from ruda_fusion.runtime.memory import is_orphan


class Slot:
    """A storage. Once it is real it is held, since pending ops need what is in it."""

    __slots__ = ("error", "real", "storage", "written")

    def __init__(self, storage: UntypedStorage, real: bool) -> None:
        self.storage: Callable[[], UntypedStorage | None] = weakref.ref(storage)
        self.real = storage if real else None
        # Whether a pending op writes to it.
        self.written = False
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
    # A carried entry takes part in several flushes, and is counted in the first that uses it.
    counted: bool = False

    @property
    def outputs(self) -> list[Slot]:
        return [self.slots[at] for at in self.op.outputs]


class Pending:
    def __init__(self) -> None:
        self.items: list[Item] = []
        self._slots: dict[int, Slot] = {}
        self._held_bytes = 0

    def find(self, storage: UntypedStorage) -> Slot | None:
        slot = self._slots.get(id(storage))
        return slot if slot is not None and slot.storage() is storage else None

    def slot(self, storage: UntypedStorage, real: bool) -> Slot:
        slot = self.find(storage)
        if slot is None:
            slot = self._slots[id(storage)] = Slot(storage, real)
            self._held_bytes += storage.nbytes() * real
        return slot

    def add(self, item: Item) -> None:
        for slot in item.outputs:
            slot.written = True
        self.items.append(item)

    def overflow(self, following: Op) -> str | None:
        """Why everything should be flushed before this op is added, if it should."""
        window = limits.WINDOW if self.items[0].op is following else limits.LONGEST_WINDOW
        if len(self.items) >= window + limits.SLACK * (len(following.outputs) > 1):
            return "many pending ops"
        if self._held_bytes > limits.ORPHAN_BYTES:
            held = (slot.real for slot in self._slots.values() if slot.real is not None)
            sizes = [storage.nbytes() for storage in held if is_orphan(storage)]
            many = len(sizes) >= limits.ORPHANS
            if sum(sizes) > (limits.ORPHAN_BYTES if many else limits.MOST_ORPHAN_BYTES):
                return "much memory held by pending ops"
        return None

    def results(self) -> list[Slot]:
        return [slot for slot in self._slots.values() if slot.written and slot.alive]

    def split(
        self, read: Iterable[Slot], written: Iterable[Slot]
    ) -> tuple[list[Item], list[Item], set[Slot]]:
        """What must run before these slots are read and written, and what can never matter.

        Also the slots that the items in neither list use.
        """
        overwritten = set(written)
        needed, used_later = overwritten | set(read), set()
        due, dead = [], []
        for item in reversed(self.items):
            outputs = item.outputs
            if not any(slot.alive or slot in needed or slot in used_later for slot in outputs):
                dead.append(item)
            elif needed.isdisjoint(outputs) and overwritten.isdisjoint(item.slots):
                used_later.update(item.slots)
            else:
                due.append(item)
                needed.update(item.slots)
                overwritten.update(outputs)
        return due[::-1], dead[::-1], used_later

    def remove(self, items: Collection[Item]) -> None:
        kept = [item for item in self.items if item not in items]
        slots = {slot for item in kept for slot in item.slots}
        self.items = []
        self._slots = {key: slot for key, slot in self._slots.items() if slot in slots}
        self._held_bytes = sum(slot.real.nbytes() for slot in slots if slot.real is not None)
        for slot in slots:
            slot.written = False
        for item in kept:
            self.add(item)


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
    return Trace(entries, tuple(states)), list(numbers)


_ALIVE, _DYING = int(State.ALIVE), int(State.REAL)
_REAL, _DEMANDED = int(State.REAL | State.ALIVE), int(State.DEMANDED | State.ALIVE)
