"""What each storage would hold, if the run were real."""

import functools
import weakref

from torch import Tensor, UntypedStorage

from ruda_fusion.devices import memory
from ruda_fusion.modes.dry.values import Value
from ruda_fusion.trace.trace import Layout

# Up to this size, memory that another library owns is copied when it is read, as it may change.
SNAPSHOT_BYTES = 2**20
# A longer chain of skipped steps is computed, so that an endless loop does not grow.
LONGEST_CHAIN = 2**15


class Contents:
    """Storages that the run made are scratch memory. No other is ever written."""

    def __init__(self) -> None:
        self.made: weakref.WeakSet[UntypedStorage] = weakref.WeakSet()
        self._values: weakref.WeakKeyDictionary[UntypedStorage, Value] = weakref.WeakKeyDictionary()
        self._filled: weakref.WeakSet[UntypedStorage] = weakref.WeakSet()
        # Those that the program can reach past PyTorch. An older one has a copy in its place.
        self._exposed: weakref.WeakKeyDictionary[UntypedStorage, UntypedStorage | None] = (
            weakref.WeakKeyDictionary()
        )

    def results(self) -> list[UntypedStorage]:
        return [storage for storage in self.made if storage in self._values]

    def read(self, storage: UntypedStorage) -> Value:
        if storage in self._exposed:
            storage = memory.copy_of(self._home(storage))
        elif storage in self._values:
            return self._values[storage]
        elif storage in self.made or (
            not storage.resizable() and storage.nbytes() <= SNAPSHOT_BYTES
        ):
            storage = memory.copy_of(storage)
        return Value.of(lambda: storage)

    def write(self, storage: UntypedStorage, value: Value) -> None:
        self._values[storage] = value
        self._filled.discard(storage)
        if storage in self._exposed:
            _copy(self._home(storage), value.computed())
        elif value.step.depth > LONGEST_CHAIN:
            value.computed()

    def note_blank(self, storage: UntypedStorage) -> None:
        self.made.add(storage)
        blank = functools.partial(memory.allocate, None, storage.nbytes(), storage.device)
        self._values[storage] = Value.of(blank)

    def fill(self, storage: UntypedStorage) -> None:
        """Put a result's value in its own memory."""
        if storage in self.made and storage in self._values and storage not in self._exposed:
            value = self._values[storage].computed()
            if not memory.has_memory(storage):
                memory.allocate(storage, storage.nbytes(), storage.device)
            if storage not in self._filled:
                _copy(storage, value)
                self._filled.add(storage)

    def fill_all(self) -> None:
        for storage in self.results():
            self.fill(storage)

    def shown(self, tensor: Tensor, writable: bool = False) -> Tensor:
        """It, or one in its place, with its value in memory."""
        storage = memory.storage_of(tensor)
        self.fill(storage)
        is_made = storage in self.made
        if writable and storage not in self._exposed:
            copy = None if is_made else memory.copy_of(self.read(storage).computed())
            self._exposed[storage] = copy
        if is_made or not (storage in self._exposed or storage in self._values):
            return tensor
        home = self._home(storage) if storage in self._exposed else self.read(storage).computed()
        return Viewer(tensor).on(home)

    def _home(self, exposed: UntypedStorage) -> UntypedStorage:
        copy = self._exposed[exposed]
        return exposed if copy is None else copy


class Viewer:
    """How a tensor sees its storage."""

    def __init__(self, tensor: Tensor) -> None:
        self.layout = Layout(tuple(tensor.shape), tensor.stride(), tensor.dtype)
        self.offset, self.device = int(tensor.storage_offset()), tensor.device
        self._conjugates, self._negates = tensor.is_conj(), tensor.is_neg()

    def on(self, storage: UntypedStorage) -> Tensor:
        tensor = memory.tensor_on(storage, self.layout, self.offset)
        tensor = tensor.conj() if self._conjugates else tensor
        return tensor._neg_view() if self._negates else tensor


def _copy(target: UntypedStorage, source: UntypedStorage) -> None:
    """Either may have been resized since."""
    count = min(target.nbytes(), source.nbytes())
    memory.flat_tensor(target)[:count].copy_(memory.flat_tensor(source)[:count])
