"""Read `RUDA_FUSION_*` variables quickly. `os.environ.get` takes a tenth of a context's time."""

import functools
import os
from collections.abc import Callable, Iterator
from typing import Any

_environment: Any = os.environ


def reader(*names: str) -> Callable[[], Iterator[Any]]:
    """A function that gives each variable's value as the system encodes it, or None."""
    return functools.partial(map, _environment._data.get, list(map(_environment.encodekey, names)))


@functools.cache
def is_on(raw: Any) -> bool:
    """Whether a switch with this encoded value is on."""
    return os.fsdecode(raw or "").lower() not in ("", "0", "false", "no", "off")


_raw_disable = functools.partial(
    _environment._data.get, _environment.encodekey("RUDA_FUSION_DISABLE")
)


def is_disabled() -> bool:
    """Whether `RUDA_FUSION_DISABLE` turns every context off."""
    return is_on(_raw_disable())
