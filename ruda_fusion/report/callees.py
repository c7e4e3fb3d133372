"""Lists each module's and function's replays, and why its other calls were not replayed."""

from ruda_fusion.report.advice import is_editable
from ruda_fusion.report.history import History
from ruda_fusion.report.places import SourcePlaces
from ruda_fusion.report.steps import Record
from ruda_fusion.trace.events import Callee, Reason

# A first call is often refused for work that it does only once, such as an import. So a reason gets
# advice only when it has come up this often.
MIN_MISSES = 2


def list_callees(history: History, places: SourcePlaces) -> list[Record]:
    """Return the document's "callees", with the most called first."""
    records: dict[Callee, Record] = {}

    def record(callee: Callee) -> Record:
        counts = {"replays": 0, "cuda_graphs": 0, "recordings": 0, "misses": []}
        return records.setdefault(
            callee, {"name": callee.name, "line": places.line(callee.line), **counts}
        )

    for (callee, ran_graphs), count in list(history.replays.items()):
        record(callee)["replays"] += count
        record(callee)["cuda_graphs"] += count * ran_graphs
    for callee, count in list(history.recordings.items()):
        record(callee)["recordings"] += count
    for (callee, text), count in sorted(history.misses.items(), key=lambda item: -item[1]):
        reason = text if isinstance(text, Reason) else Reason(text)
        # The text of the program enters a dump only if the context has asked for lines.
        line = places.line(reason.line, is_quoted=callee.line is not None)
        fits = count >= MIN_MISSES and is_editable(None if line is None else places.lines[line])
        advice = reason.advice if fits else ""
        miss = {"reason": str(reason), "line": line, "advice": advice, "count": count}
        record(callee)["misses"].append(miss)
    return sorted(
        records.values(), key=lambda own: -own["replays"] - sum(m["count"] for m in own["misses"])
    )
