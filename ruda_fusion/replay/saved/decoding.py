"""From JSON that nobody vouches for to a graph of known ops that stay within their storages."""

import math
import re
from collections.abc import Mapping
from typing import Any, TypeVar

import torch

from ruda_fusion.engine import dispatcher
from ruda_fusion.replay.recording.graph import EMPTY, RecordedOp, RecordedRead, TensorRef
from ruda_fusion.replay.saved import known_ops
from ruda_fusion.replay.saved.graph import SavedGraph
from ruda_fusion.replay.saved.trees import Branch, Constant, Tree
from ruda_fusion.trace.call import HostScalar
from ruda_fusion.trace.ops import Layout

Expected = TypeVar("Expected")
MAX_STEPS = 200_000
MAX_AXES = 32
MAX_TREE_DEPTH = 32
# No index that is computed from such numbers overflows 64 bits.
MAX_ELEMENTS = 2**40
_SYMBOL_TYPES = {
    "ScalarType": torch.dtype,
    "Layout": torch.layout,
    "MemoryFormat": torch.memory_format,
    "Device": torch.device,
}


class InvalidFile(ValueError):
    """What is wrong with a file, as a phrase."""


def require(condition: Any, complaint: str) -> None:
    if not condition:
        raise InvalidFile(complaint)


def expect(value: Any, kind: type[Expected], length: int | None = None) -> Expected:
    require(type(value) is kind, f"it has {value!r:.40} in place of a {kind.__name__}")
    require(length is None or len(value) == length, f"{value!r:.40} has the wrong length")
    return value


def _count(value: Any, below: int = MAX_ELEMENTS) -> int:
    require(0 <= expect(value, int) < below, f"the number {value!r:.40} is out of range")
    return value


def _dtype(name: Any) -> torch.dtype:
    dtype = known_ops.SYMBOLS.get(expect(name, str))
    require(isinstance(dtype, torch.dtype), f"{name!r:.40} is not a known type")
    return dtype  # type: ignore[return-value]


def _check_symbols(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """PyTorch takes any integer for a type or a device, and indexes tables with it."""
    for at, parameter in enumerate(dispatcher.schema_of(func).arguments):
        value = args[at] if at < len(args) else kwargs.get(parameter.name)
        wanted = re.sub(r"Optional|\W", "", str(parameter.real_type))
        fits = value is None or isinstance(value, _SYMBOL_TYPES.get(wanted, object))
        require(fits, f"{func.__name__} has {value!r:.40} for its {parameter.name}")


class Decoder:
    """Decodes one graph. `constants` has the bytes of each constant in the file."""

    def __init__(self, data: Any, constants: Mapping[str, int], device: torch.device) -> None:
        self._data, self._device = expect(data, dict), device
        self._sizes = tuple(map(_count, self._list("slots")))
        require(self._sizes[:1] == (0,), "its first slot is not empty")
        self._filled = {EMPTY}
        # The name of the constant in each slot that has one.
        self.held: dict[int, str] = {}
        for pair in self._list("constants"):
            slot, name = expect(pair, list, 2)
            size = self._sizes[self._fill(slot)]
            require(constants.get(expect(name, str)) == size, "a constant does not fit its slot")
            self.held[slot] = name
        require(len({*self.held.values()}) == len(self.held), "a constant is in two slots")

    def graph(self) -> SavedGraph:
        inputs = tuple(map(self._ref, self._list("inputs")))
        ends: dict[int, int] = {}
        for ref in inputs:
            ends[ref.slot] = max(ref.end, ends.get(ref.slot, 0))
        ends.pop(EMPTY, None)
        for number, (slot, end) in enumerate(ends.items(), 1):
            require(self._fill(slot) == number, "its arguments' slots are out of order")
            require(end == self._sizes[slot], "an argument does not fit its slot")
        require(len(self._list("steps")) <= MAX_STEPS, f"it has more than {MAX_STEPS} steps")
        steps = tuple(map(self._step, self._list("steps")))
        outputs = tuple(map(self._filled_ref, self._list("outputs")))
        dtype = _dtype(self._data.get("default_dtype"))
        require(dtype.is_floating_point and dtype.itemsize > 1, "its default type is no float")
        arguments = self._tree(self._data.get("arguments"), len(inputs), MAX_TREE_DEPTH)
        match arguments:
            case Branch(_, None, (Branch(_, None), Branch(_, tuple(keys)))):
                require(all(type(key.value) is str for key in keys), "a keyword is no name")
            case _:
                raise InvalidFile("its arguments are not a list and keywords")
        result = self._tree(self._data.get("result"), len(outputs), MAX_TREE_DEPTH)
        return SavedGraph(
            self._device, dtype, self._sizes, steps, outputs, arguments, inputs, result
        )

    def _list(self, name: str) -> list[Any]:
        require(name in self._data, f"it has no {name}")
        return expect(self._data[name], list)

    def _fill(self, slot: Any) -> int:
        require(_count(slot, len(self._sizes)) not in self._filled, "a slot is filled twice")
        self._filled.add(slot)
        return slot

    def _ref(self, data: Any) -> TensorRef:
        slot, dtype, shape, strides, offset = expect(data, list, 5)
        require(len(expect(shape, list)) <= MAX_AXES, "a tensor has too many axes")
        shape, strides = (tuple(map(_count, expect(x, list, len(shape)))) for x in (shape, strides))
        require(math.prod(filter(None, shape)) < MAX_ELEMENTS, "a tensor is too large")
        ref = TensorRef(
            _count(slot, len(self._sizes)), Layout(shape, strides, _dtype(dtype)), _count(offset)
        )
        require(ref.end <= self._sizes[slot], "a tensor reaches beyond its storage")
        require(ref.layout.span or slot == EMPTY, "an empty tensor has a storage")
        return ref

    def _filled_ref(self, data: Any) -> TensorRef:
        ref = self._ref(data)
        require(ref.slot in self._filled, "a tensor is read before it is made")
        return ref

    def _new_ref(self, data: Any) -> TensorRef:
        ref = self._ref(data)
        if ref.slot != EMPTY:
            size = self._sizes[self._fill(ref.slot)]
            require(ref.layout.span == size, "a result does not fill its storage")
        return ref

    def _step(self, data: Any) -> RecordedOp | RecordedRead:
        if "read" in expect(data, dict):
            ref, text = self._filled_ref(data["read"]), expect(data.get("bytes"), str)
            digits = 2 * math.prod(ref.layout.shape) * ref.layout.dtype.itemsize
            require(
                len(text) == digits and not text.strip("0123456789abcdef"), "a guard is garbled"
            )
            return RecordedRead(ref, bytes.fromhex(text))
        name = expect(data.get("op"), str)
        func = known_ops.find(name)
        require(func is not None, f"the op {name!r:.80} is not one that a saved graph may run")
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
            func, args, kwargs, tuple(r if r is None else self._new_ref(r) for r in results)
        )

    def _argument(self, data: Any, in_list: bool = False) -> Any:
        if type(data) is list and not in_list:
            return tuple(self._argument(item, in_list=True) for item in data)
        if type(data) is dict and "tensor" in data:
            return self._filled_ref(data["tensor"])
        if type(data) is dict and "scalar" in data:
            value, dtype = expect(data["scalar"], list, 2)
            require(type(value := self._value(value)) in (bool, int, float), "a scalar is garbled")
            return HostScalar(value, _dtype(dtype))
        require(type(data) is not str or data in known_ops.WORDS, f"{data!r:.40} is no known word")
        return self._value(data)

    def _value(self, data: Any) -> Any:
        match data:
            case None | bool() | float() | str():
                return data
            case int() if -(2**63) <= data < 2**63:
                return data
            case {"float": "inf" | "-inf" | "nan" as text}:
                return float(text)
            case {"symbol": str(name)} if name in known_ops.SYMBOLS:
                return known_ops.SYMBOLS[name]
            case {"device": None}:
                return self._device
        raise InvalidFile(f"it has {data!r:.40} in place of a value")

    def _tree(self, data: Any, tensors: int, depth: int) -> Tree:
        require(depth, "its arguments or results are nested too deeply")

        def branch(kind: type, keys: Any, children: Any) -> Branch:
            return Branch(kind, keys, tuple(self._tree(c, tensors, depth - 1) for c in children))

        match data:
            case {"tensor": position}:
                return _count(position, tensors)
            case {"tuple": list(children)}:
                return branch(tuple, None, children)
            case {"list": list(children)}:
                return branch(list, None, children)
            case {"dict": list(items)}:
                keys = tuple(Constant(self._value(expect(item, list, 2)[0])) for item in items)
                return branch(dict, keys, [child for _, child in items])
        return Constant(self._value(data))
