"""What has been worked out for inputs that differ only in their numbers."""

from collections import deque
from collections.abc import Hashable, Sequence
from typing import Generic, TypeVar

from ruda_fusion.symbolic.evaluator import Evaluator

Answer = TypeVar("Answer")

MAX_ANSWERS = 64
MAX_SAMPLES = 16


class ShapeCache(Generic[Answer]):
    def __init__(self, kin: "ShapeCache[Answer] | None" = None) -> None:
        """It shares its samples with `kin`, and no answers."""
        self._answers: deque[tuple[Evaluator, Answer]] = deque(maxlen=MAX_ANSWERS)
        self._misses: deque[tuple[Hashable, Sequence[int]]] = (
            kin._misses if kin else deque(maxlen=MAX_ANSWERS)
        )

    def find(self, numbers: Sequence[int]) -> tuple[Answer, tuple[int, ...]] | None:
        """The oldest answer whose guards pass, and its own numbers."""
        for evaluate, answer in self._answers:
            if (filled := evaluate(numbers)) is not None:
                return answer, filled
        return None

    def replace(self, old: Answer, evaluate: Evaluator, new: Answer) -> None:
        for at, (_, answer) in enumerate(list(self._answers)):
            if answer is old:
                self._answers[at] = evaluate, new

    def samples(self, numbers: Sequence[int], pattern: Hashable = None) -> list[Sequence[int]]:
        """The numbers of this pattern that needed new answers, and last these."""
        alike = [sample for other, sample in self._misses if other == pattern]
        return [*alike[-MAX_SAMPLES:], numbers]

    def add(
        self, evaluate: Evaluator, answer: Answer, numbers: Sequence[int], pattern: Hashable = None
    ) -> tuple[Answer, tuple[int, ...]]:
        filled = evaluate(numbers)
        assert filled is not None, "an answer must serve the numbers that it was made for"
        self._answers.append((evaluate, answer))
        self._misses.append((pattern, numbers))
        return answer, filled
