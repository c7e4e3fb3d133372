"""From JSON that nobody vouches for to one call of a known op. Files and servers read these."""

import re
from abc import ABC, abstractmethod
from typing import Any

import torch

from ruda_fusion.engine import dispatcher
from ruda_fusion.replay.recording.graph import RecordedOp, TensorRef
from ruda_fusion.replay.saved import known_ops
from ruda_fusion.replay.saved.errors import InvalidFile, expect, require
from ruda_fusion.trace.call import HostScalar

MAX_AXES = 32
_SYMBOL_TYPES = {
    "ScalarType": torch.dtype,
    "Layout": torch.layout,
    "MemoryFormat": torch.memory_format,
    "Device": torch.device,
}


def decode_dtype(name: Any) -> torch.dtype:
    dtype = known_ops.SYMBOLS.get(expect(name, str))
    require(isinstance(dtype, torch.dtype), f"{name!r:.40} is not a known type")
    return dtype  # type: ignore[return-value]


def decode_default_dtype(name: Any) -> torch.dtype:
    dtype = decode_dtype(name)
    require(dtype.is_floating_point and dtype.itemsize > 1, "its default type is no float")
    return dtype


def _check_symbols(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """PyTorch takes any integer for a type or a device, and indexes tables with it."""
    for at, parameter in enumerate(dispatcher.schema_of(func).arguments):
        value = args[at] if at < len(args) else kwargs.get(parameter.name)
        wanted = re.sub(r"Optional|\W", "", str(parameter.real_type))
        fits = value is None or isinstance(value, _SYMBOL_TYPES.get(wanted, object))
        require(fits, f"{func.__name__} has {value!r:.40} for its {parameter.name}")


class CallDecoder(ABC):
    """Decodes calls for one device. A subclass says which ops it knows, and decodes tensors."""

    # The strings that an op may be given.
    _words = known_ops.WORDS

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def call(self, data: Any) -> RecordedOp:
        name = expect(expect(data, dict).get("op"), str)
        func = self._op(name)
        args = tuple(map(self._argument, expect(data.get("args"), list)))
        given = expect(data.get("kwargs"), dict)
        # The schema's own strings go on, so that none of the file's does.
        names = [
            a.name for a in dispatcher.schema_of(func).arguments if a.kwarg_only and a.name in given
        ]
        require(len(names) == len(given), f"{name} has an unknown argument")
        kwargs = tuple((key, self._argument(given[key])) for key in names)
        _check_symbols(func, args, dict(kwargs))
        results = expect(data.get("results"), list)
        return RecordedOp(
            func, args, kwargs, tuple(r if r is None else self._result(r) for r in results)
        )

    @abstractmethod
    def _op(self, name: str) -> Any: ...

    @abstractmethod
    def _operand(self, data: Any) -> TensorRef: ...

    @abstractmethod
    def _result(self, data: Any) -> TensorRef: ...

    def _number(self, data: Any) -> Any:
        """Any other argument. A subclass may know more than plain values."""
        return self._value(data)

    def _argument(self, data: Any, in_list: bool = False) -> Any:
        if type(data) is list and not in_list:
            return tuple(self._argument(item, in_list=True) for item in data)
        if type(data) is dict and "tensor" in data:
            return self._operand(data["tensor"])
        if type(data) is dict and "scalar" in data:
            value, dtype = expect(data["scalar"], list, 2)
            value = self._value(value)
            require(type(value) in (bool, int, float, complex), "a scalar is garbled")
            return HostScalar(value, decode_dtype(dtype))
        if type(data) is str:
            require(data in self._words, f"{data!r:.40} is no known word")
        return self._number(data)

    def _value(self, data: Any) -> Any:
        match data:
            case None | bool() | float() | str():
                return data
            case int() if -(2**63) <= data < 2**63:
                return data
            case {"float": "inf" | "-inf" | "nan" as text}:
                return float(text)
            case {"complex": [real, imaginary]}:
                return complex(*(expect(self._value(own), float) for own in (real, imaginary)))
            case {"symbol": str(name)} if name in known_ops.SYMBOLS:
                return known_ops.SYMBOLS[name]
            case {"device": None}:
                return self._device
        raise InvalidFile(f"it has {data!r:.40} in place of a value")
