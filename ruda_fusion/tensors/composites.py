"""The ops that the device makes of other parts than PyTorch would. Autograd follows the parts."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ruda_fusion.tensors import attention, internals
from ruda_fusion.tensors.runtime import Runtime

aten = torch.ops.aten
_attention_in_parts = internals.composite_kernel(aten.scaled_dot_product_attention.default)
_max_pool1d_in_parts = internals.composite_kernel(aten.max_pool1d.default)


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Attention as one op. Any unusual call goes to PyTorch's parts, which have its errors."""
    backends, given = torch.backends.cuda, (query, key, value, mask)
    is_whole = (
        (backends.flash_sdp_enabled() or backends.mem_efficient_sdp_enabled())
        and attention.fits(*given, is_causal)
        and (enable_gqa or query.shape[1] == key.shape[1])
        and all(own is None or own.device == query.device for own in given)
        and not (mask is not None and mask.requires_grad)
        and 0 <= dropout_p < 1
    )
    if is_whole:
        return attention.FORWARD(*given, dropout_p, is_causal, scale=scale)[0]
    return _attention_in_parts(*given, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)


def _biased(gates: Tensor, bias: Tensor | None) -> Tensor:
    return gates if bias is None else gates + bias


def _lstm_cell(
    gates: Tensor, hidden_gates: Tensor, cell: Tensor, bias: Any = None, hidden_bias: Any = None
) -> tuple[Tensor, Tensor, Tensor]:
    total = _biased(gates, bias) + _biased(hidden_gates, hidden_bias)
    entering, forgetting, candidate, leaving = total.chunk(4, 1)
    cell = forgetting.sigmoid() * cell + entering.sigmoid() * candidate.tanh()
    return leaving.sigmoid() * cell.tanh(), cell, total


def _gru_cell(
    gates: Tensor, hidden_gates: Tensor, hidden: Tensor, bias: Any = None, hidden_bias: Any = None
) -> tuple[Tensor, Tensor]:
    reset, update, new = _biased(gates, bias).chunk(3, 1)
    hidden_reset, hidden_update, hidden_new = _biased(hidden_gates, hidden_bias).chunk(3, 1)
    new = (new + (hidden_reset + reset).sigmoid() * hidden_new).tanh()
    return (hidden - new) * (hidden_update + update).sigmoid() + new, new


def _weight_norm(direction: Tensor, length: Tensor, dim: int = 0) -> Tensor:
    return direction * (length / torch.norm_except_dim(direction, 2, dim))


def _max_pool1d(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Where no gradient is needed, the CPU has a kernel of its own, whose result is contiguous."""
    result = _max_pool1d_in_parts(x, *args, **kwargs)
    return result if result.requires_grad else result.contiguous()


def composites_for(runtime: Runtime) -> dict[str, Callable[..., Any]]:
    """By the names of the ops. PyTorch's own cells and weight norm have kernels only in C++."""
    whole = {"scaled_dot_product_attention": _attention} if runtime.knows(attention.FORWARD) else {}
    return {
        **whole,
        **({} if runtime.is_gpu else {"max_pool1d": _max_pool1d}),
        "_thnn_fused_lstm_cell": _lstm_cell,
        "_thnn_fused_gru_cell": _gru_cell,
        "_weight_norm": _weight_norm,
    }
