"""Cut a graph at its value guards. Only what a guard needs runs before it.

Only plain arithmetic runs past a guard that is still open: the op that `if index < size:` protects
may fault. On a GPU the few steps that end in a large result are cut off too.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from torch import Tensor

from ruda_fusion.replay import internals
from ruda_fusion.replay.execution.traces import Judge
from ruda_fusion.replay.recording.graph import Graph, Read, Ref, Step

# To copy so much out of a CUDA graph takes as long as to launch a step from Python.
LARGE_RESULT_BYTES = 2**26
# A tail has at most this share of the steps.
LONGEST_TAIL = 1 / 8


class Guard(NamedTuple):
    ref: Ref
    accepts: Callable[[Tensor], bool]
    complaint: str


class Stage(NamedTuple):
    """Its guards are checked after its steps. Those without guards come last."""

    steps: list[Step]
    guards: list[Guard]
    # It stays outside any CUDA graph, and so makes its results in the caller's own memory.
    is_tail: bool = False


def cut(graph: Graph, judge: Judge) -> list[Stage]:
    stages: list[Stage] = []
    waiting: list[Step] = []
    for step in graph.steps:
        for guard in _guards(step, judge):
            due, waiting = _needed_for(guard.ref.slot, waiting)
            if not stages or not all(_may_join(stages[-1], early, judge) for early in due):
                stages.append(Stage([], []))
            stages[-1].steps.extend(due)
            stages[-1].guards.append(guard)
        if isinstance(step, Step):
            waiting.append(step)
    if graph.device.type == "cuda" and (start := tail_start(graph, waiting)):
        return [*stages, Stage(waiting[:start], []), Stage(waiting[start:], [], is_tail=True)]
    return [*stages, Stage(waiting, [])]


def tail_start(graph: Graph, steps: list[Step]) -> int | None:
    """Before every large result, and just after a small library call, where a cut costs little."""
    large = {slot for slot in graph.made if graph.sizes[slot] >= LARGE_RESULT_BYTES}
    first = next((at for at, step in enumerate(steps) if step.writes & large & graph.returned), 0)
    cheap = (at for at in range(first) if steps[at].is_library and not steps[at].writes & large)
    start = max(cheap, default=-1) + 1
    return start if start and len(steps) - start <= LONGEST_TAIL * len(steps) else None


def _may_join(stage: Stage, step: Step, judge: Judge) -> bool:
    """On a GPU each stage ends in a wait, so the fewer the better."""
    op = judge(step).op
    is_plain = not op.opaque and not op.checks and (op.elementwise or not op.operands)
    return is_plain and step.writes.isdisjoint(guard.ref.slot for guard in stage.guards)


def _guards(step: Step | Read, judge: Judge) -> Iterator[Guard]:
    if isinstance(step, Read):
        complaint = "a value that it reads from a tensor is not the one recorded"
        yield Guard(step.ref, lambda tensor: internals.bytes_of(tensor) == step.value, complaint)
        return
    for position, is_valid in judge(step).op.checks:
        yield Guard(
            step.operands[position], is_valid, f"an invalid index or divisor in {step.name}"
        )


def _needed_for(slot: int, steps: list[Step]) -> tuple[list[Step], list[Step]]:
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
