"""Turn recorded ops into traces for the compiler. An op that it cannot lower becomes opaque."""

import functools
import itertools
import re
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch

from ruda_fusion import compiler
from ruda_fusion.devices import device_for
from ruda_fusion.engine import dispatcher
from ruda_fusion.engine.calls import SplitCall, switches_for
from ruda_fusion.engine.kinds import OpKind, traits_of
from ruda_fusion.replay.recording.graph import EMPTY, HOST, RecordedGraph, RecordedOp, TensorRef
from ruda_fusion.replay.sizes.arguments import leaves
from ruda_fusion.replay.sizes.binding import Binding, Symbolic, hint_of, symbols_in
from ruda_fusion.trace.call import HostScalar, TensorKey, scalar_range
from ruda_fusion.trace.ops import Layout, Number, Op, OpSignature, ScalarArg, SizeArg, TensorArg
from ruda_fusion.trace.options import Options
from ruda_fusion.trace.overlap import Place, may_overlap
from ruda_fusion.trace.trace import Entry, SlotState, Trace


class InferredOp(NamedTuple):
    """A recorded op as the compiler takes it."""

    op: Op
    scalars: tuple[Number, ...] = ()
    # Why it is opaque, unless it is a library's or random.
    eager_reason: str | None = None
    # The op's sizes, and then its scalars, in terms of the graph's symbols.
    symbolic_sizes: tuple[Any, ...] = ()
    symbolic_scalars: tuple[Any, ...] = ()


class OpTable:
    """The inferred op for each recorded one. Layers repeat their ops, so each is inferred once.

    The ops have the sizes that the `binding` gives them.
    """

    def __init__(self, graph: RecordedGraph, options: Options, binding: Binding) -> None:
        self._graph, self._options = graph, options
        self.value_of = functools.cache(binding.value_of)
        self._known: dict[Any, InferredOp] = {}
        # By the id of each step that was asked about, which is held so that the id stays its own.
        self._of_step: dict[int, tuple[RecordedOp, InferredOp]] = {}

    def at(self, binding: Binding) -> "OpTable":
        return OpTable(self._graph, self._options, binding)

    def infer(self, step: RecordedOp) -> InferredOp:
        if (found := self._of_step.get(id(step))) is None:
            found = self._of_step[id(step)] = step, self._infer_with_overlaps(step)
        return found[1]

    def _infer_with_overlaps(self, step: RecordedOp) -> InferredOp:
        # The step's own key has no offsets.
        key = step.key, bool(step.symbolic), self._graph.device_of(step)
        if (inferred := self._known.get(key)) is None:
            inferred = self._known[key] = self._infer(step)
        shares_slots = len(step.reads) < len(step.operands)
        if (
            shares_slots
            and inferred.op.written
            and not inferred.op.opaque
            and may_overlap(inferred.op, list(map(_place, step.operands)))
        ):
            return self._opaque(step, "the result overlaps an operand")
        return inferred

    def may_refuse_a_scalar(self, step: RecordedOp) -> bool:
        """Whether PyTorch gets a scalar in another range than the recorded call gave it.

        That matters only in a graph that writes to older tensors, where an error must be undone.
        """
        inferred = self.infer(step)
        pairs = zip(inferred.scalars, map(hint_of, inferred.symbolic_scalars), strict=True)
        is_unchecked = inferred.op.opaque and bool(self._graph.updated)
        return is_unchecked and any(scalar_range(a) != scalar_range(b) for a, b in pairs)

    def at_hand(self, step: RecordedOp) -> RecordedOp:
        """The step with the binding's numbers."""
        return step.with_numbers(lambda n: self.value_of(n) if isinstance(n, Symbolic) else n)

    def _infer(self, step: RecordedOp) -> InferredOp:
        is_random_or_read = traits_of(step.func).kind is OpKind.UNCOUNTED
        if is_random_or_read or (roles := compiler.roles_of(step.func)) is None:
            return self._opaque(step, "no lowering")

        real, device = self.at_hand(step), self._graph.device_of(step)

        def key(arg: Any) -> Any:
            return TensorKey(*arg.layout, device) if type(arg) is TensorRef else arg

        call = SplitCall(step.func, *real.mapped(key), roles, self._options)
        op, eager_reason = call.infer(compiler.infer_op)
        if op is None:
            return self._opaque(step, eager_reason)
        # Later ops view the results as they came out, perhaps on another device.
        if list(map(_essence, op.results)) != [_essence(ref.layout) for ref in real.made]:
            return self._opaque(step, "an unexpected layout")
        sizes, scalars, constants = _numbers_by_role(op, step)
        # Checks have their sizes built in, and a range of floats is exact only up to some length.
        is_fixed = op.checks or (roles.shaped_by_scalars and op.results[0].dtype.is_floating_point)
        if step.symbolic and (is_fixed or not step.symbolic.isdisjoint(constants)):
            return self._opaque(step, "its kernel would serve only one size")
        return InferredOp(op, tuple(call.scalars), None, sizes, scalars)

    def _opaque(self, step: RecordedOp, reason: str | None) -> InferredOp:
        """An op that a plan calls as it is, with all but its tensors and symbols as constants."""
        graph, positions, real = self._graph, itertools.count(), self.at_hand(step)
        sizes, scalars = list[Any](), list[Any]()
        declared = {own.name: str(own.type) for own in dispatcher.schema_of(step.func).arguments}

        def stand_in(name: str, arg: Any) -> Any:
            if type(arg) is tuple:
                return tuple(stand_in(name, item) for item in arg)
            if type(arg) is HostScalar:
                return torch.tensor(arg.value, dtype=arg.dtype, device="cpu")
            if not isinstance(arg, Symbolic):
                return TensorArg(next(positions)) if type(arg) is TensorRef else arg
            if re.search("int", declared[name], re.IGNORECASE):
                sizes.append(arg)
                return SizeArg(len(sizes) - 1)
            scalars.append(arg)
            return ScalarArg(len(scalars) - 1, type(self.value_of(arg)))

        args = tuple(map(stand_in, declared, step.args))
        kwargs = {name: stand_in(name, arg) for name, arg in step.kwargs}
        # A lazy device has no features, and makes no plan of this op.
        features = device_for(device := graph.device_of(step)).features or device_for(HOST).features
        assert features is not None
        signature = OpSignature(
            step.func,
            args,
            tuple(kwargs.items()),
            device,
            features,
            graph.default_dtype,
            self._options,
            switches_for(device),
        )
        op = Op(
            signature,
            tuple(map(self.value_of, sizes)),
            tuple(ref.layout for ref in real.operands),
            tuple(ref.layout for ref in real.made),
            step.written,
            undefined=tuple(at for at, ref in enumerate(step.results) if ref is None),
            library=step.is_library,
            opaque=True,
        )
        is_expected_to_fuse = traits_of(step.func).kind is OpKind.COMPUTES
        reason, values = reason if is_expected_to_fuse else None, map(self.value_of, scalars)
        return InferredOp(op, tuple(values), reason, tuple(sizes), tuple(scalars))


def _numbers_by_role(op: Op, step: RecordedOp) -> tuple[tuple[Any, ...], ...]:
    """The step's arguments that the op takes as sizes, as scalars, and as constants."""
    roles: dict[Any, list[Any]] = {SizeArg: [], ScalarArg: [], None: []}
    own = leaves([op.signature.args, [arg for _, arg in op.signature.kwargs]])
    for stand_in, arg in zip(
        own, leaves([step.args, [arg for _, arg in step.kwargs]]), strict=True
    ):
        value = arg.value if type(arg) is HostScalar else arg
        roles.get(type(stand_in), roles[None]).append(value)
    return tuple(map(tuple, roles.values()))


def _essence(layout: Layout) -> Any:
    """What matters of a layout. An axis of one element may have any stride."""
    shape, strides, dtype = layout
    return dtype, shape, layout.span and [s for n, s in zip(shape, strides, strict=True) if n > 1]


def _place(ref: TensorRef) -> Place:
    return Place(ref.slot, ref.layout, ref.offset, is_known=not symbols_in(ref.numbers))


def symbolic_numbers(steps: Sequence[RecordedOp], ops: OpTable) -> tuple[list[Any], list[Any]]:
    """The numbers and the scalars of these steps' trace, in terms of the graph's symbols."""
    numbers, scalars = list[Any](), list[Any]()
    for step in steps:
        inferred = ops.infer(step)
        numbers += inferred.symbolic_sizes
        numbers += (n for ref in (*step.operands, *step.made) for n in ref.numbers[:-1])
        numbers += (ref.offset for ref in step.operands)
        scalars += inferred.symbolic_scalars
    return numbers, scalars


def make_trace(
    steps: Sequence[RecordedOp], ops: OpTable, wanted: Collection[int]
) -> tuple[Trace, list[int]]:
    """A trace of these ops, and the graph's slot for each of the trace's.

    The slots in `wanted` are read afterwards.
    """
    slots: list[int] = []
    states: list[int] = []
    numbers: dict[int, int] = {}

    def number(slot: int, is_new: bool) -> int:
        # Sharing one slot would make empty tensors depend on each other.
        if slot not in numbers or slot == EMPTY:
            numbers[slot] = len(slots)
            slots.append(slot)
            if is_new and slot != EMPTY:
                states.append(SlotState.DEMANDED | SlotState.ALIVE if slot in wanted else 0)
            else:
                states.append(SlotState.REAL | SlotState.ALIVE)
        return numbers[slot]

    entries = []
    for step in steps:
        op, scalars, *_ = ops.infer(step)
        used = [number(ref.slot, is_new=False) for ref in step.operands]
        used += [number(ref.slot, is_new=True) for ref in step.made]
        entries.append(
            Entry(
                op, tuple(used), tuple(ops.value_of(ref.offset) for ref in step.operands), scalars
            )
        )
    lines = tuple(step.line for step in steps)
    return Trace(tuple(entries), tuple(map(int, states)), lines), slots
