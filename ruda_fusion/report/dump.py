"""Write a journal to a file, in the format that its suffix names."""

import json
import os
from collections.abc import Callable
from pathlib import Path

from ruda_fusion.report.document import Document, describe
from ruda_fusion.report.journal import Journal

_COLOURS = {"kernel": "palegreen", "library": "lightblue", "eager": "lightsalmon"}


def _text(document: Document) -> str:
    lines = [", ".join(f"{name} {count}" for name, count in document["stats"].items())]
    lines += [
        f"{r['count']} x {r['op']} ran eagerly: {r['reason']}" for r in document["eager_reasons"]
    ]
    if document["forgotten_events"]:
        lines.append(f"The first {document['forgotten_events']} events are no longer kept.")
    lines.append("")
    for number, step in enumerate(document["steps"]):
        source = f" (source {step['kernel']})" if "kernel" in step else ""
        after = f", after {', '.join(map(str, step['inputs']))}" if step["inputs"] else ""
        lines.append(f"{number}. {step['kind']} {step['name']}{source}{after}: {step['reason']}")
        lines += [f"      {op}" for op in step["ops"]]
    for number, kernel in enumerate(document["kernels"]):
        lines += ["", f"--- source {number}: {kernel['name']} ---", "", kernel["source"]]
    return "\n".join(lines) + "\n"


def _json(document: Document) -> str:
    return json.dumps(document, indent=1) + "\n"


def _dot(document: Document) -> str:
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


_FORMATS: dict[str, Callable[[Document], str]] = {".txt": _text, ".json": _json, ".dot": _dot}


def check_suffix(path: str | os.PathLike[str]) -> str:
    suffix = Path(path).suffix.lower()
    if suffix not in _FORMATS:
        raise ValueError(f"cannot dump to {os.fspath(path)!r}; use one of: {', '.join(_FORMATS)}")
    return suffix


def dump(journal: Journal, path: str | os.PathLike[str]) -> None:
    Path(path).write_text(_FORMATS[check_suffix(path)](describe(journal)), encoding="utf-8")
