"""What to change where an op ran in PyTorch, or pending ops had to run early.

Each table is looked up by a whole reason or a whole name. What is in none of them gets no advice,
which is better than advice that cannot be followed. tests/report/test_advice.py provokes them.
"""

import functools

import torch

from ruda_fusion.report.steps import SCALAR_READ, Record
from ruda_fusion.trace.events import Reason

_KEEP_IN_A_TENSOR = "Keep the value in a tensor (torch.where in place of `if`), or read it later."
_FIXED_SHAPES = "Keep shapes fixed: use torch.where or masked_fill."
NO_LOWERING = "no lowering"

# By the reason for which an op ran in PyTorch. These need no change to the line itself.
FOR_SETTINGS = {
    "not bit for bit": 'Leave out numerics="exact" and deterministic mode, if bits may differ.',
    "deterministic mode": "Leave out torch.use_deterministic_algorithms, if you can.",
    "denormals are flushed": "Leave out torch.set_flush_denormal.",
    "a profiler records shapes": "Profile without record_shapes.",
    "compiling failed": "Run `ruda-fusion doctor`, and see the warning for the cause.",
}
# The same, for changes to the line.
FOR_REASONS = {
    "mask index": _FIXED_SHAPES,
    "copy between devices": "Make the tensor on the device where it is used, and keep it there.",
    "no lowering for complex numbers": "Compute on the real and imaginary parts.",
    "the result overlaps an operand": "Write to a new tensor, or clone the operand.",
    "not an ATen op": "If it is a simple op of your own, write it in PyTorch's ops, which fuse.",
}
# By the name of an op that has no lowering.
FOR_OPS = {"nonzero": _FIXED_SHAPES, "masked_select": _FIXED_SHAPES}
_FOR_POINTWISE_OPS = "Write it with ops that fuse, or compute it before or after the chain."

# The functions that read one element. Each causes a flush, and then calls `item`.
CONVERSIONS = ("item", "__bool__", "__int__", "__index__", "__float__", "__complex__")
# By the cause of a flush. A read that PyTorch's own Python makes, as in an optimizer, gets none.
_FOR_READS = {
    **dict.fromkeys([*CONVERSIONS, "equal", "is_nonzero"], _KEEP_IN_A_TENSOR),
    **dict.fromkeys(["tolist", "numpy"], "Collect the tensors, and convert them once at the end."),
}
FOR_CAUSES = {
    **_FOR_READS,
    **dict.fromkeys(["__repr__", "__format__"], "Print less often, or after the context."),
    **dict.fromkeys(["data_ptr", "untyped_storage"], "Take addresses after the context."),
    **dict.fromkeys(["synchronize", "_cuda_synchronize"], "Synchronize less often."),
    "_cuda_emptyCache": "Leave out torch.cuda.empty_cache.",
    "a change of stream": "Change streams less often.",
    "another thread's context": "Let each thread work on tensors of its own, or use enable().",
    "memory that others can see": "Clone the tensor once, so that PyTorch owns its memory.",
}


def advice_for(step: Record, line: Record | None, cuts_a_chain: bool) -> str:
    """What to change for an eager step, or for the flush of a kernel's step. It may be empty."""
    if advice := FOR_SETTINGS.get(step["reason"]):
        return advice
    # Nobody can edit a gradient's formula, and few will edit an installed package.
    if (step["kind"] == "eager" and step["gradient"]) or not is_editable(line):
        return ""
    if step["kind"] == "kernel":
        cause = step["cause"]
        if step["within"] and (isinstance(cause, Reason) or cause in _FOR_READS):
            return ""
        return cause.advice if isinstance(cause, Reason) else FOR_CAUSES.get(cause, "")
    if step["reason"] == SCALAR_READ:
        waits = cuts_a_chain or step.get("device", "cpu") != "cpu"
        return _KEEP_IN_A_TENSOR if waits and not step["within"] else ""
    if step["reason"] == NO_LOWERING and cuts_a_chain and _is_pointwise(step["name"]):
        return _FOR_POINTWISE_OPS
    table, key = (FOR_OPS, "name") if step["reason"] == NO_LOWERING else (FOR_REASONS, "reason")
    return "" if step["within"] else table.get(step[key], "")


def is_editable(line: Record | None) -> bool:
    """Whether one of a document's lines may be the user's own. So may one that is unknown."""
    return line is None or not line["package"]


@functools.cache
def _is_pointwise(name: str) -> bool:
    packet = getattr(torch.ops.aten, name, None)
    overloads = (getattr(packet, own) for own in packet.overloads()) if packet else ()
    is_gradient = name.endswith("backward")
    return not is_gradient and any(torch.Tag.pointwise in own.tags for own in overloads)
