"""The arguments of a call: what a replay may assume of them, and the memory that it is given."""

import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage

from ruda_fusion.devices import device_for
from ruda_fusion.engine import binary
from ruda_fusion.engine.dispatcher import TensorKind, kind_of
from ruda_fusion.engine.memory import address_of, layout_of, slice_of, storage_of, tensor_on
from ruda_fusion.replay.internals import TENSOR_HOOKS
from ruda_fusion.replay.recording.graph import EMPTY, TensorRef, Uncapturable
from ruda_fusion.replay.recording.trees import Flattener
from ruda_fusion.trace.ops import Layout


class ArgumentWindow(NamedTuple):
    """The bytes of a storage that arguments view. So each batch cut from a data set looks alike."""

    storage: UntypedStorage
    start: int
    end: int

    @property
    def memory(self) -> UntypedStorage:
        return slice_of(self.storage, self.start, self.end) if self.start else self.storage


def is_plain(tensor: Tensor) -> bool:
    return kind_of(tensor) is TensorKind.PLAIN and not tensor.is_nested


def is_aligned(storage: UntypedStorage) -> bool:
    """Whether kernels can take it as it is."""
    return not address_of(storage) % device_for(storage.device).alignment


def as_bytes(storage: UntypedStorage, count: int | None = None) -> Tensor:
    return tensor_on(storage, Layout((count or storage.nbytes(),), (1,), torch.uint8))


def _may_hold_gradients(leaves: list[weakref.ref[Tensor]]) -> bool:
    return binary.module.may_hold_gradients(leaves, Tensor, torch.nn.Parameter)


class CallArguments:
    """The gradients that the state's leaves and the arguments hold count as arguments too."""

    def __init__(self, args: Any, kwargs: Any, state_leaves: list[weakref.ref[Tensor]]) -> None:
        flatten = Flattener()
        given = flatten((args, kwargs))
        self.tensors = flatten.tensors
        self._state_leaves = state_leaves
        # Numbered from -1 down, so that more leaves of the state in a later call change no number.
        self.leaves: dict[int, Tensor] = {}
        for at, tensor in enumerate(self.tensors):
            if tensor.requires_grad and tensor.is_leaf:
                self.leaves[~at] = tensor
                if any(getattr(tensor, name) for name in TENSOR_HOOKS):
                    raise Uncapturable("an argument has hooks")
        of_state = (
            range(len(state_leaves)) if state_leaves and _may_hold_gradients(state_leaves) else ()
        )
        self.gradients = {
            at: gradient
            for at in (*of_state, *self.leaves)
            if (leaf := self.leaf(at)) is not None and (gradient := leaf.grad) is not None
        }
        self.tree = given
        held = flatten(self.gradients)
        # In the order of their slots.
        self.windows: list[ArgumentWindow] = []
        self.refs = self._place()
        kinds = [(type(t), t.device, t.requires_grad, t.is_leaf) for t in self.tensors]
        self.key = given, held, self.refs, *kinds

    def leaf(self, number: int) -> Any:
        """None for one of the state's that is gone."""
        return self.leaves[number] if number < 0 else self._state_leaves[number]()

    def _place(self) -> tuple[TensorRef, ...]:
        slots: dict[int, int] = {}
        places = []
        for tensor in self.tensors:
            if not is_plain(tensor):
                raise Uncapturable("an argument is not a plain tensor")
            layout = layout_of(tensor)
            if not (span := layout.span):
                places.append((EMPTY, layout, 0))
                continue
            storage, start = storage_of(tensor), int(tensor.storage_offset()) * tensor.itemsize
            end = start + span
            if end > storage.nbytes():
                raise Uncapturable("an argument's storage was freed or shrunk")
            slot = slots.setdefault(id(storage), len(slots) + 1)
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
