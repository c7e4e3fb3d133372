"""A graph as JSON, in the format that docs/capture.md describes."""

import math
from collections.abc import Callable
from typing import Any

import torch

from ruda_fusion.replay.recording.graph import RecordedOp, RecordedRead, TensorRef
from ruda_fusion.replay.saved import known_ops
from ruda_fusion.replay.saved.expressions import ExpressionWriter
from ruda_fusion.replay.saved.graph import SavedGraph
from ruda_fusion.replay.saved.trees import UNUSED, Branch, Constant, Tree
from ruda_fusion.trace.call import HostScalar


def encode(graph: SavedGraph, held: dict[int, str]) -> dict[str, Any]:
    """`held` names the constant in each slot that neither an argument nor a step fills."""
    numbers = ExpressionWriter(encode_value)
    encoder = Encoder(numbers.value)
    encoded = {
        "default_dtype": encode_symbol(graph.default_dtype),
        "slots": list(map(numbers.value, graph.sizes)),
        "constants": list(held.items()),
        "arguments": encoder.tree(graph.arguments),
        "inputs": list(map(encoder.ref, graph.inputs)),
        "steps": list(map(encoder.step, graph.steps)),
        "result": encoder.tree(graph.result),
        "outputs": list(map(encoder.ref, graph.outputs)),
    }
    return encoded | numbers.finish(graph.domain) if graph.domain else encoded


class Encoder:
    """Encodes the parts of a graph. `value` encodes a constant or a symbolic number."""

    def __init__(self, value: Callable[[Any], Any]) -> None:
        self._value = value

    def step(self, step: RecordedOp | RecordedRead) -> dict[str, Any]:
        if isinstance(step, RecordedRead):
            return {"read": self.ref(step.ref), "bytes": step.value.hex()}
        return {
            "op": step.func.__name__,
            "args": [self._argument(arg, step) for arg in step.args],
            "kwargs": {name: self._argument(arg, step) for name, arg in step.kwargs},
            "results": [ref and self.ref(ref) for ref in step.results],
        }

    def ref(self, ref: TensorRef) -> list[Any]:
        shape, strides = (list(map(self._value, numbers)) for numbers in ref.layout[:2])
        return [ref.slot, encode_symbol(ref.layout.dtype), shape, strides, self._value(ref.offset)]

    def tree(self, tree: Tree) -> Any:
        if isinstance(tree, int):
            return {"tensor": tree}
        if tree is UNUSED:
            return {"unused": None}
        if not isinstance(tree, Branch):
            return self._value(tree.value if isinstance(tree, Constant) else tree)
        children = list(map(self.tree, tree.children))
        if tree.keys is None:
            return {"list" if tree.kind is list else "tuple": children}
        return {
            "dict": list(zip((encode_value(key.value) for key in tree.keys), children, strict=True))
        }

    def _argument(self, arg: Any, step: RecordedOp) -> Any:
        if isinstance(arg, tuple):
            return [self._argument(item, step) for item in arg]
        if isinstance(arg, TensorRef):
            return {"tensor": self.ref(arg)}
        if isinstance(arg, HostScalar):
            return {"scalar": [encode_value(arg.value), encode_symbol(arg.dtype)]}
        if isinstance(arg, str) and step.name == "_assert_async":
            return "none"
        return self._value(arg)


def encode_value(value: Any) -> Any:
    if type(value) is float and not math.isfinite(value):
        return {"float": repr(value)}
    if type(value) is complex:
        return {"complex": [encode_value(value.real), encode_value(value.imag)]}
    if value is None or type(value) in (bool, int, float, str):
        return value
    return {"device": None} if isinstance(value, torch.device) else {"symbol": encode_symbol(value)}


def encode_symbol(value: Any) -> str:
    for name, symbol in known_ops.SYMBOLS.items():
        if symbol is value or (type(symbol) is type(value) and symbol == value):
            return name
    raise ValueError(f"the format has no place for {value!r:.60}")
