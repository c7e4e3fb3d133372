"""Tiered compilation: a large model's first call runs mostly in PyTorch, and compiles little.

To compile each trace when it comes would use one core, and mostly for kernels that a replay is
about to replace. So a module's first call compiles at most its first few traces. The others wait.
If one of those comes again in a later call, all of them are compiled together, and take over.

Only counts decide, never a time or what a cache holds, so that each run gives the same bits.
"""

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ruda_fusion import compiler
from ruda_fusion.engine import binary, dispatcher
from ruda_fusion.engine.collector import put_off_a_full_collection
from ruda_fusion.trace.events import Counts
from ruda_fusion.trace.plan import Compiled, Template
from ruda_fusion.trace.trace import Trace

NOT_REPEATED = "its kernels are compiled once the call repeats"
# A first call compiles so many traces at once, with so many results in all. That is the whole of a
# small model, or each kind of a transformer's layers, whose kernels its replay will use too.
TRACES_AT_ONCE, RESULTS_AT_ONCE = 8, 300
# A call is large if its model has this many modules, or its lists this many tensors. It then
# compiles no trace for a GPU, where even a few kernels take longer than hundreds of calls save.
MANY_PARTS = 100
# A trace never waits if fusing would do without a result of this size, since memory may be short.
HUGE_BYTES = 2**29
# A trace waits for a replay through this many calls at most.
MAX_CALLS = 4
# A trace that runs this often in one call is in a loop, and not in each of a model's layers.
MAX_RUNS = 256
# So many traces are compiled together at most.
MAX_BATCH = 512


@dataclass
class _Timeline:
    """One thread's calls, and the waiting traces that have run in them, the latest last."""

    calls: int = 0
    recordings: int = 0
    waiting: "dict[_WaitingTrace, None]" = field(default_factory=dict)


@dataclass
class _FirstCall:
    """A first call of its kind. A backward pass that comes before the next call is part of it."""

    timeline: _Timeline
    # Its number in the timeline.
    call: int
    is_large: bool = False
    has_ended: bool = False
    # The new traces that it has met, and the tensors that their ops write.
    traces: int = 0
    results: int = 0


class _ThisThread(threading.local):
    """What each thread has of its own, so that no thread's takeover depends on another's pace."""

    def __init__(self) -> None:
        self.timeline = _Timeline()


_this_thread = _ThisThread()
# By the context's journal, which autograd's threads can find too.
_first_calls = weakref.WeakKeyDictionary[Any, _FirstCall]()


# Automatic replay reports the calls that are not within a first call.


def note_call() -> None:
    _this_thread.timeline.calls += 1


def begin_first_call(report: Callable[..., None], parts: int) -> Callable[..., None]:
    """Returns what the engine is to call when the call has ended, in place of `report`."""
    first = _FirstCall(_this_thread.timeline, _this_thread.timeline.calls, parts >= MANY_PARTS)
    if first.is_large:
        put_off_a_full_collection()
    if journal := _journal():
        _first_calls[journal] = first
    return functools.partial(_end_first_call, first, report)


def _end_first_call(first: _FirstCall, report: Callable[..., None], *arguments: Any) -> None:
    first.has_ended = True
    report(*arguments)


def flush_as_a_first_call(flush: Callable[[], None], parts: int) -> None:
    """What is pending when a call is first recorded may be pending only this once.

    In training, it is the end of an update or of a backward pass that is about to be replayed.
    """
    if (around := (journal := _journal()) and _first_calls.get(journal)) and not around.has_ended:
        return
    end = begin_first_call(lambda: None, parts)
    try:
        flush()
    finally:
        end()


def note_recording() -> None:
    """A replay is likely to follow, so what runs lazily meanwhile waits for one more call.

    That includes the recorded call's backward pass. Its traces are new, as nothing is pending.
    """
    timeline = _this_thread.timeline
    timeline.recordings += 1
    timeline.waiting.clear()
    if (journal := _journal()) and (
        (first := _first_calls.get(journal)) is None or first.has_ended
    ):
        _first_calls[journal] = _FirstCall(
            timeline, timeline.calls, has_ended=True, traces=TRACES_AT_ONCE
        )


def note_first_replay() -> None:
    """The traces that have waited so far may never come again."""
    _this_thread.timeline.waiting.clear()


def postponed(trace: Trace, samples: Sequence[Sequence[int]]) -> Compiled | None:
    """A template that runs the ops in PyTorch for now, or None if they are to be compiled now."""
    options = trace.signature.options
    # These ask for kernels, or for a look at them.
    if options.backend or options.verify or options.lines or options.background:
        return None
    first = _first_calls.get(journal) if (journal := _journal()) else None
    if first is None or first.call != first.timeline.calls:
        return None
    backend = compiler.backend_for(trace.signature.device, None)
    is_costly = first.is_large and backend is not None and backend.target.is_gpu
    # What follows a call is compiled at once. But the end of a large one may still be pending.
    follows = first.has_ended and not dispatcher.is_in_backward()
    if follows and not is_costly:
        return None
    first.traces += 1
    first.results += sum(len(entry.op.outputs) for entry in trace.entries)
    is_early = first.traces <= TRACES_AT_ONCE and first.results <= RESULTS_AT_ONCE
    if (is_early and not is_costly) or _has_huge_temporary(trace):
        return None
    template = compiler.Compilation(trace, samples).unfused(NOT_REPEATED)
    waiting = _WaitingTrace((trace, samples), first.timeline, 2 if follows else MAX_RUNS)
    return Compiled(replace(template, before_run=waiting.run))


class _WaitingTrace:
    """A trace that runs in PyTorch, until a later call has it, or one has it `max_runs` times."""

    def __init__(self, request: compiler.Request, timeline: _Timeline, max_runs: int) -> None:
        self.request, self._timeline, self._max_runs = request, timeline, max_runs
        self.final: Template | None = None
        self._runs, self._calls = 0, 1
        # As they were at its latest run.
        self._call, self._recordings = self._present_call(), timeline.recordings

    def run(self, *_: Any) -> Template | None:
        """The hook before each run. The template that it returns serves from the next run on."""
        if self.final is None and self._is_due():
            # If warnings are errors, one that is raised here would spoil this run's results.
            with contextlib.suppress(Warning):
                self._compile_with_the_others()
        waiting = self._timeline.waiting
        waiting.pop(self, None)
        if self.final is None:
            waiting[self] = None
            if len(waiting) > MAX_BATCH:
                del waiting[next(iter(waiting))]
        return self.final

    def _present_call(self) -> tuple[Any, ...]:
        """The thread that runs it may be another than the one that met it first."""
        journal = _journal()
        return journal and weakref.ref(journal), self._timeline.calls, _this_thread.timeline.calls

    def _is_due(self) -> bool:
        self._runs += 1
        if (call := self._present_call()) != self._call:
            expects_replay = self._recordings != self._timeline.recordings
            self._call, self._recordings = call, self._timeline.recordings
            self._runs, self._calls = 1, self._calls + 1
            if not expects_replay or self._calls >= MAX_CALLS:
                return True
        return self._runs >= self._max_runs

    def _compile_with_the_others(self) -> None:
        """Those that have run since it last did are one turn of the program's loop."""
        waiting = list(self._timeline.waiting)
        batch = waiting[waiting.index(self) :] if self in waiting else [self]
        batch = [own for own in batch if own.final is None]
        compiled = compiler.compile_traces([own.request for own in batch])
        for own, (template, _) in zip(batch, compiled, strict=True):
            own.final = template
            self._timeline.waiting.pop(own, None)
        for journal in binary.module.journals():
            journal.count(Counts(compiled=sum(own.new_kernels for own in compiled)))


def _has_huge_temporary(trace: Trace) -> bool:
    return any(
        op.layouts[at].span >= HUGE_BYTES and not trace.states[slots[at]]
        for op, slots, *_ in trace.entries
        for at in op.outputs
    )


def _journal() -> Any:
    """The journal of the innermost context that records, or None."""
    return next(iter(binary.module.journals()), None)


dispatcher.hide_from_torch_compile(_end_first_call)
