"""What PyTorch computes in another way under a dispatch mode, as when a call is recorded.

The usual formulas of some derivatives branch on values, which a mode might not have. Those that it
gets in their place disagree where a value is extreme or not finite. A mode also gets fewer in-place
ops, which shows where the operands' types differ.
"""

import inspect
import traceback
from typing import Any

import torch
from torch import Tensor

from ruda_fusion.engine import dispatcher
from ruda_fusion.engine.cpython.bytecode import is_at_an_operator
from ruda_fusion.replay import internals

aten = torch.ops.aten
# The nodes of whole reductions that share a gradient among the elements that equal their result.
_SHARING = "MaxBackward1", "MinBackward1", "MedianBackward0", "NanmedianBackward0"


def has_other_gradient(name: str, tensors: list[Tensor]) -> bool:
    """Whether the op is being differentiated, and eager's formula cannot be recorded.

    That of a product divides unless it finds a zero. That of complex eigenvectors raises if the
    loss depends on their phase.
    """
    if name not in ("prod", "linalg_eig", "_linalg_eigh") or not torch.is_grad_enabled():
        return False
    return tensors[0].requires_grad and (name != "_linalg_eigh" or tensors[0].is_complex())


def widens_a_linear_layer(func: Any, args: Any) -> bool:
    """Whether this op adds the bias of `linear`, and would give the result a wider type.

    Eager adds it in place, if the input is not contiguous. The C++ stack is slow to read, so the
    cheap questions come first.
    """
    if func is not aten.add.Tensor or not all(map(torch.is_tensor, args)):
        return False
    with dispatcher.without_torch_function():
        if torch.promote_types(args[0].dtype, args[1].dtype) is args[0].dtype:
            return False
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    caller = next((own for own in frames if own.f_globals.get("__package__") != __package__), None)
    return not (caller and is_at_an_operator(caller)) and internals.is_within_linear()


def as_in_eager(mode: dispatcher.TracingMode, func: Any, args: Any) -> Tensor | None:
    """Eager's result, if this op ends the formula of a node that shares its gradient.

    On a CPU eager fills the share in. Under a mode it multiplies by a mask, so an infinite
    gradient would give a NaN to every other element.
    """
    if func is not aten.mul.Tensor or (node := internals.node_in_backward()[0]) is None:
        return None
    mask, share = args
    with dispatcher.without_torch_function():
        if node.name() not in _SHARING or mask.dtype is not torch.bool or not mask.is_cpu:
            return None
        with mode:
            return torch.where(mask, share, 0)
