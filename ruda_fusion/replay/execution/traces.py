"""Turn recorded ops into traces for the compiler. An op that it cannot lower becomes opaque."""

import itertools
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch

from ruda_fusion import compiler
from ruda_fusion.devices import device_for
from ruda_fusion.engine.calls import SplitCall, switches_for
from ruda_fusion.engine.kinds import OpKind, traits_of
from ruda_fusion.replay.recording.graph import EMPTY, RecordedGraph, RecordedOp, TensorRef
from ruda_fusion.trace.call import HostScalar, TensorKey
from ruda_fusion.trace.ops import Layout, Number, Op, OpSignature, TensorArg
from ruda_fusion.trace.options import Options
from ruda_fusion.trace.trace import Entry, SlotState, Trace


class InferredOp(NamedTuple):
    """A recorded op as the compiler takes it."""

    op: Op
    scalars: tuple[Number, ...] = ()
    # Why it is opaque, unless it is a library's or random.
    eager_reason: str | None = None


class OpTable:
    """The inferred op for each recorded one. Layers repeat their ops, so each is inferred once."""

    def __init__(self, graph: RecordedGraph, options: Options) -> None:
        self._graph, self._options = graph, options
        self._known: dict[Any, InferredOp] = {}

    def infer(self, step: RecordedOp) -> InferredOp:
        if (inferred := self._known.get(step.key)) is None:
            inferred = self._known[step.key] = self._infer(step)
        if inferred.op.written and not inferred.op.opaque and _overlaps(inferred.op, step.operands):
            return self._opaque(step, "the result overlaps an operand")
        return inferred

    def _infer(self, step: RecordedOp) -> InferredOp:
        is_random_or_read = traits_of(step.func).kind is OpKind.UNCOUNTED
        if is_random_or_read or (roles := compiler.roles_of(step.func)) is None:
            return self._opaque(step, "no lowering")

        def key(arg: Any) -> Any:
            return TensorKey(*arg.layout, self._graph.device) if type(arg) is TensorRef else arg

        call = SplitCall(step.func, *step.mapped(key), roles, self._options)
        op, eager_reason = call.infer(compiler.infer_op)
        if op is None:
            return self._opaque(step, eager_reason)
        # Later ops view the results as they came out, perhaps on another device.
        if list(map(_essence, op.results)) != [_essence(ref.layout) for ref in step.made]:
            return self._opaque(step, "an unexpected layout")
        return InferredOp(op, tuple(call.scalars))

    def _opaque(self, step: RecordedOp, reason: str | None) -> InferredOp:
        """An op that a plan calls as it is, with all but its tensors as constants."""
        graph, positions = self._graph, itertools.count()

        def stand_in(arg: Any) -> Any:
            if type(arg) is HostScalar:
                return torch.tensor(arg.value, dtype=arg.dtype, device="cpu")
            return TensorArg(next(positions)) if type(arg) is TensorRef else arg

        args, kwargs = step.mapped(stand_in, tuple)
        features = device_for(graph.device).features
        assert features is not None
        signature = OpSignature(
            step.func,
            args,
            tuple(kwargs.items()),
            graph.device,
            features,
            graph.default_dtype,
            self._options,
            switches_for(graph.device),
        )
        op = Op(
            signature,
            (),
            tuple(ref.layout for ref in step.operands),
            tuple(ref.layout for ref in step.made),
            step.written,
            undefined=tuple(at for at, ref in enumerate(step.results) if ref is None),
            library=step.is_library,
            opaque=True,
        )
        is_expected_to_fuse = traits_of(step.func).kind is OpKind.COMPUTES
        return InferredOp(op, eager_reason=reason if is_expected_to_fuse else None)


def _essence(layout: Layout) -> Any:
    """What matters of a layout. An axis of one element may have any stride."""
    shape, strides, dtype = layout
    return dtype, shape, layout.span and [s for n, s in zip(shape, strides, strict=True) if n > 1]


def _overlaps(op: Op, operands: Sequence[TensorRef]) -> bool:
    """Whether the op writes bytes that another operand has, so that the order of writes matters."""
    # An elementwise op may read each element just where it writes it.
    is_in_step = op.elementwise and len(op.written) == 1
    twin = operands[op.written[0]] if is_in_step else None
    ranges = sorted(
        (ref.slot, ref.end - ref.layout.span, ref.end, at in op.written)
        for at, ref in enumerate(operands)
        if ref.layout.span and (at in op.written or ref != twin)
    )
    last = used_to = written_to = 0
    for slot, start, end, is_written in ranges:
        if slot != last:
            last, used_to, written_to = slot, 0, 0
        if start < (used_to if is_written else written_to):
            return True
        used_to, written_to = max(used_to, end), end if is_written else written_to
    return False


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
        op, scalars, _ = ops.infer(step)
        used = [number(ref.slot, is_new=False) for ref in step.operands]
        used += [number(ref.slot, is_new=True) for ref in step.made]
        entries.append(Entry(op, tuple(used), tuple(ref.offset for ref in step.operands), scalars))
    return Trace(tuple(entries), tuple(map(int, states))), slots
