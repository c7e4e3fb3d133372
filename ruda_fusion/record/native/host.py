"""Answers the native recorder's questions, from the same code that the portable one asks.

host.h reads the fields of each answer in order.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ruda_fusion.program.plan import CudaEntry, Plan, Template
from ruda_fusion.program.trace import Entry, Op, Options, Trace
from ruda_fusion.record import dispatcher, limits
from ruda_fusion.record.calls import Call, host_scalars, tensors_in
from ruda_fusion.record.engine import Oracle
from ruda_fusion.record.interrupts import uninterrupted
from ruda_fusion.record.kinds import Kind, traits_of
from ruda_fusion.runtime import cuda, execute


class OpAnswer(NamedTuple):
    func: Any
    kind: int
    name: str
    written: list[bool]
    scalar: list[bool]
    fusible: bool
    shaped_by_scalars: bool


class CallAnswer(NamedTuple):
    op: Op
    id: int
    device: torch.device
    # Each with its span.
    layouts: list[tuple[Any, ...]]
    operands: int
    scalars: int
    written: tuple[int, ...]
    outputs: tuple[int, ...]
    undefined: tuple[int, ...]
    checked: list[int]
    elementwise: bool
    urgent: bool
    snapshot_bytes: int


class PlanAnswer(NamedTuple):
    plan: Plan
    new_kernels: int
    provisional: bool
    # Whether C++ can run it, and if so how.
    direct: bool
    launches: list[cuda.Bound]
    kernels: int
    allocations: tuple[tuple[int, int], ...]
    moves: tuple[tuple[int, int], ...]
    carried: list[bool]
    unused: list[bool]
    numbers: tuple[int, ...]
    # If other offsets can fill it in: how, the numbers of the trace, and the offsets among them.
    program: list[tuple[int, int]]
    inputs: list[int]
    places: list[int]


class Host:
    def __init__(self, oracle: Oracle) -> None:
        self._oracle = oracle
        self.options: list[Options] = []

    def uninterrupted(self, work: Any) -> None:
        def bare() -> None:
            with dispatcher.without_torch_function(), dispatcher.bare():
                work()

        uninterrupted(bare)

    def traits(self, name: str, overload: str) -> OpAnswer:
        namespace, _, packet = name.partition("::")
        func = getattr(getattr(getattr(torch.ops, namespace), packet), overload or "default")
        traits, places = traits_of(func), range(len(func._schema.arguments))
        # Another library's composite op may be C++ that reads memory itself.
        foreign = traits.kind is Kind.COMPOSITE and namespace != "aten"
        signature = self._oracle.signature_of(func) if traits.kind is Kind.COMPUTES else None
        return OpAnswer(
            func,
            (Kind.OPAQUE if foreign else traits.kind).value,
            traits.name,
            [at in traits.written for at in places],
            [signature is not None and at in signature.scalars for at in places],
            signature is not None,
            signature is not None and signature.shaped_by_scalars,
        )

    def judge(self, func: Any, given: dict[int, Any], options: int) -> CallAnswer | str:
        declared, signature = func._schema.arguments, self._oracle.signature_of(func)
        assert signature is not None
        args = tuple(value for at, value in given.items() if not declared[at].kwarg_only)
        kwargs = {declared[at].name: given[at] for at in given if declared[at].kwarg_only}
        numbers = host_scalars(tensors_in(list(given.values())))
        call = Call(func, args, kwargs, signature, self.options[options], numbers)
        op = self._oracle.judge(call.request, call.scalars)
        if isinstance(op, str):
            return op
        return CallAnswer(
            op,
            op.id,
            op.form.device,
            [(*layout, layout.span) for layout in op.layouts],
            len(op.operands),
            len(call.scalars),
            op.written,
            op.outputs,
            op.undefined,
            [position for position, _ in op.checks],
            op.elementwise,
            limits.is_urgent(op),
            limits.snapshot_bytes(op),
        )

    def is_valid(self, op: Op, check: int, operand: Tensor) -> bool:
        return op.checks[check][1](operand)

    def trace(self, entries: list[Any], states: list[int]) -> Trace:
        return Trace(tuple(Entry(op, *map(tuple, rest)) for op, *rest in entries), tuple(states))

    def plan(self, trace: Trace) -> PlanAnswer:
        plan, new_kernels = self._oracle.plans.plan(trace)
        template, device = plan.template, trace.form.device
        direct = device.type == "cuda" and template.replay is None and template.tune is None
        direct &= all(
            isinstance(step.code.entry, CudaEntry) and plan.numbers[step.grid] <= cuda.LONGEST_GRID
            for step in template.launches
        )
        return PlanAnswer(
            plan,
            new_kernels,
            template.tune is not None,
            direct,
            [cuda.bind(step, device.index) for step in template.launches] if direct else [],
            len(template.launches),
            template.allocations,
            template.moves,
            [at in template.carried for at in range(len(trace.entries))],
            [at in template.unused for at in range(len(trace.entries))],
            plan.numbers,
            *(_refill(trace, template) if direct else ([], [], [])),
        )

    def run(self, plan: Plan | None, trace: Trace, storages: Any, errors: Any) -> str | None:
        return self._oracle.plans.run(plan, trace, storages, errors)

    def stream(self, device: int) -> tuple[int, list[int]]:
        return cuda.current_stream(device), cuda.entry_points()

    def raise_again(self, error: BaseException) -> None:
        raise execute.raised_again(error)


def _refill(trace: Trace, template: Template) -> tuple[list[tuple[int, int]], list[int], list[int]]:
    """A loop that writes a new row at each step would otherwise ask for a plan at each."""
    places: list[int] = []
    end = 0
    for op, _, offsets, _ in trace.entries:
        end += len(op.numbers) + len(offsets)
        places += range(end - len(offsets), end)
    if set(places).isdisjoint(template.evaluate.symbols.values()):
        return [], [], []
    return template.evaluate.postfix, trace.numbers(), places


dispatcher.hide_from_torch_compile(Host.uninterrupted)
