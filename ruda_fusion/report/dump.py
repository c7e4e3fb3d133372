"""Writes a document to a file, in the format that the file's suffix names."""

import json
import os
from collections.abc import Callable, Iterator
from pathlib import Path

from ruda_fusion.report.changes import format_changes
from ruda_fusion.report.document import Document, completed
from ruda_fusion.report.text import format_seconds, location
from ruda_fusion.report.totals import totals_by_step
from ruda_fusion.report.viewer.layout import layout_library
from ruda_fusion.report.viewer.page import page
from ruda_fusion.report.viewer.svg import picture

_COLOURS = {"kernel": "palegreen", "library": "lightblue", "eager": "lightsalmon"}


def _summary(document: Document) -> Iterator[str]:
    lines = document["lines"]
    yield ", ".join(f"{name} {count}" for name, count in document["stats"].items())
    for own in document["eager_reasons"]:
        yield f"{own['count']} x {own['op']} ran eagerly: {own['reason']}"
    for cost in document["costs"]:
        where = location(lines, cost["line"])
        yield f"{cost['count']} x {cost['op']}{where} costs fusion. {cost['advice']}".rstrip()
    for callee in document["callees"]:
        yield f"{callee['replays']} x {callee['name']} replayed{location(lines, callee['line'])}"
        yield from (f"  {own['count']} x not replayed: {own['reason']}" for own in callee["misses"])
    for row in totals_by_step(document) if document["profile"] else ():
        took = f"took {format_seconds(row['seconds'])}"
        yield f"{row['count']} x {row['name']}{location(lines, row['line'])} {took}"
    yield from format_changes(document["changes"], lines)
    if document["forgotten_events"]:
        yield f"The first {document['forgotten_events']} events are no longer kept."


def _text(document: Document) -> str:
    lines, places = [*_summary(document), ""], document["lines"]
    for number, step in enumerate(document["steps"]):
        source = f" (source {step['kernel']})" if "kernel" in step else ""
        after = f", after {', '.join(map(str, step['inputs']))}" if step["inputs"] else ""
        reason = step["reason"] + location(places, step["line"])
        lines.append(f"{number}. {step['kind']} {step['name']}{source}{after}: {reason}")
        for op, call in zip(step["ops"], step["calls"], strict=False):
            lines.append(f"      {op}{location(places, document['calls'][call]['line'])}")
    for number, kernel in enumerate(document["kernels"]):
        lines += ["", f"--- source {number}: {kernel['name']} ---", "", kernel["source"]]
    return "\n".join(lines) + "\n"


def _json(document: Document) -> str:
    return json.dumps(document, indent=1) + "\n"


def _dot(document: Document) -> str:
    """Return the graph of steps in Graphviz's DOT language."""

    def quoted(*lines: str) -> str:
        escaped = (line.replace("\\", "\\\\").replace('"', '\\"') for line in lines)
        return '"' + "".join(f"{line}\\l" for line in escaped) + '"'

    lines = ["digraph fused {", "  node [shape=box, style=filled, fontname=monospace];"]
    for number, step in enumerate(document["steps"]):
        label = quoted(step["name"], *step["ops"], f"({step['reason']})")
        details = f"label={label}, fillcolor={_COLOURS.get(step['kind'], 'lightgrey')}"
        if "kernel" in step:
            details += (
                f", tooltip={quoted(*document['kernels'][step['kernel']]['source'].splitlines())}"
            )
        lines.append(f"  step{number} [{details}];")
        lines += [f"  step{source} -> step{number};" for source in step["inputs"]]
    return "\n".join([*lines, "}"]) + "\n"


_FORMATS: dict[str, Callable[[Document], str]] = {
    ".txt": _text,
    ".json": _json,
    ".dot": _dot,
    ".svg": picture,
    ".html": page,
}


def check_suffix(path: str | os.PathLike[str]) -> str:
    """Return the path's suffix. Raise if it is unknown, or its format needs a missing library."""
    suffix = Path(path).suffix.lower()
    if suffix not in _FORMATS:
        raise ValueError(f"cannot dump to {os.fspath(path)!r}; use one of: {', '.join(_FORMATS)}")
    if _FORMATS[suffix] in (picture, page):
        layout_library()
    return suffix


def dump(document: Document, path: str | os.PathLike[str]) -> None:
    text = _FORMATS[check_suffix(path)](completed(document))
    Path(path).write_text(text, encoding="utf-8", errors="backslashreplace", newline="\n")
