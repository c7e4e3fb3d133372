"""A session's slots: the storage of each, or the failure that has taken its place."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import UntypedStorage

from ruda_fusion.engine.memory import as_bytes, storage_of

MAX_ERROR_LENGTH = 2000
# A session has at most so many slots, as even an empty one takes memory of the host's.
MAX_SLOTS = 2**22
_PREFIX = "this tensor was never computed: "


class SlotFailure(NamedTuple):
    """Why a slot has no contents. With its size, an op that overwrites it can clear it."""

    text: str
    is_out_of_memory: bool = False
    nbytes: int = 0

    @staticmethod
    def of(error: Exception, op: str | None = None) -> "SlotFailure":
        text = str(error)[:MAX_ERROR_LENGTH]
        if type(error) not in (RuntimeError, torch.OutOfMemoryError):
            text = f"{type(error).__name__}: {text}"
        if op and not text.startswith(_PREFIX):
            text += f"\nThe op was {op}, on the server."
        # The CPU's allocator has no error type of its own.
        is_short = isinstance(error, torch.OutOfMemoryError | MemoryError) or "CPUAllocator" in text
        return SlotFailure(
            _PREFIX + text.removeprefix(_PREFIX), is_short or "out of memory" in text
        )


class FailedSlot(Exception):
    """A slot that has failed was wanted. The one argument is its `SlotFailure`."""


_UNKNOWN = SlotFailure("this tensor belongs to a session that has ended")


class SlotMemory:
    """The slots, which together have at most `max_bytes`."""

    def __init__(self, device: torch.device, max_bytes: int) -> None:
        self.device, self.max_bytes = device, max_bytes
        self.storages: dict[int, UntypedStorage] = {}
        self.held_bytes = 0
        self._failures: dict[int, SlotFailure] = {}

    def __len__(self) -> int:
        return len(self.storages) + len(self._failures)

    def __getitem__(self, slot: int) -> UntypedStorage:
        if (storage := self.storages.get(slot)) is None:
            raise FailedSlot(self._failures.get(slot, _UNKNOWN))
        return storage

    def __setitem__(self, slot: int, storage: UntypedStorage) -> None:
        self.free([slot])
        self.storages[slot] = storage
        self.held_bytes += storage.nbytes()

    def free(self, slots: Iterable[int]) -> None:
        for slot in slots:
            if (storage := self.storages.pop(slot, None)) is not None:
                self.held_bytes -= storage.nbytes()
            else:
                self._failures.pop(slot, None)

    def fail(self, slot: int, failure: SlotFailure, nbytes: int | None = None) -> None:
        nbytes = self.nbytes(slot) if nbytes is None else nbytes
        self.free([slot])
        self._failures[slot] = failure._replace(nbytes=nbytes)

    def nbytes(self, slot: int) -> int:
        if (storage := self.storages.get(slot)) is None:
            return self._failures.get(slot, _UNKNOWN).nbytes
        return storage.nbytes()

    def reserve(self, nbytes: int) -> None:
        if self.held_bytes + nbytes > self.max_bytes:
            raise torch.OutOfMemoryError(
                f"the server is out of memory: this client has {self.held_bytes / 2**20:,.1f} MB "
                f"of the {self.max_bytes / 2**20:,.0f} MB that it may have, and asks for "
                f"{nbytes / 2**20:,.1f} MB more"
            )

    def zeros(self, nbytes: int) -> UntypedStorage:
        self.reserve(nbytes)
        return storage_of(torch.zeros(nbytes, dtype=torch.uint8, device=self.device))

    def grow(self, slot: int, nbytes: int) -> None:
        if slot in self._failures:
            return self.fail(slot, self._failures[slot], nbytes)
        if nbytes <= (size := self.nbytes(slot)):
            return None
        try:
            larger = self.zeros(nbytes)
        except RuntimeError as error:
            return self.fail(slot, SlotFailure.of(error), nbytes)
        if size:
            as_bytes(larger, size).copy_(as_bytes(self[slot]))
        self[slot] = larger
