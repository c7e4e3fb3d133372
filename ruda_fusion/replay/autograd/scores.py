"""Have the backward pass of an attention that is written out compute its scores again.

    scores = q @ k.mT;  weights = dropout(softmax(f(scores)));  y = weights @ v

Autograd saves the weights and often more, which take memory by the square of the length. Here only
what they are computed from is kept. `sweep_scores` can then keep them out of memory in both passes.
"""

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from ruda_fusion.ir.library import has_large_scores
from ruda_fusion.ir.target import Target
from ruda_fusion.replay.execution.traces import OpTable
from ruda_fusion.replay.recording.graph import RecordedGraph, RecordedOp, RecordedRead, TensorRef
from ruda_fusion.trace.ops import Layout

# What is kept in their place may have this many times the bytes of the scores. That leaves room for
# the operands, dropout's mask, and one bias that is not broadcast.
MAX_KEPT_SHARE = 2.5
_SOFTMAXES, _COPIES = ("_softmax", "_safe_softmax"), ("_to_copy", "clone")


@dataclass(eq=False)
class _Chain:
    """A matmul, and the steps that follow from its result, up to the matmuls that read those."""

    steps: list[RecordedOp]
    is_read: bool = False
    is_needed: bool = False
    made: set[int] = field(default_factory=set)

    @property
    def roots(self) -> set[int]:
        return set[int]().union(*(step.reads for step in self.steps)) - self.made


def with_scores_recomputed(
    graph: RecordedGraph, visible: Collection[int], ops: OpTable, target: Target
) -> tuple[RecordedGraph, dict[int, RecordedOp]]:
    """The graph, and the steps to repeat by the ids of its own.

    The program may change an older or a `visible` tensor before the backward pass, and eager's
    gradients would not show that. So the graph copies any such root, and the steps read the copy.
    """
    overwritten = {step.operands[at].slot for step in graph.calls for at in step.written}
    sizes, copying, copies = list(graph.sizes), list[RecordedOp](), dict[int, int]()
    repeated: list[RecordedOp] = []
    for chain in _chains(graph, visible, ops, target):
        kept, scores = (
            sum(ops.value_of(sizes[slot]) for slot in own)
            for own in (chain.roots, chain.steps[0].writes)
        )
        if kept > MAX_KEPT_SHARE * scores or not overwritten.isdisjoint(chain.roots):
            continue
        repeated += chain.steps
        for slot in sorted(chain.roots - copies.keys()):
            if slot in visible or slot not in graph.made:
                copies[slot] = len(sizes)
                sizes.append(sizes[slot])
                copying.append(_copy(slot, copies[slot], sizes[slot], chain.steps[0]))

    def moved(arg: Any) -> Any:
        is_copied = type(arg) is TensorRef and arg.slot in copies
        return replace(arg, slot=copies[arg.slot]) if is_copied else arg

    if copying:
        graph = replace(graph, sizes=tuple(sizes), steps=(*graph.steps, *copying))
    return graph, {id(step): step.changed(moved) for step in repeated}


def _chains(
    graph: RecordedGraph, visible: Collection[int], ops: OpTable, target: Target
) -> list[_Chain]:
    """The chains that pass a softmax, and whose values only a later matmul needs."""
    chains: dict[int, _Chain] = {}
    for step in graph.steps:
        read = [step.ref.slot] if isinstance(step, RecordedRead) else step.reads
        sources = [*{chains[slot] for slot in read if slot in chains}]
        if isinstance(step, RecordedOp) and not sources and _makes_large_scores(step, ops, target):
            sources = [_Chain([step], made={*step.writes})]
            chains |= dict.fromkeys(step.writes, sources[0])
        elif (
            isinstance(step, RecordedOp) and len(sources) == 1 and _continues(sources[0], step, ops)
        ):
            sources[0].steps.append(step)
            sources[0].made |= step.writes
            chains |= dict.fromkeys(step.writes, sources[0])
        else:
            is_matmul = isinstance(step, RecordedOp) and step.name == "bmm"
            for chain in sources:
                chain.is_read, chain.is_needed = True, chain.is_needed or not is_matmul
    return [
        own
        for own in dict.fromkeys(chains.values())
        if own.is_read and not own.is_needed and own.made.isdisjoint(visible)
        if any(step.name in _SOFTMAXES for step in own.steps)
    ]


def _makes_large_scores(step: RecordedOp, ops: OpTable, target: Target) -> bool:
    if step.name != "bmm" or step.operands[0].layout.dtype not in (torch.float16, torch.bfloat16):
        return False
    (_, rows, depth), columns = step.operands[0].layout.shape, step.operands[1].layout.shape[2]
    return has_large_scores(ops.value_of(rows), depth, ops.value_of(columns), target)


def _continues(chain: _Chain, step: RecordedOp, ops: OpTable) -> bool:
    op = ops.infer(step).op
    is_plain = not op.opaque and (op.elementwise or step.name in (*_SOFTMAXES, *_COPIES))
    return is_plain and len(step.writes) == 1 and (bool(step.made) or step.writes <= chain.made)


def _copy(source: int, slot: int, nbytes: Any, beside: RecordedOp) -> RecordedOp:
    old, new = (TensorRef(own, Layout((nbytes,), (1,), torch.uint8)) for own in (source, slot))
    return RecordedOp(torch.ops.aten.clone.default, (old,), (), (new,), beside.line)
