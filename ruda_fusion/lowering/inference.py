"""The inference run: decide whether an op call can be deferred, and find its results' layouts.

The engine traces this code into a program that serves other sizes. So the code may compare and
multiply sizes, but hashing a size pins that program to it.
"""

import itertools
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple

from ruda_fusion.caching.lru import Lru
from ruda_fusion.caching.shapes import ShapeCache
from ruda_fusion.ir.library import View
from ruda_fusion.ir.node import Value
from ruda_fusion.ir.target import Target
from ruda_fusion.lowering.array import Array, Scatter, Shape, from_torch, require
from ruda_fusion.lowering.build import bind, lower
from ruda_fusion.lowering.call import LoweringCall
from ruda_fusion.lowering.lists import infer_items
from ruda_fusion.lowering.probe import Probe, probe_layouts
from ruda_fusion.lowering.table import Overload, overload_of
from ruda_fusion.symbolic import Guards, hint
from ruda_fusion.symbolic.fitting import fit
from ruda_fusion.trace.call import (
    SPECIAL_SCALARS,
    ArgumentRoles,
    OpCall,
    ScalarKey,
    TensorKey,
    scalar_range,
)
from ruda_fusion.trace.ops import (
    Layout,
    Number,
    Op,
    OperandCheck,
    OpSignature,
    ScalarArg,
    SizeArg,
    TensorArg,
)
from ruda_fusion.trace.options import EAGER
from ruda_fusion.trace.trace import Entry, SlotState, Trace

# How many probes an inferrer caches.
MAX_PROBES = 8192


def roles_of(func: Any) -> ArgumentRoles | None:
    """Which of an op's arguments are scalars and which are sizes, or None if it has no rule."""
    overload = overload_of(func)
    return overload.roles if overload else None


class _Outline(NamedTuple):
    """What a rule's inference run says of a call, besides the sizes of its results."""

    ranks: tuple[int, ...]
    # The positions of the operands that the op writes and returns, and of those it only writes.
    destinations: tuple[int, ...]
    updated: tuple[int, ...]
    # As in `LoweringCall`.
    checks: tuple[OperandCheck, ...]
    unpacked: int | None


class OpInferrer:
    """Turns an `OpCall` into an `Op`.

    Calls with the same probe tensors share a probe, and a run of the rule on symbolic sizes. So a
    decoding loop pays for neither at each new length.
    """

    def __init__(
        self, target_of: Callable[[OpSignature], Target | None] = lambda signature: None
    ) -> None:
        self._target_of = target_of
        self._known: Lru[Hashable, tuple[OpSignature, Probe, ShapeCache[_Outline]]] = Lru(
            MAX_PROBES
        )

    def __call__(self, op_call: OpCall, scalars: Sequence[Number]) -> Op:
        """The op that a call is recorded as. Raises `Unfusible` if the call must run eagerly.

        That includes an invalid call, so that PyTorch gets to raise its own error.
        """
        overload = overload_of(op_call.func)
        assert overload is not None
        require(not op_call.switches.flushes_denormals, "denormals are flushed")
        if not overload.lists:
            return self._single(overload, op_call, scalars)
        reader = _OpCallReader(overload, scalars)
        signature = reader.signature(op_call)
        items = infer_items(partial(self._single, overload), overload, op_call, signature, scalars)
        results = tuple(result for item in items for result in item.results)
        # The list that an in-place op writes is its first argument.
        written = tuple(range(len(items) if overload.destinations else 0))
        operands, elementwise = tuple(reader.operands), overload.rule.elementwise
        counts = items[0].counts_writes
        return Op(signature, (), operands, results, written, elementwise, counts_writes=counts)

    def _single(self, overload: Overload, op_call: OpCall, scalars: Sequence[Number]) -> Op:
        """Infer an ordinary call, or one item of a `_foreach_` call."""
        rule = overload.rule
        require(not dict(op_call.kwargs).get("pin_memory"), "pinned memory")
        if rule.admits:
            named = overload.named(list(op_call.args), dict(op_call.kwargs))
            require(rule.admits(named, op_call.features), "nothing to gain")
        if rule.library:
            require(
                op_call.switches.libraries_enabled and op_call.options.backend != EAGER,
                "nothing to gain",
            )
        require(all(abs(s) < 2**63 for s in scalars if isinstance(s, int)), "scalar out of range")
        reader = _OpCallReader(overload, scalars)
        signature = reader.signature(op_call)
        operands, sizes = tuple(reader.operands), tuple(reader.sizes)

        # Such a call is refused later in any case, but its probe could repeat eager's warning.
        is_inexact = not rule.exact and any(own.dtype.is_floating_point for own in operands)
        require(not (is_inexact and op_call.switches.deterministic), "deterministic mode")

        layouts = probe_layouts(operands, rule.size_multiple, rule.checks_sizes)
        # A shrinker treats all larger size arguments alike, so they can share a probe.
        probed = tuple([max(-3, min(size, 3)) for size in sizes]) if rule.shrink else sizes
        key = (
            signature,
            layouts,
            probed,
            *(() if rule.shaped_by_scalars else map(scalar_range, scalars)),
        )
        if (known := self._known.get(key)) is None:
            known = self._known[key] = (
                signature,
                Probe(overload, signature, sizes, layouts, scalars),
                ShapeCache(),
            )
        signature, probe, outlines = known
        numbers = [*sizes, *(size for layout in operands for size in layout.shape)]
        outline, filled = outlines.find(numbers) or _run_rule(
            overload, signature, probe, outlines, numbers, scalars, self._target_of(signature)
        )

        source = iter(filled)
        shapes = [tuple(itertools.islice(source, rank)) for rank in outline.ranks]
        require(min(shapes[0], default=1) > 0, "the result is empty")
        for position, shape in zip(outline.destinations, shapes, strict=False):
            require(operands[position].shape == shape, "the destination has another shape")
        made = [] if outline.destinations else shapes
        results = tuple([probe.layout(at, shape, operands) for at, shape in enumerate(made)])
        require(not results or 0 not in results[0].shape, "the result is empty")
        require(all(result.span < 2**62 for result in results), "the result is too large")
        written = outline.destinations + outline.updated
        require(
            not any(operands[at].may_overlap_itself for at in written),
            "the destination overlaps itself",
        )
        return Op(
            signature,
            sizes,
            operands,
            results,
            written,
            rule.elementwise,
            outline.checks,
            probe.undefined,
            probe.counts_writes,
            rule.library,
            outline.unpacked,
            integers=rule.integers,
        )


def _run_rule(
    overload: Overload,
    signature: OpSignature,
    probe: Probe,
    outlines: ShapeCache[_Outline],
    numbers: list[int],
    scalars: Sequence[Number],
    target: Target | None,
) -> tuple[_Outline, tuple[int, ...]]:
    """Run the rule, and return its outline and a flat tuple of its results' sizes.

    `numbers` are the size arguments, and then the operands' shapes. Those that have changed between
    calls become symbols, so that the answer added to `outlines` serves other sizes too.
    """
    guards = Guards()
    pattern = fit(outlines.samples(numbers), guards)
    source = iter(pattern)
    sizes = list(itertools.islice(source, len(numbers) - sum(len(x.shape) for x in probe.operands)))
    # A rule may ask only which strides are zero, and for their order. So the probe's strides do.
    views = [
        View(
            Value("x", 0),
            tuple(itertools.islice(source, len(shape))),
            strides,
            0,
            from_torch(dtype),
        )
        for shape, strides, dtype in probe.operands
    ]
    named = bind(overload, signature, views.__getitem__, sizes, scalars)
    call = LoweringCall(
        signature, "probe", [from_torch(x.dtype) for x in probe.results], target=target
    )
    arrays = _arrays(overload.build(call, named, probe.undefined))
    destinations = tuple(named[name].position for name in overload.destinations)
    if overload.rule.elementwise:
        # The probe has the last word on promotion.
        got, wanted = arrays[0].dtype, call.dtype
        require(got.kind <= wanted.kind if destinations else got is wanted, "unusual promotion")

    updated = tuple(operand.position for operand, _ in call.updates)
    ranks = tuple(array.rank for array in arrays)
    outline = _Outline(ranks, destinations, updated, tuple(call.checks), call.unpacked)
    flat = [size for array in arrays for size in array.shape]
    # Such an answer has this call's numbers built in, so it is not cached.
    if call.checks or overload.rule.shaped_by_scalars:
        return outline, tuple(map(hint, flat))
    return outlines.add(guards.evaluator(pattern, flat), outline, numbers)


def infer_generated(
    op_call: OpCall,
    scalars: Sequence[Number],
    results: tuple[Layout, ...],
    written: tuple[int, ...],
    undefined: tuple[int, ...],
    target: Target,
) -> Op:
    """The op for a valid call with a rule in `GENERATED`, whose results the device has laid out.

    It lowers the op alone, and so raises `Unfusible` if the rule refuses.
    """
    overload = overload_of(op_call.func, has_libraries=False)
    assert overload is not None
    reader = _OpCallReader(overload, scalars)
    signature = reader.signature(op_call)
    op = Op(
        signature,
        tuple(reader.sizes),
        tuple(reader.operands),
        results,
        written,
        undefined=undefined,
    )
    require(not any(op.operands[at].may_overlap_itself for at in written))
    entry = Entry(op, tuple(range(len(op.layouts))), (0,) * len(op.operands), tuple(scalars))
    trace = Trace((entry,), (SlotState.REAL,) * len(op.operands) + (0,) * len(results))
    lower(trace, trace.numbers(), frozenset(), target)
    return op


def run_rule_alone(
    op_call: OpCall, scalars: Sequence[Number], dtypes: Sequence[Any]
) -> list[Shape | None]:
    """The shape of each result, without a probe. `dtypes` has None for one that is undefined."""
    overload = overload_of(op_call.func)
    require(overload and not overload.lists)
    assert overload is not None
    reader = _OpCallReader(overload, scalars)
    signature = reader.signature(op_call)
    views = [View(Value("x", 0), *own[:2], 0, from_torch(own.dtype)) for own in reader.operands]
    named = bind(overload, signature, views.__getitem__, reader.sizes, scalars)
    call = LoweringCall(signature, "shapes", [from_torch(own) for own in dtypes if own])
    undefined = tuple(at for at, own in enumerate(dtypes) if own is None)
    built = iter(_arrays(overload.build(call, named, undefined)))
    return [own and next(built).shape for own in dtypes]


def _arrays(built: Sequence[Array | Scatter]) -> list[Array]:
    return [result.base if isinstance(result, Scatter) else result for result in built]


class _OpCallReader:
    """Splits an op call into its signature, its operands' layouts and its size arguments."""

    def __init__(self, overload: Overload, scalars: Sequence[Number]) -> None:
        self._overload = overload
        self._scalars = enumerate(scalars)
        self.operands: list[Layout] = []
        self.sizes: list[int] = []

    def signature(self, op_call: OpCall) -> OpSignature:
        args = tuple(map(self._read, self._overload.defaults, op_call.args))
        kwargs = tuple([(name, self._read(name, arg)) for name, arg in op_call.kwargs])
        # The two have the same fields.
        return OpSignature(op_call.func, args, kwargs, *op_call[3:])

    def _read(self, name: str, arg: Any) -> Any:
        if isinstance(arg, TensorKey):
            self.operands.append(Layout(tuple(arg.shape), arg.strides, arg.dtype))
            return TensorArg(len(self.operands) - 1)
        if isinstance(arg, ScalarKey):
            position, value = next(self._scalars)
            special = name in self._overload.rule.literal and value in SPECIAL_SCALARS
            return ScalarArg(position, arg.kind, arg.dtype, value if special else None)
        if isinstance(arg, tuple):
            return tuple(self._read(name, item) for item in arg)
        if name in self._overload.sizes and arg is not None:
            self.sizes.append(arg)
            return SizeArg(len(self.sizes) - 1)
        return arg
