"""Attention on the device: one op each way, which PyTorch leaves for a device to define.

The forward op means `scaled_dot_product_attention`, so its mask may be boolean, and its keys may
have fewer heads. It saves no sums. With dropout it saves the generator's state, as `philox_seed`.
"""

from typing import Any

import torch

from ruda_fusion.replay.recording.graph import RecordedOp
from ruda_fusion.tensors.traces import dense_like
from ruda_fusion.trace.ops import Layout

FORWARD = torch.ops.aten._scaled_dot_product_fused_attention_overrideable.default
BACKWARD = torch.ops.aten._scaled_dot_product_fused_attention_overrideable_backward.default
OPS = FORWARD, BACKWARD

_HOST_STATE_BYTES, _GPU_STATE_BYTES = len(torch.Generator().get_state()), 16
_FLOATS = torch.float16, torch.bfloat16, torch.float32, torch.float64


def fits(query: Any, key: Any, value: Any, mask: Any, is_causal: Any) -> bool:
    """Whether the ops take these tensors or layouts."""
    given = query, key, value
    if query.dtype not in _FLOATS or any(own.dtype != query.dtype for own in given):
        return False
    if any(len(own.shape) != 4 or any(size == 0 for size in own.shape) for own in given):
        return False
    (batch, heads, rows, width), (_, key_heads, columns, _) = query.shape, key.shape
    if tuple(key.shape) != (batch, key_heads, columns, width) or heads % key_heads != 0:
        return False
    if tuple(value.shape)[:3] != (batch, key_heads, columns):
        return False
    if mask is None:
        return True
    if is_causal or not 2 <= len(mask.shape) <= 4 or mask.dtype not in (torch.bool, query.dtype):
        return False
    pairs = zip(reversed(mask.shape), (columns, rows, heads, batch), strict=False)
    return all(size == 1 or size == whole for size, whole in pairs)


def state_bytes(is_gpu: bool) -> int:
    """The room for the generator's state. WebGPU's is shorter, and is padded."""
    return _GPU_STATE_BYTES if is_gpu else _HOST_STATE_BYTES


def results_of(step: RecordedOp, is_gpu: bool) -> tuple[Layout | int | None, ...]:
    query, key, value = (step.named(name).layout for name in ("query", "key", "value"))
    if step.func is BACKWARD:
        return *map(_like, (query, key, value)), None
    state = Layout((state_bytes(is_gpu) if step.named("dropout_p") else 0,), (1,), torch.uint8)
    result = _like(query._replace(shape=(*query.shape[:3], value.shape[3])))
    return result, None, None, None, query.shape[2], key.shape[2], state, None, None


def _like(layout: Layout) -> Layout:
    """Kernels put the heads within the rows if the operand has them there."""
    _, head_stride, row_stride, _ = layout.strides
    order = (4, 2, 3, 1) if head_stride < row_stride else (4, 3, 2, 1)
    return dense_like(layout._replace(strides=order))
