"""The values that a recording's symbols have in one call."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ruda_fusion.engine import binary
from ruda_fusion.symbolic import Expr, Int, Symbol, atoms, hint, replace_symbols
from ruda_fusion.symbolic.postfix import Evaluator, SizeProgram, compile_program, fits_64_bits


@dataclass(frozen=True)
class Formula:
    """A float that each replay reads or computes anew. It was `hint` in the recorded call."""

    position: int
    hint: float

    def __repr__(self) -> str:
        return f"f{self.position}"


# A number that depends on symbols.
Symbolic = Expr | Formula


class Binding(NamedTuple):
    """The value of each symbol and of each formula, by its position."""

    sizes: tuple[int, ...] = ()
    floats: tuple[float, ...] = ()

    def value_of(self, number: Any) -> Any:
        """What a symbolic number comes to. Anything else is returned as it is."""
        if type(number) is Formula:
            return self.floats[number.position]
        if type(number) is not Expr:
            return number
        return replace_symbols(number, lambda symbol: self.sizes[position_of(symbol)])


def hint_of(number: Any) -> Any:
    """A number's value in the recorded call."""
    if type(number) is Formula:
        return number.hint
    return hint(number) if type(number) is Expr else number


def position_of(symbol: Symbol) -> int:
    return symbol.guards.positions[symbol]


def symbols_in(numbers: Iterable[Any]) -> set[Symbol]:
    sizes = {number for number in numbers if type(number) is Expr}
    return {atom for size in sizes for atom in atoms(size) if isinstance(atom, Symbol)}


def program_for(sizes: Sequence[Int]) -> SizeProgram:
    """A size program from a binding's sizes to these."""
    return compile_program({own: position_of(own) for own in symbols_in(sizes)}, (), (), sizes)


def quick(program: SizeProgram) -> Any:
    """The program as a function, like an `Evaluator`. It runs in the engine if it can."""
    in_engine = binary.module and fits_64_bits(program)
    return binary.module.evaluator(program) if in_engine else Evaluator(program)


class NumberList:
    """A list of numbers, some of them symbolic, for computing them all at each replay."""

    def __init__(self, numbers: Sequence[Any]) -> None:
        self._numbers = numbers
        self._sizes = [at for at, own in enumerate(numbers) if type(own) is Expr]
        self._floats = [at for at, own in enumerate(numbers) if type(own) is Formula]
        self._evaluate = quick(program_for([numbers[at] for at in self._sizes]))

    def at(self, binding: Binding) -> Sequence[Any]:
        if not self._sizes and not self._floats:
            return self._numbers
        if (sizes := self._evaluate(binding.sizes)) is None:  # one of them needs over 64 bits
            return list(map(binding.value_of, self._numbers))
        numbers = list(self._numbers)
        for at, size in zip(self._sizes, sizes, strict=True):
            numbers[at] = size
        for at in self._floats:
            numbers[at] = binding.floats[numbers[at].position]
        return numbers
