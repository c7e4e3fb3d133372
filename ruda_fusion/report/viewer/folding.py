"""Find the layers that repeat, and cut the rest into sections that are small enough to lay out."""

import itertools
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ruda_fusion.report.document import Document

# A fold must hide so many steps. Three projections in a row read better as they are.
MIN_HIDDEN = 8
LONGEST_PERIOD = 1024
CALLS_IN_A_SECTION = 80


class Repeat(NamedTuple):
    copies: list[list["Item"]]


# A step by its position.
Item = int | Repeat


def fold(steps: Sequence[Document]) -> list[Item]:
    """Short periods first, so that layers fold inside each turn of a loop, and then the turns."""
    items: list[Item] = [at for at, step in enumerate(steps) if step["calls"]]
    numbers: dict[Hashable, int] = {}

    def number(likeness: Hashable) -> int:
        return numbers.setdefault(likeness, len(numbers))

    codes = [number((s["name"], s["reason"], len(s["calls"]))) for s in steps if s["calls"]]
    while found := _shortest_repeats(codes, [len(list(flatten([item]))) for item in items]):
        for start, period, count in reversed(found):
            starts = range(start, start + period * count, period)
            whole = slice(start, starts.stop)
            items[whole] = [Repeat([items[at : at + period] for at in starts])]
            codes[whole] = [number((count, *codes[start : start + period]))]
    return items


def _shortest_repeats(codes: list[int], weights: list[int]) -> list[tuple[int, int, int]]:
    """The start, period and count of each repeat that has the shortest period."""
    array = np.array(codes)
    for period in range(1, min(len(codes) // 2, LONGEST_PERIOD) + 1):
        alike = np.concatenate([[False], array[period:] == array[:-period], [False]])
        runs = np.flatnonzero(alike[1:] != alike[:-1]).reshape(-1, 2)
        found, end = [], 0
        for first, last in runs[runs[:, 1] - runs[:, 0] >= period].tolist():
            start = max(first, end)
            count = (last - start) // period + 1
            if (count - 1) * sum(weights[start : start + period]) >= MIN_HIDDEN:
                found.append((start, period, count))
                end = start + period * count
        if found:
            return found
    return []


def flatten(items: Sequence[Item]) -> Iterator[int]:
    for item in items:
        if isinstance(item, Repeat):
            yield from flatten(list(itertools.chain(*item.copies)))
        else:
            yield item


def stand_ins(items: Sequence[Item]) -> dict[int, int]:
    """For each step, the one that is drawn in its place."""
    drawn = {item: item for item in items if not isinstance(item, Repeat)}
    for repeat in (item for item in items if isinstance(item, Repeat)):
        first = stand_ins(repeat.copies[0])
        models = [first[step] for step in flatten(repeat.copies[0])]
        drawn.update(zip(flatten([repeat]), itertools.cycle(models)))
    return drawn


def sections(items: Sequence[Item], steps: Sequence[Document]) -> Iterator[list[int] | Repeat]:
    section: list[int] = []
    calls = 0
    for item in items:
        size = CALLS_IN_A_SECTION if isinstance(item, Repeat) else len(steps[item]["calls"])
        if section and calls + size > CALLS_IN_A_SECTION:
            yield section
            section, calls = [], 0
        if isinstance(item, Repeat):
            yield item
        else:
            section.append(item)
            calls += size
    if section:
        yield section
