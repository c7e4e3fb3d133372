"""A template's guards and sizes as a function of a trace's numbers, for Python and native code."""

import ast
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

from ruda_fusion.symbolic.postfix import Program, Step

_OPERATORS = (ast.Add, ast.Sub, ast.Mult, ast.FloorDiv, ast.Mod, ast.Eq, ast.NotEq, ast.GtE)
_STEPS = {op: (Step(at), 0) for at, op in enumerate(_OPERATORS, Step.ADD)}


class Evaluator:
    """From numbers to the values of `wanted`, or to None if they break the pattern or a guard.

    All are Python expressions in the `symbols`, each of which names the number at some position.
    """

    def __init__(
        self, symbols: Mapping[str, int], pattern: Sequence[str], guards: Sequence[str], wanted: str
    ) -> None:
        self.symbols = symbols
        self._pattern, self._guards, self._wanted = pattern, guards, wanted
        lines = [f"{symbol} = numbers[{at}]" for symbol, at in symbols.items()]
        # The pattern first, then the guards in order: each may keep a later divisor from zero.
        lines.append(f"if list(numbers) != [{', '.join(pattern)}]: return None")
        lines += [f"if not ({guard}): return None" for guard in guards]
        scope: dict[str, Any] = {}
        exec("\n    ".join(["def evaluate(numbers):", *lines, f"return {wanted}"]), scope)
        self._evaluate = scope["evaluate"]

    def __call__(self, numbers: Sequence[int]) -> tuple[int, ...] | None:
        return self._evaluate(numbers)

    @cached_property
    def postfix(self) -> Program:
        """The same for the stack machine."""
        places: dict[str, list[int]] = {}
        for at, expected in enumerate(self._pattern):
            places.setdefault(expected, []).append(at)
        steps: Program = []
        for expected, (first, *others) in places.items():
            steps += self._steps(_parse(expected))
            steps += [*((Step.MATCH, at) for at in others), (Step.INPUT, first), _STEPS[ast.Eq]]
        for node in (*map(_parse, self._guards), *_parse(self._wanted).elts):
            steps += self._steps(node)
        return steps

    def _steps(self, node: Any) -> Iterator[tuple[Step, int]]:
        match node:
            case ast.Constant() | ast.UnaryOp(operand=ast.Constant()):
                yield Step.CONSTANT, ast.literal_eval(node)
            case ast.Name(name):
                yield Step.INPUT, self.symbols[name]
            case ast.UnaryOp(operand=operand):
                yield from [(Step.CONSTANT, 0), *self._steps(operand), _STEPS[ast.Sub]]
            case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]):
                yield from [*self._steps(left), *self._steps(right), _STEPS[type(op)]]
            case _:
                raise ValueError(f"not a size: {ast.unparse(node)}")


def _parse(text: str) -> Any:
    return ast.parse(text, mode="eval").body
