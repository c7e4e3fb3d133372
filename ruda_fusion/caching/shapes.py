"""A cache of answers for inputs that differ only in their numbers."""

from collections import deque
from collections.abc import Sequence
from typing import Generic, TypeVar

from ruda_fusion.symbolic.postfix import Evaluator

Answer = TypeVar("Answer")

MAX_ANSWERS = 64
# A new answer's symbols are guessed from this many earlier lists of numbers at most.
MAX_SAMPLES = 16


class ShapeCache(Generic[Answer]):
    """The answers for one signature.

    Each has an evaluator, whose guards say which sizes it serves.
    """

    def __init__(self) -> None:
        self._answers: deque[tuple[Evaluator, Answer]] = deque(maxlen=MAX_ANSWERS)
        self._misses: deque[Sequence[int]] = deque(maxlen=MAX_SAMPLES)

    def find(self, numbers: Sequence[int]) -> tuple[Answer, tuple[int, ...]] | None:
        """The oldest answer whose guards pass, with its evaluator's results."""
        for evaluate, answer in self._answers:
            if (results := evaluate(numbers)) is not None:
                return answer, results
        return None

    def samples(self, numbers: Sequence[int]) -> list[Sequence[int]]:
        """The latest numbers that needed a new answer, and last these."""
        return [*self._misses, numbers]

    def add(
        self, evaluate: Evaluator, answer: Answer, numbers: Sequence[int]
    ) -> tuple[Answer, tuple[int, ...]]:
        """Keep an answer that was made for these numbers, and return it as `find` would."""
        results = evaluate(numbers)
        assert results is not None, "an answer must serve the numbers that it was made for"
        self._answers.append((evaluate, answer))
        self._misses.append(numbers)
        return answer, results
