"""Guess which numbers of a trace are free sizes, from the values that they have had.

A wrong guess costs one more compilation, never a wrong result: the pattern is itself a guard.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ruda_fusion.symbolic.expr import Int
from ruda_fusion.symbolic.guards import Guards
from ruda_fusion.symbolic.postfix import Evaluator

History = tuple[int, ...]
# A larger number is no size, and arithmetic on it would soon overflow. It stays a constant.
MAX_SIZE = 2**40


class Pattern(NamedTuple):
    """An expression for each of a trace's numbers, and for each number that its template is given.

    A flush gives a template the trace's own numbers. A replay gives it only its symbols.
    """

    guards: Guards
    numbers: Sequence[Int]
    inputs: Sequence[Int]

    @staticmethod
    def fitted(samples: Sequence[Sequence[int]]) -> "Pattern":
        numbers = fit(samples, guards := Guards())
        return Pattern(guards, numbers, numbers)

    def evaluator(self, wanted: Sequence[Int]) -> Evaluator:
        return self.guards.evaluator(self.inputs, wanted)


def fit(samples: Sequence[Sequence[int]], guards: Guards) -> list[Int]:
    """One expression for each position, true of every sample. The last sample gives the hints."""
    if len(samples) == 1:
        return list(samples[0])
    histories: list[History] = list(zip(*samples, strict=True))
    known: dict[History, Int] = {}
    changing = dict.fromkeys(
        own for own in histories if len(set(own)) > 1 and max(map(abs, own)) <= MAX_SIZE
    )
    # Small ones first, so that a length becomes the symbol and not the strides made from it.
    for history in sorted(changing, key=lambda history: sum(map(abs, history))):
        found = next(_relations(history, known), None)
        if found is None:
            least = min(*history, 1) if min(history) >= 0 else -(2**63)
            found = guards.symbol(histories.index(history), history[-1], least)
        known[history] = found
    return [known.get(history, history[-1]) for history in histories]


def _relations(history: History, known: dict[History, Int]) -> Iterator[Int]:
    """Ways to make `history` from earlier ones, the likeliest first."""
    lines = [(*line, known[other]) for other in known if (line := _line(other, history))]
    yield from (slope * size for slope, shift, size in reversed(lines) if shift == 0)
    pairs = list(itertools.combinations_with_replacement(known, 2))
    for a, b in pairs:
        line = _line(tuple(x * y for x, y in zip(a, b, strict=True)), history)
        if line and line[1] == 0:
            yield line[0] * known[a] * known[b]
    for a, b in pairs:
        if all(x + y == z for x, y, z in zip(a, b, history, strict=True)):
            yield known[a] + known[b]
    for slope, shift, size in sorted(lines, key=lambda line: abs(line[0])):
        yield slope * size + shift


def _line(xs: History, ys: History) -> tuple[int, int] | None:
    """The whole slope and the shift of a line through all the points."""
    other = next((at for at, x in enumerate(xs) if x != xs[0]), None)
    if other is None:
        return None
    slope = (ys[other] - ys[0]) // (xs[other] - xs[0])
    shift = ys[0] - slope * xs[0]
    return (
        (slope, shift) if all(slope * x + shift == y for x, y in zip(xs, ys, strict=True)) else None
    )
