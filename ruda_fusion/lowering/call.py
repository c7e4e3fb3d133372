"""`LoweringCall`, the first argument of every rule, and helpers for computed indices."""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch

from ruda_fusion.ir.dtypes import BOOL, FLOAT16, INT32, INT64, DType, Kind, complex_of, promote
from ruda_fusion.ir.graph import Stage, make_axes
from ruda_fusion.ir.library import LibraryCall, View
from ruda_fusion.ir.node import Node, Reduction, Value, apply, check, const, where
from ruda_fusion.ir.node import index as index_node
from ruda_fusion.ir.target import Target
from ruda_fusion.lowering.array import (
    Array,
    Index,
    Operand,
    Scalar,
    Scatter,
    Shape,
    address,
    broadcast_shapes,
    convert,
    dense_strides,
    every_index,
    from_torch,
    loops_over,
    require,
    view,
)
from ruda_fusion.symbolic import Int, Lookup, hint, product
from ruda_fusion.trace.ops import OperandCheck, OpSignature, TensorArg

# A reduction of up to this many elements is unrolled, and then fuses like any elementwise op.
MAX_UNROLLED_REDUCTION = 9


class LoweringCall:
    """One run of a rule: what the rule may ask about the op, and what it leaves besides results.

    The docstring of `lowering` explains the two kinds of run, inference and build.
    """

    def __init__(
        self,
        signature: OpSignature,
        name: str,
        dtypes: Sequence[DType],
        results: Sequence[View] = (),
        private: Iterable[int] = (),
        returned: Sequence[int] = (),
        target: Target | None = None,
    ) -> None:
        """`private` and `returned` are positions among the op's operands and results.

        They name the tensors that only this trace sees, and the tensors that the op returns.
        """
        self.target = target
        self._signature = signature
        self._name = name
        self._private, self._returned = frozenset(private), returned
        self.features, self.device = signature.features, signature.device
        self.default_dtype = from_torch(signature.default_dtype)
        # The types of the op's results, and their layouts. Only the build run knows the layouts.
        self.dtypes = dtypes
        self.results = results
        # The intermediate values and library calls that the rule has added.
        self.stages: list[Stage] = []
        self.calls: list[LibraryCall] = []
        # The operand given to `only_if_unpacked`.
        self.unpacked: int | None = None
        # Operands that the op overwrites without returning them, such as running statistics.
        self.updates: list[tuple[Operand, Array]] = []
        # The tests given to `expect`, each with its operand's position.
        self.checks: list[OperandCheck] = []
        # Where the op's scalars end among the trace's.
        self.scalars_end = 0

    @property
    def is_inferring(self) -> bool:
        """True in a rule's inference run, and False in its build run."""
        return not self.results

    @property
    def dtype(self) -> DType:
        """The type of the first result."""
        return self.dtypes[0]

    @property
    def overload_name(self) -> str:
        """The op's full name, such as `aten.add_.Tensor`."""
        return str(self._signature.func)

    @property
    def is_deterministic(self) -> bool:
        """Whether `torch.use_deterministic_algorithms` is on."""
        return self._signature.switches.deterministic

    @property
    def convolves_in_tf32(self) -> bool:
        """Whether the program lets the library round a convolution's fp32 operands to TF32."""
        return self._signature.switches.convolves_in_tf32

    @property
    def is_backend_named(self) -> bool:
        return self._signature.options.backend is not None

    def random_key(self) -> tuple[Node, Node]:
        """The two int32 words of a random op's key. The device adds them to the op's scalars."""
        first, second = (Scalar(self.scalars_end - back, 0).node(INT32) for back in (2, 1))
        return first, second

    def approximate(self) -> None:
        """Declare that the result may differ from eager's in its last bits."""
        require(self._signature.options.numerics != "exact", "not bit for bit")
        self.unordered()

    def unordered(self) -> None:
        """Declare that the result may depend on the order in which elements are computed."""
        require(not self.is_deterministic, "deterministic mode")

    def defer_only_if(self, condition: Callable[[], object], reason: str) -> None:
        """Like `require`, for a condition that only inference asks about.

        The build run does not call `condition`, which therefore adds no guard to the kernel.
        """
        if self.is_inferring:
            require(condition(), reason)

    def pays_if(self, condition: Callable[[], bool], reason: str) -> None:
        """Like `defer_only_if`, for a condition on speed, which naming a backend overrides."""
        if not self.is_backend_named:
            self.defer_only_if(condition, reason)

    def built_later(self, shape: Shape, build: Callable[[], Array]) -> Array:
        """`build()`, a long formula of this shape that refuses nothing.

        Inference needs only the shape, and gets zeros in the type that arithmetic uses.
        """
        return Array(shape, const(0, self.dtype.compute)) if self.is_inferring else build()

    def promoted(self, *args: Any) -> DType:
        """PyTorch's type promotion of the arguments.

        A 0-dim tensor, and after it a number, counts only if its kind is higher (bool < int <
        float < complex). A complex result has the precision of the first float that counts.
        """
        tiers: list[list[DType]] = [[], [], []]
        for arg in args:
            if isinstance(arg, Array):
                tiers[arg.rank == 0].append(arg.dtype)
            elif isinstance(arg, Scalar) and arg.tensor_dtype:
                tiers[1].append(arg.tensor_dtype)
            elif isinstance(arg, Scalar):
                defaults = {Kind.FLOAT: self.default_dtype}
                defaults[Kind.COMPLEX] = complex_of(self.default_dtype)
                tiers[2].append(defaults.get(arg.dtype.kind, arg.dtype))
        dtypes = [functools.reduce(promote, tier) for tier in tiers if tier]
        if not any(dtype.is_complex for dtype in dtypes):
            return max(dtypes, key=_kind)
        first = next(dtype for dtype in dtypes if not dtype.is_integral)
        require(FLOAT16 not in (first, self.default_dtype), "torch.complex32 is not supported")
        return complex_of(first.part)

    def floating(self, *args: Any) -> DType:
        """The promoted type, or the default float type if that is an integer or bool."""
        dtype = self.promoted(*args)
        return self.default_dtype if dtype.is_integral else dtype

    def map(
        self,
        formula: Callable[..., Node],
        dtype: DType,
        *args: Any,
        rounded: bool = False,
        wraps: bool = False,
    ) -> Array:
        """Apply an elementwise formula to arrays and scalars, with a result of `dtype` or bool.

        Arrays are cast to `dtype`, and then widened for the arithmetic. Scalars skip that cast
        unless `rounded` is set. A scalar that an integer `dtype` cannot hold is refused unless
        `wraps` is set. Other arguments reach the formula unchanged.
        """

        def operand(arg: Any, at: Index) -> Any:
            if isinstance(arg, Array):
                return convert(convert(arg[at], dtype), dtype.compute)
            if not isinstance(arg, Scalar):
                return arg
            if dtype.kind is Kind.INT and not wraps:
                require(dtype.lowest <= arg.sample <= dtype.highest, "scalar out of range")
            return arg.node(dtype if rounded else dtype.compute).to(dtype.compute)

        def element(at: Index) -> Node:
            result = formula(*(operand(arg, at) for arg in args))
            return result if result.dtype is BOOL else convert(result, dtype)

        return Array.of(broadcast_shapes(*(a.shape for a in args if isinstance(a, Array))), element)

    def reduce(
        self, combine: str, x: Array, dims: Sequence[int], unroll: int = MAX_UNROLLED_REDUCTION
    ) -> Array:
        """Reduce over `dims` with the primitive `combine`. Those axes stay, with size 1."""
        dims = [d for d in dims if d < x.rank]
        shape = tuple(1 if d in dims else size for d, size in enumerate(x.shape))
        sizes: list[Any] = [x.shape[d] for d in dims]
        require(0 not in sizes, "an axis is empty")
        if all(isinstance(size, int) for size in sizes) and math.prod(sizes) <= unroll:

            def element(at: Index) -> Node:
                points = (
                    dict(zip(dims, p, strict=True)) for p in itertools.product(*map(range, sizes))
                )
                parts = (x[[point.get(d, i) for d, i in enumerate(at)]] for point in points)
                return functools.reduce(functools.partial(apply, combine), parts)

            return Array.of(shape, element)
        axes = make_axes(x.shape)
        over = Reduction(combine, tuple(axes[d] for d in dims if x.shape[d] != 1))
        return self.materialized(Array(shape, Node("reduce", x.dtype, (x.element,), over)))

    def scan(self, combine: str, x: Array, dim: int) -> Array:
        """The inclusive scan (prefix sum) along `dim`, with the primitive `combine`."""
        if x.rank == 0 or x.shape[dim] == 1:
            return x
        over = Reduction(combine, (make_axes(x.shape)[dim],))
        return self.materialized(Array(x.shape, Node("scan", x.dtype, (x.element,), over)))

    def contract(self, left: Array, right: Array) -> Array:
        """A generated matmul: the dot products of two arrays of one shape along the last axis."""
        self.approximate()
        dot = Node("dot", left.dtype.compute, (right.element, left.element))
        total = Node("reduce", dot.dtype, (dot,), Reduction("add", make_axes(left.shape)[-1:]))
        result = self.materialized(Array(left.shape[:-1], total))
        self.stages[-1] = replace(self.stages[-1], is_matmul=True)
        return result

    def filtered(self, terms: Array) -> Array:
        """The sums along the last axis, which holds the few taps of a filter."""
        result = self.reduce("add", terms, [terms.rank - 1], unroll=1).squeeze([terms.rank - 1])
        if terms.shape[-1] != 1:
            self.stages[-1] = replace(self.stages[-1], is_filter=True)
        return result

    def scattered(self, scatter: Scatter) -> Array:
        """The result of a scatter, for a rule that goes on to compute with it."""
        shape = scatter.base.shape
        is_like_result = self.results and self.results[0].shape == shape and not self._overwrites
        base = self.stored(
            scatter.base, self.results[0].strides if is_like_result else dense_strides(shape)
        )
        value = Value(f"{self._name}.{len(self.stages)}", base.value.nbytes)
        self.stages.append(scatter.stage(value, base))
        return view(base._replace(value=value))

    @property
    def _overwrites(self) -> bool:
        """Whether the op writes to an operand, which unlike a new result need not be dense."""
        return self._signature.func._schema.is_mutable

    def materialized(self, x: Array) -> Array:
        """The array, computed once by a stage of its own."""
        return view(self.stored(x, dense_strides(x.shape)))

    def stored(self, x: Array, strides: Shape) -> View:
        """Write an array to a new value, in a stage of its own. The strides must be dense."""
        value = Value(f"{self._name}.{len(self.stages)}", x.numel * x.dtype.itemsize)
        at = address(every_index(x.shape), strides)
        self.stages.append(Stage(value, loops_over(x.shape), at, x.element))
        return View(value, x.shape, strides, 0, x.dtype)

    def library(
        self,
        func: Any,
        args: Sequence[Any],
        shape: Shape,
        strides: Shape | None = None,
        is_matmul: bool = False,
    ) -> Array:
        """Add a call of a PyTorch op on views and constants, and return its first result.

        That result is expected to have these dense `strides`, which are row-major by default.
        """
        positions = itertools.count()
        stand_ins = tuple(TensorArg(next(positions)) if isinstance(a, View) else a for a in args)
        named = list(zip(func._schema.arguments, stand_ins, strict=False))
        signature = replace(
            self._signature,
            func=func,
            args=tuple(arg for declared, arg in named if not declared.kwarg_only),
            kwargs=tuple((declared.name, arg) for declared, arg in named if declared.kwarg_only),
        )
        value = Value(f"{self._name}.result", product(shape) * self.dtype.itemsize)
        result = View(value, shape, strides or dense_strides(shape), 0, self.dtype)
        operands = tuple(arg for arg in args if isinstance(arg, View))
        self.calls.append(LibraryCall(signature, operands, (result,), is_matmul=is_matmul))
        return view(result)

    def is_private(self, operand: Operand | None = None) -> bool:
        """Whether only this trace sees the operand or, without an operand, the op's results.

        The passes are free to choose the layout of such a tensor.
        """
        return self._private.issuperset([operand.position] if operand else self._returned)

    def only_if_unpacked(self, operand: Operand) -> None:
        """Defer the op only if the operand is pending, and computed from far fewer bytes.

        A dequantized weight is such an operand. The engine makes the test at each call.
        """
        self.unpacked = operand.position

    def expect(
        self, operand: Operand, valid: Callable[[torch.Tensor], object], safe: range = range(0)
    ) -> None:
        """Have the engine test an operand's elements with `valid` before it defers the op.

        Only where eager raises at once for a bad element. An op that fails the test runs eagerly.
        The test must hold for any elements within `safe`, and may be skipped for those.
        """
        if self.features.checks_operands_at_once:
            self.checks.append(OperandCheck(operand.position, lambda t: bool(valid(t)), safe))

    def positions(self, indices: Operand, size: Int, negative: bool = False) -> Array:
        """Bounds-checked int64 indices into an axis of `size` elements.

        With `negative`, an index may count from the end.
        """
        require(indices.dtype.kind is Kind.INT and indices.dtype.itemsize >= 4, "mask index")
        require(size != 0, "an axis is empty")
        safe = range(-hint(size) if negative else 0, hint(size))
        self.expect(indices, lambda t: lie_in(t, safe.start, safe.stop), safe)
        position = indices.element.to(INT64)
        if negative:
            position = where(position < 0, position + index_node(size), position)
        return Array(indices.shape, check(position, size))


def lie_in(indices: torch.Tensor, start: int, stop: int) -> bool:
    """Whether every element of a real tensor is in `range(start, stop)`."""
    # An index that was expanded along its rows, as for `scatter_add`, is read only once.
    distinct = indices[tuple(slice(None if stride else 1) for stride in indices.stride())]
    ends = distinct.aminmax() if indices.numel() else ()
    return all(start <= end.item() < stop for end in ends)


def lookup(position: Node, size: Int) -> Int:
    """An index that is computed from data. The caller must keep it inside `range(size)`."""
    return position.detail if position.op == "const" else Lookup(position, size).expr


def count(x: Array, dims: Sequence[int], dtype: DType) -> Node:
    """The number of elements that a reduction over `dims` combines, as a node of `dtype`."""
    return index_node(product(x.shape[d] for d in dims if d < x.rank)).to(dtype)


def _kind(dtype: DType) -> Kind:
    return dtype.kind
