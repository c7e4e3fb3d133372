"""Take a call's arguments apart: its tensors, its scalars, and the key that stands for the rest."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ruda_fusion.program.request import Request, ScalarKey, Signature, TensorKey, scalar_range
from ruda_fusion.program.trace import Number, Options

_item = torch._C.TensorBase.item
_NUMBERS = (bool, int, float)


def arguments(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[tuple[int | str, Any]]:
    yield from enumerate(args)
    yield from kwargs.items()


def tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in tensors_in(item)]
    return []


def host_scalars(tensors: list[Tensor]) -> list[Tensor]:
    """An op on another device reads a 0-dim CPU tensor as a number."""
    on_host = [tensor for tensor in tensors if tensor.is_cpu]
    if len(on_host) == len(tensors):
        return []
    return [tensor for tensor in on_host if not tensor.dim() and not tensor.is_complex()]


class Call:
    """`operands` and `scalars` are in the order in which they appear in the request."""

    def __init__(
        self,
        func: Any,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        signature: Signature,
        options: Options,
        numbers: list[Tensor],
    ) -> None:
        self.operands: list[Tensor] = []
        self.scalars: list[Number] = []
        self._signature, self._numbers = signature, set(map(id, numbers))
        self.request = Request(
            func,
            tuple([self._key(at, arg) for at, arg in enumerate(args)]),
            tuple([(name, self._key(name, arg)) for name, arg in kwargs.items()]),
            torch.get_default_dtype(),
            options,
            torch.backends.cudnn.enabled,
        )

    def _key(self, place: int | str, arg: Any) -> Any:
        if isinstance(arg, Tensor):
            if id(arg) in self._numbers:
                return self._scalar(_item(arg), arg.dtype)
            self.operands.append(arg)
            return TensorKey(arg.shape, arg.stride(), arg.dtype, arg.device)
        if type(arg) in _NUMBERS:
            return self._scalar(arg, None) if place in self._signature.scalars else arg
        if isinstance(arg, list | tuple):
            return tuple([self._key(place, item) for item in arg])
        if isinstance(arg, torch.device):
            return _with_index(arg)
        return arg

    def _scalar(self, value: Number, dtype: torch.dtype | None) -> ScalarKey:
        self.scalars.append(value)
        exact = self._signature.shaped_by_scalars
        return ScalarKey(type(value), repr(value) if exact else scalar_range(value), dtype)


def _with_index(device: torch.device) -> torch.device:
    """As the tensors on it will report it."""
    if device.type == "cuda" and device.index is None:
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu") if device.type == "cpu" else device
