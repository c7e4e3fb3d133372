"""The kernels that a server adds to PyTorch, chiefly for the two ops of `tensors/attention.py`.

Both of those call the op that users call. It picks the best kernel for the hardware, and checks
what such kernels take on trust. So the backward op runs the forward pass again, with the same
random numbers.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from ruda_fusion.devices import device_for
from ruda_fusion.replay.internals import run_backward
from ruda_fusion.tensors import attention, internals
from ruda_fusion.tensors.inference import OPTIMIZERS


@functools.cache
def register(device: torch.device) -> torch.library.Library:
    library = torch.library.Library("aten", "IMPL")
    key = "PrivateUse1" if device_for(device).is_lazy else device.type.upper()
    library.impl(attention.FORWARD, _forward, key)
    library.impl(attention.BACKWARD, _backward, key)
    # These return nothing, and some lack the meta kernel that a call is checked with.
    for packet in (getattr(torch.ops.aten, name) for name in OPTIMIZERS):
        for func in (packet.default, packet.tensor_lr):
            if not internals.runs_on_meta(func):
                library.impl(func, lambda *args, **kwargs: None, "Meta")
    # cuDNN's attention plans for about 45 ms at each new length.
    torch.backends.cuda.enable_cudnn_sdp(False)
    return library


def _attend(operands: Any, mask: Any, dropout_p: float, is_causal: bool, scale: Any) -> Tensor:
    query, key, value = operands
    is_grouped = query.size(1) != key.size(1)
    return torch.nn.functional.scaled_dot_product_attention(
        query, key, value, mask, dropout_p, is_causal, scale=scale, enable_gqa=is_grouped
    )


def _with_history(operands: Any, *settings: Any) -> tuple[Tensor, tuple[Tensor, ...]]:
    """The result, and the leaves in place of the operands. The caller has autograd working."""
    leaves = tuple(own.detach().requires_grad_() for own in operands)
    with torch.enable_grad():
        return _attend(leaves, *settings), leaves


def _forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    return_debug_mask: bool = False,
    *,
    scale: float | None = None,
) -> tuple[Any, ...]:
    given = (query, key, value), mask, dropout_p, is_causal, scale
    if dropout_p:
        device = device_for(query.device)
        state = device.generator.get_state()
        padding = attention.state_bytes(device.has_streams) - len(state)
        state = torch.nn.functional.pad(state, (0, padding)).to(query.device, non_blocking=True)
        # Whether gradients are wanted may decide the kernel, and each kernel draws in its own way.
        with internals.with_autograd():
            result = _with_history(*given)[0].detach()
    else:
        state, result = query.new_empty(0, dtype=torch.uint8), _attend(*given)
    return result, None, None, None, query.size(2), key.size(2), state, None, None


def _backward(gradient: Tensor, *args: Any, scale: float | None = None) -> tuple[Any, ...]:
    query, key, value, mask, *_, dropout_p, is_causal, state, _ = args
    generator = device_for(query.device).generator
    latest = generator.get_state()
    try:
        if dropout_p:
            generator.set_state(state[: len(latest)].to("cpu", copy=True))
        with internals.with_autograd(), torch.no_grad():
            result, leaves = _with_history((query, key, value), mask, dropout_p, is_causal, scale)
            return *run_backward((result,), (gradient,), leaves), None
    finally:
        generator.set_state(latest)
