"""A context's counts, and its history."""

import weakref
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any, cast

from ruda_fusion.report.changes import changes_as_text
from ruda_fusion.report.history import History, tally
from ruda_fusion.trace.events import Callee, Counts, Miss

REASONS_SHOWN = 10
# Of the reasons for which calls were not replayed, so many different ones are counted.
MAX_REASONS = 256
# So many calls may wait to be counted.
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

    # What its text takes the changes from. It is no field, so it is neither compared nor copied.
    _history = cast(History | None, None)

    def __getstate__(self) -> dict[str, Any]:
        return {f.name: getattr(self, f.name) for f in fields(self)}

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
        return "\n".join(lines + (changes_as_text(self._history) if self._history else []))


class VariantTag:
    """Stands for a variant in the counts, without keeping its memory alive."""


# A call that was replayed: its callee, what it adds, whether it ran CUDA graphs, and its variant.
_Replay = tuple[Callee, Counts, bool, VariantTag | None]


class Journal:
    """A context's stats and history.

    Its parts are made when first asked for, since a context around one small call must be cheap.
    """

    # Where the engine keeps the counts and events that Python has not yet asked for.
    log: Any = None
    # If so, the end of the context brings `stats` up to date, since someone may hold them.
    has_handed_out_stats = False
    # A lazy device that has recorded ops for it sets this to a function that runs them.
    run_pending: Callable[[], object] | None = None

    def __init__(self) -> None:
        # The latest calls. They wait while nobody holds the stats, as most are never read.
        self._uncounted: list[Miss | _Replay] = []

    @property
    def stats(self) -> Stats:
        self._count_calls()
        return self._stats

    @cached_property
    def _stats(self) -> Stats:
        return Stats()

    @cached_property
    def history(self) -> History:
        self._stats._history = history = History()
        return history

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
        for miss, calls in counts.misses.items():
            self._count_miss(miss, calls)

    def count_call(self, call: Miss | _Replay) -> None:
        """Count a call that was replayed, or one that was not."""
        self._uncounted.append(call)
        if self.has_handed_out_stats or len(self._uncounted) > MAX_UNCOUNTED:
            self._count_calls()

    def count_recording(self, callee: Callee) -> None:
        self._stats.recordings += 1
        tally(self.history.recordings, callee)

    def count_variant(self, variant: VariantTag) -> None:
        """Count a variant that has been made or replayed, unless it has been counted before."""
        if variant not in self._variants:
            self._variants.add(variant)
            self._stats.variants += 1

    def _count_calls(self) -> None:
        uncounted, self._uncounted = self._uncounted, []
        for call in uncounted:
            if len(call) == 2:
                self._count_miss(call, 1)
            else:
                self._count_replay(*call)

    def _count_miss(self, miss: Miss, calls: int) -> None:
        tally(self.history.misses, miss, calls)
        reasons, reason = self._stats.reasons, str(miss[1])
        has_room = reason in reasons or len(reasons) < MAX_REASONS
        reasons[reason if has_room else "other reasons"] += calls

    def _count_replay(
        self, callee: Callee, counts: Counts, ran_graphs: bool, variant: VariantTag | None
    ) -> None:
        tally(self.history.replays, (callee, ran_graphs))
        self.count(counts)
        self._stats.replays += 1
        self._stats.cuda_graphs += ran_graphs
        if variant:
            self.count_variant(variant)
