"""A context's counts, and its record of the latest events."""

import weakref
from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any

from ruda_fusion.trace.events import MAX_EVENTS, Counts, Event

REASONS_SHOWN = 10
# Of the reasons for which calls were not replayed, so many different ones are counted.
MAX_REASONS = 256
# So many replays may wait to be counted.
MAX_UNCOUNTED = 64


@dataclass
class Stats:
    """A context's counts.

    Views, bare allocations, scalar reads, random draws and the ops of a call that is being recorded
    for replay count nowhere.
    """

    kernels: int = 0
    compiled: int = 0
    fused_ops: int = 0
    discarded_ops: int = 0
    library_ops: int = 0
    eager_ops: int = 0
    # How often each op ran eagerly, by its name and the reason.
    eager_reasons: Counter[tuple[str, str]] = field(default_factory=Counter)
    replays: int = 0
    # How many of the replays ran as CUDA graphs.
    cuda_graphs: int = 0
    recordings: int = 0
    variants: int = 0
    # For the calls that were not replayed, how often each reason applied.
    reasons: Counter[str] = field(default_factory=Counter)

    def counts(self) -> dict[str, int]:
        return {f.name: getattr(self, f.name) for f in fields(self) if f.type is int}

    def __str__(self) -> str:
        lines = [", ".join(f"{name} {count}" for name, count in self.counts().items())]
        for (name, reason), count in self.eager_reasons.most_common(REASONS_SHOWN):
            lines.append(f"  {count} x {name} ran eagerly: {reason}")
        if (more := len(self.eager_reasons) - REASONS_SHOWN) > 0:
            lines.append(f"  and {more} more in eager_reasons")
        for reason, count in self.reasons.most_common(REASONS_SHOWN):
            lines.append(f"  {count} x not replayed: {reason}")
        return "\n".join(lines)


class VariantTag:
    """Stands for a variant in the counts, without keeping its memory alive."""


class Journal:
    """A context's stats and latest events.

    Its parts are made when first asked for, since a context around one small call must be cheap.
    """

    # How many events have been dropped, to keep the number bounded.
    forgotten = 0
    # Where the engine keeps the counts and events that Python has not yet asked for.
    log: Any = None
    # If so, the end of the context brings `stats` up to date, since someone may hold them.
    has_handed_out_stats = False

    def __init__(self) -> None:
        # The arguments of the latest calls of `count_replay`.
        self._uncounted: list[tuple[Counts, bool, VariantTag | None]] = []

    @property
    def stats(self) -> Stats:
        self._count_replays()
        return self._stats

    @cached_property
    def _stats(self) -> Stats:
        return Stats()

    @cached_property
    def events(self) -> deque[Event]:
        return deque(maxlen=MAX_EVENTS)

    @cached_property
    def _variants(self) -> weakref.WeakSet[VariantTag]:
        return weakref.WeakSet()

    def count(self, counts: Counts) -> None:
        stats = self._stats
        stats.kernels += counts.kernels
        stats.compiled += counts.compiled
        stats.fused_ops += counts.fused_ops
        stats.discarded_ops += counts.discarded_ops
        stats.library_ops += counts.library_ops
        if counts.eager_reasons:
            stats.eager_ops += sum(counts.eager_reasons.values())
            stats.eager_reasons.update(counts.eager_reasons)
        for reason, calls in counts.reasons.items():
            self.count_reason(reason, calls)

    def count_reason(self, reason: str, calls: int = 1) -> None:
        """Count calls that were not replayed."""
        reasons = self._stats.reasons
        has_room = reason in reasons or len(reasons) < MAX_REASONS
        reasons[reason if has_room else "other reasons"] += calls

    def count_replay(self, counts: Counts, ran_graphs: bool, variant: VariantTag | None) -> None:
        """Count a replay. That is put off while nobody holds the stats, as most are never read."""
        self._uncounted.append((counts, ran_graphs, variant))
        if self.has_handed_out_stats or len(self._uncounted) > MAX_UNCOUNTED:
            self._count_replays()

    def _count_replays(self) -> None:
        uncounted, self._uncounted = self._uncounted, []
        for counts, ran_graphs, variant in uncounted:
            self.count(counts)
            self._stats.replays += 1
            self._stats.cuda_graphs += ran_graphs
            if variant:
                self.count_variant(variant)

    def count_variant(self, variant: VariantTag) -> None:
        """Count a variant that has been made or replayed, unless it has been counted before."""
        if variant not in self._variants:
            self._variants.add(variant)
            self._stats.variants += 1

    def keep(self, events: Sequence[Event], forgotten: int = 0) -> None:
        self.forgotten += forgotten + max(0, len(self.events) + len(events) - MAX_EVENTS)
        self.events.extend(events)
