"""What the recorder tells the contexts that listen, in the order that things ran."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from ruda_fusion.trace.lines import Line
from ruda_fusion.trace.plan import Template
from ruda_fusion.trace.trace import Trace

# What a listener keeps: several forward passes of a large model.
MAX_EVENTS = 8192


class Flushed(NamedTuple):
    """Pending entries ran as generated kernels."""

    trace: Trace
    template: Template
    # What could wait no longer.
    cause: str
    new_kernels: int
    fused_ops: int
    discarded_ops: int
    # For each slot, a number that no other live storage has.
    storages: tuple[int, ...]
    # Where the program was, if the context asks.
    line: Line | None = None


class RanInPyTorch(NamedTuple):
    name: str
    # None for a library call, which is not expected to fuse.
    reason: str | None
    # Storages, numbered as for a flush.
    read: tuple[int, ...]
    written: tuple[int, ...]
    line: Line | None = None


class Discarded(NamedTuple):
    """Pending entries were dropped, since nothing can read their results."""

    names: tuple[str, ...]


Event = Flushed | RanInPyTorch | Discarded


class Counts(NamedTuple):
    kernels: int = 0
    compiled: int = 0
    fused_ops: int = 0
    discarded_ops: int = 0
    library_ops: int = 0
    # By the op's name and the reason.
    eager_reasons: Mapping[tuple[str, str], int] = {}

    @staticmethod
    def of(event: Event) -> "Counts":
        if isinstance(event, Flushed):
            kernels, calls = len(event.template.launches), len(event.template.calls)
            return Counts(kernels, event.new_kernels, event.fused_ops, event.discarded_ops, calls)
        if isinstance(event, Discarded):
            return Counts(discarded_ops=len(event.names))
        if event.reason is None:
            return Counts(library_ops=1)
        return Counts(eager_reasons={(event.name, event.reason): 1})


class Listener(Protocol):
    """Counts and events arrive apart, since events are costly and seldom wanted."""

    # Where the native recorder keeps both until they are asked for.
    backlog: Any

    def count(self, counts: Counts) -> None: ...

    def keep(self, events: Sequence[Event], forgotten: int = 0) -> None: ...


def tell(listeners: Sequence[Listener], event: Event) -> None:
    for listener in listeners:
        listener.count(Counts.of(event))
        listener.keep([event])
