"""Autocast on the device. Each op runs in the type that it would on CUDA."""

import functools
import re
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from ruda_fusion.engine import dispatcher
from ruda_fusion.engine.calls import tensors_in
from ruda_fusion.replay.saved.known_ops import lookup
from ruda_fusion.tensors import internals

# Of the ops that CUDA's autocast knows, these run in the lower precision.
_LOWERED = re.compile(
    r"(cudnn)?_?conv\w+|prelu|(add|b|baddb|addb)?mm|(add)?mv|addr|(chain_)?matmul|einsum|linear"
    r"|linalg_(vecdot|multi_dot)|\w+_cell|\w*scaled_dot_product_\w+"
)
# These run in the widest type among their operands.
_PROMOTED = re.compile(
    r"addc(div|mul)|atan2|bilinear|cross|v?dot|grid_sampler|index_put|tensordot|scatter_add"
)
# The rest run in fp32, unless they are given a `dtype`, or are this one.
_REFUSED = "binary_cross_entropy"


def kernels(device_type: str) -> Iterator[tuple[str, Callable[..., Any]]]:
    """The name of each op that autocast changes, with its kernel."""
    for full_name in internals.names_registered_for("AutocastCUDA"):
        namespace, _, name = full_name.partition("::")
        if namespace == "aten":
            func = lookup(name if "." in name else f"{name}.default")
            yield name, functools.partial(_run, func, device_type)


def _run(func: Any, device_type: str, /, *args: Any, **kwargs: Any) -> Any:
    def is_eligible(tensor: Tensor) -> bool:
        is_narrow = tensor.is_floating_point() and tensor.dtype is not torch.float64
        return is_narrow and tensor.device.type == device_type

    def cast(arg: Any) -> Any:
        if isinstance(arg, Tensor):
            return arg.to(dtype) if is_eligible(arg) else arg
        return list(map(cast, arg)) if type(arg) is list else arg

    name, dtype = dispatcher.name_of(func), torch.get_autocast_dtype(device_type)
    if name == _REFUSED:
        raise RuntimeError(
            "binary_cross_entropy and BCELoss are unsafe to autocast; use "
            "binary_cross_entropy_with_logits or BCEWithLogitsLoss"
        )
    with internals.without_autocast():
        if _PROMOTED.fullmatch(name):
            operands = filter(is_eligible, tensors_in([*args, *kwargs.values()]))
            dtype = functools.reduce(torch.promote_types, (own.dtype for own in operands), dtype)
        elif not _LOWERED.fullmatch(name):
            if any(isinstance(arg, torch.dtype) for arg in (*args, *kwargs.values())):
                return func(*args, **kwargs)
            dtype = torch.float32
        return func(*map(cast, args), **{key: cast(arg) for key, arg in kwargs.items()})
