"""Tensors and numbers with symbolic values, as PyTorch's C++ takes them. This is all private API.

C++ asks each question about such a size of a `SizeNode`, whose answer leaves a guard. Code that
cannot handle symbolic sizes raises an error, so it learns nothing unseen.
"""

import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from ruda_fusion.replay.sizes.binding import Formula, hint_of
from ruda_fusion.replay.sizes.symbols import CallSymbols, Geometry
from ruda_fusion.symbolic import Expr, Int, at_most, decide, floordiv, hint, is_same, mod
from ruda_fusion.trace.call import TensorKey

# Under this guard a composite op reaches a dispatch mode whole.
below_autograd = torch._C._AutoDispatchBelowAutograd
_SET_DATA = vars(torch._C.TensorBase)["data"].__set__


class CannotFollow(Exception):
    """A call's dependence on its symbols is not known, so they must be pinned."""


def require(condition: object) -> None:
    if not condition:
        raise CannotFollow


def _arithmetic(compute: Callable[..., Any]) -> Any:
    def method(self: "SizeNode", *others: "SizeNode") -> "SizeNode":
        values = [node.value for node in (self, *others)]
        require(all(type(value) in (int, Expr) for value in values))
        return SizeNode(compute(*values), self.symbols)

    return method


def _question(ask: Callable[..., bool]) -> Any:
    """It is answered only if C++ needs the answer, since most are parts of longer conditions."""
    return _arithmetic(lambda *values: lambda: ask(*values))


def _positive(divisor: Int) -> Int:
    require(at_most(1, divisor))
    return divisor


def is_dense(shape: Sequence[Int], strides: Sequence[Int], inner_first: Iterable[int]) -> bool:
    step: Int = 1
    for axis in inner_first:
        if not is_same(shape[axis], 1) and not is_same(strides[axis], step):
            return False
        step *= shape[axis]
    return True


def _layout_question(order: Callable[[list[Int]], Iterable[int] | None]) -> Any:
    def method(self: "SizeNode", *nodes: Sequence["SizeNode"]) -> "SizeNode":
        shape, strides = ([node.value for node in own] for own in nodes)
        axes = order(strides)
        return SizeNode(lambda: axes is not None and is_dense(shape, strides, axes), self.symbols)

    return method


class SizeNode:
    """What stands behind a `SymInt`, a `SymFloat` or a `SymBool`. A boolean is a function."""

    def __init__(self, value: Any, symbols: CallSymbols) -> None:
        self.value, self.symbols = value, symbols

    add, sub = _arithmetic(operator.add), _arithmetic(operator.sub)
    mul, neg = _arithmetic(operator.mul), _arithmetic(operator.neg)
    floordiv = int_floordiv = _arithmetic(lambda a, b: floordiv(_positive(a + 1) - 1, _positive(b)))
    mod = _arithmetic(lambda a, b: mod(_positive(a + 1) - 1, _positive(b)))
    sym_min = _arithmetic(lambda a, b: a if decide(a, b) else b)
    sym_max = _arithmetic(lambda a, b: b if decide(a, b) else a)
    eq, ne = _question(is_same), _question(lambda a, b: not is_same(a, b))
    le, lt = _question(decide), _question(lambda a, b: decide(a + 1, b))
    ge, gt = _question(lambda a, b: decide(b, a)), _question(lambda a, b: decide(b + 1, a))

    is_contiguous = _layout_question(lambda strides: range(len(strides))[::-1])
    is_channels_last_contiguous_2d = _layout_question(lambda s: {4: (1, 3, 2, 0)}.get(len(s)))
    is_channels_last_contiguous_3d = _layout_question(lambda s: {5: (1, 4, 3, 2, 0)}.get(len(s)))

    def sym_and(self, other: "SizeNode") -> "SizeNode":
        return SizeNode(lambda: self.value() and other.value(), self.symbols)

    def sym_or(self, other: "SizeNode") -> "SizeNode":
        return SizeNode(lambda: self.value() or other.value(), self.symbols)

    def sym_not(self) -> "SizeNode":
        return SizeNode(lambda: not self.value(), self.symbols)

    def guard_bool(self, *_: Any) -> bool:
        return self.value()

    def guard_int(self, *_: Any) -> Any:
        self.symbols.pin([self.value])
        return hint_of(self.value)

    def wrap_int(self, value: Any) -> "SizeNode":
        return SizeNode(value, self.symbols)

    def wrap_bool(self, value: bool) -> "SizeNode":
        return SizeNode(lambda: value, self.symbols)

    bool_ = expect_true = guard_size_oblivious = statically_known_true = guard_bool
    guard_or_false = guard_or_true = guard_bool
    int_ = guard_float = guard_int
    wrap_float = wrap_int

    def is_int(self) -> bool:
        return type(self.value) in (int, Expr)

    def is_float(self) -> bool:
        return type(self.value) in (float, Formula)

    def is_bool(self) -> bool:
        return callable(self.value)

    def is_nested_int(self) -> bool:
        return False

    def has_hint(self) -> bool:
        return True

    def maybe_as_int(self) -> int | None:
        return self.value if type(self.value) is int else None

    def clone(self) -> "SizeNode":
        return self

    def __repr__(self) -> str:
        return repr(self.value)

    is_constant, is_symbolic = is_nested_int, has_hint
    str = _graph_repr = __repr__


def for_pytorch(number: Any, symbols: CallSymbols) -> Any:
    """A symbolic number as a `SymInt` or a `SymFloat`. Anything else is returned as it is."""
    kind = {Expr: torch.SymInt, Formula: torch.SymFloat}.get(type(number))
    return kind(SizeNode(number, symbols)) if kind else number


def from_pytorch(number: Any) -> Any:
    if isinstance(number, torch.SymBool):
        return number.node.value()
    return number.node.value if isinstance(number, torch.SymInt | torch.SymFloat) else number


class StandInTensor(Tensor):
    """A tensor with symbolic sizes, and without memory."""

    geometry: Geometry
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def like(
        model: Tensor | TensorKey,
        geometry: Geometry,
        symbols: CallSymbols,
        requires_grad: bool = False,
        dtype: torch.dtype | None = None,
    ) -> "StandInTensor":
        shape, strides, _ = geometry.mapped(lambda size: for_pytorch(size, symbols))
        made = Tensor._make_wrapper_subclass(
            StandInTensor,
            shape,
            strides,
            hint(geometry.offset),
            dtype=dtype or model.dtype,
            device=model.device,
            requires_grad=requires_grad,
        )
        made.geometry = geometry
        return made

    def become(self, other: "StandInTensor") -> "StandInTensor":
        """Take another's geometry, as in `unsqueeze_`."""
        with torch._C._DisableTorchDispatch():
            _SET_DATA(self, other)
        self.geometry = other.geometry
        return self

    @classmethod
    def __torch_dispatch__(cls, *args: Any, **kwargs: Any) -> Any:
        raise CannotFollow
