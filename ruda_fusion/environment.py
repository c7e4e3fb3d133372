"""Read `RUDA_FUSION_*` variables quickly. `os.environ.get` takes a tenth of a context's time."""

import functools
import os
from collections.abc import Callable, Iterator
from typing import Any

_ON = ("1", "true", "t", "yes", "y", "on")
_OFF = ("0", "false", "f", "no", "n", "off")
_DISABLE = "RUDA_FUSION_DISABLE"

_environment: Any = os.environ


def reader(*names: str) -> Callable[[], Iterator[Any]]:
    """A function that gives each variable's value as the system encodes it, or None."""
    return functools.partial(map, _environment._data.get, list(map(_environment.encodekey, names)))


def word_in(raw: str | bytes | None) -> str:
    """A value in lower case, without the spaces or the carriage return that a file may add."""
    return os.fsdecode(raw or "").strip().lower()


@functools.cache
def is_on(name: str, raw: str | bytes | None) -> bool:
    """Whether the switch of this name is on, given its value. An empty one is off."""
    if (word := word_in(raw)) and word not in (*_ON, *_OFF):
        raise ValueError(f"{name} is {word!r}; use 1, true, yes or on, or 0, false, no or off")
    return word in _ON


_raw_disable = functools.partial(_environment._data.get, _environment.encodekey(_DISABLE))


def is_disabled() -> bool:
    """Whether `RUDA_FUSION_DISABLE` turns every context off."""
    return is_on(_DISABLE, _raw_disable())
