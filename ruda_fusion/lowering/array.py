"""The values that rules compute with: arrays given by a formula for each element, and scalars."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from ruda_fusion.ir.dtypes import (
    BOOL,
    COMPLEX64,
    COMPLEX128,
    DTYPES,
    FLOAT32,
    FLOAT64,
    INT32,
    INT64,
    DType,
    Kind,
    Number,
)
from ruda_fusion.ir.graph import Stage, make_axes
from ruda_fusion.ir.library import View
from ruda_fusion.ir.node import Node, Parameter, ScalarForm, Value, const, load
from ruda_fusion.ir.rewrite import Rewriter
from ruda_fusion.symbolic import Int, Var, equal, flatten, product, unflatten

Shape = tuple[Int, ...]
Index = tuple[Int, ...]
# From the index of a gathered or scattered element to its index in the indexed tensor.
IndexMap = Callable[[Index], Sequence[Int]]

_FROM_TORCH = {getattr(torch, dtype.name): dtype for dtype in (*DTYPES, COMPLEX64, COMPLEX128)}


class Unfusible(Exception):
    """The op must run eagerly. The message is the reason shown in `stats.eager_reasons`."""


def require(condition: object, reason: str = "invalid arguments") -> None:
    """Leave the op to PyTorch unless the condition holds."""
    if not condition:
        raise Unfusible(reason)


def from_torch(dtype: torch.dtype) -> DType:
    require(dtype in _FROM_TORCH, f"{dtype} is not supported")
    return _FROM_TORCH[dtype]


def stored_as(dtype: torch.dtype) -> DType:
    """The IR type of a tensor in memory, even if rules do not support that type.

    Only opaque ops touch an unsupported type, so an integer type of its size stands in.
    """
    name = str(dtype).removeprefix("torch.")
    return _FROM_TORCH.get(dtype) or DType(name, Kind.INT, dtype.itemsize)


def every_index(shape: Sequence[Int]) -> Index:
    """The symbolic index of any element: a loop variable for each axis, or 0 if its size is 1."""
    return tuple(0 if axis.size == 1 else axis.expr for axis in make_axes(shape))


def loops_over(shape: Sequence[Int]) -> tuple[Var, ...]:
    """The loop variables of `every_index(shape)`."""
    return tuple(axis for axis in make_axes(shape) if axis.size != 1)


def replaced(items: Sequence[Int], position: int, *new: Int) -> tuple[Int, ...]:
    """`items`, with the one at `position` replaced by `new`, or removed if there is no `new`."""
    return (*items[:position], *new, *items[position + 1 :])


def same_shape(a: Sequence[Int], b: Sequence[Int]) -> bool:
    return len(a) == len(b) and all(map(equal, a, b))


def broadcast_shapes(*shapes: Shape) -> Shape:
    rank = max(map(len, shapes), default=0)
    result = []
    for sizes in zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True):
        first, *others = [size for size in sizes if size != 1] or [1]
        require(all(equal(first, other) for other in others), "shapes do not broadcast")
        result.append(first)
    return tuple(result)


@dataclass(frozen=True, eq=False)
class Array:
    """A tensor as a formula: `element` computes the element at `every_index(shape)`.

    An array has no memory. Indexing it substitutes into the formula, so layout ops cost nothing.
    """

    shape: Shape
    element: Node

    @staticmethod
    def of(shape: Sequence[Int], formula: Callable[[Index], Node]) -> Array:
        """The array whose element at each index is `formula(index)`."""
        return Array(tuple(shape), formula(every_index(shape)))

    @property
    def dtype(self) -> DType:
        return self.element.dtype

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def numel(self) -> Int:
        return product(self.shape)

    def __getitem__(self, index: Sequence[Int]) -> Node:
        """The element at an index. Extra leading entries are ignored, which broadcasts."""
        require(len(index) >= self.rank, "shapes do not broadcast")
        own = index[len(index) - self.rank :]
        axes = dict(zip(make_axes(self.shape), own, strict=True))
        return Rewriter(axes=axes).node(self.element)

    def axis(self, dim: int) -> int:
        """The non-negative form of a `dim` argument, which may count from the end."""
        rank = max(self.rank, 1)
        require(-rank <= dim < rank, "dimension out of range")
        return dim % rank

    def to(self, dtype: DType) -> Array:
        return Array(self.shape, convert(self.element, dtype))

    def widened(self) -> Array:
        """The array in the type that arithmetic uses, which is fp32 for 16-bit floats."""
        return self.to(self.dtype.compute)

    def expand(self, shape: Sequence[Int]) -> Array:
        fits = same_shape(broadcast_shapes(self.shape, tuple(shape)), shape)
        require(fits, "shapes do not broadcast")
        return Array.of(shape, self.__getitem__)

    def reshape(self, shape: Sequence[Int]) -> Array:
        return Array.of(shape, lambda at: self[unflatten(flatten(at, shape), self.shape)])

    def permute(self, order: Sequence[int]) -> Array:
        back = sorted(range(self.rank), key=order.__getitem__)
        return Array.of([self.shape[d] for d in order], lambda at: self[[at[d] for d in back]])

    def squeeze(self, dims: Sequence[int]) -> Array:
        kept = [d for d in range(self.rank) if d not in dims]

        def element(at: Index) -> Node:
            return self[[at[kept.index(d)] if d in kept else 0 for d in range(self.rank)]]

        return Array.of([self.shape[d] for d in kept], element)

    def unsqueeze(self, dim: int, count: int = 1) -> Array:
        shape = self.shape[:dim] + (1,) * count + self.shape[dim:]
        return Array.of(shape, lambda at: self[at[:dim] + at[dim + count :]])

    def at_least_1d(self) -> Array:
        return self if self.rank else self.unsqueeze(0)


@dataclass(frozen=True, eq=False)
class Operand(Array):
    """A tensor argument: an array that loads from a strided view of a value."""

    # Among the op's operands.
    position: int
    place: View

    @property
    def strides(self) -> Shape:
        return self.place.strides


def address(index: Sequence[Int], strides: Sequence[Int], offset: Int = 0) -> Int:
    return sum((at * stride for at, stride in zip(index, strides, strict=True)), offset)


def view(place: View) -> Array:
    """The array that loads its elements from `place`."""
    value, shape, strides, offset, dtype = place
    return Array.of(shape, lambda at: load(value, dtype, address(at, strides, offset)))


def dense_strides(shape: Shape) -> Shape:
    return tuple(product(shape[d + 1 :]) for d in range(len(shape)))


class Scatter(NamedTuple):
    """A result that is `base`, with each element at `target(index)` replaced by `values[index]`.

    With `combine`, that primitive combines the two instead.
    """

    base: Array
    values: Array
    target: IndexMap
    combine: str | None = None

    def stage(self, value: Value, place: View) -> Stage:
        """The stage that makes `value` by writing over `place`, which holds the base."""
        values = self.values.to(place.dtype)
        at = address(self.target(every_index(values.shape)), place.strides, place.offset)
        loops = loops_over(values.shape)
        return Stage(value, loops, at, values.element, place.value, combine=self.combine)


@dataclass(frozen=True)
class Slabs:
    """A new result in parts along its first axis. Each is stored before the next is computed."""

    parts: Sequence[Array]


@dataclass(frozen=True)
class Scalar:
    """A number that the kernel takes as an argument, so that a new value needs no new kernel."""

    # Among the trace's scalars.
    position: int
    # The value in one call. It may decide only whether the op can be fused, and never the formula.
    sample: Number
    # The type of the 0-dim tensor that the number was read from, if there was one.
    tensor_dtype: DType | None = None
    # The value, if it is compiled in instead. See `LoweringRule.literal`.
    literal: Number | None = None

    @property
    def dtype(self) -> DType:
        plain = {bool: BOOL, int: INT64, float: FLOAT64, complex: COMPLEX128}[type(self.sample)]
        return self.tensor_dtype or plain

    def node(self, dtype: DType) -> Node:
        if self.dtype.is_complex:
            require(dtype.is_complex, "a complex scalar")
            forms = ScalarForm.VALUE, ScalarForm.IMAGINARY_PART
            parts = (Node("scalar", dtype.part, (), Parameter(self.position, f)) for f in forms)
            return Node("complex", dtype, tuple(parts))
        if dtype.is_complex:
            return self.node(dtype.part).to(dtype)
        if self.literal is not None:
            return const(self.literal, dtype)
        passed = INT64
        if isinstance(self.sample, float):
            rounds_once = dtype.is_half and _eager_rounds_once()
            passed = FLOAT32 if dtype.compute is FLOAT32 and not rounds_once else FLOAT64
        return convert(Node("scalar", passed, (), Parameter(self.position)), dtype)

    def reciprocal(self, dtype: DType) -> Node:
        """`1 / self`, which the host computes in fp64."""
        return Node("scalar", dtype, (), Parameter(self.position, ScalarForm.RECIPROCAL))


def number(value: Any, dtype: DType) -> Node:
    """The node for a scalar argument, or for the plain number that is its default."""
    return value.node(dtype) if isinstance(value, Scalar) else const(value, dtype)


def literal(value: Any) -> Any:
    """The value of a scalar argument if it is known at compile time, and otherwise None."""
    return value.literal if isinstance(value, Scalar) else value


def convert(node: Node, dtype: DType) -> Node:
    """A cast through the intermediate types that PyTorch uses, so it rounds and wraps alike."""
    if node.dtype is dtype:
        return node
    # Eager warns of such a cast.
    require(not node.dtype.is_complex or dtype.is_complex or dtype is BOOL, "a lost imaginary part")
    if node.dtype is FLOAT64 and dtype.is_half and _eager_rounds_once():
        node = _round_to_odd(node)
    if node.dtype.is_half or dtype.is_half:
        node = node.to(FLOAT32)
    if dtype is BOOL:
        return node.ne(0)
    if node.dtype.is_float and not dtype.is_float and dtype.lowest == 0:
        node = node.to(INT64)
    return node.to(dtype)


@functools.cache
def _eager_rounds_once() -> bool:
    """Whether fp64 becomes a 16-bit float in one rounding. Before torch 2.16 it took two."""
    just_past_a_tie = 1 + 2**-11 + 2**-30
    return torch.tensor(just_past_a_tie, dtype=torch.float64).half().item() > 1


def _round_to_odd(wide: Node) -> Node:
    """An fp64 as an fp32 whose last bit says if any was lost. Rounding that again is harmless."""
    near = wide.to(FLOAT32)
    back = near.to(FLOAT64)
    toward_zero = Node("bitcast", INT32, (near,)) - (abs(back) > abs(wide)).to(INT32)
    return Node("bitcast", FLOAT32, (toward_zero | back.ne(wide).to(INT32),))


def each(formula: Callable[..., Node], *arrays: Array) -> Array:
    """Apply a formula to the elements of arrays that broadcast. No type is converted."""
    shape = broadcast_shapes(*(array.shape for array in arrays))
    return Array.of(shape, lambda at: formula(*(array[at] for array in arrays)))
