"""A template that fuses nothing: each op of the trace is a library step of its own.

This is the `"torch"` backend, and the fallback when fusing would not pay, compiling fails or memory
is short. It frees each temporary after its last use, as eager does.
"""

import itertools
from collections.abc import Sized

from ruda_fusion.symbolic.fitting import Pattern
from ruda_fusion.symbolic.postfix import Evaluator, Opcode
from ruda_fusion.trace.plan import BufferView, LibraryStep, Template
from ruda_fusion.trace.trace import SlotState, Trace


def eager_template(trace: Trace, reason: str, pattern: Pattern | None = None) -> Template:
    """The template serves all sizes, or only those that pass the pattern's guards.

    The plan's numbers are a zero, for the offsets of results, and then the trace's own.
    """
    positions = itertools.count(1)

    def take(like: Sized) -> tuple[int, ...]:
        return tuple(itertools.islice(positions, len(like)))

    last_use = {slot: at for at, entry in enumerate(trace.entries) for slot in entry.slots}
    steps: list[LibraryStep] = []
    frees: tuple[int, ...] = ()
    first_scalar = 0
    for at, (op, slots, offsets, scalars) in enumerate(trace.entries):
        sizes = take(op.sizes)
        views = [
            BufferView(slot, dtype, take(shape), take(strides), 0)
            for slot, (shape, strides, dtype) in zip(slots, op.layouts, strict=True)
        ]
        operands = (v._replace(offset=own) for v, own in zip(views, take(offsets), strict=False))
        step = LibraryStep(
            op.signature,
            tuple(operands),
            tuple(views[len(op.operands) :]),
            source_op=at,
            written=tuple(slots[output] for output in op.outputs),
            frees=frees,
            first_size=sizes[0] if sizes else 0,
            first_scalar=first_scalar,
        )
        steps.append(step)
        first_scalar += len(scalars)
        frees = tuple(
            slot
            for slot in slots
            if last_use[slot] == at and not trace.states[slot] & SlotState.ALIVE
        )
    numbers = [(Opcode.CONSTANT, 0), *((Opcode.INPUT, at) for at in range(next(positions) - 1))]
    evaluate = pattern.evaluator([0, *pattern.numbers]) if pattern else Evaluator(numbers)
    return Template(evaluate, len(trace.states), tuple(steps), eager_reason=reason)
