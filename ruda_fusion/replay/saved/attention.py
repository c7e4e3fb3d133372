"""Before a graph is saved, each device's own attention becomes the op that users call.

That one runs on every device, and checks its operands, which the kernels behind it do not.
"""

import re
from dataclasses import replace
from typing import Any

import torch

from ruda_fusion.replay.recording.graph import RecordedOp, RecordedRead
from ruda_fusion.replay.saved.graph import SavedGraph

ATTENTION = torch.ops.aten.scaled_dot_product_attention.default
_FORWARD = re.compile(r"_scaled_dot_product_\w+_attention(_for_cpu)?")


def portable(graph: SavedGraph) -> SavedGraph:
    used = graph.used
    steps = (
        step if isinstance(step, RecordedRead) else _portable(step, used) for step in graph.steps
    )
    return replace(graph, steps=tuple(steps))


def _portable(step: RecordedOp, used: frozenset[int]) -> RecordedOp:
    if not _FORWARD.fullmatch(step.name):
        return step
    query, key, value = step.operands[:3]
    heads, rows = ([x.layout.shape[axis] for x in (query, key)] for axis in (1, 2))
    is_causal = bool(step.named("is_causal"))
    # Its mask would start from the other corner.
    skewed = is_causal and rows[0] != rows[1] and step.name.endswith("flash_attention")
    if skewed or any(ref.slot in used for ref in step.made[1:]):
        raise ValueError("attention is saved only as scaled_dot_product_attention's forward pass")
    mask: Any = step.named("attn_mask") or step.named("attn_bias")
    args = query, key, value, mask, step.named("dropout_p") or 0.0, is_causal
    kwargs = ("scale", step.named("scale")), ("enable_gqa", heads[0] != heads[1])
    return RecordedOp(ATTENTION, args, kwargs, step.results[:1])
