"""Answers the native recorder's questions, from the same code that the portable one asks.

host.h reads the fields of each answer in order.
"""

import functools
import sys
import threading
import traceback
from collections.abc import Hashable
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ruda_fusion.caching.lru import Lru
from ruda_fusion.devices import cpu, cuda
from ruda_fusion.engine import dispatcher, execute, failures, limits
from ruda_fusion.engine.calls import Call, host_scalars, tensors_in
from ruda_fusion.engine.engine import Oracle
from ruda_fusion.engine.interrupts import uninterrupted
from ruda_fusion.engine.kinds import Kind, traits_of
from ruda_fusion.engine.native.resizing import figures, resizer
from ruda_fusion.symbolic.postfix import Program
from ruda_fusion.trace.lines import current_line
from ruda_fusion.trace.plan import BufferView, CpuEntry, CudaEntry, LibraryStep, Plan, Template
from ruda_fusion.trace.trace import OVERWRITING, Entry, Op, Options, TensorArg, Trace


class OpAnswer(NamedTuple):
    func: Any
    kind: int
    name: str
    written: list[bool]
    scalar: list[bool]
    size: list[bool]
    fusible: bool
    shaped_by_scalars: bool
    overwrites: bool


class CallAnswer(NamedTuple):
    op: Op
    figures: list[int]
    resizer: Program
    family: int
    device: torch.device
    # The rank and type of each layout, and how many numbers come before the first.
    kinds: list[tuple[int, torch.dtype]]
    sizes: int
    operands: int
    scalars: int
    written: tuple[int, ...]
    outputs: tuple[int, ...]
    undefined: tuple[int, ...]
    checked: list[int]
    elementwise: bool
    counts_writes: bool
    library: bool
    unpacked: int | None
    integers: tuple[tuple[int, int, int], ...]


class BoundCall(NamedTuple):
    """An `LibraryStep`. Constants and operands come with their positions among the arguments."""

    name: str
    overload: str
    constants: dict[int, Any]
    operands: list[tuple[int, BufferView]]
    result: BufferView
    after: int
    frees: tuple[int, ...]


class PlanAnswer(NamedTuple):
    template: Template
    numbers: tuple[int, ...]
    new_kernels: int
    program: Program
    provisional: bool
    # Whether C++ can run it, and if so how.
    direct: bool
    driver: list[int]
    launches: list[cuda.Bound]
    kernels: int
    allocations: tuple[tuple[int, int], ...]
    moves: tuple[tuple[int, int], ...]
    carried: list[bool]
    unused: list[bool]
    called: list[bool]
    calls: list[BoundCall]


class Host:
    line = staticmethod(current_line)

    def __init__(self, oracle: Oracle) -> None:
        self._oracle = oracle
        self.option_numbers: dict[Options | None, int] = {None: -1}
        self._options: list[Options] = []
        self._calls: set[tuple[int, int]] = set()
        self.forget()

    def number_options(self, options: Any) -> int:
        self._options.append(options)
        return self.option_numbers.setdefault(options, self._options.index(options))

    def least_bytes(self, options: int) -> int:
        return self._oracle.least_bytes(self._options[options])

    def forget(self) -> None:
        """Templates are found by the families of their ops, so they go out of use."""
        self._families: Lru[Hashable, int] = Lru(limits.MAX_ANSWERS)

    def uninterrupted(self, work: Any) -> None:
        def bare() -> None:
            with dispatcher.without_torch_function(), dispatcher.bare():
                work()

        uninterrupted(bare)

    def note_calls(self) -> None:
        """Where the other threads are. Each may be inside a kernel that no hook saw begin."""
        frames = sys._current_frames()
        del frames[threading.get_ident()]
        self._calls = {(id(frame), frame.f_lasti) for frame in frames.values()}

    def is_in_older_call(self) -> bool:
        stack = traceback.walk_stack(sys._getframe())
        return any((id(frame), frame.f_lasti) in self._calls for frame, _ in stack)

    def traits(self, name: str, overload: str) -> OpAnswer:
        namespace, _, packet = name.partition("::")
        func = getattr(getattr(getattr(torch.ops, namespace), packet), overload or "default")
        traits, places = traits_of(func), range(len(func._schema.arguments))
        # Another library's composite op may be C++ that reads memory itself.
        foreign = traits.kind is Kind.COMPOSITE and namespace != "aten"
        roles = self._oracle.roles_of(func) if traits.may_wait else None
        return OpAnswer(
            func,
            (Kind.OPAQUE if foreign else traits.kind).value,
            traits.name,
            [at in traits.written for at in places],
            [roles is not None and at in roles.scalars for at in places],
            [roles is not None and a.name in roles.sizes for a in func._schema.arguments],
            roles is not None,
            roles is not None and roles.shaped_by_scalars,
            namespace == "aten" and traits.name in OVERWRITING,
        )

    def judge(
        self, func: Any, given: dict[int, Any], options: int, sizes: list[int]
    ) -> CallAnswer | str:
        """With the call's `sizes`, the answer may serve others."""
        declared, roles = func._schema.arguments, self._oracle.roles_of(func)
        assert roles is not None
        args = tuple(value for at, value in given.items() if not declared[at].kwarg_only)
        kwargs = {declared[at].name: given[at] for at in given if declared[at].kwarg_only}
        numbers = host_scalars(tensors_in(list(given.values())))
        call = Call(func, args, kwargs, roles, self._options[options], numbers)
        op = self._oracle.judge(call.request, call.scalars)
        if isinstance(op, str):
            return op
        return CallAnswer(
            op,
            figures(op),
            resizer(self._oracle, call.request, call.scalars, op, sizes) if sizes else [],
            self._family(op),
            op.signature.device,
            [(len(shape), dtype) for shape, _, dtype in op.layouts],
            len(op.sizes),
            len(op.operands),
            len(call.scalars),
            op.written,
            op.outputs,
            op.undefined,
            [position for position, _ in op.checks],
            op.elementwise,
            op.counts_writes,
            op.library,
            op.unpacked,
            op.integers,
        )

    def resize(self, op: Op, numbers: list[int]) -> Op:
        return op.with_numbers(numbers)

    def _family(self, op: Op) -> int:
        """The id of its first op."""
        if (number := self._families.get(op.shape_free_key)) is None:
            number = self._families[op.shape_free_key] = op.id
        return number

    def is_valid(self, op: Op, check: int, operand: Tensor) -> bool:
        return op.checks[check][1](operand)

    def trace(self, ops: list[tuple[Op, int]], *parts: list[Any]) -> Trace:
        """Each op comes with the count of its scalars, and the entries' other parts end to end."""
        slots, offsets, scalars, states, lines = map(iter, parts)
        entries = [
            Entry(
                op,
                tuple(islice(slots, len(op.layouts))),
                tuple(islice(offsets, len(op.operands))),
                tuple(islice(scalars, count)),
            )
            for op, count in ops
        ]
        return Trace(tuple(entries), tuple(states), tuple(lines))

    def plan(self, trace: Trace) -> PlanAnswer:
        (template, numbers), new_kernels = self._oracle.plans.plan(trace)
        launches, device = template.launches, trace.signature.device
        direct = template.eager_reason is None and template.before_run is None
        kinds = {type(step.code.entry) for step in launches}
        on_cpu = kinds == {CpuEntry} and cpu.openmp() is not None
        direct &= on_cpu or kinds <= {CudaEntry}
        bind = cpu.bind if on_cpu else functools.partial(cuda.bind, device=device.index)
        bound = [bind(step) for step in launches] if direct else []
        return PlanAnswer(
            template,
            numbers,
            new_kernels,
            [] if template.before_run else template.evaluate.postfix,
            template.before_run is not None,
            direct,
            cuda.entry_points() if bound and not on_cpu else [0] * len(cuda.ENTRY_POINTS),
            bound,
            len(launches),
            template.allocations,
            template.donations,
            [at in template.rematerialized for at in range(len(trace.entries))],
            [at in template.unused for at in range(len(trace.entries))],
            [at in template.called for at in range(len(trace.entries))],
            list(map(_bind_call, template.calls)) if direct else [],
        )

    def run(
        self,
        template: Template | None,
        numbers: Any,
        trace: Trace,
        storages: Any,
        errors: Any,
        failed: tuple[int, str, bool] | None,
    ) -> str | None:
        """If a step `failed` in C++: its position, why, and whether for want of memory."""
        plan = Plan(template, tuple(numbers)) if template else None
        if failed is None:
            return self._oracle.plans.run(plan, trace, storages, errors)
        at, why, out_of_memory = failed
        error = (torch.OutOfMemoryError if out_of_memory else RuntimeError)(why)
        return execute.run(plan, trace, storages, errors, (at, error))

    def stream(self, device: int) -> tuple[int, list[int]]:
        return cuda.current_stream(device), cuda.entry_points()

    def raise_again(self, error: BaseException) -> None:
        raise failures.raised_again(error)


def _bind_call(step: LibraryStep) -> BoundCall:
    schema = step.signature.func._schema
    given = dict(enumerate(step.signature.args))
    operands = [(at, step.operands[a.position]) for at, a in given.items() if type(a) is TensorArg]
    named = dict(step.signature.kwargs)
    constants = {
        at: given.get(at, named.get(own.name, own.default_value))
        for at, own in enumerate(schema.arguments)
    }
    for at, _ in operands:
        del constants[at]
    rest = step.results[0], step.after, step.frees
    return BoundCall(schema.name, schema.overload_name, constants, operands, *rest)


dispatcher.hide_from_torch_compile(Host.uninterrupted)
