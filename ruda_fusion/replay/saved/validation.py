"""Try a saved graph on the meta device, so that no op meets sizes that it does not expect."""

import math
import warnings
from typing import Any

import torch

from ruda_fusion.devices import device_for
from ruda_fusion.engine import dispatcher
from ruda_fusion.engine.calls import tensors_in
from ruda_fusion.replay import internals
from ruda_fusion.replay.recording.graph import RecordedOp, TensorRef
from ruda_fusion.replay.saved.decoding import InvalidFile, require
from ruda_fusion.replay.saved.graph import SavedGraph
from ruda_fusion.replay.saved.size_rules import sizes_agree
from ruda_fusion.trace.call import HostScalar

_META = torch.device("meta")


def validate(graph: SavedGraph) -> None:
    room = device_for(graph.device).total_bytes
    refs = (ref for step in graph.calls for ref in (*step.operands, *step.made))
    largest = max([*graph.sizes, *(math.prod(ref.layout.shape) for ref in refs)])
    require(largest <= room, f"it has a tensor larger than the memory of {graph.device}")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for step in {step.key: step for step in graph.calls}.values():
            _try(step)


def check_device(graph: SavedGraph) -> None:
    for func in {step.func for step in graph.calls}:
        lacking = f"{graph.device.type} has no kernel for its op {func.__name__}"
        require(internals.has_kernel(func, graph.device), lacking)


def _try(step: RecordedOp) -> None:
    def stand_in(arg: Any) -> Any:
        if isinstance(arg, TensorRef):
            shape, strides, dtype = arg.layout
            # Only the meta device refuses to shift a bool.
            dtype = torch.uint8 if dtype is torch.bool and "shift" in step.name else dtype
            return torch.empty_strided(shape, strides, dtype=dtype, device=_META)
        if isinstance(arg, HostScalar):
            return torch.tensor(arg.value, dtype=arg.dtype, device="cpu")
        return _META if isinstance(arg, torch.device) else arg

    # With neither, the op would run for real.
    has_device = isinstance(step.named("device"), torch.device)
    require(step.operands or has_device, f"its call of {step.name} is on no device")
    try:
        args, kwargs = step.mapped(stand_in)
        given = [tensor for tensor in tensors_in([*args, *kwargs.values()]) if tensor.is_meta]
        returned = step.func(*args, **kwargs)
        names = (parameter.name for parameter in dispatcher.schema_of(step.func).arguments)
        agree = sizes_agree(step.name, dict(zip(names, args, strict=False)) | kwargs)
    except Exception as error:
        first_line = str(error).partition("\n")[0]
        raise InvalidFile(f"PyTorch refuses its call of {step.name}: {first_line:.200}") from None
    require(agree, f"the operands of its call of {step.name} do not fit each other")
    unchanged = [t.shape for t in given] == [ref.layout.shape for ref in step.operands]
    new = [t for t in tensors_in(returned) if not any(t is operand for operand in given)]
    # Of what an op returns only for its backward, each device has its own idea.
    fits = [t.shape for t in new[:1]] == [ref.layout.shape for ref in step.made[:1]]
    if "backward" in step.name:
        fits = all(any(t.shape == ref.layout.shape for t in new) for ref in step.made)
    fits = fits and len(step.made) <= len(new)
    require(unchanged and fits, f"the results of its call of {step.name} have other shapes")
