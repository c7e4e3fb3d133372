"""A context's options: from its arguments, then from `RUDA_FUSION_*` variables, then defaults."""

import functools
from typing import Any

from ruda_fusion.caching import store
from ruda_fusion.codegen import BACKENDS
from ruda_fusion.environment import is_on, reader, word_in
from ruda_fusion.trace.options import EAGER, Options

NUMERICS = ("eager", "exact", "fast")
VARIABLES = {name: f"RUDA_FUSION_{name.upper()}" for name in Options._fields}
KNOWN_VARIABLES = {
    *VARIABLES.values(),
    *(f"RUDA_FUSION_{name}" for name in ("DISABLE", "CACHE", "CACHE_SIZE")),
}

_read_variables = reader(*VARIABLES.values())


def options_from(*arguments: Any) -> Options:
    """The options for these arguments.

    There is one for each option, None where it was not given.
    """
    return _settle(arguments, *_read_variables())


def switch(name: str, given: Any) -> bool:
    """A boolean argument's value. A string is refused, since even "false" would count as true."""
    if isinstance(given, (str, bytes)):
        raise TypeError(f"{name} must be True or False, not the string {given!r}")
    return bool(given)


@functools.cache
def _settle(arguments: tuple[Any, ...], *variables: Any) -> Options:
    store.max_bytes()  # a mistake there is better raised now than in a flush
    choices = {"backend": (*BACKENDS, EAGER), "numerics": NUMERICS}
    chosen: dict[str, Any] = {}
    for (name, variable), given, raw in zip(VARIABLES.items(), arguments, variables, strict=True):
        if name not in choices and given is None:
            chosen[name] = is_on(variable, raw) if word_in(raw) else Options._field_defaults[name]
        elif name not in choices:
            chosen[name] = switch(name, given)
        elif given is not None or word_in(raw):
            value = chosen[name] = word_in(raw) if given is None else given
            if value not in choices[name]:
                where = f" in {variable}" if given is None else ""
                known = ", ".join(choices[name])
                raise ValueError(f"unknown {name} {value!r}{where}; use one of: {known}")
    return Options(**chosen | {"lines": chosen["lines"] or chosen["verify"]})
