"""Guards and sizes as programs for a small stack machine, which Python and the engine both run.

A program takes a list of numbers. It either fails a guard, or ends with its results on the stack.
For example, this one requires that the first number is at least 1, and returns twice the second:

    INPUT 0, CONSTANT 1, AT_LEAST, INPUT 1, CONSTANT 2, MULTIPLY
"""

import functools
import itertools
import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from enum import IntEnum
from typing import NamedTuple

from ruda_fusion.symbolic.expr import Atom, FloorDiv, Int, Mod, Symbol, terms


class Opcode(IntEnum):
    """An instruction's operation. Only the first three use the instruction's operand."""

    # A guard: the top of the stack, which stays there, equals the input at this position.
    MATCH = 0
    CONSTANT = 1
    INPUT = 2
    # Each takes two numbers and leaves one. A divisor that is not positive fails like a guard.
    ADD = 3
    SUBTRACT = 4
    MULTIPLY = 5
    DIVIDE = 6
    MODULO = 7
    # Guards, each of which takes two numbers.
    EQUAL = 8
    UNEQUAL = 9
    AT_LEAST = 10


Instruction = tuple[Opcode, int]
SizeProgram = list[Instruction]

_OPERATIONS = {
    Opcode.ADD: operator.add,
    Opcode.SUBTRACT: operator.sub,
    Opcode.MULTIPLY: operator.mul,
    Opcode.DIVIDE: operator.floordiv,
    Opcode.MODULO: operator.mod,
}
_RELATIONS = {Opcode.EQUAL: operator.eq, Opcode.UNEQUAL: operator.ne, Opcode.AT_LEAST: operator.ge}


class Condition(NamedTuple):
    """A guard: `size` stands in `relation` to the constant `bound`."""

    size: Int
    relation: Opcode
    bound: int


class Evaluator(NamedTuple):
    """A program as a function. It returns the results, or None if a guard fails."""

    program: SizeProgram

    def __call__(self, numbers: Sequence[int]) -> tuple[int, ...] | None:
        stack: list[int] = []
        for opcode, operand in self.program:
            if opcode is Opcode.INPUT:
                stack.append(numbers[operand])
            elif opcode is Opcode.CONSTANT:
                stack.append(operand)
            elif opcode is Opcode.MATCH:
                if stack[-1] != numbers[operand]:
                    return None
            else:
                b, a = stack.pop(), stack.pop()
                if opcode in _RELATIONS:
                    if not _RELATIONS[opcode](a, b):
                        return None
                elif opcode >= Opcode.DIVIDE and b <= 0:
                    return None
                else:
                    stack.append(_OPERATIONS[opcode](a, b))
        return tuple(stack)


def fits_64_bits(program: SizeProgram) -> bool:
    """Whether the engine can hold the program's constants."""
    return all(-(2**63) <= operand < 2**63 for _, operand in program)


def compile_program(
    positions: Mapping[Symbol, int],
    pattern: Sequence[Int],
    conditions: Iterable[Condition],
    wanted: Iterable[Int],
) -> SizeProgram:
    """A program that checks the pattern and the conditions, and then computes what is wanted.

    `positions` says which input each symbol stands for.
    """
    places: dict[Int, list[int]] = {}
    for at, expected in enumerate(pattern):
        places.setdefault(expected, []).append(at)
    program: SizeProgram = []
    for expected, (first, *others) in places.items():
        program += _polynomial(expected, positions)
        program += [(Opcode.MATCH, at) for at in others]
        program += [(Opcode.INPUT, first), (Opcode.EQUAL, 0)]
    for size, relation, bound in conditions:
        program += [*_polynomial(size, positions), (Opcode.CONSTANT, bound), (relation, 0)]
    # The thousands of numbers of a plan have few distinct values.
    computed = functools.cache(lambda size: tuple(_polynomial(size, positions)))
    program += itertools.chain.from_iterable(map(computed, wanted))
    return program


def _polynomial(size: Int, positions: Mapping[Symbol, int]) -> Iterator[Instruction]:
    if isinstance(size, int):
        yield Opcode.CONSTANT, size
        return
    for number, (monomial, coefficient) in enumerate(terms(size)):
        factors: list[Iterable[Instruction]] = [_atom(atom, positions) for atom in monomial]
        if coefficient != 1 or not factors:
            factors.append([(Opcode.CONSTANT, coefficient)])
        yield from factors[0]
        for factor in factors[1:]:
            yield from [*factor, (Opcode.MULTIPLY, 0)]
        if number:
            yield Opcode.ADD, 0


def _atom(atom: Atom, positions: Mapping[Symbol, int]) -> Iterator[Instruction]:
    if isinstance(atom, Symbol):
        yield Opcode.INPUT, positions[atom]
    elif isinstance(atom, FloorDiv | Mod):
        yield from _polynomial(atom.numerator, positions)
        yield from _polynomial(atom.denominator, positions)
        yield Opcode.DIVIDE if isinstance(atom, FloorDiv) else Opcode.MODULO, 0
    else:
        raise TypeError(f"{atom} is not a size")
