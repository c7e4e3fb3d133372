"""Memory that something outside PyTorch can see or change. It is read and written at once."""

import weakref

from torch import Tensor, UntypedStorage

from ruda_fusion.devices import memory
from ruda_fusion.engine.engine import Exposure
from ruda_fusion.trace.trace import Layout


class Exposed:
    def __init__(self) -> None:
        self._shared: weakref.WeakSet[UntypedStorage] = weakref.WeakSet()
        self._addressed: weakref.WeakSet[UntypedStorage] = weakref.WeakSet()

    def add(self, storage: UntypedStorage, exposure: Exposure) -> None:
        (self._shared if exposure is Exposure.SHARED else self._addressed).add(storage)

    def forget_addresses(self) -> None:
        self._addressed.clear()

    def __contains__(self, storage: UntypedStorage) -> bool:
        """Memory from numpy, a buffer, DLPack or a mapped file cannot be resized."""
        return (
            not storage.resizable()
            or storage in self._addressed
            or storage in self._shared
            or (storage.device.type == "cpu" and storage.is_shared())
        )


def snapshot(tensor: Tensor, layout: Layout) -> UntypedStorage:
    """A private copy of the span that the tensor views, which starts at its first element."""
    span = tensor.as_strided([layout.span // layout.dtype.itemsize], [1])
    return memory.storage_of(span.clone())
