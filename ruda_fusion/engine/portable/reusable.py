"""Storages whose memory a result may take over, once only pending ops hold them.

The allocator ties memory to the stream that it was made on, and may wait for others that used it.
So these are only the ones seen being made, and seen by no other stream or library since.
"""

import sys
import weakref
from collections.abc import Iterable

import torch
from torch import UntypedStorage

from ruda_fusion.devices import cuda, memory
from ruda_fusion.engine import limits
from ruda_fusion.engine.portable.pending import Slot


class Reusable:
    def __init__(self) -> None:
        self.can_hand_over = memory.CAN_HAND_OVER
        self._streams: weakref.WeakKeyDictionary[UntypedStorage, int] = weakref.WeakKeyDictionary()

    def note_made(self, storages: Iterable[UntypedStorage | None]) -> None:
        for storage in storages if self.can_hand_over else ():
            if storage is not None and storage.nbytes() >= limits.MIN_REUSED_BYTES:
                self._streams[storage] = _stream(storage)

    def note_used(self, storages: Iterable[UntypedStorage]) -> None:
        for storage in storages if self._streams else ():
            if storage in self._streams and self._streams[storage] != _stream(storage):
                del self._streams[storage]

    def forget(self, storages: Iterable[UntypedStorage] | None = None) -> None:
        for storage in list(self._streams) if storages is None else storages:
            self._streams.pop(storage, None)

    def is_dying(self, slot: Slot) -> bool:
        """One reference to the Python object is the slot's, and one is the argument's."""
        if slot.real is None or slot.real not in self._streams or sys.getrefcount(slot.real) > 2:
            return False
        return memory.is_orphan(slot.real) and _is_ordinary(slot.real)


def _stream(storage: UntypedStorage) -> int:
    device = storage.device
    return cuda.current_stream(device.index) if device.type == "cuda" else 0


def _is_ordinary(storage: UntypedStorage) -> bool:
    if storage.device.type != "cpu":
        return storage.resizable()
    pinned = torch.cuda.is_initialized() and storage.is_pinned()
    return storage.resizable() and not storage.is_shared() and not pinned
