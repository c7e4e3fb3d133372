"""One function's calls: replay a variant that fits, or else record, or else run under `fuse()`."""

import os
from collections.abc import Callable
from typing import Any

from ruda_fusion.caching.lru import Lru
from ruda_fusion.context import Context, engine
from ruda_fusion.engine.cpython import bytecode
from ruda_fusion.engine.executor import Storages
from ruda_fusion.environment import is_disabled
from ruda_fusion.modes import dry_run
from ruda_fusion.replay import budget
from ruda_fusion.replay.base import Replaying, outside_contexts
from ruda_fusion.replay.execution.compiled import GuardFailed
from ruda_fusion.replay.execution.replayer import Replayer
from ruda_fusion.replay.guards import torch_state
from ruda_fusion.replay.recording.call_recorder import CallRecorder
from ruda_fusion.replay.saved import files
from ruda_fusion.replay.variant import Variant

MAX_VARIANTS = 16
# So many variants for one kind of arguments may wait for their first replay.
MAX_UNPROVEN = 4
# Of the reasons for which calls were not replayed, so many different ones are counted.
MAX_REASONS = 256

Function = Callable[..., Any]
Arguments = tuple[Any, ...]
Keywords = dict[str, Any]


class CallSite(Replaying):
    """The variants of one function. Several threads may call it at once."""

    def __init__(self, backend: str | None, numerics: str | None, verify: bool | None) -> None:
        super().__init__(backend, numerics, verify)
        # The one that was used last is first. The list is replaced, and never changed.
        self._variants: list[Variant] = []
        # The likeness of each recent recording.
        self._seen: Lru[int, bool] = Lru(budget.MAX_KINDS)
        self._budget = budget.Budget()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy has the options, and none of the history."""
        return type(self), (self._options.backend, self._options.numerics, self._options.verify)

    def call(self, function: Function, args: Arguments, kwargs: Keywords) -> Any:
        if is_disabled():
            return function(*args, **kwargs)
        if not (reason := _obstacle()):
            variant, outcome = (
                self._replay(function, args, kwargs) if self._variants else (None, None)
            )
            if variant:
                return (
                    self._run_as(variant, function, args, kwargs)
                    if self._options.verify
                    else outcome
                )
            account, may_record = self._budget.ask(args, kwargs)
            if may_record:
                return self._record(function, args, kwargs, account, missed=outcome)
            if self._variants:
                self._keep([v for v in self._variants if v.replayer or v.account is not account])
            reason = account.reason
        self._count_reason(reason)
        with self._context:
            return function(*args, **kwargs)

    def save(self, function: Function, path: str | os.PathLike[str]) -> None:
        if dry_run.current():
            raise dry_run.refusal("saving a graph")
        with outside_contexts():
            graphs = []
            for variant in self._variants:
                own = variant.recording
                found = own.guards.check(function, *own.interface.stand_ins())
                try:
                    if not isinstance(found, int):
                        graphs.append(own.interface.saved(own.graph, own.constants, found[1]))
                except ValueError as error:
                    raise ValueError(f"cannot save this function: {error}") from None
            if not any(graphs):
                why = next(reversed(self._stats.reasons), "it has not been called")
                why = "its state has changed since" if self._variants else why
                raise RuntimeError(f"nothing to save, as no call would be replayed now: {why}")
            files.save(path, list(filter(None, graphs)))

    def _replay(
        self, function: Function, args: Arguments, kwargs: Keywords
    ) -> tuple[Variant | None, Any]:
        """The variant that fits and the call's result, or None and why the closest does not fit."""
        switches, variants = torch_state.snapshot(), self._variants
        closest: tuple[int, Variant] | None = None
        missed = None
        with outside_contexts():
            for variant in variants:
                if variant.switches != switches:
                    continue
                found = variant.recording.guards.check(function, args, kwargs)
                if isinstance(found, int):
                    closest = closest if closest and closest[0] >= found else (found, variant)
                    continue
                try:
                    result = self._run(variant, *found)
                except GuardFailed as failure:
                    missed = str(failure)
                    continue
                if variant is not variants[0]:
                    self._keep([variant, *(v for v in self._variants if v is not variant)])
                return variant, result
        if closest and not missed:
            return None, closest[1].recording.guards.explain(closest[0])
        return (
            None,
            missed
            or f"PyTorch's {torch_state.difference(variants[0].switches, switches)} has changed",
        )

    def _run(self, variant: Variant, objects: list[Any], storages: Storages) -> Any:
        replayer = variant.replayer or self._compile_variant(variant)
        (replayer.verify if self._options.verify else replayer.run)(storages)
        self._count_replay(replayer)
        variant.account.pay()
        self._budget.total.pay()
        return None if self._options.verify else variant.recording.script.run(objects, storages)

    def _compile_variant(self, variant: Variant) -> Replayer:
        """After a change of state that leaves the ops as they were, nothing is compiled again."""
        own = variant.recording
        with self._lock:
            if variant.replayer is None:
                alike = (
                    v
                    for v in self._variants
                    if (v.likeness, v.switches) == (variant.likeness, variant.switches)
                )
                others = (v.replayer.compiled for v in alike if v.replayer)
                compiled = next((p for p in others if not own.graph.difference(p.graph)), None)
                compiled = compiled or self._compile(own.graph)
                variant.replayer = self._replayer(
                    compiled, own.constants, own.inputs, own.interface.argument_slots
                )
        return variant.replayer

    def _record(
        self,
        function: Function,
        args: Arguments,
        kwargs: Keywords,
        account: budget.Account,
        missed: str | None,
    ) -> Any:
        """A recording becomes a variant if an earlier one has made the same ops."""
        recorder, switches = CallRecorder(self._options), torch_state.snapshot()
        self._stats.recordings += 1
        with Context(None):
            result = recorder.run(function, args, kwargs)
        recording, likeness = recorder.recording, recorder.likeness
        with self._lock:
            has_repeated = likeness is not None and self._seen.get(likeness)
            if recording is None:
                account.note_refusal(str(recorder.refusal.reason))
                self._budget.total.debt += budget.REFUSAL
            elif has_repeated and likeness is not None:
                self._add(Variant(switches, recording, likeness, account))
                account.reason = missed or _WAITING
            else:
                account.reason = missed or (_CHANGING if account.debt > 2 else _WAITING)
            if likeness is not None:
                self._seen[likeness] = True
        self._budget.total.reason = account.reason
        self._count_reason(account.reason)
        return result

    def _run_as(
        self, variant: Variant, function: Function, args: Arguments, kwargs: Keywords
    ) -> Any:
        """Run the function itself, and raise unless it does what the variant has recorded."""
        recorder = CallRecorder(self._options)
        with Context(None):
            result = recorder.run(function, args, kwargs)
        recording = recorder.recording
        if recording is None or recorder.likeness != variant.likeness:
            why = (
                recording.graph.difference(variant.recording.graph)
                if recording
                else recorder.refusal.reason
            )
            raise RuntimeError(f"a replay would differ from the function: {why or _CHANGING}")
        return result

    def _add(self, variant: Variant) -> None:
        unproven = [v for v in self._variants if v.account is variant.account and not v.replayer]
        dropped = unproven[MAX_UNPROVEN - 1 :]
        self._keep([variant, *(v for v in self._variants if v not in dropped)])

    def _keep(self, variants: list[Variant]) -> None:
        self._variants = variants[:MAX_VARIANTS]
        self._stats.variants = len(self._variants)

    def _count_reason(self, reason: str) -> None:
        reasons = self._stats.reasons
        reasons[reason if reason in reasons or len(reasons) < MAX_REASONS else "other reasons"] += 1


_WAITING = "it has not repeated yet"
_CHANGING = "its ops, or their sizes, scalars or the values that it reads, change between calls"


def _obstacle() -> str | None:
    """Why no call at all can be recorded or replayed just now, if that is so."""
    if not engine.is_available():
        return str(engine.problem)
    if dry_run.current():
        return "a dry run is active"
    if torch_state.is_traced():
        return "a mode, a transform or a tracer is active"
    if bytecode.is_debugged():
        return "a debugger or a coverage tool is active"
    return None if bytecode.IS_KNOWN else "the bytecode of this Python is not known"
