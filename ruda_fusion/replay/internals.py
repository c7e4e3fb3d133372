"""Every use that capturing makes of PyTorch's private API."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.modules import module

from ruda_fusion.engine import dispatcher
from ruda_fusion.engine.calls import switches_for

_C: Any = torch._C
_HOST = torch.device("cpu")
_PRECISIONS = ("cuda", "matmul"), ("cuda", "conv"), ("mkldnn", "matmul"), ("mkldnn", "conv")

# The dicts of the hooks that every module runs.
GLOBAL_HOOKS = [hooks for name, hooks in vars(module).items() if name.startswith("_global_")]
TENSOR_HOOKS = "_backward_hooks", "_post_accumulate_grad_hooks"


def kernel_settings() -> tuple[Any, ...]:
    """What an op's kernel looks up for itself, so that no trace shows it."""
    return (
        torch.get_default_dtype(),
        *[_C._get_fp32_precision_getter(*kind) for kind in _PRECISIONS],
        _C._get_cublas_allow_fp16_reduced_precision_reduction(),
        _C._get_cublas_allow_bf16_reduced_precision_reduction(),
        _C._get_cudnn_deterministic(),
        _C._get_mkldnn_enabled(),
        switches_for(_HOST),
    )


def settings() -> tuple[Any, ...]:
    """All of PyTorch's state that decides which ops a function comes to, and what they do."""
    modes = map(_C._get_function_stack_at, range(_C._len_torch_function_stack()))
    return (
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        torch.is_anomaly_enabled(),
        torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu"),
        torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda"),
        _C._get_flash_sdp_enabled(),
        _C._get_mem_efficient_sdp_enabled(),
        _C._get_cudnn_sdp_enabled(),
        _C._get_math_sdp_enabled(),
        kernel_settings(),
        *[getattr(mode, "device", None) for mode in modes],
    )


def is_traced() -> bool:
    """Whether something must see each op: another mode, a transform, a tracer or a CUDA graph."""
    modes = map(_C._get_function_stack_at, range(_C._len_torch_function_stack()))
    return bool(
        dispatcher.count_modes()
        or any(type(mode).__name__ != "DeviceContext" for mode in modes)
        or _C._are_functorch_transforms_active()
        or torch.autograd.forward_ad._current_level >= 0
        or _C._is_tracing()
        or (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())
    )


def layout_test(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """A test in C++, of the same tensors later: are their layouts and `requires_grad` as now?"""
    guards = _C._dynamo.guards.TensorGuards
    return guards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


def node_in_backward() -> tuple[Any, bool]:
    """The autograd node that is running, if one is, and whether it will be freed."""
    node = _C._current_autograd_node()
    return node, node is not None and not _C._autograd._get_current_graph_task_keep_graph()


def views_a_leaf(tensor: Tensor) -> bool:
    return tensor._base is not None and tensor._base.is_leaf


def as_without_a_mode(func: Any, opaque: bool) -> Any:
    """A context manager under which a mode can call the op as eager would."""
    if not isinstance(func, torch._ops.OpOverload):
        return dispatcher.as_in_eager()
    if opaque:
        return dispatcher.as_its_caller(func)
    return dispatcher.as_in_eager(counting_writes=not func._schema.returns)


def has_kernel(func: Any, device: torch.device) -> bool:
    return _C._dispatch_has_computed_kernel_for_dispatch_key(func.name(), device.type.upper())


def bytes_of(tensor: Tensor) -> bytes:
    """A tensor's elements, in row-major order.

    The caller is under `dispatcher.BelowDispatch()`, with nothing pending.
    """
    copy = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor)
    return dispatcher.without_barrier(Tensor.numpy)(copy.view(-1).view(torch.uint8)).tobytes()
