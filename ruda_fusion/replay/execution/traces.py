"""Turn steps into traces for the compiler. An op that it cannot lower is opaque."""

import itertools
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch

from ruda_fusion import compiler
from ruda_fusion.devices.features import features_of
from ruda_fusion.devices.memory import pending_tensor
from ruda_fusion.engine.calls import Call, overlaps, tensors_in
from ruda_fusion.engine.kinds import Kind
from ruda_fusion.replay.recording.graph import EMPTY, Graph, HostScalar, Ref, Step, traits_of
from ruda_fusion.trace.trace import (
    Entry,
    Number,
    Op,
    OpSignature,
    Options,
    SlotState,
    TensorArg,
    Trace,
)


class Judged(NamedTuple):
    op: Op
    scalars: tuple[Number, ...] = ()
    # Why it is opaque, unless it is a library's or random.
    reason: str | None = None


class Judge:
    """Layers repeat their steps, so each is judged once."""

    def __init__(self, graph: Graph, options: Options) -> None:
        self._graph, self._options = graph, options
        self._known: dict[Any, Judged] = {}

    def __call__(self, step: Step) -> Judged:
        if (judged := self._known.get(step.key)) is None:
            judged = self._known[step.key] = self._judge(step)
        slots, offsets = ([getattr(r, name) for r in step.operands] for name in ("slot", "offset"))
        if judged.op.written and not judged.op.opaque and overlaps(judged.op, slots, offsets):
            return self._opaque(step, "the result overlaps an operand")
        return judged

    def _judge(self, step: Step) -> Judged:
        kind, device = traits_of(step.func).kind, self._graph.device
        roles = None if kind is Kind.UNCOUNTED else compiler.roles_of(step.func)
        if roles is None:
            return self._opaque(step, "no lowering")

        def stand_in(arg: Any) -> Any:
            return pending_tensor(arg.layout, device) if type(arg) is Ref else _real(arg)

        args, kwargs = step.mapped(stand_in)
        numbers = [t for t in tensors_in([*args, *kwargs.values()]) if t.device != device]
        call = Call(step.func, args, kwargs, roles, self._options, numbers)
        op = compiler.infer_op(call.request, call.scalars)
        if isinstance(op, str):
            return self._opaque(step, op)
        if op.operands != tuple(ref.layout for ref in step.operands):
            return self._opaque(step, "a scalar tensor from another device")
        # Later steps view the results as they came out, perhaps on another device.
        if list(map(_essence, op.results)) != [_essence(ref.layout) for ref in step.made]:
            return self._opaque(step, "an unexpected layout")
        return Judged(op, tuple(call.scalars))

    def _opaque(self, step: Step, reason: str) -> Judged:
        graph, positions = self._graph, itertools.count()

        def stand_in(arg: Any) -> Any:
            return TensorArg(next(positions)) if type(arg) is Ref else _real(arg)

        args, kwargs = step.mapped(stand_in, tuple)
        named = tuple(kwargs.items())
        signature = OpSignature(
            step.func,
            args,
            named,
            graph.device,
            features_of(graph.device),
            graph.default_dtype,
            self._options,
        )
        kind = traits_of(step.func).kind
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
        return Judged(op, reason=reason if kind is Kind.COMPUTES else None)


def _real(arg: Any) -> Any:
    if type(arg) is HostScalar:
        return torch.tensor(arg.value, dtype=arg.dtype, device="cpu")
    return arg


def _essence(layout: Any) -> Any:
    """An axis of one element may have any stride."""
    shape, strides, dtype = layout
    return dtype, shape, layout.span and [s for n, s in zip(shape, strides, strict=True) if n > 1]


def make_trace(
    steps: Sequence[Step], judge: Judge, wanted: Collection[int]
) -> tuple[Trace, list[int]]:
    """Also the graph's slot for each of the trace's. Those in `wanted` are read afterwards."""
    slots: list[int] = []
    states: list[int] = []
    numbers: dict[int, int] = {}

    def number(slot: int, is_new: bool) -> int:
        # Sharing one slot would make empty tensors depend on each other.
        if slot not in numbers or slot == EMPTY:
            numbers[slot] = len(slots)
            slots.append(slot)
            pending = (SlotState.DEMANDED | SlotState.ALIVE) * (slot in wanted)
            states.append(
                int(pending if is_new and slot != EMPTY else SlotState.REAL | SlotState.ALIVE)
            )
        return numbers[slot]

    entries = []
    for step in steps:
        op, scalars, _ = judge(step)
        used = [number(ref.slot, is_new=False) for ref in step.operands]
        used += [number(ref.slot, is_new=True) for ref in step.made]
        entries.append(Entry(op, tuple(used), tuple(ref.offset for ref in step.operands), scalars))
    return Trace(tuple(entries), tuple(states)), slots
