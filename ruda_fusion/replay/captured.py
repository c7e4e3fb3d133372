"""`capture()`: replay a call if a variant fits it, else record it, else run it under `fuse()`."""

import functools
import os
import threading
import types
import weakref
from collections import deque
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from torch import Tensor

from ruda_fusion.context import Context, engine
from ruda_fusion.engine import dispatcher
from ruda_fusion.environment import is_disabled
from ruda_fusion.modes import dry_run
from ruda_fusion.replay import budget, internals
from ruda_fusion.replay.base import Replaying, outside_contexts
from ruda_fusion.replay.execution.compiled import GuardFailed
from ruda_fusion.replay.guards.watch import Watch, followed
from ruda_fusion.replay.recording.arguments import CallArguments
from ruda_fusion.replay.recording.call_recorder import CallRecorder, Recording
from ruda_fusion.replay.recording.graph import Uncapturable
from ruda_fusion.replay.saved import files
from ruda_fusion.replay.variant import StateGuards, Variant, watch_over

MAX_VARIANTS = 16
_WAITING = "it has not repeated yet"
# Finding the modules that a call touches changes their classes for every thread.
_recording = threading.Lock()


def capture(
    fn: Callable[..., Any],
    *,
    backend: str | None = None,
    numerics: str | None = None,
    verify: bool | None = None,
) -> "Captured":
    """Wrap a function or a module, so that calls that repeat run without its Python.

    A replay sees its arguments, every tensor's contents, and the attributes of the modules and
    optimizers that ran. It has no side effect but on tensors. The options are those of `fuse()`.
    With `verify` the function runs at every call, and a replay that would differ from it raises.
    """
    if not callable(fn) or isinstance(fn, type):
        raise TypeError(f"capture() takes a function or a module instance, not {fn!r}")
    return Captured(fn, backend, numerics, verify)


class _Candidate(NamedTuple):
    """A recording that becomes a variant if a later one repeats it."""

    key: Hashable
    recording: Recording


class Captured(Replaying):
    """What `capture()` returns."""

    def __init__(
        self, fn: Callable[..., Any], backend: str | None, numerics: str | None, verify: bool | None
    ) -> None:
        super().__init__(backend, numerics, verify)
        functools.update_wrapper(self, fn, updated=())
        self._fn = fn
        # The one that ran last is first.
        self._variants: list[Variant] = []
        self._candidates: deque[_Candidate] = deque(maxlen=budget.FIRST_SIGHTS)
        self._budget = budget.Budget()
        # The tensors of its state that may hold gradients.
        self._leaves: list[weakref.ref[Tensor]] = []

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_disabled() or dispatcher.tracing_modes():
            return self._fn(*args, **kwargs)
        if not engine.is_available():
            self._stats.reasons[str(engine.problem)] += 1
            return self._fn(*args, **kwargs)
        with outside_contexts():
            try:
                if dry_run.current():
                    raise Uncapturable("a dry run is active")
                if internals.is_traced():
                    raise Uncapturable("a mode, a transform or a tracer is active")
                call = CallArguments(args, kwargs, self._leaves)
                key = call.key, internals.settings()
                with self._lock:
                    variant, outcome = self._replay(key, call)
                    account = variant.account if variant else self._permission_to_record(key)
            except Uncapturable as reason:
                self._stats.reasons[str(reason)] += 1
            else:
                if variant and self._options.verify:
                    return self._run_as_recorded(args, kwargs, call, variant.recording)
                if variant:
                    return outcome
                try:
                    with Context(None):
                        return self._record(args, kwargs, call, key, account, missed=outcome)
                finally:
                    _recording.release()
        with self._context:
            return self._fn(*args, **kwargs)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the variants that would replay now, with the tensors that they use, for `load`."""
        with outside_contexts(), self._lock:
            current = [
                (
                    v.recording.graph,
                    dict(zip(v.recording.state, state, strict=True)) | v.recording.constants,
                )
                for v in self._variants
                if (state := v.guards.state()) is not None
            ]
            if not current:
                why = next(reversed(self._stats.reasons), "it has not been called")
                raise RuntimeError(f"nothing to save, as no call would be replayed now: {why}")
            files.save(path, current)

    def _replay(self, key: Hashable, call: CallArguments) -> tuple[Variant | None, Any]:
        """The variant that fits, and its result. Else None, and why the likeliest one does not."""
        missed: Variant | str | None = None
        for position, variant in enumerate(self._variants):
            if variant.key != key:
                continue
            if (state := variant.guards.state()) is None:
                missed = missed or variant
                continue
            try:
                result = (variant.verify if self._options.verify else variant.replay)(call, state)
            except GuardFailed as miss:
                missed = str(miss)
                continue
            if position:
                self._variants.insert(0, self._variants.pop(position))
            self._count_replay(variant.replayer)
            variant.account.pay(budget.REPLAYED)
            return variant, result
        if isinstance(missed, Variant):
            return None, f"{missed.guards.watch.change() or 'its state'} has changed"
        return None, missed

    def _run_as_recorded(
        self, args: Any, kwargs: Any, call: CallArguments, recorded: Recording
    ) -> Any:
        recorder = CallRecorder(self._fn, args, kwargs, call)
        with _recording, Context(None):
            result = recorder.run()
            try:
                difference = recorder.finish(result, self._number_leaves).difference(recorded)
            except Uncapturable as reason:
                difference = str(reason)
        if difference:
            raise RuntimeError(f"a replay would differ from the function: {difference}")
        return result

    def _permission_to_record(self, key: Hashable) -> budget.Account:
        """The caller then holds the right to record."""
        full = len(self._variants) >= MAX_VARIANTS
        if full and all(variant.guards.state() is not None for variant in self._variants):
            raise Uncapturable(f"it has {MAX_VARIANTS} variants already")
        account, allowed = self._budget.ask(key)
        if not allowed:
            self._forget_candidates(key)
            raise Uncapturable(account.reason)
        if not _recording.acquire(blocking=False):
            raise Uncapturable("another call is being recorded")
        return account

    def _record(
        self,
        args: Any,
        kwargs: Any,
        call: CallArguments,
        key: Hashable,
        account: budget.Account,
        missed: str | None,
    ) -> Any:
        with self._lock:
            earlier = [c.recording for c in self._candidates if c.key == key]
        before, recorder = watch_over(earlier), CallRecorder(self._fn, args, kwargs, call)
        self._stats.recordings += 1
        result = recorder.run()
        with self._lock:
            try:
                recording = recorder.finish(result, self._number_leaves)
                twin = _twin(recording, earlier, before)
                if isinstance(twin, Recording):
                    self._add_variant(key, recording, twin, call, account)
                else:
                    self._candidates.append(_Candidate(key, recording))
                    account.reason = twin or missed or _WAITING
            except Uncapturable as reason:
                account.debt += budget.REFUSAL - 1
                account.reason = str(reason)
            self._stats.reasons[account.reason] += 1
        return result

    def _add_variant(
        self,
        key: Hashable,
        recording: Recording,
        twin: Recording,
        call: CallArguments,
        account: budget.Account,
    ) -> None:
        guards, graph = StateGuards(recording, twin), recording.graph
        guards.check_apart(call)
        # After a change of state that leaves the ops as they were, nothing is compiled again.
        others = (v.replayer.compiled for v in self._variants if v.key == key)
        compiled = next((p for p in others if not graph.difference(p.graph)), None)
        held = [*recording.state, *recording.constants]
        replayer = self._replayer(compiled or self._compile(graph), held)
        current = {id(v): v.guards.state() is not None for v in self._variants}
        variants = [v for v in self._variants if current[id(v)] or not v.guards.is_lost()]
        if len(variants) >= MAX_VARIANTS:
            variants.remove(min(reversed(variants), key=lambda v: current[id(v)]))
        self._variants = [Variant(key, recording, guards, replayer, account), *variants]
        self._stats.variants = len(self._variants)
        self._candidates.remove(next(c for c in self._candidates if c.recording is twin))

    def _forget_candidates(self, key: Hashable) -> None:
        for candidate in [c for c in self._candidates if c.key == key]:
            self._candidates.remove(candidate)

    def _number_leaves(self, tensors: list[Tensor]) -> list[Any]:
        known = {id(leaf()) for leaf in self._leaves}
        self._leaves += [weakref.ref(tensor) for tensor in tensors if id(tensor) not in known]
        return followed(self._leaves)


def _twin(recording: Recording, earlier: list[Recording], before: Watch) -> Recording | str | None:
    """The earlier recording that this one repeats, or else why there is none."""
    if changed := before.change():
        return f"each call changes {changed}"
    reason = None
    for other in earlier:
        reason = recording.difference(other)
        if reason is None and recording.roots.keys() <= other.roots.keys():
            return other
    return reason
