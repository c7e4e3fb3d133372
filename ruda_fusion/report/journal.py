"""A context's counts, and its record of the latest events."""

from collections import Counter, deque
from dataclasses import dataclass, field, fields

from ruda_fusion.program.events import Discarded, Event, Flushed

# Several forward passes of a large model.
MOST_EVENTS = 8192
REASONS_SHOWN = 10


@dataclass
class Stats:
    """Views, bare allocations, scalar reads and random draws count nowhere."""

    kernels: int = 0
    compiled: int = 0
    fused_ops: int = 0
    discarded_ops: int = 0
    library_ops: int = 0
    eager_ops: int = 0
    # How often each op ran eagerly, by its name and the reason.
    eager_reasons: Counter[tuple[str, str]] = field(default_factory=Counter)

    def counts(self) -> dict[str, int]:
        return {f.name: getattr(self, f.name) for f in fields(self) if f.type is int}

    def __str__(self) -> str:
        lines = [", ".join(f"{name} {count}" for name, count in self.counts().items())]
        for (name, reason), count in self.eager_reasons.most_common(REASONS_SHOWN):
            lines.append(f"  {count} x {name} ran eagerly: {reason}")
        if (more := len(self.eager_reasons) - REASONS_SHOWN) > 0:
            lines.append(f"  and {more} more in eager_reasons")
        return "\n".join(lines)


class Journal:
    def __init__(self) -> None:
        self.stats = Stats()
        self.events: deque[Event] = deque(maxlen=MOST_EVENTS)
        self.forgotten = 0

    def __call__(self, event: Event) -> None:
        self.forgotten += len(self.events) == MOST_EVENTS
        self.events.append(event)
        stats = self.stats
        if isinstance(event, Flushed):
            stats.kernels += len(event.template.launches)
            stats.compiled += event.new_kernels
            stats.fused_ops += event.fused_ops
            stats.discarded_ops += event.discarded_ops
        elif isinstance(event, Discarded):
            stats.discarded_ops += len(event.names)
        elif event.reason is None:
            stats.library_ops += 1
        else:
            stats.eager_ops += 1
            stats.eager_reasons[event.name, event.reason] += 1
