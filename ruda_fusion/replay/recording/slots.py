"""Give a slot to each storage that a call touches, and collect its steps."""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, UntypedStorage

from ruda_fusion.engine.memory import layout_of, storage_of
from ruda_fusion.replay.recording.arguments import ArgumentWindow, is_plain
from ruda_fusion.replay.recording.graph import (
    EMPTY,
    RecordedOp,
    RecordedRead,
    TensorRef,
    Uncapturable,
)
from ruda_fusion.trace.ops import Layout

_zeros, _clone = torch.ops.aten.zeros.default, torch.ops.aten.clone.default


@dataclass
class RecordedSlot:
    """The memory that one slot stands for."""

    device: torch.device
    nbytes: int
    # Whether its contents can differ from call to call.
    varies: bool
    # Where it begins in its storage, in bytes.
    start: int = 0


class SlotTable:
    """A call's slots and steps. It holds results weakly, to need no more memory than eager."""

    def __init__(self, windows: Sequence[ArgumentWindow]) -> None:
        self.slots = [RecordedSlot(torch.device("cpu"), 0, varies=False)]
        self.steps: list[RecordedOp | RecordedRead] = []
        # What was there before the call, and copies of the tensors that it made from Python data.
        self.state: dict[int, UntypedStorage] = {}
        self.constants: dict[int, UntypedStorage] = {}
        # The tensors through which it reached its state.
        self.holders: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        self._numbers: weakref.WeakKeyDictionary[UntypedStorage, int] = weakref.WeakKeyDictionary()
        # Allocated, and not yet written.
        self._blank: weakref.WeakSet[UntypedStorage] = weakref.WeakSet()
        for storage, start, end in windows:
            self._numbers[storage] = self._new(
                RecordedSlot(storage.device, end - start, True, start)
            )
        self._first_own = len(self.slots)

    def is_blank(self, tensor: Tensor) -> bool:
        return storage_of(tensor) in self._blank

    def is_known(self, tensor: Tensor) -> bool:
        return storage_of(tensor) in self._numbers or self.is_blank(tensor)

    def is_argument(self, tensor: Tensor) -> bool:
        return EMPTY < self._numbers.get(storage_of(tensor), EMPTY) < self._first_own

    def is_new(self, tensor: Tensor) -> bool:
        """Whether this call made its storage."""
        slot = self._numbers.get(storage_of(tensor), EMPTY)
        return self.is_blank(tensor) or (slot >= self._first_own and slot not in self.state)

    def allocated(self, tensor: Tensor) -> None:
        self._blank.add(storage_of(tensor))

    def meet(self, tensor: Tensor) -> None:
        """A storage that the call has neither made nor been given is state."""
        if not is_plain(tensor):
            raise Uncapturable("it uses a tensor that is sparse, conjugated or of a subclass")
        storage = storage_of(tensor)
        if tensor.numel() and not self.is_known(tensor):
            slot = self._numbers[storage] = self._new(
                RecordedSlot(storage.device, storage.nbytes(), True)
            )
            self.state[slot] = storage
        if self._numbers.get(storage) in self.state:
            self.holders[id(tensor)] = tensor

    def ref(self, tensor: Tensor) -> TensorRef:
        self.meet(tensor)
        layout = layout_of(tensor)
        if not layout.span:
            return TensorRef(EMPTY, layout)
        if self.is_blank(tensor):
            self._fill(tensor)
        number = self._numbers[storage_of(tensor)]
        slot = self.slots[number]
        offset, rest = divmod(slot.start, tensor.itemsize)
        ref = TensorRef(number, layout, int(tensor.storage_offset()) - offset)
        if rest or ref.offset < 0 or ref.end > slot.nbytes:
            raise Uncapturable("it reaches beyond a tensor's own elements")
        return ref

    def made(self, tensor: Tensor) -> TensorRef:
        """A slot for an op's result."""
        if not is_plain(tensor):
            raise Uncapturable("it makes a tensor that is sparse, nested or quantized")
        layout = layout_of(tensor)
        if not layout.span:
            self.allocated(tensor)
            return TensorRef(EMPTY, layout)
        if self.is_known(tensor) or tensor.storage_offset():
            raise Uncapturable("an op returns a view that its schema does not declare")
        slot = self._numbers[storage_of(tensor)] = self._new(
            RecordedSlot(tensor.device, layout.span, False)
        )
        return TensorRef(slot, layout)

    def constant(self, copy: Tensor) -> TensorRef:
        """`copy` is nobody else's."""
        if not copy.numel():
            return TensorRef(EMPTY, layout_of(copy))
        storage = storage_of(copy)
        slot = self._new(RecordedSlot(copy.device, storage.nbytes(), False))
        self.constants[slot] = storage
        return TensorRef(slot, layout_of(copy))

    def from_constant(self, tensor: Tensor, copy: Tensor) -> None:
        """Each call gets a tensor of its own, which it may write to or return."""
        self.add(RecordedOp(_clone, (self.constant(copy),), (), (self.made(tensor),)))

    def add(self, step: RecordedOp, reads_elements: bool = True) -> None:
        sources = step.reads if reads_elements else ()
        if step.is_random or any(self.slots[slot].varies for slot in sources):
            for slot in step.writes:
                self.slots[slot].varies = True
        self.steps.append(step)

    def _fill(self, tensor: Tensor) -> None:
        """Zeros stand for whatever new memory holds. The compiler drops them if they are unread."""
        storage = storage_of(tensor)
        self._blank.remove(storage)
        layout = Layout((storage.nbytes() // tensor.itemsize,), (1,), tensor.dtype)
        slot = self._numbers[storage] = self._new(RecordedSlot(tensor.device, layout.span, False))
        options = ("dtype", tensor.dtype), ("device", tensor.device)
        self.add(RecordedOp(_zeros, (layout.shape,), options, (TensorRef(slot, layout),)))

    def _new(self, slot: RecordedSlot) -> int:
        self.slots.append(slot)
        return len(self.slots) - 1
