"""The symbols of a saved graph, and the values that they may take."""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ruda_fusion.replay.sizes import formulas
from ruda_fusion.replay.sizes.binding import Binding, Formula, position_of, symbols_in
from ruda_fusion.replay.sizes.formulas import FormulaStep, FoundFloat
from ruda_fusion.replay.sizes.symbols import LEAST, MOST
from ruda_fusion.symbolic import Expr, hint
from ruda_fusion.symbolic.postfix import Condition, Evaluator, Opcode, compile_program

RELATIONS = {Opcode.EQUAL: "==", Opcode.UNEQUAL: "!=", Opcode.AT_LEAST: ">="}
_OPERATORS = "add sub mul truediv floordiv mod pow neg eq ne lt le gt ge and_ or_ xor"
_MATH = "sqrt exp log log2 log10 log1p sin cos tanh floor ceil isfinite isnan isinf"
# The functions that a file's formulas may call, by their names there.
FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in _OPERATORS.split()},
    **{f"math.{name}": getattr(math, name) for name in [*_MATH.split(), "pow"]},
    **{function.__name__: function for function in (abs, bool, float, int, max, min)},
}
FUNCTION_NAMES = {function: name for name, function in FUNCTIONS.items()}


def is_portable(step: FormulaStep) -> bool:
    """Whether a file may have this step. A power of two integers could take any amount of time."""
    has_float = any(type(operand) in (float, Formula) for operand in step.operands)
    return step.function in FUNCTION_NAMES and (has_float or step.function is not operator.pow)


@dataclass(frozen=True)
class Domain:
    """The numbers that a graph takes from its arguments, and what its guards demand of them."""

    sizes: tuple[Expr, ...] = ()
    conditions: tuple[Condition, ...] = ()
    # The floats among the arguments. Those that the steps compute have the next positions.
    floats: tuple[Formula, ...] = ()
    steps: tuple[FormulaStep, ...] = ()

    def __bool__(self) -> bool:
        return bool(self.sizes or self.floats)

    @property
    def recorded(self) -> Binding | None:
        """The binding of the recorded call. Only a damaged file has none."""
        return self.bind(tuple(map(hint, self.sizes)), [own.hint for own in self.floats])

    def bind(self, sizes: tuple[int, ...], floats: Sequence[float]) -> Binding | None:
        """The binding for these values of the symbols, or None if a guard fails."""
        if not all(LEAST <= size <= MOST for size in sizes) or self._check(sizes) is None:
            return None
        given = [FoundFloat(own.position, own.hint) for own in self.floats]
        return formulas.bind([*given, *self.steps], sizes, floats)

    @cached_property
    def _check(self) -> Evaluator:
        positions = {symbol: position_of(symbol) for symbol in symbols_in(self.sizes)}
        return Evaluator(compile_program(positions, (), self.conditions, ()))
