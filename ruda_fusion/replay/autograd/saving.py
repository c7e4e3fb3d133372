"""What a replay must keep for its backward pass, and what that computes again instead."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ruda_fusion import compiler
from ruda_fusion.engine import dispatcher
from ruda_fusion.engine.memory import storage_of
from ruda_fusion.ir.target import Target
from ruda_fusion.planning.rematerialize import rematerialized_entries
from ruda_fusion.replay.autograd.entries import TapeEntry, UnknownFormula, grafted
from ruda_fusion.replay.autograd.scores import with_scores_recomputed
from ruda_fusion.replay.autograd.tape import NotedEntry
from ruda_fusion.replay.execution.traces import OpTable, make_trace
from ruda_fusion.replay.recording.attention import wants_eagers_bits
from ruda_fusion.replay.recording.graph import (
    EMPTY,
    RecordedGraph,
    RecordedOp,
    RecordedRead,
    TensorRef,
    Uncapturable,
)
from ruda_fusion.replay.sizes.binding import Binding, hint_of
from ruda_fusion.trace.options import Options
from ruda_fusion.trace.trace import SlotState


def find_saved(
    tape: Sequence[NotedEntry],
    steps: Sequence[RecordedOp | RecordedRead],
    reshaped: Mapping[int, int],
) -> None:
    """Fill in what autograd saves for each entry. That must still be there when the call ends."""
    known: dict[Any, list[int | None]] = {}
    # Batch norm changes its running statistics behind autograd's back, and never needs them.
    last_writes = {
        step.operands[at].slot: position
        for position, step in enumerate(steps)
        if isinstance(step, RecordedOp) and "batch_norm" not in step.name
        for at in step.written
    }
    for noted in tape:
        entry, tracked = noted.entry, tuple(own is None for own in noted.entry.sources)
        key = entry.step.key, tracked, entry.original is None, entry.base is None
        if noted.position is not None and key not in known:
            known[key] = _saved_positions(entry.with_numbers(hint_of))
        entry.saved = {at: entry.refs[at] for at in known.get(key, ()) if at is not None}
        entry.saves_any |= bool(known.get(key))
        slots = {ref.slot for ref in entry.saved.values()} - {EMPTY}
        if any(
            max(last_writes.get(slot, 0), reshaped.get(slot, 0)) > (noted.position or 0)
            for slot in slots
        ):
            raise Uncapturable(f"it overwrites a tensor that {entry.step.name} has saved")


def _saved_positions(entry: TapeEntry) -> list[int | None]:
    """Autograd is asked, on tensors without memory. None stands for a scalar."""
    with dispatcher.BelowDispatch():
        tensors = [_on_meta(ref) for ref in entry.refs]
    positions, saved = {storage_of(own): at for at, own in enumerate(tensors)}, list[int | None]()

    def track(at: int, tensor: Tensor) -> Tensor:
        return tensor if entry.sources[at] is None else grafted(tensor)

    def pack(tensor: Tensor) -> None:
        if tensor.is_meta and storage_of(tensor) not in positions:
            raise UnknownFormula
        saved.append(positions.get(storage_of(tensor)))

    try:
        with torch.autograd.graph.saved_tensors_hooks(pack, lambda _: tensors[0]):
            entry.apply(tensors, (), track)
    except (RuntimeError, UnknownFormula):
        raise Uncapturable(f"it is not known what {entry.step.name} saves for backward") from None
    return saved


def _on_meta(ref: TensorRef) -> Tensor:
    shape, strides, dtype = ref.layout
    whole = torch.empty(ref.end // dtype.itemsize + 1, dtype=dtype, device="meta")
    return whole.as_strided(shape, strides, ref.offset).detach()


def with_recomputed_steps(
    graph: RecordedGraph, visible: Collection[int], options: Options, binding: Binding
) -> tuple[RecordedGraph, list[RecordedOp]]:
    """The graph, and the steps that the backward pass repeats so that their results are not stored.

    The graph's outputs include all that is saved. The program may change the `visible` slots.
    """
    if (backend := compiler.backend_for(graph.device, options.backend)) is None:
        return graph, []
    ops, target, repeated = OpTable(graph, options, binding), backend.target, {}
    with dispatcher.BelowDispatch():
        if target.recomputed_bytes < math.inf and options.numerics != "fast":
            repeated = {id(own): own for own in _cheap_steps(graph, visible, ops, target)}
        if target.matrix_units and not wants_eagers_bits(options):
            graph, scores = with_scores_recomputed(graph, visible, ops, target)
            repeated |= scores
    return graph, [repeated[id(step)] for step in graph.calls if id(step) in repeated]


def _cheap_steps(
    graph: RecordedGraph, visible: Collection[int], ops: OpTable, target: Target
) -> list[RecordedOp]:
    steps = graph.parts()[-1].calls
    trace, slots = make_trace(steps, ops, graph.returned)
    # What a library reads is in memory anyway.
    called = (own for own in trace.entries if own.op.library or own.op.opaque)
    demanded = {slot for own in called for slot in own.slots}
    changing = {at for at, slot in enumerate(slots) if slot in visible or slot not in graph.made}
    states = (
        state if at in demanded or at in changing else state & ~SlotState.DEMANDED
        for at, state in enumerate(trace.states)
    )
    trace = trace._replace(states=tuple(states))
    return [steps[at] for at in rematerialized_entries(trace, target.recomputed_bytes, changing)]
