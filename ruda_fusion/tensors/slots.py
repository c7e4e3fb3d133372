"""The device's storages. Each has a size and a made-up address, which names a slot of the runtime.

Views, slices of storages and `data_ptr()` then work as on any device. No such address is mapped,
so nothing can read the memory unseen.
"""

import itertools
import weakref
from collections import deque

import torch
from torch import Tensor, UntypedStorage

from ruda_fusion.tensors import internals
from ruda_fusion.trace.ops import Layout

# An address is `FIRST_ADDRESS`, plus a slot's number above these bits, plus a byte offset in them.
OFFSET_BITS = 38
MAX_BYTES = 1 << OFFSET_BITS
FIRST_ADDRESS = 1 << 62
MAX_SLOTS = FIRST_ADDRESS >> OFFSET_BITS


def place_of(address: int) -> tuple[int, int]:
    """The slot that an address lies in, and its byte offset there."""
    return divmod(address - FIRST_ADDRESS, MAX_BYTES)


class Lease(weakref.ref[UntypedStorage]):
    """A weak reference to a slot's storage, which lives as long as any view of it."""

    __slots__ = ("nbytes", "slot")
    nbytes: int
    slot: int


class DeviceSlots:
    """The slots that are in use."""

    def __init__(self, device: torch.device, max_bytes: int) -> None:
        self.device, self._max_bytes = device, max_bytes
        # The slots that nothing has written. The runtime has not heard of them.
        self.blank: set[int] = set()
        self._leases: dict[int, Lease] = {}
        # A storage may die at any moment, so its callback only appends to this.
        self._ended: deque[Lease] = deque()
        self._numbers = itertools.count()

    def nbytes(self, slot: int) -> int:
        return self._leases[slot].nbytes

    def new_storage(self, nbytes: int) -> tuple[UntypedStorage, int]:
        """A storage, and its slot. The caller has an op make that, or else marks it as blank."""
        # Numbers go round, so that those of a loop's turns differ by the same amount.
        while (slot := next(self._numbers) % MAX_SLOTS) in self._leases or not slot:
            pass
        storage = self._storage_on(slot, nbytes)
        lease = Lease(storage, self._ended.append)
        lease.slot, lease.nbytes = slot, nbytes
        self._leases[slot] = lease
        return storage, slot

    def new_tensor(self, layout: Layout) -> tuple[Tensor, int]:
        storage, slot = self.new_storage(layout.span)
        return internals.tensor_on(storage, layout), slot

    def grown(self, storage: UntypedStorage, slot: int, nbytes: int) -> UntypedStorage:
        """A larger storage on the same slot. Older views go on sharing its memory."""
        larger = self._storage_on(slot, nbytes)
        vars(larger)["leased_by"] = storage
        self._leases[slot].nbytes = max(nbytes, self.nbytes(slot))
        return larger

    def take_dead(self) -> set[int]:
        """The slots whose storages have died since the last call, and which the runtime knows."""
        dead = {self._ended.popleft().slot for _ in range(len(self._ended))}
        for slot in dead:
            del self._leases[slot]
        unknown = dead & self.blank
        self.blank -= unknown
        return dead - unknown

    @property
    def dead_count(self) -> int:
        return len(self._ended)

    def _storage_on(self, slot: int, nbytes: int) -> UntypedStorage:
        if nbytes > self._max_bytes:
            raise torch.OutOfMemoryError(
                f"tried to allocate {nbytes:,} bytes on {self.device}, where a tensor may have "
                f"at most {self._max_bytes:,}"
            )
        return internals.storage_at(FIRST_ADDRESS + (slot << OFFSET_BITS), self.device, nbytes)
