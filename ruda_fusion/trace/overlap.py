"""Whether an op in place writes elements that it also reads through another operand.

Its result would then depend on the order of the writes, so it is left to PyTorch, which refuses
most such calls. Views that only interleave, as in `x[:, 0] += x[:, 1]`, share no element.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from ruda_fusion.trace.ops import Layout, Op


class Place(NamedTuple):
    """Where an operand lies. Equal places have the same elements in the same order."""

    slot: int
    layout: Layout
    offset: int
    # False if those numbers are symbolic. The operand may then lie anywhere in its slot.
    is_known: bool = True

    @property
    def bounds(self) -> tuple[float, float]:
        """The first byte, and the one past the last."""
        if not self.is_known:
            return 0, math.inf
        start = self.offset * self.layout.dtype.itemsize
        return start, start + self.layout.span

    def steps(self) -> list[tuple[int, int]]:
        """The size of each axis, and its stride in bytes."""
        shape, strides, dtype = self.layout
        return [
            (size, stride * dtype.itemsize) for size, stride in zip(shape, strides, strict=True)
        ]


def may_overlap(op: Op, places: Sequence[Place]) -> bool:
    # An elementwise op may read each element just where it writes it.
    twin = places[op.written[0]] if op.elementwise and len(op.written) == 1 else None
    written = set(op.written)
    used = [
        at for at, own in enumerate(places) if own.layout.span and (at in written or own != twin)
    ]
    # The views of one flat buffer may be thousands, so each meets only those whose range it cuts.
    open_ranges: list[int] = []
    for at in sorted(used, key=lambda at: (places[at].slot, places[at].bounds)):
        own = places[at]
        open_ranges = [
            other
            for other in open_ranges
            if places[other].slot == own.slot and places[other].bounds[1] > own.bounds[0]
        ]
        for other in open_ranges:
            if not written.isdisjoint((at, other)) and not _interleave(own, places[other]):
                return True
        open_ranges.append(at)
    return False


def _interleave(a: Place, b: Place) -> bool:
    """Whether, modulo one of their strides, the two take bytes from separate ranges."""
    if not (a.is_known and b.is_known):
        return False

    def width(place: Place, period: int) -> int:
        steps = ((size - 1) * stride for size, stride in place.steps() if stride % period)
        return sum(steps, place.layout.dtype.itemsize)

    distance = b.bounds[0] - a.bounds[0]
    periods = {stride for size, stride in (*a.steps(), *b.steps()) if size > 1 and stride}
    return any(width(a, p) <= distance % p <= p - width(b, p) for p in periods)
