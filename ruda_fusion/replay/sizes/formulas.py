"""The arithmetic on changing numbers that is no polynomial. A replay repeats it in Python.

For `lr * 0.5 if step / total > 0.9 else lr`, the steps are:

    f0 = a float that the guards have found
    f1 = truediv(s0, s1)
         gt(f1, 0.9) must be True
    f2 = mul(f0, 0.5)
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from ruda_fusion.replay.sizes.binding import Binding, Formula, Symbolic


class FormulaStep(NamedTuple):
    """A call of a pure function. It must give a float, or else just what is `expected`."""

    function: Callable[..., Any]
    operands: tuple[Any, ...]
    expected: Any


class FoundFloat(NamedTuple):
    """A float of the program's, by its register in the guards or its place among their exports."""

    source: int
    # It stands in where the guards are given no arguments.
    hint: float


class Formulas:
    """The steps of one recording."""

    def __init__(self) -> None:
        self.steps: list[FormulaStep | FoundFloat] = []
        self._hints: list[float] = []
        # An optimizer computes the same numbers for each parameter, and a replay does it once.
        self._known: dict[Hashable, Formula | None] = {}

    @property
    def hints(self) -> tuple[float, ...]:
        """The value of each formula in the recorded call."""
        return tuple(self._hints)

    def found(self, register: int, value: float) -> Formula:
        self.steps.append(FoundFloat(register, value))
        return self._new(value)

    def computed(self, function: Callable[..., Any], operands: Sequence[Any], result: Any) -> Any:
        """The formula for a float result. Any other result is guarded, and returned as it is."""
        is_float = type(result) is float
        # Unlike `==`, the text tells 0.0 from -0.0, and 1 from True.
        key = function, *(own if isinstance(own, Symbolic) else repr(own) for own in operands)
        if key not in self._known:
            self.steps.append(FormulaStep(function, tuple(operands), float if is_float else result))
            self._known[key] = self._new(result) if is_float else None
        return self._known[key] if is_float else result

    def _new(self, value: float) -> Formula:
        self._hints.append(value)
        return Formula(len(self._hints) - 1, value)


def bind(
    steps: Sequence[FormulaStep | FoundFloat], sizes: tuple[int, ...], objects: Sequence[Any]
) -> Binding | None:
    """Run the steps on what the guards have found. None means a failed guard."""
    floats: Any = []
    value_of = Binding(sizes, floats).value_of
    for step in steps:
        if isinstance(step, FoundFloat):
            floats.append(found if type(found := objects[step.source]) is float else step.hint)
            continue
        try:
            result = step.function(*map(value_of, step.operands))
        except (ArithmeticError, ValueError, TypeError):
            return None
        if step.expected is float and type(result) is float:
            floats.append(result)
        elif type(result) is not type(step.expected) or result != step.expected:
            return None
    return Binding(sizes, tuple(floats))
