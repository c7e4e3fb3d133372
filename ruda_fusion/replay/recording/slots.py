"""Give a slot to each storage that a call touches, and collect its steps."""

import weakref
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from ruda_fusion.engine.memory import layout_of, storage_of
from ruda_fusion.replay.internals import is_plain
from ruda_fusion.replay.recording.graph import (
    EMPTY,
    RecordedOp,
    RecordedRead,
    TensorRef,
    Uncapturable,
)
from ruda_fusion.replay.recording.inputs import Inputs
from ruda_fusion.replay.sizes.binding import symbols_in
from ruda_fusion.replay.sizes.symbols import CallSymbols
from ruda_fusion.symbolic import Int, floordiv, hint
from ruda_fusion.trace.ops import Layout

MAX_STEPS = 200_000
_zeros, _clone = torch.ops.aten.zeros.default, torch.ops.aten.clone.default


@dataclass
class RecordedSlot:
    """The memory that one slot stands for."""

    device: torch.device
    nbytes: Int
    # Whether its contents can differ from call to call.
    varies: bool


class SlotTable:
    """A call's slots and steps. It holds results weakly, to need no more memory than eager."""

    def __init__(self, symbols: CallSymbols) -> None:
        self.symbols = symbols
        self.slots = [RecordedSlot(torch.device("cpu"), 0, varies=False)]
        self.steps: list[RecordedOp | RecordedRead] = []
        # For each slot: the positions of the steps that have written it so far.
        self._writers: dict[int, list[int]] = {}
        # Whether the value that is being read needs no guard, as `watching/counters.py` follows it.
        self.is_reading_a_counter = False
        self.inputs = Inputs()
        # What was there before the call, and copies of the tensors that it made from Python data.
        self.outside: dict[int, UntypedStorage] = {}
        self.constants: dict[int, UntypedStorage] = {}
        self._numbers: weakref.WeakKeyDictionary[UntypedStorage, int] = weakref.WeakKeyDictionary()
        # Allocated, and not yet written.
        self._blank: weakref.WeakSet[UntypedStorage] = weakref.WeakSet()
        # For each allocation: its bytes, and the position of the step that fills it.
        self._extents = weakref.WeakKeyDictionary[UntypedStorage, Int]()
        self._fills = weakref.WeakKeyDictionary[UntypedStorage, int]()

    @property
    def has_blanks(self) -> bool:
        return bool(self._blank)

    def is_blank(self, tensor: Tensor) -> bool:
        return storage_of(tensor) in self._blank

    def is_known(self, tensor: Tensor) -> bool:
        return (storage := storage_of(tensor)) in self._numbers or storage in self._blank

    def is_new(self, tensor: Tensor) -> bool:
        """Whether this call made its storage."""
        return (
            is_plain(tensor)
            and self.is_known(tensor)
            and self._numbers.get(storage_of(tensor)) not in self.outside
        )

    def slot_of(self, storage: UntypedStorage) -> int | None:
        return self._numbers.get(storage)

    def steps_writing(self, slot: int) -> list[Any]:
        return [self.steps[at] for at in self._writers.get(slot, ())]

    def allocated(self, tensor: Tensor) -> None:
        self._blank.add(storage_of(tensor))

    def resize_allocation(self, tensor: Tensor, nbytes: Int) -> None:
        """Give a symbolic size to memory that was allocated in the call that has just ended."""
        self._extents[storage := storage_of(tensor)] = nbytes
        if storage in self._fills:
            self.rewrite(self._fills[storage], self._filling(tensor))

    def meet(self, tensor: Tensor) -> UntypedStorage:
        """The tensor's storage. It is given a slot, if the call has not made it."""
        if not is_plain(tensor):
            raise Uncapturable("it uses a tensor that is sparse, conjugated or of a subclass")
        storage = storage_of(tensor)
        if storage not in self._numbers and tensor.numel() and storage not in self._blank:
            slot = self._numbers[storage] = self._new(
                RecordedSlot(storage.device, storage.nbytes(), True)
            )
            self.outside[slot] = storage
        return storage

    def ref(self, tensor: Tensor) -> TensorRef:
        """The tensor's place, in terms of the call's symbols."""
        ref = self.real_ref(tensor)
        if not self.symbols.concern(tensor):
            return ref
        shape, strides, offset = geometry = self.symbols.geometry_of(tensor)
        if ref.slot == EMPTY and not (geometry.is_always_empty and symbols_in(shape)):
            self.symbols.pin_layout(tensor)
            return ref
        offset = 0 if ref.slot == EMPTY else offset
        return TensorRef(ref.slot, Layout(shape, strides, ref.layout.dtype), offset)

    def real_ref(self, tensor: Tensor) -> TensorRef:
        """The tensor's place in this very call."""
        storage, layout = self.meet(tensor), layout_of(tensor)
        if not (span := layout.span):
            return TensorRef(EMPTY, layout)
        if storage in self._blank:
            self._fill(tensor)
        number, offset = self._numbers[storage], int(tensor.storage_offset())
        if offset * layout.dtype.itemsize + span > hint(self.slots[number].nbytes):
            raise Uncapturable("it reaches beyond a tensor's own elements")
        return TensorRef(number, layout, offset)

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
        self._note_variation(step, step.reads if reads_elements else ())
        for slot in step.writes:
            self._writers.setdefault(slot, []).append(len(self.steps))
        self.steps.append(step)
        if len(self.steps) > MAX_STEPS:
            raise Uncapturable(f"it runs more than {MAX_STEPS:,} ops")

    def rewrite(self, position: int, step: RecordedOp) -> None:
        """Put the same step in this place, with symbolic numbers."""
        self._note_variation(step, step.reads)
        self.steps[position] = step
        for ref in step.made:
            self.slots[ref.slot].nbytes = ref.layout.span

    def _note_variation(self, step: RecordedOp, sources: Iterable[int]) -> None:
        is_symbolic = self.symbols and step.symbolic
        if step.is_random or is_symbolic or any(self.slots[slot].varies for slot in sources):
            for slot in step.writes:
                self.slots[slot].varies = True

    def _fill(self, tensor: Tensor) -> None:
        """Zeros stand for whatever new memory holds. The compiler drops them if they are unread."""
        storage = storage_of(tensor)
        self._blank.remove(storage)
        nbytes = self._extents.setdefault(storage, storage.nbytes())
        self._numbers[storage] = self._new(RecordedSlot(tensor.device, nbytes, False))
        self._fills[storage] = len(self.steps)
        self.add(self._filling(tensor))

    def _filling(self, tensor: Tensor) -> RecordedOp:
        storage = storage_of(tensor)
        shape: Any = (floordiv(self._extents[storage], tensor.itemsize),)
        ref = TensorRef(self._numbers[storage], Layout(shape, (1,), tensor.dtype))
        options = ("dtype", tensor.dtype), ("device", tensor.device)
        return RecordedOp(_zeros, (shape,), options, (ref,))

    def _new(self, slot: RecordedSlot) -> int:
        self.slots.append(slot)
        return len(self.slots) - 1
