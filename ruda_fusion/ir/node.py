"""Scalar expressions: the one node type, and the primitives that a backend must provide.

Nodes are interned (hash-consed), so equal expressions are one object and are computed once.
"""

from __future__ import annotations

import math
import weakref
import zlib
from collections.abc import Iterable
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, ClassVar, NamedTuple, TypeAlias

from ruda_fusion.ir.dtypes import BOOL, INT64, DType, Number
from ruda_fusion.symbolic import Int, Lookup, Mask, Var, atoms, conjoin, variables

# Each primitive with its cost, roughly in GPU instructions.
# - The operands have one type, which is a 16-bit float only on a target with `half_arithmetic`.
# - `max` and `min` propagate NaN. `quot` and `rem` round toward zero.
# - A shift count is less than the width of the type.
# - A `quick_` primitive may err by a few ulp. `quick_div` may take a divisor below 2**-124 for 0.
PRIMITIVES: dict[str, int] = {
    **dict.fromkeys(("add", "sub", "mul", "neg", "abs", "max", "min", "copysign"), 1),
    **dict.fromkeys(("and", "or", "xor", "shl", "shr", "lt", "le", "eq", "ne", "where"), 1),
    **dict.fromkeys(("floor", "ceil", "trunc", "rint", "cast", "fma"), 1),
    **dict.fromkeys(("quick_div", "quick_exp", "quick_log", "quick_tanh"), 3),
    **dict.fromkeys(("div", "sqrt", "rsqrt", "exp", "exp2"), 8),
    **dict.fromkeys(("quot", "rem", "log", "log2", "log10", "log1p", "expm1", "tanh", "erf"), 20),
    **dict.fromkeys(("sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh"), 30),
    **dict.fromkeys(("asinh", "acosh", "atanh", "atan2", "pow"), 50),
    "bitcast": 0,
    # These appear only in a GPU's random draws. `philox` takes int32s: the halves of a seed and of
    # a counter, a thread, and which of its four words to give. Neighbours often share the rest.
    **{"philox": 16, "quick_sin": 3, "quick_cos": 3},
    # The rest appear only on targets with `half_arithmetic`. `field(a, b, c)` is `a & b ^ c`.
    # `round_bfloat16` rounds an fp32 to bf16's precision, and returns an fp32. A pair is two
    # 16-bit floats in an int32, and `twice` copies the low half of an int32 into its high half.
    **dict.fromkeys(("field", "round_bfloat16", "twice"), 1),
    **dict.fromkeys(("fma_bfloat16_pair", "fma_float16_pair"), 1),
}
COMPARISONS = ("lt", "le", "eq", "ne")
# The detail of a `dot` of two large matrices, which are in memory.
PERSISTENT = "persistent"
# The detail of a `dot` whose results are never stored, but used while their tile is at hand.
SCORES = "scores"
_NO_AXES = frozenset[Var]()


@dataclass(frozen=True, eq=False)
class Value:
    """One version of one storage. The storage has at least `nbytes` bytes."""

    name: str
    nbytes: Int

    def __repr__(self) -> str:
        return self.name


class Access(NamedTuple):
    """A load of element `at`. Where the mask fails nothing is read, and the result is junk."""

    value: Value
    at: Int
    mask: Mask


class Reduction(NamedTuple):
    """A reduction or a scan over `axes`, by the primitive `add`, `mul`, `max` or `min`.

    A scan takes the extremes only of integers, and may also be by `logaddexp`.
    """

    combine: str
    axes: tuple[Var, ...]


class ScalarForm(IntEnum):
    """What the host passes of a scalar. `ScalarForm` in the engine's plan.h has the same order."""

    # The number, or its real part.
    VALUE = 0
    # The host computes this in float64.
    RECIPROCAL = 1
    IMAGINARY_PART = 2


class Parameter(NamedTuple):
    """One of the trace's scalars."""

    position: int
    form: ScalarForm = ScalarForm.VALUE


class Check(NamedTuple):
    """A bounds check: an index must be in `range(size)` wherever the mask holds.

    The node's result is always in that range, so an access at it is safe.
    """

    size: Int
    mask: Mask


class Weighing(NamedTuple):
    """How attention makes weights of its scores."""

    # Whether a row that is all -inf gets weights of zero, and not NaN.
    is_safe: bool
    # Whether a weight is the sum of two 16-bit numbers, and not rounded to one.
    is_split: bool


class Node:
    """A scalar expression. `op` is a key of `PRIMITIVES`, or one of these:

    op       detail       value
    const    a number     that number
    scalar   Parameter    an argument of the kernel
    index    Int          an expression of the loop variables, as an int64
    inside   Mask         whether the mask holds
    load     Access       an element of a value
    check    Check        its argument, checked against bounds
    reduce   Reduction    its argument, combined over some axes
    scan     Reduction    the running results of that
    dot      None, SCORES the sum of the products of its two `sides`; always under a `reduce`
             or PERSISTENT
    attend   Weighing     its second argument, times the softmax of its first along the `reduce`
                          that it is under

    During lowering there are also `complex(re, im)`, `real(z)` and `imag(z)`.
    """

    op: str
    dtype: DType
    args: tuple[Node, ...]
    detail: Any
    # The arguments, and the nodes whose results the indices use, as in a gather.
    inputs: tuple[Node, ...]
    # The loop variables that the node's value depends on.
    axes: frozenset[Var]
    # Every integer expression in the node's detail.
    indices: tuple[Int, ...]

    _digest: int | None = None
    _interned: ClassVar[weakref.WeakValueDictionary[Any, Node]] = weakref.WeakValueDictionary()

    def __new__(
        cls, op: str, dtype: DType, args: tuple[Node, ...] = (), detail: Any = None
    ) -> Node:
        # A constant is keyed by its text, since 0.0 equals -0.0 and NaN equals nothing.
        key = (op, dtype, args, repr(detail) if op == "const" else detail)
        node = cls._interned.get(key)
        if node is None:
            node = super().__new__(cls)
            node.op, node.dtype, node.args, node.detail = op, dtype, args, detail
            node._analyse()
            node = cls._interned.setdefault(key, node)
        return node

    def _analyse(self) -> None:
        self.indices = indices = self._indices() if self.detail is not None else ()
        self.inputs, axes = self.args, _NO_AXES
        for arg in self.args:
            axes = arg.axes if arg.axes >= axes else axes | arg.axes
        for index in indices:
            axes |= variables(index)
        if looked_up := [a.source for own in indices for a in atoms(own) if type(a) is Lookup]:
            self.inputs += tuple(dict.fromkeys(looked_up))
        if self.op == "reduce":
            axes = axes.difference(self.detail.axes)
        elif self.op == "scan":
            axes = axes.union(self.detail.axes)
        self.axes = axes

    def _indices(self) -> tuple[Int, ...]:
        match self.op:
            case "index":
                return (self.detail,)
            case "inside":
                return self.detail
            case "load":
                return (self.detail.at, *self.detail.mask)
            case "check":
                return (self.detail.size, *self.detail.mask)
        return ()

    @property
    def digest(self) -> int:
        """A hash that is the same in every process, and names the node in text."""
        waiting = [self]
        while self._digest is None:
            node = waiting[-1]
            if unknown := [arg for arg in node.args if arg._digest is None]:
                waiting += unknown
                continue
            text = f"{node.op}{node.dtype}{[arg._digest for arg in node.args]}{node.indices}"
            node._digest = zlib.crc32(f"{text}{node.detail if not node.args else ''}".encode())
            waiting.pop()
        return self._digest

    def __repr__(self) -> str:
        return f"{self.op}_{self.digest:08x}"

    def to(self, dtype: DType) -> Node:
        return self if dtype is self.dtype else Node("cast", dtype, (self,))

    def bitcast(self, dtype: DType) -> Node:
        return self if dtype is self.dtype else Node("bitcast", dtype, (self,))

    def __add__(self, other: Operand) -> Node:
        return apply("add", self, other)

    def __radd__(self, other: Operand) -> Node:
        return apply("add", other, self)

    def __sub__(self, other: Operand) -> Node:
        return apply("sub", self, other)

    def __rsub__(self, other: Operand) -> Node:
        return apply("sub", other, self)

    def __mul__(self, other: Operand) -> Node:
        return apply("mul", self, other)

    def __rmul__(self, other: Operand) -> Node:
        return apply("mul", other, self)

    def __truediv__(self, other: Operand) -> Node:
        return apply("div", self, other)

    def __rtruediv__(self, other: Operand) -> Node:
        return apply("div", other, self)

    def __neg__(self) -> Node:
        return apply("neg", self)

    def __abs__(self) -> Node:
        return apply("abs", self)

    def __and__(self, other: Operand) -> Node:
        return apply("and", self, other)

    def __or__(self, other: Operand) -> Node:
        return apply("or", self, other)

    def __xor__(self, other: Operand) -> Node:
        return apply("xor", self, other)

    def __invert__(self) -> Node:
        return self ^ -1

    def __lt__(self, other: Operand) -> Node:
        return apply("lt", self, other)

    def __le__(self, other: Operand) -> Node:
        return apply("le", self, other)

    def __gt__(self, other: Operand) -> Node:
        return apply("lt", other, self)

    def __ge__(self, other: Operand) -> Node:
        return apply("le", other, self)

    def eq(self, other: Operand) -> Node:
        return apply("eq", self, other)

    def ne(self, other: Operand) -> Node:
        return apply("ne", self, other)

    def __bool__(self) -> bool:
        raise TypeError("a node has no truth value yet; use where()")


Operand: TypeAlias = Node | Number
_ON_BOOLS = {"add": "or", "max": "or", "mul": "and", "min": "and"}


def const(value: Number, dtype: DType) -> Node:
    return Node("const", dtype, (), dtype.convert(value))


def apply(op: str, *operands: Operand) -> Node:
    """The node for a primitive. Plain numbers take the type of the nodes beside them."""
    args = _of_one_type(operands)
    dtype = args[0].dtype
    if dtype is BOOL:
        op = _ON_BOOLS.get(op, op)
    return Node(op, BOOL if op in COMPARISONS else dtype, args)


def where(condition: Node, yes: Operand, no: Operand) -> Node:
    a, b = _of_one_type((yes, no))
    if condition.op == "const":
        return a if condition.detail else b
    return a if a is b else Node("where", a.dtype, (condition, a, b))


def logaddexp(a: Node, b: Node) -> Node:
    """`log(exp(a) + exp(b))`, without overflow."""
    larger = apply("max", a, b) + apply("log1p", apply("exp", -abs(a - b)))
    return where(a.eq(b) & abs(a).eq(math.inf), a, larger)


def index(value: Int) -> Node:
    return const(value, INT64) if isinstance(value, int) else Node("index", INT64, (), value)


def inside(conditions: Iterable[Int]) -> Node:
    """The boolean node for: none of the conditions is negative."""
    mask = conjoin(conditions)
    return Node("inside", BOOL, (), mask) if mask else const(mask is not None, BOOL)


def load(value: Value, dtype: DType, at: Int, conditions: Iterable[Int] = ()) -> Node:
    """A load that reads only where no condition is negative. It is zero if that is nowhere."""
    mask = conjoin(conditions)
    return const(0, dtype) if mask is None else Node("load", dtype, (), Access(value, at, mask))


def check(position: Node, size: Int, conditions: Iterable[Int] = ()) -> Node:
    mask = conjoin(conditions)
    return const(0, INT64) if mask is None else Node("check", INT64, (position,), Check(size, mask))


def sides(dot: Node) -> tuple[tuple[Node, ...], tuple[Node, ...]]:
    """The left factors of a `dot`, and the right ones. Each is half of its arguments."""
    half = len(dot.args) // 2
    return dot.args[:half], dot.args[half:]


def identity(combine: str, dtype: DType) -> Node:
    """The constant that a reduction starts from."""
    starts = {"add": 0, "mul": 1, "min": dtype.highest}
    return const(starts.get(combine, dtype.lowest), dtype)


def _of_one_type(operands: tuple[Operand, ...]) -> tuple[Node, ...]:
    (dtype,) = {operand.dtype for operand in operands if isinstance(operand, Node)}
    return tuple(a if isinstance(a, Node) else const(a, dtype) for a in operands)
