"""The recorder in C++, under PyTorch's dispatcher. It sees every thread.

It takes the warm path only: whatever it has not seen before, it asks of `host.py`.
"""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from ruda_fusion.program.events import (
    MOST_EVENTS,
    Counts,
    Discarded,
    Event,
    Flushed,
    Listener,
    RanInPyTorch,
)
from ruda_fusion.program.request import SCALAR_EDGES
from ruda_fusion.program.trace import Options
from ruda_fusion.record import dispatcher, limits
from ruda_fusion.record.engine import Exposure, Oracle
from ruda_fusion.record.kinds import is_free_by_name
from ruda_fusion.record.native.host import Host


class _Mode(NamedTuple):
    scope: Any
    listeners: Sequence[Listener]


class NativeRecorder:
    def __init__(self, module: Any, oracle: Oracle) -> None:
        self._module, self._host = module, Host(oracle)
        self._registrations = -1
        self._considered = {
            name for name in dispatcher.composite_ops() if name.startswith("aten::")
        }
        module.start(self._host, SCALAR_EDGES)

    def open(self) -> None:
        self.look_around()
        windows = limits.WINDOW, limits.LONGEST_WINDOW, limits.SLACK
        orphans = limits.ORPHANS, limits.ORPHAN_BYTES, limits.MOST_ORPHAN_BYTES
        # In the order of `Limits` in pending.h.
        self._module.open((*windows, *orphans, limits.MOST_ANSWERS, limits.KERNEL_ALIGNMENT))

    def close(self) -> None:
        self._module.close()

    def make_mode(self, options: Options | None, listeners: Sequence[Listener]) -> _Mode:
        logs = []
        for listener in listeners:
            listener.backlog = listener.backlog or self._module.Log(MOST_EVENTS)
            logs.append(listener.backlog)
        known = self._host.options
        if options is not None and options not in known:
            known.append(options)
        return _Mode(
            self._module.make_scope(known.index(options) if options else -1, logs), listeners
        )

    def swap_mode(self, mode: _Mode | None) -> _Mode | None:
        return self._module.swap_mode(mode)

    def set_everywhere(self, options: Options | None, listeners: Sequence[Listener]) -> None:
        self._module.set_everywhere(self.make_mode(options, listeners).scope if options else None)

    def compute(
        self, cause: str, tensors: list[Tensor], for_writing: bool, exposure: Exposure
    ) -> None:
        self._module.compute(cause, tensors, for_writing, exposure)

    def everything(self, cause: str) -> None:
        self._module.everything(cause, False)

    def abandon(self) -> None:
        self._module.everything("an error", True)

    def look_around(self, unlisted_thread: bool = False) -> None:
        """Put a hook under each op that touches elements and has none yet."""
        if self._registrations == (count := self._module.registrations()):
            return
        self._registrations = count
        for full_name in dispatcher.all_ops() - self._considered:
            name, _, overload = full_name.partition(".")
            if is_free_by_name(name) or self._module.hook(name, overload):
                self._considered.add(full_name)

    def forget(self) -> None:
        self._module.forget()

    def after_fork(self) -> None:
        self._module.after_fork()
        self.set_everywhere(None, [])


def collect(listener: Listener, events: bool) -> None:
    """Bring a listener's counts up to date, and its events if asked."""
    if (log := listener.backlog) is None:
        return
    listener.count(Counts(*log.take_counts()))
    if events:
        kept, forgotten = log.take_events()
        listener.keep([_event(*parts) for parts in kept], forgotten)


def _event(kind: int, name: str, reason: Any, storages: list[int], read: int, flush: Any) -> Event:
    if kind == 1:
        return RanInPyTorch(name, reason, tuple(storages[:read]), tuple(storages[read:]))
    if kind == 2:
        return Discarded((name,))
    # The plan's trace has the scalars of the flush that it was made for.
    trace, plan, scalars, *counts = flush
    own = iter(scalars)
    entries = (
        e._replace(scalars=tuple(itertools.islice(own, len(e.scalars)))) for e in trace.entries
    )
    compiled, fused, discarded = counts
    trace = trace._replace(entries=tuple(entries))
    return Flushed(trace, plan.template, name, compiled, fused, discarded, tuple(storages))
