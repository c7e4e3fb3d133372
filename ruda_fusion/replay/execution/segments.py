"""Cut a recorded graph into segments, at its value guards. Only what a guard needs runs before it.

Only plain arithmetic runs past a guard that is still open: the op that `if index < size:` protects
may fault. On a GPU the last few steps may be cut off too, as a tail that stays out of CUDA graphs.
"""

import re
from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ruda_fusion.devices import device_for
from ruda_fusion.replay import internals
from ruda_fusion.replay.execution.traces import OpTable
from ruda_fusion.replay.recording.graph import RecordedGraph, RecordedOp, RecordedRead, TensorRef
from ruda_fusion.trace.events import Reason

# To copy so much out of a CUDA graph takes as long as to launch a step from Python.
LARGE_RESULT_BYTES = 2**26
# A tail has at most this share of the steps.
MAX_TAIL_SHARE = 1 / 8

# The libraries of these ops wait for the GPU, to raise their errors or to plan their work. A draw
# that is not fused waits to read its key.
_WAITING = re.compile(
    r"_?linalg_(?!vector_norm|cross).*|cholesky.*|triangular_solve|geqrf|ormqr|_fft_.*|.*rnn.*"
    r"|drawn_.*"
)
# These ops run in cuDNN or in kernels of PyTorch's own. Any other might call cuBLAS.
_WITHOUT_CUBLAS = re.compile(r"convolution|_scaled_dot_product_(cudnn|flash|efficient)_attention")
# These ops run in PyTorch, and never raise for the values of their operands.
_INFALLIBLE = re.compile(
    r"_foreach_.*|_fused_.*|.*batch_norm.*|rand.*|uniform_|native_dropout|copy_"
)


class ValueGuard(NamedTuple):
    """A test of a tensor's elements, which a replay must pass to go on."""

    ref: TensorRef
    accepts: Callable[[Tensor], bool]
    complaint: Reason


class Segment(NamedTuple):
    """Ops that run as one plan, and the guards that follow. The tentative segments come first."""

    steps: list[RecordedOp]
    guards: list[ValueGuard]
    # A tail stays outside any CUDA graph, and so makes its results in the caller's own memory.
    is_tail: bool = False
    # Whether the replay may yet be given up, at a guard or at an op's error, and must then be
    # undone.
    is_tentative: bool = False


def may_wait(step: RecordedOp) -> bool:
    """Whether an op may wait for the GPU unseen, which breaks a CUDA graph for good."""
    return bool(_WAITING.fullmatch(step.name))


def may_call_cublas(name: str) -> bool:
    """Whether an op that runs in PyTorch may need cuBLAS's 32 MB of scratch memory."""
    return not (_WITHOUT_CUBLAS.fullmatch(name) and torch.backends.cudnn.enabled)


def cut(graph: RecordedGraph, ops: OpTable) -> list[Segment]:
    """The CPU's work beside a GPU's comes first, since only value guards connect the two."""
    *on_host, last = graph.parts()
    updates = bool(graph.updated)
    early = (own for part in on_host for own in _cut(part, ops, updates) if own.steps or own.guards)
    segments = [*early, *_cut(last, ops, updates)]
    tentative = max((at + 1 for at, own in enumerate(segments) if own.is_tentative), default=0)
    return [own._replace(is_tentative=at < tentative) for at, own in enumerate(segments)]


def _cut(graph: RecordedGraph, ops: OpTable, updates: bool) -> list[Segment]:
    """The segments of one device. `updates` says whether the call writes to any older tensor."""
    segments: list[Segment] = []
    waiting: list[RecordedOp] = []
    for step in graph.steps:
        for guard in _guards(step, ops):
            due, waiting = _needed_for({guard.ref.slot}, waiting)
            if not segments or not all(_may_join(segments[-1], early, ops) for early in due):
                segments.append(Segment([], [], is_tentative=True))
            segments[-1].steps.extend(due)
            segments[-1].guards.append(guard)
        if isinstance(step, RecordedOp):
            waiting.append(step)
    # The function may handle an error, so nothing that cannot be undone must come before one.
    if updates and (fallible := {id(step) for step in waiting if _may_raise(step, graph, ops)}):
        due, waiting = _needed_for(set(), waiting, fallible)
        segments.append(Segment(due, [], is_tentative=True))
    if device_for(graph.device).has_graphs and (start := tail_start(graph, waiting, ops)):
        return [*segments, Segment(waiting[:start], []), Segment(waiting[start:], [], is_tail=True)]
    return [*segments, Segment(waiting, [])]


def tail_start(graph: RecordedGraph, steps: list[RecordedOp], ops: OpTable) -> int | None:
    """The position at which a tail would start, if there should be one.

    It is before every large result. If it can, it is also before every matmul, as in a network
    whose only one is its head, and the CUDA graph then needs no scratch memory for cuBLAS.
    """
    large = {slot for slot in graph.made if ops.value_of(graph.sizes[slot]) >= LARGE_RESULT_BYTES}

    def start_before(positions: list[int]) -> int | None:
        """A cut costs little just after a small library call."""
        earlier = enumerate(steps[: min(positions, default=0)])
        cheap = (at for at, step in earlier if step.is_library and not step.writes & large)
        start = max(cheap, default=-1) + 1
        return start if start and len(steps) - start <= MAX_TAIL_SHARE * len(steps) else None

    results = [at for at, step in enumerate(steps) if step.writes & large & graph.returned]
    matmuls = [
        at for at, step in enumerate(steps) if step.is_library and may_call_cublas(step.name)
    ]
    return start_before(results + matmuls) or start_before(results)


def _may_raise(step: RecordedOp, graph: RecordedGraph, ops: OpTable) -> bool:
    """Whether an op's values can make it raise. On a GPU, only one that waits can report that."""
    if device_for(graph.device).is_lazy:
        return False
    # The host checks a scalar, and a symbolic one may have a value that was never recorded.
    if (own := ops.infer(step)).op.opaque and own.symbolic_scalars:
        is_update = step.name.startswith(("_foreach_", "_fused_"))
        return not is_update or ops.may_refuse_a_scalar(step)
    if may_wait(step) or ops.may_refuse_a_scalar(step):
        return True
    is_checked = not device_for(graph.device).has_streams and not _INFALLIBLE.fullmatch(step.name)
    return is_checked and ops.infer(step).op.opaque and not step.is_library


def _may_join(segment: Segment, step: RecordedOp, ops: OpTable) -> bool:
    """Whether an op may run before the segment's guards. On a GPU each segment ends in a wait."""
    op = ops.infer(step).op
    is_plain = not op.opaque and not op.checks and (op.elementwise or not op.operands)
    return is_plain and step.writes.isdisjoint(guard.ref.slot for guard in segment.guards)


def _guards(step: RecordedOp | RecordedRead, ops: OpTable) -> Iterator[ValueGuard]:
    if isinstance(step, RecordedRead):
        text = "a value that it reads from a tensor is not the one recorded"
        advice = "Read the value outside the call, or keep it in a tensor."
        complaint = Reason(text, step.line, advice)
        yield ValueGuard(
            step.ref, lambda tensor: internals.bytes_of(tensor) == step.value, complaint
        )
        return
    for position, is_valid, _ in ops.infer(step).op.checks:
        complaint = Reason(f"an invalid index or divisor in {step.name}", step.line)
        yield ValueGuard(step.operands[position], is_valid, complaint)


def _needed_for(
    read: set[int], steps: list[RecordedOp], wanted: Collection[int] = ()
) -> tuple[list[RecordedOp], list[RecordedOp]]:
    """The steps that must run before these slots are read, and the others.

    The steps whose ids are `wanted` must run too.
    """
    written, draws = set[int](), False
    due, others = [], []
    for step in reversed(steps):
        is_ordered = step.writes & read or step.reads & written or (draws and step.is_random)
        if is_ordered or id(step) in wanted:
            due.append(step)
            read |= step.reads
            written |= step.writes
            draws |= step.is_random
        else:
            others.append(step)
    return due[::-1], others[::-1]
