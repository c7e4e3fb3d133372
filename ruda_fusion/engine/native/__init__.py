"""The recorder in C++, under PyTorch's dispatcher. It sees every thread.

It takes the warm path only: whatever it has not seen before, it asks of `host.py`.
"""

import operator
from collections import Counter
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

from torch import Tensor, UntypedStorage

from ruda_fusion.engine import dispatcher, limits
from ruda_fusion.engine.engine import Exposure, Oracle
from ruda_fusion.engine.kinds import is_free_by_name
from ruda_fusion.engine.native.host import Host
from ruda_fusion.trace.call import SCALAR_EDGES
from ruda_fusion.trace.events import (
    MAX_EVENTS,
    Counts,
    Discarded,
    Event,
    Flushed,
    Listener,
    RanInPyTorch,
)
from ruda_fusion.trace.trace import Options

# In the order of `Limits` in support.h, which ends with `MAX_EVENTS`.
_limits = operator.attrgetter(
    *("WINDOW", "LONGEST_WINDOW", "SLACK", "ORPHANS", "ORPHAN_BYTES", "MAX_ORPHAN_BYTES"),
    *("MIN_REUSED_BYTES", "MAX_ANSWERS", "KERNEL_ALIGNMENT", "ASKS_PER_TAPE"),
    *("MAX_ORPHANS", "MAX_KEPT", "KEPT_RATIO", "FRESH_BYTES", "HUGE_PAGED_BYTES", "MAX_CALLS"),
    "LINED_BYTES",
)


class _Mode(NamedTuple):
    scope: Any
    listeners: Sequence[Listener]


class NativeRecorder:
    sees_all_threads = True
    # A process loads it once.
    module: ClassVar[Any]

    def __init__(self, module: Any, oracle: Oracle) -> None:
        NativeRecorder.module, self._host = module, Host(oracle)
        self._registrations = -1
        self._considered = {
            name for name in dispatcher.composite_ops() if name.startswith("aten::")
        }
        # Every context calls these, and one around a small model feels each Python frame.
        self.close, self.swap_mode = module.close, module.swap_mode
        self.everything, self.abandon = module.everything, module.abandon
        module.start(self._host, SCALAR_EDGES, limits.TOO_SMALL)
        self.forget()

    def open(self) -> None:
        if self.module.open() != self._registrations:
            self.look_around()

    def make_mode(self, options: Options | None, listeners: Sequence[Listener]) -> _Mode:
        number = self._host.option_numbers.get(options)
        if number is None:
            number = self._host.number_options(options)
        lines = options is not None and options.lines
        return tuple.__new__(_Mode, (self.module.make_scope(number, lines, listeners), listeners))

    def set_everywhere(self, mode: _Mode | None) -> None:
        self._host.note_calls()
        self.module.set_everywhere(mode.scope if mode else None)

    def compute(
        self, cause: str, tensors: list[Tensor], for_writing: bool, exposure: Exposure
    ) -> None:
        self.module.compute(cause, tensors, for_writing, exposure)

    def fail(self, storages: list[UntypedStorage], error: BaseException) -> None:
        self.module.fail(storages, error)

    def look_around(self, unlisted_thread: bool = False) -> None:
        """Put a hook under each op that touches elements and has none yet."""
        if self._registrations == (count := self.module.registrations()):
            return
        self._registrations = count
        for full_name in dispatcher.all_ops() - self._considered:
            name, _, overload = full_name.partition(".")
            if is_free_by_name(name) or self.module.hook(name, overload):
                self._considered.add(full_name)

    def forget(self) -> None:
        """It also reads the limits anew."""
        self._host.forget()
        self.module.start_afresh([*_limits(limits), MAX_EVENTS])

    def before_fork(self) -> None:
        self.module.lock()
        self.everything("fork")

    def after_fork(self, in_child: bool) -> None:
        if in_child:
            self.module.after_fork()
        else:
            self.module.unlock()


def fingerprint(
    containers: list[Any], longest: int, tensors: list[Any], storages: list[Any]
) -> bytes | None:
    """As in fingerprint.h. None until the native recorder has been loaded."""
    module = getattr(NativeRecorder, "module", None)
    return module and module.fingerprint(containers, longest, tensors, storages)


def may_hold_gradients(tensors: list[Any]) -> bool:
    """False only if none does. They are weak references."""
    module = getattr(NativeRecorder, "module", None)
    return module is None or module.may_hold_gradients(tensors)


def collect(listener: Listener, events: bool) -> None:
    """Bring a listener's counts up to date, and its events if asked."""
    if listener.backlog is None:
        return
    totals, ran, kept, forgotten = NativeRecorder.module.take(listener.backlog, events)
    library, eager = 0, Counter[tuple[str, str]]()
    for (name, reason), count in ran:
        if reason is None:
            library += count
        else:
            eager[name, reason] += count
    listener.count(Counts(*totals)._replace(library_ops=library, eager_reasons=eager))
    if events:
        listener.keep([_event(*parts) for parts in kept], forgotten)


def _event(
    kind: int, name: str, reason: Any, storages: list[int], read: int, flush: Any, line: Any
) -> Event:
    if kind == 1:
        return RanInPyTorch(name, reason, tuple(storages[:read]), tuple(storages[read:]), line)
    if kind == 2:
        return Discarded((name,))
    trace, template, compiled, fused, discarded = flush
    return Flushed(trace, template, name, compiled, fused, discarded, tuple(storages), line)
