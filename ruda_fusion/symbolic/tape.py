"""Turns ordinary Python code into a size program, by running it on numbers that record."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from ruda_fusion.symbolic.postfix import Instruction, Opcode, SizeProgram

Instructions = tuple[Instruction, ...]


class Tape:
    """A record of all that some code computes from its `inputs`, and learns about them.

    Each comparison leaves a guard. Other numbers that pass the guards would take the code down the
    same path, so the recorded arithmetic gives its results for them too.
    """

    def __init__(self, numbers: Sequence[int]) -> None:
        self.guards: dict[Instructions, None] = {}
        self.inputs = [Taped(self, n, ((Opcode.INPUT, at),)) for at, n in enumerate(numbers)]

    def program(self, results: Iterable[Taped | int]) -> SizeProgram:
        return list(itertools.chain(*self.guards, *map(_instructions, results)))


def _instructions(number: Taped | int) -> Instructions:
    if isinstance(number, Taped):
        return number.instructions
    return ((Opcode.CONSTANT, operator.index(number)),)


def _value(number: Taped | int) -> int:
    return number.value if isinstance(number, Taped) else number


def _arithmetic(
    opcode: Opcode, compute: Callable[[int, int], int], reflected: bool = False
) -> Callable[[Taped, Taped | int], Taped]:
    def method(self: Taped, other: Taped | int) -> Taped:
        a, b = (other, self) if reflected else (self, other)
        return Taped(
            self.tape,
            compute(_value(a), _value(b)),
            (*_instructions(a), *_instructions(b), (opcode, 0)),
        )

    return method


class Taped:
    """An integer on a tape, with the instructions that compute it.

    It is not an `int`, so whatever is not defined here raises, and nothing is learnt unseen.
    """

    __slots__ = ("instructions", "tape", "value")

    def __init__(self, tape: Tape, value: int, instructions: Instructions) -> None:
        self.tape, self.value, self.instructions = tape, value, instructions

    __add__ = __radd__ = _arithmetic(Opcode.ADD, operator.add)
    __mul__ = __rmul__ = _arithmetic(Opcode.MULTIPLY, operator.mul)
    __sub__ = _arithmetic(Opcode.SUBTRACT, operator.sub)
    __rsub__ = _arithmetic(Opcode.SUBTRACT, operator.sub, reflected=True)
    __floordiv__ = _arithmetic(Opcode.DIVIDE, operator.floordiv)
    __rfloordiv__ = _arithmetic(Opcode.DIVIDE, operator.floordiv, reflected=True)
    __mod__ = _arithmetic(Opcode.MODULO, operator.mod)
    __rmod__ = _arithmetic(Opcode.MODULO, operator.mod, reflected=True)

    def __neg__(self) -> Taped:
        return 0 - self

    def __eq__(self, other: Any) -> bool:
        equal = self.value == _value(other)
        self._guard(self, other, Opcode.EQUAL if equal else Opcode.UNEQUAL)
        return equal

    def __ge__(self, other: Taped | int) -> bool:
        if self.value >= _value(other):
            self._guard(self, other, Opcode.AT_LEAST)
            return True
        self._guard(other, self + 1, Opcode.AT_LEAST)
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
        """Hashing pins the number, since a dict tells keys apart without comparing them."""
        self._guard(self, self.value, Opcode.EQUAL)
        return hash(self.value)

    def __repr__(self) -> str:
        self._guard(self, self.value, Opcode.EQUAL)
        return repr(self.value)

    def _guard(self, a: Taped | int, b: Taped | int, opcode: Opcode) -> None:
        self.tape.guards[(*_instructions(a), *_instructions(b), (opcode, 0))] = None
