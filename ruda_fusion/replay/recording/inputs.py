"""The older tensors that a call has reached, and the windows through which a replay sees them.

A *window* is the part of a storage that some of these tensors view. A graph's slot is a window, and
not a whole storage, so each batch that is cut from a data set looks alike.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor, UntypedStorage

from ruda_fusion.engine import binary, dispatcher
from ruda_fusion.engine.memory import storage_of
from ruda_fusion.replay import internals
from ruda_fusion.replay.recording.graph import Uncapturable


class InputTensor(NamedTuple):
    """An older tensor, as it was when the call reached it."""

    tensor: Tensor
    # The guards' register in which a replay finds it.
    register: int
    # The bytes of its storage that it spans.
    start: int
    end: int
    # The address of its version counter, or 0 if it has none, and the count.
    family: int
    version: int
    identity: tuple[Any, ...]


@dataclass
class Window:
    """Some bytes of a storage, and the tensors that lie in them."""

    start: int
    end: int
    members: list[InputTensor]


class Inputs:
    """The older tensors of one call, by their storages."""

    def __init__(self) -> None:
        self._on: defaultdict[UntypedStorage, list[InputTensor]] = defaultdict(list)
        # The storages that `as_strided` was used on, which counts from a storage's own start.
        self.fixed: set[UntypedStorage] = set()

    def __iter__(self) -> Any:
        return (own for members in self._on.values() for own in members)

    def note(self, tensor: Tensor, register: int) -> None:
        with dispatcher.without_torch_function():
            if not internals.is_plain(tensor):
                raise Uncapturable("it uses a tensor that is sparse, conjugated or of a subclass")
            family = binary.module.version_counter_of(tensor)
            version = internals.version_of(tensor) if family else 0
            own = InputTensor(
                tensor, register, *internals.range_of(tensor), family, version, _identity(tensor)
            )
            self._on[storage_of(tensor)].append(own)

    def find(self, tensor: Tensor) -> InputTensor | None:
        return next(
            (own for own in self._on.get(storage_of(tensor), ()) if own.tensor is tensor), None
        )

    def beside(self, tensor: Tensor) -> list[InputTensor]:
        """The inputs whose places, relative to this tensor's, the guards make sure of."""
        storage, (start, end) = storage_of(tensor), internals.range_of(tensor)
        members = self._on.get(storage, [])
        return [
            own for own in members if storage in self.fixed or (own.start < end and start < own.end)
        ]

    def check_unchanged(self) -> None:
        if any(_identity(own.tensor) != own.identity for own in self):
            raise Uncapturable("it changes more of an older tensor than its elements")

    def writes(self) -> list[tuple[InputTensor, int]]:
        """For each version counter that has advanced: a tensor that has it, and by how much."""
        first = {
            own.family: own for own in sorted(self, key=lambda own: -own.register) if own.family
        }
        counts = ((own, internals.version_of(own.tensor) - own.version) for own in first.values())
        return [(own, count) for own, count in counts if count]

    def windows(
        self, storage: UntypedStorage, is_written: bool, alignment: int
    ) -> Sequence[Window]:
        """A storage's windows, in order. Tensors that are only read may move apart if disjoint."""
        members = [own for own in self._on.get(storage, ()) if own.start < own.end]
        if storage in self.fixed and members:
            return [Window(0, storage.nbytes(), members)]
        windows: list[Window] = []
        for own in sorted(members, key=lambda own: own.start):
            if not windows or (own.start >= windows[-1].end and not is_written):
                windows.append(Window(own.start, own.end, []))
            windows[-1].end = max(windows[-1].end, own.end)
            windows[-1].members.append(own)
        for window in windows:
            window.start -= window.start % alignment
        return windows


def _identity(tensor: Tensor) -> tuple[Any, ...]:
    """All of a tensor but its elements.

    A view of a leaf gets another node whenever that is written.
    """
    node = tensor.grad_fn if internals.base_of(tensor) is None else None
    return storage_of(tensor), tensor.storage_offset(), binary.module.describe_tensor(tensor), node
