"""Take a call's arguments apart: its tensors, its scalars, and the keys that stand for them."""

import functools
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ruda_fusion.caching.lru import Lru
from ruda_fusion.devices import device_for
from ruda_fusion.trace.call import (
    ArgumentRoles,
    HostScalar,
    OpCall,
    OpInference,
    ScalarKey,
    TensorKey,
    scalar_range,
)
from ruda_fusion.trace.ops import Number, Switches
from ruda_fusion.trace.options import Options

# PyTorch has no getter for `set_flush_denormal`, but under it this number equals zero.
(_DENORMAL,) = struct.unpack("d", struct.pack("q", 1))

InferOp = Callable[[OpCall, Sequence[Number]], OpInference]
# The latest calls that could be deferred. A replay asks again about most of a first call's ops.
_inferred: Lru[tuple[InferOp, OpCall], OpInference] = Lru(2048)


def forget_inferences() -> None:
    _inferred.clear()


def arguments(args: Sequence[Any], kwargs: dict[str, Any]) -> Iterator[tuple[int | str, Any]]:
    """Each argument with its position, or else with its name."""
    yield from enumerate(args)
    yield from kwargs.items()


def tensors_in(value: Any) -> list[Tensor]:
    found = []
    for item in value if isinstance(value, (list, tuple)) else [value]:
        if isinstance(item, (list, tuple)):
            found += tensors_in(item)
        elif isinstance(item, Tensor):
            found.append(item)
    return found


class SplitCall:
    """A call as an `OpCall` and its scalars, in the order in which they appear.

    In place of a tensor, an argument may already be a `TensorKey` or a `HostScalar`.
    """

    def __init__(
        self,
        func: Any,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        roles: ArgumentRoles,
        options: Options,
    ) -> None:
        self.roles = roles
        self.scalars: list[Number] = []
        self.devices: set[torch.device] = set()
        self._arguments = [*args, *kwargs.values()]
        keys = tuple([self._key(at, arg) for at, arg in enumerate(args)])
        named = tuple([(name, self._key(name, arg)) for name, arg in kwargs.items()])
        device, *others = self.devices or [torch.device("cpu")]
        # It is None unless the call computes on one device, and we know that device.
        self.op_call: OpCall | None = None
        self._problem = "copy between devices" if others else f"no backend for {device.type}"
        if not others and device_for(device).is_lazy:
            self._problem = f"it is left to the device {device.type}"
        if not others and (features := device_for(device).features):
            dtype, switches = torch.get_default_dtype(), switches_for(device)
            self.op_call = OpCall(func, keys, named, device, features, dtype, options, switches)

    def infer(self, infer_op: InferOp) -> OpInference:
        if self.op_call is None:
            return OpInference(eager_reason=self._problem)
        key = infer_op, self.op_call
        if (inference := _inferred.get(key)) is None:
            inference = infer_op(self.op_call, self.scalars)
            if inference.op:
                _inferred[key] = inference
        return inference

    def _key(self, place: int | str, arg: Any) -> Any:
        if isinstance(arg, Tensor):
            arg = self._stand_in(arg)
        if isinstance(arg, TensorKey):
            self.devices.add(arg.device)
        elif isinstance(arg, HostScalar):
            return self._scalar(arg.value, arg.dtype)
        elif type(arg) in (bool, int, float, complex):
            is_size = type(arg) is int and place in self.roles.sizes
            return self._scalar(arg, None) if place in self.roles.scalars and not is_size else arg
        elif isinstance(arg, list | tuple):
            return tuple([self._key(place, item) for item in arg])
        elif isinstance(arg, torch.device):
            self.devices.add(arg := _with_index(arg))
        return arg

    @functools.cached_property
    def _is_on_host(self) -> bool:
        return all(tensor.is_cpu for tensor in tensors_in(self._arguments))

    def _stand_in(self, tensor: Tensor) -> TensorKey | HostScalar:
        if tensor.is_cpu and not (tensor.dim() or tensor.is_complex() or self._is_on_host):
            return HostScalar(tensor.item(), tensor.dtype)
        return TensorKey(tensor.shape, tensor.stride(), tensor.dtype, tensor.device)

    def _scalar(self, value: Number, dtype: torch.dtype | None) -> ScalarKey:
        self.scalars.append(value)
        exact = self.roles.shaped_by_scalars
        return ScalarKey(type(value), repr(value) if exact else scalar_range(value), dtype)


def switches_for(device: torch.device) -> Switches:
    """The settings as they are now. `switches` in cpp/recorder.h must tell them all apart."""
    cudnn: Any = torch.backends.cudnn
    return Switches(
        libraries_enabled=cudnn.enabled,
        deterministic=torch.are_deterministic_algorithms_enabled(),
        flushes_denormals=device.type == "cpu" and flushes_denormals(),
        convolves_in_tf32=device.type == "cuda"
        and cudnn.conv.fp32_precision == "tf32"
        and not (cudnn.deterministic or cudnn.benchmark),
    )


def flushes_denormals() -> bool:
    return _DENORMAL == 0


def _with_index(device: torch.device) -> torch.device:
    """The device as the tensors on it will report it."""
    if device.type == "cuda" and device.index is None:
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu") if device.type == "cpu" else device
