"""Folds the layers that repeat, and cuts the rest into sections small enough to lay out."""

import itertools
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ruda_fusion.report.document import Document

# A fold must hide this many steps. Three projections in a row read better unfolded.
MIN_HIDDEN_STEPS = 8
# The longest sequence of items that is recognized when it repeats.
MAX_PERIOD = 1024
# A section ends before it would show more ops than this.
MAX_CALLS_PER_SECTION = 80


class Repeat(NamedTuple):
    """Consecutive copies of one sequence of items. Only the first copy is drawn."""

    copies: list[list["Item"]]


# An int is the position of a step in the document.
Item = int | Repeat


def fold(steps: Sequence[Document]) -> list[Item]:
    """Return the steps that ran, with consecutive repeats folded.

    Short periods fold first. So the layers fold inside each iteration of a loop, and then the
    iterations fold.
    """
    items: list[Item] = [at for at, step in enumerate(steps) if step["calls"]]
    numbers: dict[Hashable, int] = {}

    def number(likeness: Hashable) -> int:
        return numbers.setdefault(likeness, len(numbers))

    # Items that look alike get the same code.
    codes = [number((s["name"], s["reason"], len(s["calls"]))) for s in steps if s["calls"]]
    while found := _shortest_repeats(codes, [len(list(flatten([item]))) for item in items]):
        for start, period, count in reversed(found):
            starts = range(start, start + period * count, period)
            whole = slice(start, starts.stop)
            items[whole] = [Repeat([items[at : at + period] for at in starts])]
            codes[whole] = [number((count, *codes[start : start + period]))]
    return items


def _shortest_repeats(codes: list[int], weights: list[int]) -> list[tuple[int, int, int]]:
    """Return the (start, period, count) of each repeat that has the shortest period."""
    array = np.array(codes)
    for period in range(1, min(len(codes) // 2, MAX_PERIOD) + 1):
        alike = np.concatenate([[False], array[period:] == array[:-period], [False]])
        runs = np.flatnonzero(alike[1:] != alike[:-1]).reshape(-1, 2)
        found, end = [], 0
        for first, last in runs[runs[:, 1] - runs[:, 0] >= period].tolist():
            start = max(first, end)
            count = (last - start) // period + 1
            if (count - 1) * sum(weights[start : start + period]) >= MIN_HIDDEN_STEPS:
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
    """Map each step to the step that is drawn in its place."""
    drawn = {item: item for item in items if not isinstance(item, Repeat)}
    for repeat in (item for item in items if isinstance(item, Repeat)):
        first = stand_ins(repeat.copies[0])
        models = [first[step] for step in flatten(repeat.copies[0])]
        drawn.update(zip(flatten([repeat]), itertools.cycle(models)))
    return drawn


def sections(items: Sequence[Item], steps: Sequence[Document]) -> Iterator[list[int] | Repeat]:
    """Yield each repeat by itself, and the steps between repeats in sections."""
    section: list[int] = []
    calls = 0
    for item in items:
        size = MAX_CALLS_PER_SECTION if isinstance(item, Repeat) else len(steps[item]["calls"])
        if section and calls + size > MAX_CALLS_PER_SECTION:
            yield section
            section, calls = [], 0
        if isinstance(item, Repeat):
            yield item
        else:
            section.append(item)
            calls += size
    if section:
        yield section
