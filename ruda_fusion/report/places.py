"""Numbers the source lines and the modules that a document refers to."""

import linecache
from itertools import pairwise
from pathlib import PurePath
from typing import Any

from ruda_fusion.trace.lines import Line, ModulePath

_INSTALLED = ("site-packages", "dist-packages")


class SourcePlaces:
    """A document's "lines" and "modules", which grow as they are referred to."""

    def __init__(self) -> None:
        self.lines: list[dict[str, Any]] = []
        self._lines: dict[tuple[str, int, str], int] = {}
        self._modules: dict[ModulePath, int] = {}

    @property
    def modules(self) -> list[dict[str, Any]]:
        return [{"path": path, "classes": list(classes)} for path, classes in self._modules]

    def line(self, line: Line | None, is_quoted: bool = True) -> int | None:
        if line is None:
            return None
        file, number, function = key = line[:3]
        if key not in self._lines:
            self._lines[key] = len(self.lines)
            text = linecache.getline(file, number).strip() if is_quoted else ""
            place = {"file": file, "number": number, "function": function}
            self.lines.append(place | {"text": text, "package": _package_of(file)})
        return self._lines[key]

    def origin(self, line: Line | None) -> dict[str, Any]:
        """The keys that say where an op comes from."""
        module = line.module if line else None
        return {
            "line": self.line(line),
            "module": module and self._modules.setdefault(module, len(self._modules)),
            "gradient": bool(line and line.is_gradient),
        }


def _package_of(file: str) -> str | None:
    """The installed package that has this file, whose code the user is not expected to edit."""
    inside = [name for folder, name in pairwise(PurePath(file).parts) if folder in _INSTALLED]
    return inside[-1].removesuffix(".py") if inside else None
