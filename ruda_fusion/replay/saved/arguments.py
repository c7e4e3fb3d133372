"""The tensors that a saved graph is given, in the slots that a file has for them."""

from collections.abc import Collection, Hashable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, UntypedStorage
from torch.nn.parameter import is_lazy

from ruda_fusion.engine.memory import layout_of, slice_of, storage_of
from ruda_fusion.replay.internals import is_plain
from ruda_fusion.replay.recording.graph import EMPTY, TensorRef, Uncapturable


class ArgumentWindow(NamedTuple):
    """The bytes of a storage that arguments view. So each batch cut from a data set looks alike."""

    storage: UntypedStorage
    start: int
    end: int

    @property
    def memory(self) -> UntypedStorage:
        return slice_of(self.storage, self.start, self.end) if self.start else self.storage


class CallArguments:
    """The windows of some tensors, in the order of their slots, and each tensor's place.

    A tensor whose position is in `apart` has a window of its own, even if it shares its storage.
    """

    def __init__(self, tensors: Sequence[Tensor], apart: Collection[int]) -> None:
        self.tensors = tensors
        self.windows: list[ArgumentWindow] = []
        self.refs = self._place(apart)

    def _place(self, apart: Collection[int]) -> tuple[TensorRef, ...]:
        slots: dict[Hashable, int] = {}
        places = []
        for position, tensor in enumerate(self.tensors):
            if not is_plain(tensor) or is_lazy(tensor):
                raise Uncapturable("an argument is not a plain tensor")
            layout = layout_of(tensor)
            if not (span := layout.span):
                places.append((EMPTY, layout, 0))
                continue
            storage, start = storage_of(tensor), int(tensor.storage_offset()) * tensor.itemsize
            end = start + span
            if end > storage.nbytes():
                raise Uncapturable("an argument's storage was freed or shrunk")
            slot = slots.setdefault(position if position in apart else storage, len(slots) + 1)
            places.append((slot, layout, start))
            if slot > len(self.windows):
                self.windows.append(ArgumentWindow(storage, start, end))
                continue
            # Tensors of several types may share it, and each must lie a whole number of items in.
            other = self.windows[slot - 1]
            start = min(start, other.start) & -torch.complex128.itemsize
            self.windows[slot - 1] = ArgumentWindow(storage, start, max(end, other.end))
        starts = [0, *(window.start for window in self.windows)]
        return tuple(
            TensorRef(slot, layout, (start - starts[slot]) // layout.dtype.itemsize)
            for slot, layout, start in places
        )
