"""Warnings that a process gives once, at the line of the program that brought them about."""

import sys
import warnings
from typing import Any

_given: set[str] = set()


def warn_once(message: str, kind: str | None = None) -> None:
    """Warn, unless this message or another of the same `kind` has been given."""
    if (kind := kind or message) in _given:
        return
    _given.add(kind)
    frame: Any = sys._getframe()
    level = 1
    while frame.f_back and str(frame.f_globals.get("__name__")).startswith("ruda_fusion."):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)
