"""Sums a document's times and bytes: by the steps that are alike, and by source line."""

import re
from collections.abc import Hashable
from typing import Any

from ruda_fusion.report.costs import runs_of
from ruda_fusion.report.document import Document
from ruda_fusion.report.steps import Record

_LAYER_NUMBER = re.compile(r"(?<=\.)\d+(?=\.|$)")


class _Totals:
    """Rows of sums. Each lists its steps, with the costliest first."""

    def __init__(self, document: Document) -> None:
        self._steps, self._plans = document["steps"], document["plans"]
        self._has_times = document["profile"] is not None
        self._rows: dict[Hashable, Record] = {}

    def add(self, key: Hashable, at: int, share: float = 1, **labels: Any) -> None:
        step = self._steps[at]
        sums = dict.fromkeys(
            ("count", "moved_bytes", "seconds", "floor_seconds", "idle_seconds"), 0
        )
        row = self._rows.setdefault(key, {**labels, "steps": [], **sums})
        runs, timed = runs_of(step, self._plans), step.get("timed_runs", 0)
        row["steps"].append(at)
        row["count"] += runs
        row["moved_bytes"] += share * runs * step.get("moved_bytes", 0)
        row["seconds"] += share * timed * step.get("seconds", 0)
        row["floor_seconds"] += share * timed * step.get("floor_seconds", 0)
        row["idle_seconds"] += share * step.get("idle_seconds", 0)

    def ranked(self) -> list[Record]:
        measure = "seconds" if self._has_times else "moved_bytes"
        for row in self._rows.values():
            row["steps"].sort(key=lambda at: -self._steps[at].get(measure, 0))
        return sorted(self._rows.values(), key=lambda row: (-row[measure], -row["moved_bytes"]))


def totals_by_step(document: Document) -> list[Record]:
    """Steps are alike if they have one name and line, and the same place in a model's layers."""
    totals = _Totals(document)
    paths = [_LAYER_NUMBER.sub("*", module["path"]) for module in document["modules"]]
    for at, step in enumerate(document["steps"]):
        if step["calls"]:
            module = step.get("module")
            labels = {
                "kind": step["kind"],
                "name": step["name"],
                "line": step.get("main_line", step["line"]),
                "module": None if module is None else paths[module],
                "gradient": step.get("gradient", False),
            }
            totals.add(tuple(labels.values()), at, **labels)
    return totals.ranked()


def totals_by_line(document: Document) -> list[Record]:
    """A kernel's time is shared equally among its main ops. A line includes its gradients."""
    totals = _Totals(document)
    for at, step in enumerate(document["steps"]):
        lines = [document["calls"][call]["line"] for call in step.get("main_calls", step["calls"])]
        for line in dict.fromkeys(lines):
            if line is not None and not step.get("recorded"):
                totals.add(line, at, lines.count(line) / len(lines), line=line)
    return totals.ranked()
