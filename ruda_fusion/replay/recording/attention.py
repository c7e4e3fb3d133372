"""Where attention's sizes are symbols, call a kernel that needs no plan for each size.

cuDNN builds a plan for every new length, which takes the host about 45 ms. Flash attention and the
memory-efficient kernel take any length as it comes, and differ from it only in the order of sums.
"""

from dataclasses import replace
from typing import Any

import torch

from ruda_fusion.replay.recording.graph import RecordedGraph, RecordedOp, RecordedRead, TensorRef
from ruda_fusion.replay.sizes.binding import symbols_in
from ruda_fusion.symbolic import divisor, floordiv
from ruda_fusion.trace.ops import Layout
from ruda_fusion.trace.options import Options

aten = torch.ops.aten
# The rows of each operand must start at multiples of this many elements.
ALIGNMENT = 8
MAX_HEAD_SIZE = 128


def wants_eagers_bits(options: Options) -> bool:
    """Whether every attention must stay with the kernel that eager has chosen."""
    return options.numerics == "exact" or torch.are_deterministic_algorithms_enabled()


def without_plans(graph: RecordedGraph) -> RecordedGraph:
    sizes, steps = list(graph.sizes), list[RecordedOp | RecordedRead]()
    for step in graph.steps:
        if isinstance(step, RecordedOp) and _can_be_replaced(step, graph):
            steps += _replacement(step, sizes)
        else:
            steps.append(step)
    return replace(graph, sizes=tuple(sizes), steps=tuple(steps))


def _can_be_replaced(step: RecordedOp, graph: RecordedGraph) -> bool:
    if step.func is not aten._scaled_dot_product_cudnn_attention.default:
        return False
    query, key, value = (ref.layout.shape for ref in step.operands[:3])
    if not symbols_in(query + key) or step.named("dropout_p") or query[3] != value[3]:
        return False
    if any(ref.slot in graph.used for ref in step.made[1:]) or query[3] > MAX_HEAD_SIZE:
        return False
    if step.named("attn_bias"):
        fits = query[1] == key[1] and not step.named("is_causal")
    else:  # flash attention's mask starts from the other corner
        fits = query[2] == key[2] or not step.named("is_causal")
    return fits and all(map(_is_aligned, step.operands[:3]))


def _is_aligned(ref: TensorRef) -> bool:
    (*outer, last), (*strides, step), _ = ref.layout
    starts = last, ref.offset, *(own for n, own in zip(outer, strides, strict=True) if n != 1)
    return step == 1 and all(divisor(own) % ALIGNMENT == 0 for own in starts)


def _replacement(step: RecordedOp, sizes: list[Any]) -> list[RecordedOp]:
    """The steps in place of this one. A slot that they make is added to `sizes`."""
    operands, bias = step.operands[:3], step.named("attn_bias")
    step = replace(step, kwargs=(("scale", step.named("scale")),), results=step.results[:1])
    if bias is None:
        args = *operands, 0.0, bool(step.named("is_causal"))
        return [replace(step, func=aten._scaled_dot_product_flash_attention.default, args=args)]

    # The bias is copied to aligned rows. What it broadcasts over is stored only once.
    scores = *operands[0].layout.shape[:3], operands[1].layout.shape[2]
    shape, strides, dtype = bias.layout
    shape, strides = (1,) * (4 - len(shape)) + shape, (0,) * (4 - len(shape)) + strides
    outer: list[Any] = [
        size if stride else 1 for size, stride in zip(shape[:2], strides, strict=False)
    ]
    # Rows that are aligned already are padded too, since a padding of nothing is compiled apart.
    pitch: Any = (floordiv(scores[3], ALIGNMENT) + 1) * ALIGNMENT
    dense = outer[1] * scores[2] * pitch, scores[2] * pitch, pitch, 1
    padded = TensorRef(len(sizes), Layout((*outer, scores[2], pitch), dense, dtype))
    sizes.append(padded.layout.span)
    once = *outer, *scores[2:]
    spread = tuple(0 if size == 1 else stride for size, stride in zip(shape, strides, strict=True))
    source = replace(bias, layout=Layout(once, spread, dtype))
    steps = *(0 if size == 1 else own for size, own in zip(outer, dense, strict=False)), pitch, 1
    args = *operands, replace(padded, layout=Layout(scores, steps, dtype)), False
    pad = source, (0, pitch - scores[3])
    return [
        RecordedOp(aten.constant_pad_nd.default, pad, (), (padded,), step.line),
        replace(step, func=aten._scaled_dot_product_efficient_attention.default, args=args),
    ]
