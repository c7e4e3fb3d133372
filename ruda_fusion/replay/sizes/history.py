"""The numbers that a function's recordings have met. They tell which should be symbols."""

import itertools
from collections.abc import Hashable

from ruda_fusion.caching.lru import Lru

MAX_PLACES = 2**14
# A number is compared with its values in so many earlier recordings.
MAX_VALUES = 6

# How a number differs from its earlier values: pairs of a recording and a difference.
Changes = tuple[tuple[int, float], ...]


class NumberHistory:
    """The latest values at each *place*, such as the second size of `kwargs["mask"]`.

    A wrong guess costs one more recording, and never a wrong result.
    """

    def __init__(self) -> None:
        self._values: Lru[Hashable, dict[int, float]] = Lru(MAX_PLACES)
        self._recordings = itertools.count()

    def start_recording(self) -> int:
        return next(self._recordings)

    def note(self, recording: int, place: Hashable, value: float) -> Changes | None:
        """How the value has changed, or None if it has not.

        Numbers with equal changes have kept their distance so far, as `n` and `n + 1` do.
        """
        if (known := self._values.get(place)) is None:
            self._values[place] = {recording: value}
            return None
        earlier = [*known.items()][-MAX_VALUES:]
        self._values[place] = dict(earlier) | {recording: value}
        # The difference of two infinities would be NaN.
        changes = tuple(
            (at, 0 if repr(value) == repr(own) else value - own)
            for at, own in earlier
            if at != recording
        )
        return changes if any(difference for _, difference in changes) else None

    def forget(self) -> None:
        """The next recording will have no symbols."""
        self._values = Lru(MAX_PLACES)
