"""Follow the value of a counter that is kept in a tensor on the CPU, as optimizers keep theirs.

    step += 1
    correction = 1 - beta ** step.item()

A value that Python reads from a tensor is normally a guard, and this one would fail at every call.
Here the guards read the tensor as it was before the call, and a formula repeats the additions.
"""

import operator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ruda_fusion.engine import dispatcher
from ruda_fusion.engine.memory import flat_tensor
from ruda_fusion.replay import internals
from ruda_fusion.replay.guards.program import Demand, GuardWriter, Load
from ruda_fusion.replay.recording.graph import RecordedOp, TensorRef
from ruda_fusion.replay.recording.slots import SlotTable
from ruda_fusion.replay.sizes.binding import Formula
from ruda_fusion.replay.sizes.marks import Marks

aten = torch.ops.aten
_ADDITIONS = (
    *(aten.add_.Tensor, aten.add_.Scalar),
    *(aten._foreach_add_.Tensor, aten._foreach_add_.Scalar),
)
# Each type holds every whole number up to this one.
MAX_INCREMENT = 2**24


def _add_in_float32(value: float, increment: float) -> float:
    return float(np.float32(value) + np.float32(increment))


_ADD = {torch.float32: _add_in_float32, torch.float64: operator.add}


class Counters:
    """The older tensors of one call that may be counters."""

    def __init__(self, slots: SlotTable, marks: Marks, program: GuardWriter) -> None:
        self._slots, self._marks, self._program = slots, marks, program
        # By the id of each: its register, and its value before the call.
        self._before: dict[int, tuple[int, float]] = {}
        self._formulas: dict[int, Formula] = {}
        # By the id of each step that has been asked about: the step, and what it adds.
        self._added: dict[int, tuple[RecordedOp, float | None]] = {}
        # Counters that were equal share the first one's register and formula, while they stay so.
        self._by_value: dict[str, tuple[int, Formula]] = {}

    def __bool__(self) -> bool:
        """Whether the value of any has been followed."""
        return bool(self._formulas)

    def note(self, tensor: Tensor, register: int) -> None:
        """The call has reached this older tensor."""
        with dispatcher.without_torch_function():
            is_scalar = tensor.is_cpu and tensor.numel() == 1 and tensor.dtype in _ADD
            if is_scalar and not self._slots.is_known(tensor):
                with dispatcher.BelowDispatch():
                    self._before[id(tensor)] = register, tensor.item()

    def follow_item(self, tensor: Tensor) -> bool:
        """The running instruction calls `tensor.item()`. Returns whether that gives a symbol."""
        if id(tensor) not in self._before or not (increments := self._increments(tensor)):
            return False
        value, formulas = self._before[id(tensor)][1], self._marks.symbols.formulas
        meaning, add = self._formula_for(tensor), _ADD[internals.dtype_of(tensor)]
        for increment in increments:
            value = add(value, increment)
            meaning = formulas.computed(add, [meaning, increment], value)
        self._slots.is_reading_a_counter = True

        def finish(result: Any) -> Any:
            self._slots.is_reading_a_counter = False
            if repr(result) == repr(value):
                return self._marks.mark(result, meaning)
            formulas.computed(bool, [False], True)  # a guard that never holds
            return None

        self._marks.after_instruction(finish)
        return True

    def _increments(self, tensor: Tensor) -> list[float]:
        """What the call has added to the tensor so far, or nothing if it has done anything else."""
        with dispatcher.without_torch_function():
            ref = self._slots.real_ref(tensor)
        found = [self._increment_of(step, ref) for step in self._slots.steps_writing(ref.slot)]
        return [] if None in found else [own for own in found if own is not None]

    def _increment_of(self, step: RecordedOp, ref: TensorRef) -> float | None:
        if step.operands_by_slot.get(ref.slot) != [ref]:
            return None
        # One step adds to all of an optimizer's counters. It is kept, so that its id stays its own.
        if id(step) not in self._added:
            self._added[id(step)] = step, self._added_by(step)
        return self._added[id(step)][1]

    def _added_by(self, step: RecordedOp) -> float | None:
        if step.func not in _ADDITIONS or step.symbolic or step.named("alpha") not in (None, 1):
            return None
        other = step.args[1]
        if type(other) is TensorRef:
            other = self._constant_in(other)
        is_whole = type(other) in (int, float) and abs(other) <= MAX_INCREMENT and other % 1 == 0
        return float(other) if is_whole else None

    def _constant_in(self, ref: TensorRef) -> Any:
        """The number, if the call has made this tensor of a Python number, and left it so."""
        first, *others = self._slots.steps_writing(ref.slot) or [None]
        if others or first is None or first.func is not aten.clone.default or ref.layout.shape:
            return None
        constant = self._slots.constants.get(first.operands[0].slot)
        if constant is None or constant.nbytes() != ref.layout.span or first.made != (ref,):
            return None
        with dispatcher.BelowDispatch():
            return flat_tensor(constant, ref.layout.dtype).item()

    def _formula_for(self, tensor: Tensor) -> Formula:
        if id(tensor) not in self._formulas:
            (register, value), program = self._before[id(tensor)], self._program
            item = program.add(Load.APPLY, register, internals.item_of(), ".item()")
            if (shared := self._by_value.get(repr(value))) is None:
                program.expect(program.add(Load.APPLY, item, type, ""), Demand.IS, float)
                shared = item, self._marks.symbols.formulas.found(item, value)
                self._by_value[repr(value)] = shared
            else:
                program.expect(item, Demand.ALIKE, None, shared[0])
            self._formulas[id(tensor)] = shared[1]
        return self._formulas[id(tensor)]
