"""A graph as JSON, in the format that docs/capture.md describes."""

import math
from typing import Any

import torch

from ruda_fusion.replay.recording.graph import RecordedOp, RecordedRead, TensorRef
from ruda_fusion.replay.saved import known_ops
from ruda_fusion.replay.saved.graph import SavedGraph
from ruda_fusion.replay.saved.trees import Constant, Tree
from ruda_fusion.trace.call import HostScalar


def encode(graph: SavedGraph, held: dict[int, str]) -> dict[str, Any]:
    """`held` names the constant in each slot that neither an argument nor a step fills."""
    return {
        "default_dtype": _symbol(graph.default_dtype),
        "slots": graph.sizes,
        "constants": list(held.items()),
        "arguments": _tree(graph.arguments),
        "inputs": list(map(_ref, graph.inputs)),
        "steps": list(map(_step, graph.steps)),
        "result": _tree(graph.result),
        "outputs": list(map(_ref, graph.outputs)),
    }


def _step(step: RecordedOp | RecordedRead) -> dict[str, Any]:
    if isinstance(step, RecordedRead):
        return {"read": _ref(step.ref), "bytes": step.value.hex()}
    return {
        "op": step.func.__name__,
        "args": [_argument(arg, step) for arg in step.args],
        "kwargs": {name: _argument(arg, step) for name, arg in step.kwargs},
        "results": [ref and _ref(ref) for ref in step.results],
    }


def _argument(arg: Any, step: RecordedOp) -> Any:
    if isinstance(arg, tuple):
        return [_argument(item, step) for item in arg]
    if isinstance(arg, TensorRef):
        return {"tensor": _ref(arg)}
    if isinstance(arg, HostScalar):
        return {"scalar": [_value(arg.value), _symbol(arg.dtype)]}
    if isinstance(arg, str) and step.name == "_assert_async":
        return "none"
    return _value(arg)


def _value(value: Any) -> Any:
    if type(value) is float and not math.isfinite(value):
        return {"float": repr(value)}
    if value is None or type(value) in (bool, int, float, str):
        return value
    return {"device": None} if isinstance(value, torch.device) else {"symbol": _symbol(value)}


def _symbol(value: Any) -> str:
    for name, symbol in known_ops.SYMBOLS.items():
        if symbol is value or (type(symbol) is type(value) and symbol == value):
            return name
    raise ValueError(f"the format has no place for {value!r:.60}")


def _ref(ref: TensorRef) -> list[Any]:
    shape, strides, dtype = ref.layout
    return [ref.slot, _symbol(dtype), shape, strides, ref.offset]


def _tree(tree: Tree) -> Any:
    if isinstance(tree, int):
        return {"tensor": tree}
    if isinstance(tree, Constant):
        return _value(tree.value)
    children = [_tree(child) for child in tree.children]
    if tree.keys is None:
        return {"list" if tree.kind is list else "tuple": children}
    return {
        "dict": [[_value(k.value), child] for k, child in zip(tree.keys, children, strict=True)]
    }
