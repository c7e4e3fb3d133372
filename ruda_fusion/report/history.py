"""What a dump is made from: a context's latest events, and what became of its calls."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from ruda_fusion.trace.events import MAX_EVENTS, Callee, Event, Miss

# Each of a history's counts has at most so many keys.
MAX_KEYS = 4096


class History:
    """The events and the calls of one context."""

    def __init__(self) -> None:
        self.events: deque[Event] = deque(maxlen=MAX_EVENTS)
        # How many events have been dropped, to keep the number bounded.
        self.forgotten = 0
        # The first is by the callee, and by whether the replay ran as CUDA graphs.
        self.replays: dict[tuple[Callee, bool], int] = {}
        self.recordings: dict[Callee, int] = {}
        self.misses: dict[Miss, int] = {}
        # Once the engine has a log, this takes its new events, and the number that it has dropped.
        self.take_events: Callable[[], tuple[Sequence[Event], int]] | None = None

    def latest_events(self) -> list[Event]:
        if self.take_events:
            self.keep(*self.take_events())
        return list(self.events)

    def keep(self, events: Sequence[Event], forgotten: int = 0) -> None:
        self.forgotten += forgotten + max(0, len(self.events) + len(events) - MAX_EVENTS)
        self.events.extend(events)


def tally(counts: dict[Any, int], key: Any, count: int = 1) -> None:
    """Add to one of a history's counts, unless the key is new and there is no more room."""
    if (before := counts.get(key, 0)) or len(counts) < MAX_KEYS:
        counts[key] = before + count
