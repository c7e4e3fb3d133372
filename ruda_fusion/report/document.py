"""Turns a journal into a *document*: the plain data that a JSON dump holds.

The document is a stored format, which docs/viewer.md describes. Keys may be added to a version, but
no key may change its meaning.
"""

from collections.abc import Callable
from typing import Any

from ruda_fusion.report.callees import list_callees
from ruda_fusion.report.changes import best_changes
from ruda_fusion.report.costs import ranked_costs
from ruda_fusion.report.journal import Journal
from ruda_fusion.report.places import SourcePlaces
from ruda_fusion.report.steps import StepGraphs
from ruda_fusion.report.timing import PeakRates, add_times

FORMAT = "ruda-fusion dump"
VERSION = 1

Document = dict[str, Any]


def describe(journal: Journal, profile: Any, rates_of: Callable[[str], PeakRates]) -> Document:
    """Return the document for a journal, with times unless the profile is None."""
    stats, history, places = journal.stats, journal.history, SourcePlaces()
    graphs = StepGraphs(history.latest_events(), places, is_brief=False)
    times = None if profile is None else add_times(graphs.ranges, profile, rates_of)
    is_gpu = times is not None and times["device"] == "gpu"
    costs = ranked_costs(graphs.steps, graphs.plans, places.lines, is_gpu)
    callees = list_callees(history, places)
    return {
        "format": FORMAT,
        "version": VERSION,
        "stats": stats.counts(),
        "eager_reasons": [
            {"op": op, "reason": why, "count": count}
            for (op, why), count in stats.eager_reasons.most_common()
        ],
        "forgotten_events": history.forgotten,
        "steps": graphs.steps,
        "kernels": [{"name": code.name, "source": code.source} for code in graphs.kernels],
        "calls": graphs.calls,
        "lines": places.lines,
        "modules": places.modules,
        "plans": graphs.plans,
        "callees": callees,
        "costs": costs,
        "changes": best_changes(costs, callees, graphs.steps),
        "profile": times,
    }


def completed(document: Document) -> Document:
    """Return a document of any release with all the lists that one of this release has."""
    return {"modules": [], "plans": [], "callees": [], "changes": [], "profile": None} | document
