"""Run the pending ops that something needs. Pending state is process-wide, under one lock."""

import threading
from collections.abc import Collection, Sequence
from typing import Any

from torch import UntypedStorage

from ruda_fusion.devices import memory
from ruda_fusion.engine import dispatcher
from ruda_fusion.engine.interrupts import uninterrupted
from ruda_fusion.engine.plans import PlanCache
from ruda_fusion.engine.portable.failures import Failures
from ruda_fusion.engine.portable.pending import Item, Pending, Slot, make_trace
from ruda_fusion.engine.portable.reusable import Reusable
from ruda_fusion.engine.portable.streams import Streams
from ruda_fusion.trace.events import Discarded, Flushed, RanInPyTorch, tell
from ruda_fusion.trace.lines import current_line
from ruda_fusion.trace.trace import Trace


class Flusher:
    def __init__(self, plans: PlanCache) -> None:
        self.lock = threading.RLock()
        self.pending = Pending()
        self.streams = Streams()
        self.failures = Failures()
        self.reusable = Reusable()
        self._plans = plans
        # The compiler and the kernels pass barriers too, which must not flush in their turn.
        self._flushing = False

    def before(
        self, cause: str, read: Sequence[UntypedStorage], written: Sequence[UntypedStorage] = ()
    ) -> None:
        """Make it safe to read and write these storages."""
        with self.lock:
            find = self.pending.find
            stale = [slot for storage in read if (slot := find(storage)) and slot.written]
            in_use = [slot for storage in written if (slot := find(storage))]
            if self.pending.items and self.streams.changed():
                self.everything("a change of stream")
            elif stale or in_use:
                self._flush(cause, stale, in_use)
                # What was carried may still read them.
                while not self._flushing and (in_use := list(filter(None, map(find, written)))):
                    self._flush(cause, (), in_use)
            self.failures.check(read)

    def everything(self, cause: str) -> None:
        with self.lock:
            if self.pending.items:
                self._flush(cause, self.pending.results(), ())

    def make_room(self, cause: str) -> None:
        with self.lock:
            self._flush(cause, self.pending.results(kept=False), ())

    def abandon(self) -> None:
        with self.lock:
            if self.pending.items:
                self._flush("an error", self.pending.results(), (), replay="a flush failed")

    def _flush(
        self, cause: str, read: Sequence[Slot], written: Sequence[Slot], replay: str | None = None
    ) -> None:
        if not self._flushing:
            uninterrupted(lambda: self._flush_now(cause, read, written, replay))

    def _flush_now(
        self, cause: str, read: Sequence[Slot], written: Sequence[Slot], replay: str | None
    ) -> None:
        due, dead, demanded, used_later = self.pending.split(read, written)
        if dead:
            self.pending.remove(set(dead))
            tell(
                dead[0].listeners,
                Discarded(tuple(item.op.name for item in dead if not item.counted)),
            )
        groups: dict[Any, list[Item]] = {}
        for item in due:
            groups.setdefault((item.op.signature.device, item.op.signature.options), []).append(
                item
            )
        if len({options for _, options in groups}) > 1:
            # A later group may read what an earlier one is done with, or write what it has read.
            self.reusable.forget()
            demanded.update(slot for item in due for slot in item.outputs if slot.alive)
        self._flushing = True
        try:
            with dispatcher.without_torch_function(), dispatcher.bare():
                for (device, _), items in groups.items():
                    with self.streams.as_recorded(device):
                        self._run(items, demanded, used_later, cause, replay)
            if self.streams.changed():
                # The op that is about to use these results is on another stream than their memory.
                self.reusable.forget()
        finally:
            self._flushing = False

    def _run(
        self,
        items: list[Item],
        demanded: Collection[Slot],
        used_later: Collection[Slot],
        cause: str,
        replay: str | None,
    ) -> None:
        trace, slots = make_trace(items, demanded, used_later, self.reusable.is_dying)
        storages = [slot.storage() if slot.real is None else slot.real for slot in slots]
        names = tuple(id(slot if s is None else s) for slot, s in zip(slots, storages, strict=True))
        errors = {at: slot.error for at, slot in enumerate(slots) if slot.error is not None}
        plan, new_kernels = (None, 0) if replay or errors else self._plans.plan(trace)
        try:
            reason = self._plans.run(plan, trace, storages, errors)
        except BaseException as error:
            # It may have begun to overwrite what it reads, so it cannot be run again.
            self._fail(items, error)
            raise
        if plan is None or reason is not None:
            self._settle(items, slots, storages, errors, ())
            _tell_of_replay(items, trace, names, replay or reason or "")
            return
        for giver, taker in plan.template.donations:
            storages[taker] = memory.hand_over(storages[giver], storages[taker])
        carried = plan.template.rematerialized
        unused = plan.template.unused
        fresh = [at for at, item in enumerate(items) if not item.counted]
        fused = [at for at in fresh if at not in unused]
        dropped = sum(at in unused and at not in carried for at in fresh)
        for at in fused:
            items[at].counted = True
        self._settle(items, slots, storages, errors, carried)
        count = len(fused) - len(plan.template.calls)
        line = current_line() if trace.signature.options.lines else None
        tell(
            items[0].listeners,
            Flushed(trace, plan.template, cause, new_kernels, count, dropped, names, line),
        )

    def _settle(
        self,
        items: list[Item],
        slots: list[Slot],
        storages: list[UntypedStorage | None],
        errors: dict[int, BaseException],
        carried: Collection[int],
    ) -> None:
        still_pending = {slot for at in carried for slot in items[at].outputs}
        for at, (slot, storage) in enumerate(zip(slots, storages, strict=True)):
            if at in errors:
                self._mark(slot, errors[at])
            elif slot not in still_pending and slot.real is None:
                slot.real = storage
                self.reusable.note_made([storage])
        self.pending.remove({item for at, item in enumerate(items) if at not in carried})

    def _fail(self, items: list[Item], error: BaseException) -> None:
        for item in items:
            for slot in item.outputs:
                self._mark(slot, RuntimeError(repr(error)))
        self.pending.remove(set(items))

    def _mark(self, slot: Slot, error: BaseException) -> None:
        slot.error = error
        if (storage := slot.storage()) is not None:
            self.failures.add(storage, error)


def _tell_of_replay(items: list[Item], trace: Trace, names: tuple[int, ...], reason: str) -> None:
    for item, (op, slots, _, _) in zip(items, trace.entries, strict=True):
        read = tuple(names[slot] for slot in slots[: len(op.operands)])
        written = tuple(names[slots[at]] for at in op.outputs)
        why = None if op.library else reason
        tell(item.listeners, RanInPyTorch(op.name, why, read, written, item.line))
