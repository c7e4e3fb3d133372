"""Split a recorded graph's random draws, so that they fuse. The package `draws` explains how.

A key is read on the host, so no CUDA graph can hold one. The draws therefore stay whole in a call
that would gain more from a CUDA graph: one that has no backward pass, and many steps for its draws.
"""

import math
from dataclasses import replace
from typing import Any

import torch

from ruda_fusion.draws import check
from ruda_fusion.draws.calls import MAX_BYTES, Draw, draw_for, suits_operand
from ruda_fusion.draws.operators import ops
from ruda_fusion.engine import dispatcher
from ruda_fusion.engine.kinds import DRAWS
from ruda_fusion.replay.recording.graph import RecordedGraph, RecordedOp, RecordedRead, TensorRef
from ruda_fusion.symbolic import at_most, hint, product
from ruda_fusion.trace.ops import Layout
from ruda_fusion.trace.options import Options

aten = torch.ops.aten
# A GPU takes about as long to draw so many elements as the host takes to launch one step.
ELEMENTS_PER_STEP = 2**20
_KEY = Layout((2,), (1,), torch.int64)


def limit_draws(graph: RecordedGraph) -> None:
    """Leave the guard that each draw which is small enough to be split stays so."""
    for step in graph.calls:
        if step.func in DRAWS and step.writes:
            shape, _, dtype = _result_of(step).layout
            at_most(product(shape) * dtype.itemsize, MAX_BYTES)


def with_split_draws(graph: RecordedGraph, options: Options, has_backward: bool) -> RecordedGraph:
    steps = [step for step in graph.calls if step.func in DRAWS and step.writes]
    if not steps or not (threads := check.threads_for(graph.device, options)):
        return graph
    on_device = (step for step in steps if graph.device_of(step) == graph.device)
    draws = {id(step): draw for step in on_device if (draw := _draw_for(step, threads))}
    drawn = sum(hint(draw.count) for draw in draws.values())
    if not has_backward and drawn < ELEMENTS_PER_STEP * len(graph.calls):
        return graph
    sizes, split = list(graph.sizes), list[RecordedOp | RecordedRead]()
    for step in graph.steps:
        if (draw := draws.get(id(step))) and check.agrees(draw, graph.device, options):
            assert isinstance(step, RecordedOp)
            split += _replacement(step, draw, graph.device, sizes)
        else:
            split.append(step)
    return replace(graph, sizes=tuple(sizes), steps=tuple(split))


def _result_of(step: RecordedOp) -> TensorRef:
    return step.made[0] if step.made else step.operands[0]


def _draw_for(step: RecordedOp, threads: int) -> Draw | None:
    declared = dispatcher.schema_of(step.func).arguments
    given = {own.name: step.named(own.name) for own in declared}
    named = {own.name: own.default_value for own in declared}
    named |= {name: value for name, value in given.items() if value is not None}
    offset = step.operands[0].offset if step.operands else 0
    draw = draw_for(step.func, named, _result_of(step).layout, offset, threads)
    return draw if draw and all(suits_operand(draw, own.layout) for own in step.operands) else None


def _replacement(
    step: RecordedOp, draw: Draw, device: torch.device, sizes: list[Any]
) -> list[RecordedOp]:
    """The steps in place of this one. A slot that they add is added to `sizes`."""

    def call(func: Any, args: tuple[Any, ...], *made: TensorRef, **kwargs: Any) -> RecordedOp:
        return RecordedOp(func, args, tuple(kwargs.items()), made, step.line)

    def new(layout: Layout) -> TensorRef:
        sizes.append(math.prod(layout.shape) * layout.dtype.itemsize)
        return TensorRef(len(sizes) - 1, layout)

    def flat(ref: TensorRef) -> TensorRef:
        return replace(ref, layout=Layout((draw.count,), (1,), ref.layout.dtype))  # type: ignore[arg-type]

    operand, key = next(iter(step.operands), None), new(_KEY)
    drawn = step.made[-1] if step.made else new(_result_of(step).layout)
    steps = [
        call(ops.next_key.default, (draw.increment,), key, device=device),
        call(draw.op, (key, *draw.arguments(operand and flat(operand))), flat(drawn)),
    ]
    if draw.is_dropout:
        arguments = operand, drawn, draw.scale
        return [*steps, call(aten.native_dropout_backward.default, arguments, step.made[0])]
    return steps if step.made else [*steps, call(aten.copy_.default, (operand, drawn))]
