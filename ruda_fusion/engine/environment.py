"""The settings that every context reads."""

import functools
import os
from collections.abc import Callable, Iterator
from typing import Any

RECORDERS = ("auto", "native", "python")


def _reader(name: str) -> Callable[[], Any]:
    """Its value, encoded. `os.environ.get` takes a tenth of the time that a context does."""
    environment: Any = os.environ
    return functools.partial(environment._data.get, environment.encodekey(name))


def reader(*names: str) -> Callable[[], Iterator[Any]]:
    """The same for several variables."""
    environment: Any = os.environ
    get, keys = environment._data.get, list(map(environment.encodekey, names))
    return functools.partial(map, get, keys)


raw_disable, raw_recorder = _reader("RUDA_FUSION_DISABLE"), _reader("RUDA_FUSION_RECORDER")


@functools.cache
def is_on(raw: Any) -> bool:
    return os.fsdecode(raw or "").lower() not in ("", "0", "false", "no", "off")


@functools.cache
def recorder_named(raw: Any) -> str:
    chosen = os.fsdecode(raw or "").strip().lower() or "auto"
    if chosen not in RECORDERS:
        raise ValueError(f"RUDA_FUSION_RECORDER is {chosen!r}; use one of: {', '.join(RECORDERS)}")
    return chosen
