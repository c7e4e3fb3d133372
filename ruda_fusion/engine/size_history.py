"""The sizes that earlier traces were compiled for. They tell which numbers should be symbols."""

import functools
from collections import deque
from collections.abc import Hashable, Sequence

from ruda_fusion.caching.lru import Lru
from ruda_fusion.caching.shapes import MAX_SAMPLES
from ruda_fusion.engine import limits
from ruda_fusion.trace.ops import Layout
from ruda_fusion.trace.trace import SlotState, Trace

# The number of shape-free traces whose sizes are remembered.
MAX_HISTORIES = 2048


class SizeHistory:
    """For each trace without its numbers, the numbers that have needed a new template."""

    def __init__(self) -> None:
        self._misses: Lru[Hashable, deque[tuple[bytes, Sequence[int]]]] = Lru(MAX_HISTORIES)

    def samples_for(self, trace: Trace) -> list[Sequence[int]]:
        """The numbers of the latest like traces, and last this trace's own."""
        own = _layout_pattern(trace)
        misses = self._misses.get(_key(trace)) or ()
        alike = [numbers for pattern, numbers in misses if pattern == own]
        return [*alike[-MAX_SAMPLES:], trace.numbers()]

    def add(self, trace: Trace) -> None:
        if (misses := self._misses.get(key := _key(trace))) is None:
            misses = self._misses[key] = deque(maxlen=limits.MAX_TEMPLATES)
        misses.append((_layout_pattern(trace), trace.numbers()))


def _key(trace: Trace) -> Hashable:
    # An input is donatable only from some size on. The sizes before that still tell.
    states = tuple(s | SlotState.ALIVE if s == SlotState.REAL else s for s in trace.states)
    return states, tuple((entry.op.shape_free_key, entry.slots) for entry in trace.entries)


def _layout_pattern(trace: Trace) -> bytes:
    """Which axes broadcast, and how the others are ordered. Only like traces share symbols."""
    marks = []
    for entry in trace.entries:
        marks.append(bytes([(size > 0) + (size >= 0) for size in entry.op.sizes]))
        marks += map(_axis_marks, entry.op.layouts)
    return b"".join(marks)


@functools.lru_cache(maxsize=1024)
def _axis_marks(layout: Layout) -> bytes:
    axes = list(zip(layout.shape, layout.strides, strict=True))
    steps = sorted({0, 1, *(stride for size, stride in axes if size > 1)})
    return bytes([2 + steps.index(stride) if size > 1 else size for size, stride in axes])
