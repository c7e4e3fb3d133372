"""Find the modules that a program makes anew for a few calls, as a solver does with its function.

What is learnt of a module dies with it, so each would be recorded and compiled again, at a loss.
Once one has died within the context that first called it, and before its replays have paid, those
that take its place are recorded only after many calls.
"""

import gc
import weakref
from typing import Any

from ruda_fusion.caching.lru import Lru
from ruda_fusion.engine import binary
from ruda_fusion.trace.lines import Line, current_line

MAX_ROLES = 256

# The roles that temporaries are known to fill. Each is a callee's name and the line that calls it.
_roles: Lru[tuple[str, Line | None], bool] = Lru(MAX_ROLES)
# What the collector has told its callbacks, by phase. The latest phase is last.
_phases: dict[str, Any] = {}


class Lifetime:
    """That of a module or a function, from its first call on."""

    def __init__(self, name: str) -> None:
        self._role = name, current_line()
        self._journals = [weakref.ref(own) for own in binary.module.journals()[:1]]
        self.is_likely_short = bool(_roles.get(self._role))

    def end_in_debt(self) -> None:
        """A death that the collector finds does not count, since its time depends on the caches."""
        is_collecting = list(_phases)[-1:] == ["start"]
        if not is_collecting and any(own() in binary.module.journals() for own in self._journals):
            _roles[self._role] = True


def install() -> None:
    """The callbacks are C functions, since Ctrl-C could be lost in one of Python's."""
    gc.callbacks.extend([_phases.pop, _phases.__setitem__])
