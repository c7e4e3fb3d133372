"""Take a call's arguments apart: its tensors, its scalars, and the key that stands for the rest."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from ruda_fusion.devices.features import features_of
from ruda_fusion.trace.call import ArgumentRoles, OpCall, ScalarKey, TensorKey, scalar_range
from ruda_fusion.trace.trace import Number, Op, Options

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


def overlaps(op: Op, storages: Iterable[int], offsets: Iterable[int]) -> bool:
    """Whether a result may depend on the order of the writes. Eager refuses most such calls."""
    places = list(zip(storages, offsets, op.operands, strict=True))
    targets = set(op.written)
    twin = places[op.written[0]] if op.elementwise and len(targets) == 1 else None
    spans = sorted(
        (storage, offset * layout.dtype.itemsize, layout.span, at in targets)
        for at, (storage, offset, layout) in enumerate(places)
        if at in targets or places[at] != twin
    )
    last = used_to = written_to = 0
    for storage, start, span, written in spans:
        if storage != last:
            last, used_to, written_to = storage, 0, 0
        if not span:
            continue
        if start < (used_to if written else written_to):
            return True
        used_to = max(used_to, start + span)
        written_to = start + span if written else written_to
    return False


class Call:
    """`operands` and `scalars` are in the order in which they appear in the request."""

    def __init__(
        self,
        func: Any,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        roles: ArgumentRoles,
        options: Options,
        numbers: list[Tensor],
        value_of: Callable[[Tensor], Tensor] = lambda tensor: tensor,
    ) -> None:
        self.operands: list[Tensor] = []
        self.scalars: list[Number] = []
        self._roles, self._numbers = roles, {id(t): _item(value_of(t)) for t in numbers}
        self._devices: set[torch.device] = set()
        keys = tuple([self._key(at, arg) for at, arg in enumerate(args)])
        named = tuple([(name, self._key(name, arg)) for name, arg in kwargs.items()])
        device, *others = self._devices or [torch.device("cpu")]
        self.request = OpCall(
            func,
            keys,
            named,
            None if others else device,
            features_of(device),
            torch.get_default_dtype(),
            options,
            torch.backends.cudnn.enabled,
        )

    def _key(self, place: int | str, arg: Any) -> Any:
        if isinstance(arg, Tensor):
            if id(arg) in self._numbers:
                return self._scalar(self._numbers[id(arg)], arg.dtype)
            self.operands.append(arg)
            self._devices.add(arg.device)
            return TensorKey(arg.shape, arg.stride(), arg.dtype, arg.device)
        if type(arg) in _NUMBERS:
            is_size = type(arg) is int and place in self._roles.sizes
            is_scalar = place in self._roles.scalars and not is_size
            return self._scalar(arg, None) if is_scalar else arg
        if isinstance(arg, list | tuple):
            return tuple([self._key(place, item) for item in arg])
        if isinstance(arg, torch.device):
            self._devices.add(_with_index(arg))
            return _with_index(arg)
        return arg

    def _scalar(self, value: Number, dtype: torch.dtype | None) -> ScalarKey:
        self.scalars.append(value)
        exact = self._roles.shaped_by_scalars
        return ScalarKey(type(value), repr(value) if exact else scalar_range(value), dtype)


def _with_index(device: torch.device) -> torch.device:
    """As the tensors on it will report it."""
    if device.type == "cuda" and device.index is None:
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu") if device.type == "cpu" else device
