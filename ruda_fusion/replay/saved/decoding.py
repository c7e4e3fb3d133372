"""From JSON that nobody vouches for to a graph of known ops, whose slots are filled in order."""

import math
from collections.abc import Mapping
from typing import Any

import torch

from ruda_fusion.replay.recording.graph import EMPTY, RecordedOp, RecordedRead, TensorRef
from ruda_fusion.replay.saved import known_ops
from ruda_fusion.replay.saved.calls import MAX_AXES, CallDecoder, decode_default_dtype, decode_dtype
from ruda_fusion.replay.saved.errors import InvalidFile, expect, expect_integer, require
from ruda_fusion.replay.saved.expressions import ExpressionReader, check_product
from ruda_fusion.replay.saved.graph import SavedGraph
from ruda_fusion.replay.saved.trees import UNUSED, Branch, Constant, Tree, leaf_for, leaves
from ruda_fusion.replay.sizes.binding import symbols_in
from ruda_fusion.symbolic import Expr
from ruda_fusion.trace.ops import Layout

MAX_STEPS = 200_000
MAX_TREE_DEPTH = 32


class Decoder(CallDecoder):
    """Decodes one graph. `constants` has the bytes of each constant in the file."""

    def __init__(self, data: Any, constants: Mapping[str, int], device: torch.device) -> None:
        super().__init__(device)
        self._data = expect(data, dict)
        self._numbers = ExpressionReader(data, self._value)
        self._sizes = tuple(map(self._size, self._list("slots")))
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
        slots = dict.fromkeys(ref.slot for ref in inputs if ref.slot != EMPTY)
        for number, slot in enumerate(slots, 1):
            require(self._fill(slot) == number, "its arguments' slots are out of order")
        require(len(self._list("steps")) <= MAX_STEPS, f"it has more than {MAX_STEPS} steps")
        steps = tuple(map(self._step, self._list("steps")))
        outputs = tuple(map(self._operand, self._list("outputs")))
        dtype = decode_default_dtype(self._data.get("default_dtype"))
        arguments = self._tree(self._data.get("arguments"), len(inputs), MAX_TREE_DEPTH)
        match arguments:
            case Branch(_, None, (Branch(_, None), Branch(_, tuple(keys)))):
                require(all(type(key.value) is str for key in keys), "a keyword is no name")
            case _:
                raise InvalidFile("its arguments are not a list and keywords")
        result = self._tree(self._data.get("result"), len(outputs), MAX_TREE_DEPTH)
        require(UNUSED not in leaves(result), "its result is garbled")
        domain = self._numbers.domain
        parts = self._device, dtype, self._sizes, steps, outputs
        graph = SavedGraph(*parts, arguments, inputs, result, domain)
        require({*domain.sizes, *domain.floats} <= {*graph.given}, "no argument gives a symbol")
        return graph

    def _list(self, name: str) -> list[Any]:
        require(name in self._data, f"it has no {name}")
        return expect(self._data[name], list)

    def _slot(self, data: Any) -> int:
        return expect_integer(data, 0, len(self._sizes))

    def _size(self, data: Any) -> Any:
        size = self._numbers.value(data) if type(data) is dict else data
        return size if type(size) is Expr else expect_integer(size, 0)

    def _fill(self, slot: Any) -> int:
        require(self._slot(slot) not in self._filled, "a slot is filled twice")
        self._filled.add(slot)
        return slot

    def _ref(self, data: Any) -> TensorRef:
        slot, dtype, shape, strides, offset = expect(data, list, 5)
        require(len(expect(shape, list)) <= MAX_AXES, "a tensor has too many axes")
        shape, strides = (
            tuple(map(self._size, expect(own, list, len(shape)))) for own in (shape, strides)
        )
        check_product(shape)
        layout = Layout(shape, strides, decode_dtype(dtype))
        ref = TensorRef(self._slot(slot), layout, self._size(offset))
        is_plain = 0 in ref.layout.shape or not symbols_in(ref.numbers)
        require(slot != EMPTY or is_plain, "an empty tensor has a symbol, and no size of 0")
        return ref

    def _operand(self, data: Any) -> TensorRef:
        ref = self._ref(data)
        require(ref.slot in self._filled, "a tensor is read before it is made")
        return ref

    def _result(self, data: Any) -> TensorRef:
        ref = self._ref(data)
        if ref.slot != EMPTY:
            self._fill(ref.slot)
        return ref

    def _step(self, data: Any) -> RecordedOp | RecordedRead:
        if "read" in expect(data, dict):
            ref, text = self._operand(data["read"]), expect(data.get("bytes"), str)
            require(not symbols_in(ref.numbers), "a guard has a symbol")
            digits = 2 * math.prod(ref.layout.shape) * ref.layout.dtype.itemsize
            require(
                len(text) == digits and not text.strip("0123456789abcdef"), "a guard is garbled"
            )
            return RecordedRead(ref, bytes.fromhex(text))
        return self.call(data)

    def _op(self, name: str) -> Any:
        func = known_ops.find(name)
        require(func is not None, f"the op {name!r:.80} is not one that a saved graph may run")
        return func

    def _number(self, data: Any) -> Any:
        return self._numbers.value(data)

    def _tree(self, data: Any, tensors: int, depth: int) -> Tree:
        require(depth, "its arguments or results are nested too deeply")

        def branch(kind: type, keys: Any, children: Any) -> Branch:
            return Branch(kind, keys, tuple(self._tree(c, tensors, depth - 1) for c in children))

        match data:
            case {"tensor": position}:
                return expect_integer(position, 0, tensors)
            case {"unused": None}:
                return UNUSED
            case {"tuple": list(children)}:
                return branch(tuple, None, children)
            case {"list": list(children)}:
                return branch(list, None, children)
            case {"dict": list(items)}:
                keys = tuple(Constant(self._value(expect(item, list, 2)[0])) for item in items)
                return branch(dict, keys, [child for _, child in items])
        return leaf_for(self._numbers.value(data))
