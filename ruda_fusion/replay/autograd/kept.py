"""What one part of one replay keeps for its backward pass, with eager's checks of that."""

import operator
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, UntypedStorage

from ruda_fusion.engine import binary
from ruda_fusion.engine.memory import address_of, slice_of, without_memory
from ruda_fusion.replay import internals
from ruda_fusion.replay.autograd.entries import SavedPlace, TapeEntry
from ruda_fusion.replay.autograd.parts import Part

_FREED = (
    "Trying to backward through the graph a second time (or directly access saved tensors after "
    "they have already been freed). Specify retain_graph=True to keep them."
)
_CHANGED = (
    "one of the variables needed for gradient computation has been modified by an inplace "
    "operation: a tensor of shape {} is at version {}; expected version {} instead."
)


class Kept:
    """The storages of a part's slots, and the program's tensors that could change those.

    `watchers` says which of the `watched` tensors has the version counter of each saved one.
    `originals` are the saved tensors that are the program's own, and no views of those.
    """

    def __init__(
        self,
        part: Part,
        storages: list[UntypedStorage],
        watched: Sequence[Tensor],
        watchers: Mapping[SavedPlace, int],
        originals: Mapping[SavedPlace, Tensor],
    ) -> None:
        self._part, self._storages, self._watchers = part, storages, watchers
        self._sizes = binary.module.sizes_of(storages)
        # A result would keep its own node alive.
        self._watched = [
            own if own.requires_grad and own.is_leaf else own.detach() for own in watched
        ]
        self._versions = internals.versions_of(self._watched)
        self._originals, self._data = originals, binary.module.data_of([*originals.values()])
        # For a slot that is only a part of a storage: where in that it starts.
        self._starts: dict[int, int] = {}
        # The entries whose saved tensors eager would have freed by now.
        self._spent: set[TapeEntry] = set()

    def follow_storages(self, positions: Sequence[int], owners: list[Tensor]) -> None:
        """A sharded parameter's storage is emptied, and gets other memory for the backward pass."""
        for at, whole in zip(positions, binary.module.storages_of(owners), strict=True):
            if whole is not self._storages[at]:
                self._starts[at] = start = address_of(self._storages[at]) - address_of(whole)
                self._storages[at], self._sizes[at] = whole, start + self._sizes[at]

    def check(self, entries: Sequence[TapeEntry]) -> None:
        """Raise eager's errors for what these entries have saved."""
        if self._spent and any(entry.saves_any for entry in self._spent.intersection(entries)):
            raise RuntimeError(_FREED)
        if (versions := internals.versions_of(self._watched)) != self._versions:
            for (entry, _), at in self._watchers.items():
                if versions[at] != self._versions[at] and entry in entries:
                    shape = list(self._watched[at].shape)
                    raise RuntimeError(_CHANGED.format(shape, versions[at], self._versions[at]))

    def spend(self, entries: Sequence[TapeEntry]) -> None:
        """These entries have run, in a pass that does not retain the graph."""
        self._spent.update(entries)
        if len(self._spent) == len(self._part.entries):
            self._storages, self._watched, self._versions, self._originals = [], [], [], {}

    def by_slot(self, device: torch.device) -> dict[int, UntypedStorage]:
        """Once the storages have been freed, only entries that read none of them may still run."""
        storages = self._storages or [without_memory(own, device) for own in self._sizes]
        if any(map(operator.lt, binary.module.sizes_of(storages), self._sizes)):
            raise RuntimeError("the storage of a tensor that was saved for backward has been freed")
        found = dict(zip(self._part.slots, storages, strict=True))
        for at, start in self._starts.items():
            found[self._part.slots[at]] = slice_of(storages[at], start, self._sizes[at])
        return found

    def replaced(self) -> dict[SavedPlace, Tensor]:
        """The originals that have been assigned other `data`. Eager's formulas would use that."""
        data = binary.module.data_of([*self._originals.values()])
        if data == self._data:
            return {}
        pairs = zip(self._originals.items(), data, self._data, strict=False)
        return {key: own for (key, own), now, before in pairs if now != before}

    def aliases(self) -> dict[SavedPlace, Tensor]:
        """For each saved tensor that the program can change, one that shares its version."""
        return {key: self._watched[at] for key, at in self._watchers.items() if self._watched}
