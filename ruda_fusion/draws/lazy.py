"""Split a draw that the engine has met. The ops that it becomes are recorded in its place."""

from typing import Any

import torch
from torch import Tensor

from ruda_fusion.draws import check
from ruda_fusion.draws.calls import Named, draw_for, suits_operand
from ruda_fusion.draws.operators import ops
from ruda_fusion.engine import dispatcher
from ruda_fusion.engine.memory import layout_of
from ruda_fusion.trace.options import Options

_TENSOR_OPTIONS = "dtype", "layout", "device", "pin_memory", "memory_format"


def split_draw(func: Any, named: Named, options: Options) -> list[Tensor] | None:
    """The call's results, which are pending, or None if PyTorch must draw them."""
    with dispatcher.without_torch_function():
        operand = named.get("self", named.get("input"))
        if (like := _like_the_result(named, operand)) is None or like.layout != torch.strided:
            return None
        layout, device = layout_of(like), like.device
        del like  # It may have memory.
        offset = 0 if operand is None else operand.storage_offset()
        threads = check.threads_for(device, options)
        if not threads or not (draw := draw_for(func, named, layout, offset, threads)):
            return None
        if not (suits_operand(draw, layout) and check.agrees(draw, device, options)):
            return None

        key = ops.next_key(draw.increment, device=device)
        flat = operand.view(-1) if draw.name == "drawn_trials" else None
        drawn = draw.op(key, *draw.arguments(flat))
        if draw.name == "drawn_trials":
            return [drawn.view(layout.shape)]
        drawn = drawn.as_strided(*layout[:2])
        if draw.is_dropout:
            scaled = torch.ops.aten.native_dropout_backward(operand, drawn, draw.scale)
            return [scaled.as_strided(*layout[:2]), drawn]
        return [operand.copy_(drawn) if dispatcher.schema_of(func).is_mutable else drawn]


def _like_the_result(named: Named, operand: Tensor | None) -> Tensor | None:
    """A tensor that is laid out as the result will be, or None if the arguments are bad."""
    options = {name: named[name] for name in _TENSOR_OPTIONS if named.get(name) is not None}
    if "dtype" not in named:
        return operand
    try:
        if operand is None:
            return torch.empty(named["size"], **options)
        return torch.empty_like(operand, **options)
    except RuntimeError:
        return None
