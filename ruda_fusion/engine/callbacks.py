"""The answers to the engine's questions. `cpp/callbacks.h` lists the questions.

The engine reads each answer's fields by name, and remembers it. So a decoding loop comes here a few
dozen times for a new prompt length, and not for each token.
"""

import math
import sys
import threading
import traceback
from collections.abc import Callable, Hashable, Sequence
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ruda_fusion.caching.lru import Lru
from ruda_fusion.devices import device_for
from ruda_fusion.engine import binary, dispatcher, executor, limits
from ruda_fusion.engine.barriers import MemoryUse
from ruda_fusion.engine.calls import InferOp, SplitCall, forget_inferences
from ruda_fusion.engine.interrupts import uninterrupted
from ruda_fusion.engine.kinds import (
    DECOMPOSITIONS,
    Decomposition,
    OpKind,
    is_free_by_name,
    traits_of,
)
from ruda_fusion.engine.shape_programs import shape_data, shape_program
from ruda_fusion.engine.size_history import SizeHistory
from ruda_fusion.notices import warn_once
from ruda_fusion.symbolic.postfix import Opcode, SizeProgram
from ruda_fusion.trace.call import SCALAR_EDGES, ArgumentRoles, OpInference
from ruda_fusion.trace.lines import Line
from ruda_fusion.trace.ops import OVERWRITING, Number, Op
from ruda_fusion.trace.options import Options
from ruda_fusion.trace.origins import current_origin
from ruda_fusion.trace.overlap import Place, may_overlap
from ruda_fusion.trace.plan import Compiled, Plan, Template
from ruda_fusion.trace.trace import Entry, SlotState, Trace

# The number that stands for no options, in a scope that records nothing.
NOT_RECORDING = -1

# From a trace and the numbers of like traces, this one's last, to a template.
Compile = Callable[[Trace, Sequence[Sequence[int]]], Compiled]


class Compiler(NamedTuple):
    """The functions that make every decision. `compiler.py` explains each."""

    roles_of: Callable[[Any], ArgumentRoles | None]
    infer_op: InferOp
    min_op_bytes: Callable[[torch.device, Options], int]
    why_not_fused: Callable[[torch.device], str | None]
    compile: Compile
    eager_template: Callable[[Trace, str], Template]
    # `draws/lazy.py` explains this one.
    split_draw: Callable[[Any, dict[str, Any], Options], list[Tensor] | None] = lambda *_: None


class SharedConstants:
    """What the engine takes over from Python when it starts, or checks against its own."""

    float_edges = sorted(set(map(float, SCALAR_EDGES)))
    # An integer range ends at the last whole number within each edge.
    integer_edges = sorted({int(e) for e in SCALAR_EDGES if math.isfinite(e) and abs(e) < 2**63})
    opcodes, op_kinds, accesses, slot_states = Opcode, OpKind, MemoryUse, SlotState


class TraitsAnswer(NamedTuple):
    """`OpTraits` in ops.h."""

    func: Any
    kind: OpKind
    name: str
    is_written: list[bool]
    is_scalar: list[bool]
    is_size: list[bool]
    has_lowering: bool
    shaped_by_scalars: bool
    overwrites: bool
    decomposition: Decomposition


class OpAnswer(NamedTuple):
    """An op that can be deferred, with what `Op` in ops.h needs beside the op's own fields."""

    op: Op
    shape_free_id: int
    scalar_count: int
    shape_data: list[int]
    shape_program: SizeProgram
    eager_reason: None = None


class TemplateAnswer(NamedTuple):
    """A template, with what `Template` in plan.h needs beside the template's own fields."""

    template: Template
    executable: Any
    new_kernels: int
    # For each entry of the trace.
    is_rematerialized: list[bool]
    is_unused: list[bool]
    is_library_step: list[bool]


class CompilerCallbacks:
    """The object whose methods the engine calls. It does so with its lock held."""

    current_line = staticmethod(current_origin)

    def __init__(self, compiler: Compiler) -> None:
        self._compiler = compiler
        # The engine knows options by their position in this list.
        self._options: list[Options] = []
        self._numbers: dict[Options, int] = {}
        self._older_calls: set[tuple[int, int]] = set()
        self._considered: set[str] = set()
        self.forget()

    def forget(self) -> None:
        self._shape_free_ids: Lru[Hashable, int] = Lru(limits.MAX_CACHED_ANSWERS)
        self._history = SizeHistory()
        forget_inferences()

    def number_of(self, options: Options) -> int:
        if (number := self._numbers.get(options)) is None:
            self._options.append(options)
            number = self._numbers[options] = self._options.index(options)
        return number

    def options_of(self, number: int) -> Options | None:
        return None if number == NOT_RECORDING else self._options[number]

    def run_uninterrupted(self, work: Callable[[], None]) -> None:
        """The engine asks all of its other questions from inside `work`."""

        def unseen() -> None:
            with dispatcher.BelowDispatch():
                work()

        uninterrupted(unseen)

    # About operators and calls.

    def hook_new_ops(self) -> None:
        """Put a hook under each operator that touches elements and has none yet."""
        composite = dispatcher.composite_ops()
        if not self._considered:
            # These reach the dispatcher only as the ops that they are made of.
            self._considered = {op for op in composite if op.startswith("aten::")}
        for full_name in dispatcher.all_ops() - self._considered:
            name, _, overload = full_name.partition(".")
            is_composite = full_name in composite and dispatcher.is_from_an_extension(full_name)
            if is_free_by_name(name) or binary.module.install_hook(name, overload, is_composite):
                self._considered.add(full_name)

    def traits_of(self, name: str, overload: str) -> TraitsAnswer:
        namespace, _, packet = name.partition("::")
        func = getattr(getattr(getattr(torch.ops, namespace), packet), overload or "default")
        traits, declared = traits_of(func), dispatcher.schema_of(func).arguments
        # Another library's composite op may be C++ that reads memory itself.
        is_foreign = traits.kind is OpKind.COMPOSITE and namespace != "aten"
        roles = self._compiler.roles_of(func) if traits.may_be_deferred else None
        return TraitsAnswer(
            func,
            OpKind.OPAQUE if is_foreign else traits.kind,
            traits.name,
            is_written=[at in traits.written for at in range(len(declared))],
            is_scalar=[roles is not None and at in roles.scalars for at in range(len(declared))],
            is_size=[roles is not None and at in roles.sizes for at in range(len(declared))],
            has_lowering=roles is not None,
            shaped_by_scalars=roles is not None and roles.shaped_by_scalars,
            overwrites=namespace == "aten" and traits.name in OVERWRITING,
            decomposition=DECOMPOSITIONS.get(func, Decomposition.NONE),
        )

    def min_op_bytes(self, options: int) -> int:
        return self._compiler.min_op_bytes(torch.device("cpu"), self._options[options])

    def infer_op(
        self, func: Any, args: list[Any], kwargs: dict[str, Any], options: int, sizes: list[int]
    ) -> OpAnswer | OpInference:
        """If the call's `sizes` are given, the answer may have a program for other sizes."""
        roles, infer = self._compiler.roles_of(func), self._compiler.infer_op
        assert roles is not None
        call = SplitCall(func, args, kwargs, roles, self._options[options])
        inference = call.infer(infer)
        if (op := inference.op) is None:
            for device in call.devices:
                is_ours_to_fuse = device.type != "meta" and not device_for(device).is_lazy
                if is_ours_to_fuse and (why := self._compiler.why_not_fused(device)):
                    warn_once(f"ruda_fusion runs ops on {device} unfused, because {why}")
            return inference
        if (shape_free_id := self._shape_free_ids.get(op.shape_free_key)) is None:
            shape_free_id = self._shape_free_ids[op.shape_free_key] = op.id
        return OpAnswer(
            op,
            shape_free_id,
            len(call.scalars),
            shape_data(op),
            shape_program(infer, call, op, sizes) if sizes else [],
        )

    def split_draw(self, func: Any, named: dict[str, Any], options: int) -> list[Tensor]:
        """The engine asks this without its lock, since the answer calls ops."""
        return self._compiler.split_draw(func, named, self._options[options]) or []

    def passes_check(self, op: Op, check: int, operand: Tensor) -> bool:
        return op.checks[check].is_valid(operand)

    def may_overlap(self, op: Op, storages: list[int], offsets: list[int]) -> bool:
        return may_overlap(op, list(map(Place, storages, op.operands, offsets)))

    def note_calls_of_other_threads(self) -> None:
        """Remember where they are. Each may be inside a kernel that no hook saw begin."""
        frames = sys._current_frames()
        del frames[threading.get_ident()]
        self._older_calls = {(id(frame), frame.f_lasti) for frame in frames.values()}

    def is_in_older_call(self) -> bool:
        """Whether this thread may be. That cannot be known of one that runs only our Python."""
        stack = [frame for frame, _ in traceback.walk_stack(sys._getframe())]
        if all(frame.f_globals.get("__package__") == __package__ for frame in stack):
            return True
        return any((id(frame), frame.f_lasti) in self._older_calls for frame in stack)

    # About plans.

    def make_trace(
        self,
        *,
        ops: list[Op],
        scalar_counts: list[int],
        slots: list[int],
        offsets: list[int],
        scalars: list[Number],
        states: list[int],
        lines: list[Line | None],
    ) -> Trace:
        """The entries' slots, offsets and scalars each come end to end."""
        next_slots, next_offsets, next_scalars = iter(slots), iter(offsets), iter(scalars)
        entries = [
            Entry(
                op,
                tuple(islice(next_slots, len(op.layouts))),
                tuple(islice(next_offsets, len(op.operands))),
                tuple(islice(next_scalars, count)),
            )
            for op, count in zip(ops, scalar_counts, strict=True)
        ]
        return Trace(tuple(entries), tuple(states), tuple(lines))

    def compile(self, trace: Trace) -> TemplateAnswer:
        template, new_kernels = self._compiler.compile(trace, self._history.samples_for(trace))
        self._history.add(trace)
        return self._answer(template, trace, new_kernels)

    def eager_template(self, trace: Trace, reason: str) -> TemplateAnswer:
        return self._answer(self._compiler.eager_template(trace, reason), trace)

    def before_run(
        self, template: Template, numbers: list[int], trace: Trace, storages: Any, dry_run: Any
    ) -> TemplateAnswer | None:
        plan, hook = Plan(template, tuple(numbers)), template.before_run
        assert hook is not None
        final = (
            dry_run.before_run(plan, trace, storages) if dry_run else hook(plan, trace, storages)
        )
        return self._answer(final, trace) if final else None

    def capture_query(self, device: torch.device) -> int:
        return device_for(device).capture_query

    def error_for(self, cause: BaseException, op: str | None, line: Line | None) -> Exception:
        """The error for whoever reads a result that was never computed."""
        is_plain = type(cause) is RuntimeError or isinstance(cause, torch.OutOfMemoryError)
        text = str(cause) if is_plain else f"{type(cause).__name__}: {cause}"
        if op is not None:
            where = f"at {line}" if line else "on a line that fuse(lines=True) would name"
            text += f"\nThe op was {op}, recorded {where}."
        if isinstance(cause, torch.OutOfMemoryError):
            return torch.OutOfMemoryError(text)
        return RuntimeError(f"this tensor was never computed: {text}")

    def _answer(self, template: Template, trace: Trace, new_kernels: int = 0) -> TemplateAnswer:
        if not executor.can_load(template, trace.signature.device):
            template = self._compiler.eager_template(trace, executor.REFUSED)
        positions = range(len(trace.entries))
        return TemplateAnswer(
            template,
            executor.load(template, trace.signature.device),
            new_kernels,
            is_rematerialized=[at in template.rematerialized for at in positions],
            is_unused=[at in template.unused for at in positions],
            is_library_step=[at in template.called for at in positions],
        )


dispatcher.hide_from_torch_compile(CompilerCallbacks.run_uninterrupted)
dispatcher.hide_from_torch_compile(CompilerCallbacks.split_draw)
