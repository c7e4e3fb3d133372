"""The strides of an op's results, and the guards on its operands' places in memory."""

from collections.abc import Sequence

from torch import Tensor

from ruda_fusion.replay.recording.graph import EMPTY, RecordedOp, TensorRef
from ruda_fusion.replay.sizes.stand_ins import require
from ruda_fusion.replay.sizes.symbols import Geometry
from ruda_fusion.symbolic import Int, at_most, decide, equal, hint
from ruda_fusion.trace.call import TensorKey


def guard_order(a: Int, b: Int) -> None:
    """Guard whether `a` is less than `b`, equal to it or greater."""
    if not equal(a, b):
        decide(a + 1, b) or at_most(b + 1, a)


def guard_strides(operand: TensorKey) -> None:
    """Guard the order of an operand's strides, and which of them leave gaps or overlap.

    PyTorch lays a result out by these, and refuses some writes by them.
    """
    axes = zip(operand.strides, operand.shape, strict=True)
    last: Int = 0
    longest: Int = 1
    dense: Int = 1
    for stride, size in sorted(axes, key=lambda axis: [*map(hint, axis)]):
        guard_order(last, stride)
        if hint(stride) and hint(stride) == hint(last):  # the sizes then decide the order
            guard_order(longest, size)
        if hint(stride):
            guard_order(dense, stride)
            dense = dense if size == 1 else stride * size
        last, longest = stride, size


def laid_out(shape: tuple[Int, ...], real: Tensor, operands: Sequence[TensorKey]) -> Geometry:
    """A dense geometry of this shape, with its axes in the order of the real result's."""
    model = Geometry.of(real)
    shape += (1,) * (len(model.shape) - len(shape))
    require(tuple(map(hint, shape)) == model.shape)
    strides: dict[int, Int] = {}
    step: Int = 1
    for axis in sorted(range(len(shape)), key=lambda axis: hint(model.strides[axis])):
        if shape[axis] != 1:
            require(model.strides[axis] == hint(step))
            strides[axis], step = step, step * shape[axis]
    # An axis of one element may have any stride: a step of this layout, or else an operand's.
    candidates = [*strides.values(), step, *(own for x in operands for own in x.strides)]
    for axis in (axis for axis, size in enumerate(shape) if size == 1):
        alike = [own for own in candidates if hint(own) == model.strides[axis]]
        require(alike and all(equal(own, alike[0]) for own in alike))
        strides[axis] = alike[0]
    return Geometry(shape, tuple(map(strides.__getitem__, range(len(shape)))), model.offset)


def guard_overlaps(step: RecordedOp) -> None:
    """PyTorch refuses to write to a tensor that another operand overlaps only in part."""
    for written in (step.operands[at] for at in step.written):
        for other in step.operands_by_slot[written.slot]:
            if written.slot != EMPTY and other != written:
                (start, end), (other_start, other_end) = _bytes(written), _bytes(other)
                if not at_most(end, other_start) and not at_most(other_end, start):
                    equal(start, other_start) and equal(end, other_end)


def _bytes(ref: TensorRef) -> tuple[Int, Int]:
    return ref.end - ref.layout.span, ref.end
