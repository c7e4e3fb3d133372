"""Cut a recorded graph into segments, at its value guards. Only what a guard needs runs before it.

Only plain arithmetic runs past a guard that is still open: the op that `if index < size:` protects
may fault. On a GPU the few steps that end in a large result are cut off too, as a tail.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from torch import Tensor

from ruda_fusion.devices import device_for
from ruda_fusion.replay import internals
from ruda_fusion.replay.execution.traces import OpTable
from ruda_fusion.replay.recording.graph import RecordedGraph, RecordedOp, RecordedRead, TensorRef

# To copy so much out of a CUDA graph takes as long as to launch a step from Python.
LARGE_RESULT_BYTES = 2**26
# A tail has at most this share of the steps.
MAX_TAIL_SHARE = 1 / 8


class ValueGuard(NamedTuple):
    """A test of a tensor's elements, which a replay must pass to go on."""

    ref: TensorRef
    accepts: Callable[[Tensor], bool]
    complaint: str


class Segment(NamedTuple):
    """Ops that run as one plan, and the guards that follow. Segments without guards come last."""

    steps: list[RecordedOp]
    guards: list[ValueGuard]
    # A tail stays outside any CUDA graph, and so makes its results in the caller's own memory.
    is_tail: bool = False


def cut(graph: RecordedGraph, ops: OpTable) -> list[Segment]:
    segments: list[Segment] = []
    waiting: list[RecordedOp] = []
    for step in graph.steps:
        for guard in _guards(step, ops):
            due, waiting = _needed_for(guard.ref.slot, waiting)
            if not segments or not all(_may_join(segments[-1], early, ops) for early in due):
                segments.append(Segment([], []))
            segments[-1].steps.extend(due)
            segments[-1].guards.append(guard)
        if isinstance(step, RecordedOp):
            waiting.append(step)
    if device_for(graph.device).has_graphs and (start := tail_start(graph, waiting)):
        return [*segments, Segment(waiting[:start], []), Segment(waiting[start:], [], is_tail=True)]
    return [*segments, Segment(waiting, [])]


def tail_start(graph: RecordedGraph, steps: list[RecordedOp]) -> int | None:
    """The position at which a tail would start, if there should be one.

    It is before every large result, and just after a small library call, where a cut costs little.
    """
    large = {slot for slot in graph.made if graph.sizes[slot] >= LARGE_RESULT_BYTES}
    first = next((at for at, step in enumerate(steps) if step.writes & large & graph.returned), 0)
    cheap = (at for at in range(first) if steps[at].is_library and not steps[at].writes & large)
    start = max(cheap, default=-1) + 1
    return start if start and len(steps) - start <= MAX_TAIL_SHARE * len(steps) else None


def _may_join(segment: Segment, step: RecordedOp, ops: OpTable) -> bool:
    """Whether an op may run before the segment's guards. On a GPU each segment ends in a wait."""
    op = ops.infer(step).op
    is_plain = not op.opaque and not op.checks and (op.elementwise or not op.operands)
    return is_plain and step.writes.isdisjoint(guard.ref.slot for guard in segment.guards)


def _guards(step: RecordedOp | RecordedRead, ops: OpTable) -> Iterator[ValueGuard]:
    if isinstance(step, RecordedRead):
        complaint = "a value that it reads from a tensor is not the one recorded"
        yield ValueGuard(
            step.ref, lambda tensor: internals.bytes_of(tensor) == step.value, complaint
        )
        return
    for position, is_valid in ops.infer(step).op.checks:
        yield ValueGuard(
            step.operands[position], is_valid, f"an invalid index or divisor in {step.name}"
        )


def _needed_for(slot: int, steps: list[RecordedOp]) -> tuple[list[RecordedOp], list[RecordedOp]]:
    """The steps that must run before the slot is read, and the others."""
    read, written, draws = {slot}, set[int](), False
    due, others = [], []
    for step in reversed(steps):
        if step.writes & read or step.reads & written or (draws and step.is_random):
            due.append(step)
            read |= step.reads
            written |= step.writes
            draws |= step.is_random
        else:
            others.append(step)
    return due[::-1], others[::-1]
