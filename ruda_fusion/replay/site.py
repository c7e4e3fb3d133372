"""The variants of one function: how a call is recorded, and how a variant that fits is replayed."""

import os
from collections.abc import Callable
from typing import Any

from ruda_fusion.caching.lru import Lru
from ruda_fusion.context import Context
from ruda_fusion.modes import dry_run
from ruda_fusion.replay import budget
from ruda_fusion.replay.base import Replaying, outside_contexts
from ruda_fusion.replay.execution.compiled import GuardFailed
from ruda_fusion.replay.execution.ranges import MAX_RANGES, Replayers
from ruda_fusion.replay.guards import torch_state
from ruda_fusion.replay.guards.program import Found
from ruda_fusion.replay.recording.call_recorder import CallRecorder
from ruda_fusion.replay.sizes.binding import Binding
from ruda_fusion.replay.sizes.history import NumberHistory
from ruda_fusion.replay.variant import Variant
from ruda_fusion.trace.options import Options

MAX_VARIANTS = 16
# So many variants for one kind of arguments may wait for their first replay.
MAX_UNPROVEN = 4
# A variant is dropped once it has run in vain this often. Each replay makes up for a few of those.
MAX_FAILURES = 8
FAILURES_PER_REPLAY = 2

Function = Callable[..., Any]
Arguments = tuple[Any, ...]
Keywords = dict[str, Any]


class CallSite(Replaying):
    """The variants of one function. Several threads may call it at once.

    A subclass decides which calls to record, and runs those that are neither recorded nor replayed.
    """

    # The share of a recording's cost that one replay pays back.
    _repayment: float

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        # The one that was used last is first. The list is replaced, and never changed.
        self._variants: list[Variant] = []
        # The likeness of each recent recording.
        self._seen: Lru[int, bool] = Lru(budget.MAX_KINDS)
        self._budget, self._history = budget.Budget(), NumberHistory()
        # Why the latest call that was not replayed was not.
        self._reason = "it has not been called"

    def save(self, function: Function, path: str | os.PathLike[str]) -> None:
        from ruda_fusion.replay.saved import files

        if dry_run.current():
            raise dry_run.refusal("saving a graph")
        with outside_contexts():
            graphs = []
            for variant in self._variants:
                own = variant.recording
                found = own.guards.check(function, *own.interface.stand_ins())
                try:
                    if not isinstance(found, int):
                        given = own.portable, own.constants, found, variant.switches
                        graphs.append(own.interface.saved(*given))
                except ValueError as error:
                    raise ValueError(f"cannot save this function: {error}") from None
            if not any(graphs):
                why = "its state has changed since" if self._variants else self._reason
                raise RuntimeError(f"nothing to save, as no call would be replayed now: {why}")
            files.save(path, list(filter(None, graphs)))

    def _replay(
        self, function: Function, args: Arguments, kwargs: Keywords
    ) -> tuple[Variant | None, Any]:
        """The variant that fits and the call's result, or None and why the closest does not fit."""
        if not (variants := self._variants):
            return None, None
        switches = torch_state.snapshot()
        closest: tuple[int, Variant] | None = None
        missed, misled = None, []
        with outside_contexts():
            for variant in variants:
                if variant.switches != switches:
                    continue
                found = variant.recording.guards.check(function, args, kwargs)
                if isinstance(found, int):
                    closest = closest if closest and closest[0] >= found else (found, variant)
                    continue
                if (history := variant.recording.history) and history.backward.objection:
                    return None, self._give_up(variant, history.backward.objection)
                try:
                    result = self._run(variant, found)
                except GuardFailed as failure:
                    missed = failure.args[0]
                    misled.append(variant)
                    continue
                if variant is not variants[0]:
                    self._keep([variant, *(v for v in self._variants if v is not variant)])
                return variant, result
        if misled:
            self._note_failures(misled)
        if closest and not missed:
            return None, closest[1].recording.guards.explain(closest[0])
        return (
            None,
            missed
            or f"PyTorch's {torch_state.difference(variants[0].switches, switches)} has changed",
        )

    def _run(self, variant: Variant, found: Found) -> Any:
        """Returns the call's result. Under `verify` it has none yet, and returns the binding."""
        _, storages, binding = found
        while (replayer := variant.replayers.find(binding)) is None:
            self._compile_variant(variant, binding)
        (replayer.verify if self._options.verify else replayer.run)(storages)
        self._count_replay(replayer, variant.tag)
        variant.failures = max(0, variant.failures - FAILURES_PER_REPLAY)
        self._budget.pay(variant.account, self._repayment)
        if self._options.verify:
            return binding
        result = variant.recording.script.run(*found)
        if history := variant.recording.history:
            history.attach(*found)
        return result

    def _compile_variant(self, variant: Variant, binding: Binding) -> None:
        """After a change of state that leaves the ops as they were, nothing is compiled again."""
        own = variant.recording
        with self._lock:
            if variant.replayers.find(binding):
                return
            if len(variant.replayers) >= MAX_RANGES:
                raise GuardFailed("its sizes have needed too many different kernels")
            # Plans with symbols are never shared, since each recording numbers its own.
            key = variant.likeness, variant.switches
            alike = (v.replayers for v in self._variants if (v.likeness, v.switches) == key)
            others = (other.constant.compiled for other in alike if other.constant)
            compiled = next((p for p in others if not own.graph.difference(p.graph)), None)
            compiled = compiled or self._compile(own.graph, binding)
            given = own.constants, own.inputs, own.interface.argument_slots
            variant.replayers.add(self._replayer(compiled, *given))

    def _record(
        self,
        function: Function,
        args: Arguments,
        kwargs: Keywords,
        account: budget.Account,
        missed: str | None,
    ) -> Any:
        """Run the call under the recorder, and make a variant of it if that is likely to serve."""
        recorder, switches = CallRecorder(self._options, self._history), torch_state.snapshot()
        result = self._run_recorded(recorder.run, function, args, kwargs)
        recording, likeness = recorder.recording, recorder.likeness
        with self._lock:
            # A recording has symbols only after an earlier call at other sizes.
            is_resized = recording is not None and recording.has_symbols and not account.has_failed
            has_repeated = is_resized or (likeness is not None and self._seen.get(likeness))
            if recording is None:
                account.note_refusal(recorder.refusal.reason or WAITING)
                self._budget.total.debt += budget.REFUSAL
            elif likeness is not None and (has_repeated or self._trusts(account)):
                self._add(
                    Variant(switches, recording, likeness, account, Replayers(recording.graph))
                )
                account.reason = missed or WAITING
            else:
                account.reason = missed or (_CHANGING if account.debt > 2 else WAITING)
            if likeness is not None:
                self._seen[likeness] = True
        self._budget.total.reason = account.reason
        self._count_reason(account.reason)
        return result

    def _run_as(
        self,
        variant: Variant,
        binding: Binding,
        function: Function,
        args: Arguments,
        kwargs: Keywords,
    ) -> Any:
        """Run the function itself, and raise unless it does what the variant has recorded."""
        recorder = CallRecorder(self._options)
        with Context(None):
            result = recorder.run(function, args, kwargs)
        recording = recorder.recording
        why = (
            recording.difference(variant.recording, binding)
            if recording
            else recorder.refusal.reason
        )
        if why:
            raise RuntimeError(f"a replay would differ from the function: {why}")
        return result

    def _trusts(self, account: budget.Account) -> bool:
        """Whether a recording becomes a variant though no earlier one has made the same ops."""
        return False

    def _note_failures(self, variants: list[Variant]) -> None:
        """These variants have run in vain, and the function is about to run after all."""
        for variant in variants:
            variant.failures += 1
            variant.account.has_failed = True
        self._keep([v for v in self._variants if v.failures < MAX_FAILURES])

    def _give_up(self, variant: Variant, reason: str) -> str:
        """Drop the variant, and record no alike call for a while. Returns the reason."""
        variant.account.close(reason)
        self._keep([v for v in self._variants if v is not variant])
        return reason

    def _drop_unproven(self, account: budget.Account) -> None:
        """The account's variants that have never fitted would only slow each call down."""
        if self._variants:
            self._keep([v for v in self._variants if v.replayers or v.account is not account])

    def _add(self, variant: Variant) -> None:
        unproven = [v for v in self._variants if v.account is variant.account and not v.replayers]
        dropped = unproven[MAX_UNPROVEN - 1 :]
        if history := variant.recording.history:
            history.backward.callee = self.callee._replace(name=f"backward of {self.callee.name}")
        for journal in self._journals():
            journal.count_variant(variant.tag)
        self._keep([variant, *(v for v in self._variants if v not in dropped)])

    def _keep(self, variants: list[Variant]) -> None:
        self._variants = variants[:MAX_VARIANTS]

    def _count_reason(self, reason: str) -> None:
        self._reason = reason
        for journal in self._journals():
            journal.count_call((self.callee, reason))


WAITING = "it has not repeated yet"
_CHANGING = "its ops, or their sizes, scalars or the values that it reads, change between calls"
