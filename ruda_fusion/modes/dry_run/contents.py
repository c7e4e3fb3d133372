"""What each storage would hold, if the run were real."""

from weakref import WeakKeyDictionary, WeakSet

from torch import Tensor, UntypedStorage

from ruda_fusion.engine import binary, memory
from ruda_fusion.modes.dry_run.values import LazyValue

# Up to this size, memory that another library owns is copied when it is read, as it may change.
MAX_SNAPSHOT_BYTES = 2**20
# A longer chain of skipped work is computed, so that an endless loop does not grow.
MAX_CHAIN = 2**15


class Contents:
    """The lazy value of each storage that the run has written."""

    def __init__(self) -> None:
        # The storages that the run has made. They are scratch memory, and no other is ever written.
        self.made = WeakSet[UntypedStorage]()
        self._values = WeakKeyDictionary[UntypedStorage, LazyValue]()
        # Those of the made storages whose memory holds their current value.
        self._filled = WeakSet[UntypedStorage]()
        # The storages that the program can reach past PyTorch, and which therefore stay up to date.
        # For an older one, the program was given this copy in its place.
        self._exposed = WeakKeyDictionary[UntypedStorage, UntypedStorage | None]()

    def results(self) -> list[UntypedStorage]:
        """The storages that the run has made and written."""
        return [storage for storage in self.made if storage in self._values]

    def read(self, storage: UntypedStorage) -> LazyValue:
        """The storage's current value, which later writes leave alone."""
        if storage in self._exposed:
            return LazyValue.of(memory.copy_of(self._exposed_memory(storage)))
        if storage in self._values:
            return self._values[storage]
        is_small_and_foreign = not storage.resizable() and storage.nbytes() <= MAX_SNAPSHOT_BYTES
        may_change = storage in self.made or is_small_and_foreign
        # A slice has the same memory, and stays readable while a write to the storage is pending.
        return LazyValue.of(memory.copy_of(storage) if may_change else memory.slice_of(storage))

    def write(self, storage: UntypedStorage, value: LazyValue) -> None:
        self._values[storage] = value
        self._filled.discard(storage)
        if storage in self._exposed:
            _copy(self._exposed_memory(storage), value.computed())
        elif value.work.depth > MAX_CHAIN:
            value.computed()

    def fill(self, storage: UntypedStorage) -> None:
        """Compute a result, and put its value in its own memory."""
        is_result = storage in self.made and storage in self._values
        if is_result and storage not in self._exposed and storage not in self._filled:
            value = self._values[storage].computed()
            binary.module.give_memory(storage)
            _copy(storage, value)
            self._filled.add(storage)

    def fill_all(self) -> None:
        for storage in self.results():
            self.fill(storage)

    def in_memory(self, tensor: Tensor, may_be_written: bool = False) -> Tensor:
        """A tensor whose memory holds this one's value: itself, or else one on a scratch copy."""
        storage = memory.storage_of(tensor)
        self.fill(storage)
        is_made = storage in self.made
        if may_be_written and storage not in self._exposed:
            copy = None if is_made else memory.copy_of(self.read(storage).computed())
            self._exposed[storage] = copy
        if is_made or not (storage in self._exposed or storage in self._values):
            return tensor
        if storage in self._exposed:
            return TensorView(tensor).on(self._exposed_memory(storage))
        return TensorView(tensor).on(self.read(storage).computed())

    def _exposed_memory(self, storage: UntypedStorage) -> UntypedStorage:
        copy = self._exposed[storage]
        return storage if copy is None else copy


class TensorView:
    """How a tensor sees its storage. It does not keep the storage alive."""

    def __init__(self, tensor: Tensor) -> None:
        self.layout = memory.layout_of(tensor)
        self.offset, self.device = int(tensor.storage_offset()), tensor.device
        self._conjugates, self._negates = tensor.is_conj(), tensor.is_neg()

    def on(self, storage: UntypedStorage) -> Tensor:
        tensor = memory.tensor_on(storage, self.layout, self.offset)
        tensor = tensor.conj() if self._conjugates else tensor
        return tensor._neg_view() if self._negates else tensor


def _copy(target: UntypedStorage, source: UntypedStorage) -> None:
    """Copy as many bytes as both have. Either may have been resized since."""
    count = min(target.nbytes(), source.nbytes())
    memory.flat_tensor(target)[:count].copy_(memory.flat_tensor(source)[:count])
