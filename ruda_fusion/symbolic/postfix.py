"""Programs for the native recorder's stack machine, and a way to get one by running Python.

A program takes numbers. It either fails a guard, or ends holding its results.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Sequence
from enum import IntEnum
from typing import Any


class Step(IntEnum):
    """As in plans.h. The first three have an operand, and the last three are guards."""

    # A guard too: the top of the stack, which stays, equals this input.
    MATCH = 0
    CONSTANT = 1
    INPUT = 2
    ADD = 3
    SUBTRACT = 4
    MULTIPLY = 5
    DIVIDE = 6
    MODULO = 7
    EQUAL = 8
    UNEQUAL = 9
    AT_LEAST = 10


Steps = tuple[tuple[Step, int], ...]
Program = list[tuple[Step, int]]


class Tape:
    """Code that is run on its `inputs` leaves a guard for each thing that it learns of them.

    Other numbers that pass the guards would take it down the same path.
    """

    def __init__(self, numbers: Sequence[int]) -> None:
        self.guards: dict[Steps, None] = {}
        self.inputs = [Taped(self, n, ((Step.INPUT, at),)) for at, n in enumerate(numbers)]

    def program(self, results: Iterable[Taped | int]) -> Program:
        return [step for steps in (*self.guards, *map(_steps, results)) for step in steps]


def _steps(number: Taped | int) -> Steps:
    if isinstance(number, Taped):
        return number.steps
    return ((Step.CONSTANT, operator.index(number)),)


def _value(number: Taped | int) -> int:
    return number.value if isinstance(number, Taped) else number


def _arithmetic(
    step: Step, compute: Callable[[int, int], int], reflected: bool = False
) -> Callable[[Taped, Taped | int], Taped]:
    def method(self: Taped, other: Taped | int) -> Taped:
        a, b = (other, self) if reflected else (self, other)
        return Taped(self.tape, compute(_value(a), _value(b)), (*_steps(a), *_steps(b), (step, 0)))

    return method


class Taped:
    """Not an `int`, so whatever is not defined here raises, and nothing is learnt unseen."""

    __slots__ = ("steps", "tape", "value")

    def __init__(self, tape: Tape, value: int, steps: Steps) -> None:
        self.tape, self.value, self.steps = tape, value, steps

    __add__ = __radd__ = _arithmetic(Step.ADD, operator.add)
    __mul__ = __rmul__ = _arithmetic(Step.MULTIPLY, operator.mul)
    __sub__ = _arithmetic(Step.SUBTRACT, operator.sub)
    __rsub__ = _arithmetic(Step.SUBTRACT, operator.sub, reflected=True)
    __floordiv__ = _arithmetic(Step.DIVIDE, operator.floordiv)
    __rfloordiv__ = _arithmetic(Step.DIVIDE, operator.floordiv, reflected=True)
    __mod__ = _arithmetic(Step.MODULO, operator.mod)
    __rmod__ = _arithmetic(Step.MODULO, operator.mod, reflected=True)

    def __neg__(self) -> Taped:
        return 0 - self

    def __eq__(self, other: Any) -> bool:
        equal = self.value == _value(other)
        self._guard(self, other, Step.EQUAL if equal else Step.UNEQUAL)
        return equal

    def __ge__(self, other: Taped | int) -> bool:
        if self.value >= _value(other):
            self._guard(self, other, Step.AT_LEAST)
            return True
        self._guard(other, self + 1, Step.AT_LEAST)
        return False

    def __gt__(self, other: Taped | int) -> bool:
        return self >= other + 1

    def __le__(self, other: Taped | int) -> bool:
        return not self > other

    def __lt__(self, other: Taped | int) -> bool:
        return not self >= other

    def __bool__(self) -> bool:
        return self != 0

    def __hash__(self) -> int:
        """A table tells keys apart without comparing them, so this pins the number."""
        self._guard(self, self.value, Step.EQUAL)
        return hash(self.value)

    def __repr__(self) -> str:
        self._guard(self, self.value, Step.EQUAL)
        return repr(self.value)

    def _guard(self, a: Taped | int, b: Taped | int, step: Step) -> None:
        self.tape.guards[(*_steps(a), *_steps(b), (step, 0))] = None
