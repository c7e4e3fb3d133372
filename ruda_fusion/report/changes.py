"""Picks the few changes to a program that would gain most."""

from collections.abc import Iterator, Sequence

from ruda_fusion.report.callees import list_callees
from ruda_fusion.report.costs import ranked_costs
from ruda_fusion.report.history import History
from ruda_fusion.report.places import SourcePlaces
from ruda_fusion.report.steps import Record, StepGraphs
from ruda_fusion.report.text import location

MAX_CHANGES = 3
# Typical figures, which only put the changes in order: the bytes that a device moves in a second,
# the time to start one more step, and the time that a replay saves a call that was worth recording.
_CPU_BANDWIDTH, _GPU_BANDWIDTH, _STEP_SECONDS, _REPLAY_SECONDS = 1e10, 1e12, 1e-5, 2e-4


def best_changes(
    costs: Sequence[Record], callees: Sequence[Record], steps: Sequence[Record]
) -> list[Record]:
    """Return the document's "changes". What one edit would mend is one change."""
    changes: dict[tuple[int | str, str], Record] = {}
    gains: dict[tuple[int | str, str], float] = {}
    for gain, change in sorted(_candidates(costs, callees, steps), key=lambda own: -own[0]):
        key = change["what"] if change["line"] is None else change["line"], change["advice"]
        changes.setdefault(key, change | {"count": 0})["count"] += change["count"]
        gains[key] = gains.get(key, 0) + gain
    return [changes[key] for key in sorted(gains, key=lambda key: -gains[key])[:MAX_CHANGES]]


def _candidates(
    costs: Sequence[Record], callees: Sequence[Record], steps: Sequence[Record]
) -> Iterator[tuple[float, Record]]:
    """Each piece of advice, with an estimate of the seconds that it would gain."""
    is_gpu = any(step.get("device", "cpu") != "cpu" for step in steps)
    bandwidth = _GPU_BANDWIDTH if is_gpu else _CPU_BANDWIDTH
    for cost in filter(lambda cost: cost["advice"], costs):
        estimate = cost["moved_bytes"] / bandwidth + cost["count"] * _STEP_SECONDS
        what = f"{cost['op']} cuts a chain" if cost["moved_bytes"] else f"{cost['op']} is not fused"
        yield cost.get("seconds", estimate), _change(what, cost) | {"step": cost["steps"][0]}
    for callee in callees:
        for miss in filter(lambda miss: miss["advice"], callee["misses"]):
            what = f"{callee['name']} is kept from replaying"
            yield miss["count"] * _REPLAY_SECONDS, _change(what, miss) | {"step": None}


def _change(what: str, source: Record) -> Record:
    return {"what": what} | {key: source[key] for key in ("line", "count", "advice")}


def format_changes(changes: Sequence[Record], lines: Sequence[Record]) -> list[str]:
    """Return a heading and a line of text for each change, or nothing if there are none."""
    if not changes:
        return []
    has_lines = all(change["line"] is not None for change in changes)
    hint = "" if has_lines else " (fuse(lines=True) names their lines)"
    return [f"The changes that would gain most{hint}:"] + [
        f"  {rank}. {own['count']} x {own['what']}{location(lines, own['line'])}. {own['advice']}"
        for rank, own in enumerate(changes, 1)
    ]


def changes_as_text(history: History) -> list[str]:
    """What a context's stats end with."""
    places = SourcePlaces()
    graphs = StepGraphs(history.latest_events(), places, is_brief=True)
    costs = ranked_costs(graphs.steps, graphs.plans, places.lines)
    changes = best_changes(costs, list_callees(history, places), graphs.steps)
    return format_changes(changes, places.lines)
