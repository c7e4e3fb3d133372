"""Run a TorchScript function op by op, so that a recording sees all of it. This is private API.

TorchScript's own executor will not do. Its fuser and some of its builtins write memory without
passing the dispatcher, and it takes no symbolic sizes. A function is run here only if each of its
nodes is an op, arithmetic or control flow. A compiled function reads no Python state, so such a one
depends on its arguments alone.
"""

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ruda_fusion.replay.sizes.symbols import MOST
from ruda_fusion.replay.watching.functions import is_recorded_as_op

_C: Any = torch._C
ScriptFunction = _C.ScriptFunction

# Unlike TorchScript's own, these take symbolic integers.
_ON_INTEGERS: dict[str, Any] = {
    f"aten::{name}": getattr(operator, name)
    for name in "add sub mul neg floordiv eq ne lt le gt ge".split()
} | {"aten::remainder": operator.mod, "prim::min": min, "prim::max": max}
_BUILTINS: dict[str, Callable[..., Any]] = {
    "aten::size": lambda x, *axis: x.size(*axis) if axis else list(x.shape),
    "aten::dim": Tensor.dim,
    "aten::numel": Tensor.numel,
    "aten::len": lambda own: own.size(0) if isinstance(own, Tensor) else len(own),
    "aten::__getitem__": operator.getitem,
    "aten::__is__": operator.is_,
    "aten::__isnot__": operator.is_not,
    "prim::TupleIndex": operator.getitem,
    "prim::ListConstruct": lambda *items: list(items),
    "prim::TupleConstruct": lambda *items: items,
    "prim::unchecked_cast": lambda own: own,
    "prim::Uninitialized": lambda: None,
}
_UNPACKING = "prim::ListUnpack", "prim::TupleUnpack"
_CONTROL = "prim::Constant", "prim::If", "prim::Loop", "prim::RaiseException", *_UNPACKING
# These have no kernel in the dispatcher. They ask a tensor only what its guards or an op can see.
_QUESTIONS = {f"aten::{name}" for name in "Int Float Bool IntImplicit FloatImplicit".split()} | {
    *("aten::ScalarImplicit", "prim::dtype", "prim::device", "prim::is_cuda", "prim::is_cpu")
}
_NUMBERS = {"int": (int, torch.SymInt), "float": (float, torch.SymFloat), "bool": (bool,)}


def op_by_op(function: Any, args: Any, kwargs: dict[str, Any]) -> Callable[[], Any] | None:
    """What makes this call in TorchScript's place, or None if that cannot be done."""
    graph = function.inlined_graph
    _C._jit_pass_constant_propagation_immutable_types(graph)
    rules = {node: _rule_for(node) for node in _nodes_in(graph) if node.kind() not in _CONTROL}
    arguments = _bind(function.schema.arguments, args, kwargs)
    # Under autocast, TorchScript chooses the types by rules of its own.
    if arguments is None or None in rules.values() or _C._is_any_autocast_enabled():
        return None

    def call() -> Any:
        try:
            return Interpreter(rules).run(graph, arguments)[0]
        except (IndexError, ValueError, ArithmeticError) as error:
            raise RuntimeError(f"an operation failed in TorchScript: {error}") from error

    return call


class Interpreter:
    """One call of a graph. `rules` has a function for each node that is not control flow."""

    def __init__(self, rules: dict[Any, Any]) -> None:
        self._rules, self._values = rules, dict[int, Any]()

    def run(self, block: Any, arguments: Sequence[Any]) -> list[Any]:
        self._define(block.inputs(), arguments)
        for node in block.nodes():
            self._define(node.outputs(), self._results_of(node, *self._read(node.inputs())))
        return self._read(block.outputs())

    def _define(self, names: Any, values: Sequence[Any]) -> None:
        self._values.update(zip((name.unique() for name in names), values, strict=True))

    def _read(self, names: Any) -> list[Any]:
        return [self._values[name.unique()] for name in names]

    def _results_of(self, node: Any, *operands: Any) -> Sequence[Any]:
        kind, blocks = node.kind(), list(node.blocks())
        if kind == "prim::Constant":
            return [node.output().toIValue()]
        if kind == "prim::If":
            return self.run(blocks[not operands[0]], ())
        if kind == "prim::RaiseException":
            raise torch.jit.Error(": ".join(filter(None, reversed(operands))))
        if kind in _UNPACKING:
            return operands[0]
        if kind == "prim::Loop":
            (most, goes_on, *carried), trip = operands, 0
            while goes_on and trip < most:
                (goes_on, *carried), trip = self.run(blocks[0], [trip, *carried]), trip + 1
            return carried
        result = self._rules[node](*operands)
        return [result] if node.outputsSize() == 1 else result or ()


def _nodes_in(block: Any) -> Iterator[Any]:
    for node in block.nodes():
        yield node
        for inner in node.blocks():
            yield from _nodes_in(inner)


def _rule_for(node: Any) -> Callable[..., Any] | None:
    kind = node.kind()
    given, made = ([str(own.type()) for own in side] for side in (node.inputs(), node.outputs()))
    if kind in _ON_INTEGERS and {*given} == {"int"}:
        return functools.partial(_in_64_bits, _ON_INTEGERS[kind])
    if kind in _BUILTINS:
        # Python has other classes for a named tuple, and counts a string's characters otherwise.
        differs = "NamedTuple" in made[0] or (given[:1] == ["str"] and kind.startswith("aten::"))
        return None if differs else _BUILTINS[kind]
    if kind == "aten::tensor":
        return _constant if given[0] in _NUMBERS else None
    if node.schema() == "(no schema)":
        return None
    schema, (namespace, name) = _C.parse_schema(node.schema()), kind.split("::")
    is_arithmetic = given and made and {*given, *made} <= _NUMBERS.keys()
    overload = f"{kind}.{schema.overload_name}".rstrip(".")
    is_op = (
        namespace == "aten" and _C._dispatch_has_kernel(overload) and is_recorded_as_op(name, ())
    )
    if not (is_arithmetic or is_op or kind in _QUESTIONS):
        return None
    op = getattr(getattr(getattr(torch.ops, namespace), name), schema.overload_name or "default")
    return functools.partial(_call, op, schema.arguments)


def _in_64_bits(function: Callable[..., Any], *operands: Any) -> Any:
    """TorchScript's integers wrap around. A symbolic one is guarded to stay clear of that."""
    result = function(*operands)
    if type(result) not in _NUMBERS["int"] or -MOST < result < MOST:
        return result
    return (int(result) + 2**63) % 2**64 - 2**63


def _call(op: Any, declared: Sequence[Any], *operands: Any) -> Any:
    pairs = list(zip(declared, operands, strict=True))
    keywords = {own.name: value for own, value in pairs if own.kwarg_only}
    return op(*(value for own, value in pairs if not own.kwarg_only), **keywords)


def _constant(number: Any, dtype: Any, device: Any, requires_grad: bool) -> Tensor:
    made = torch.tensor(number, dtype=torch.float64 if type(number) is float else None)
    dtype = torch.get_default_dtype() if dtype is None and type(number) is float else dtype
    return torch.ops.aten._to_copy(made, dtype=dtype, device=device).requires_grad_(requires_grad)


def _bind(declared: Sequence[Any], args: Any, kwargs: dict[str, Any]) -> list[Any] | None:
    """The arguments in their order, unless TorchScript would convert or refuse one."""
    names = [own.name for own in declared if not own.kwarg_only]
    given = dict(zip(names, args, strict=False)) | kwargs
    defaults = {own.name: own.default_value for own in declared if own.has_default_value()}
    values = defaults | given
    if len(given) != len(args) + len(kwargs) or values.keys() != {own.name for own in declared}:
        return None
    fits = all(_fits(values[own.name], own.type) for own in declared)
    return [_copied(values[own.name]) for own in declared] if fits else None


def _fits(value: Any, declared: Any) -> bool:
    if isinstance(declared, _C.OptionalType):
        return value is None or _fits(value, declared.getElementType())
    if isinstance(declared, _C.ListType):
        is_listed = type(value) in (list, tuple, torch.Size)
        return is_listed and all(_fits(item, declared.getElementType()) for item in value)
    if isinstance(declared, _C.TensorType):
        return isinstance(value, Tensor) and not torch.overrides.has_torch_function_unary(value)
    if type(value) is int and not -(2**63) <= value < 2**63:
        return False
    return type(value) in (_NUMBERS | {"str": (str,), "Device": (torch.device,)}).get(
        str(declared), ()
    )


def _copied(value: Any) -> Any:
    return list(map(_copied, value)) if isinstance(value, list | tuple) else value
