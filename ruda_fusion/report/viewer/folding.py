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
    """Consecutive copies of one sequence of items, of which one is drawn at a time, in a frame."""

    copies: list[list["Item"]]
    # If it is set, there is one copy: the steps of a replay, at this position in "plans".
    plan: int | None = None


# An int is the position of a step in the document.
Item = int | Repeat


def fold(steps: Sequence[Document]) -> list[Item]:
    """Return the steps that ran, with consecutive repeats folded.

    Short periods fold first. So the layers fold inside each iteration of a loop, and then the
    iterations fold. A replay's steps fold apart from those around them.
    """
    # Items that look alike get the same code.
    numbers: dict[Hashable, int] = {}
    items, codes = list[Item](), list[int]()
    ran = (at for at, step in enumerate(steps) if step["calls"])
    for plan, group in itertools.groupby(ran, lambda at: steps[at].get("plan")):
        own = list(group)
        looks = [(steps[at]["name"], steps[at]["reason"], len(steps[at]["calls"])) for at in own]
        alike = [numbers.setdefault(look, len(numbers)) for look in looks]
        if plan is None:
            items += own
            codes += alike
        else:
            codes.append(numbers.setdefault(("plan", *alike), len(numbers)))
            items.append(Repeat([_folded([*own], alike, numbers)], plan))
    return _folded(items, codes, numbers)


def _folded(items: list[Item], codes: list[int], numbers: dict[Hashable, int]) -> list[Item]:
    while found := _shortest_repeats(codes, [len(list(flatten([item]))) for item in items]):
        for start, period, count in reversed(found):
            starts = range(start, start + period * count, period)
            whole = slice(start, starts.stop)
            items[whole] = [Repeat([items[at : at + period] for at in starts])]
            codes[whole] = [
                numbers.setdefault((count, *codes[start : start + period]), len(numbers))
            ]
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


def caption(repeat: Repeat, document: Document) -> str:
    """What a frame says of itself."""
    if repeat.plan is None:
        return f"{len(repeat.copies)} times"
    plan = document["plans"][repeat.plan]
    times = f", {plan['runs']} times" if plan["runs"] > 1 else ""
    sizes = "; it may have run at other sizes than these" if plan["other_sizes"] else ""
    return f"replay of {plan['name']}{times}{sizes}"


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
