"""A template's guards and sizes as a function of a trace's numbers, for Python and native code."""

import ast
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

# As `Step` in plans.h, after its constant (0) and its input (1).
_STEPS = {ast.Add: 2, ast.Sub: 3, ast.Mult: 4, ast.FloorDiv: 5, ast.Mod: 6}
_CHECKS = {ast.Eq: 7, ast.NotEq: 8, ast.GtE: 9}


class Evaluator:
    """From numbers to the values of `wanted`, or to None if they break the pattern or a guard.

    All are Python expressions in the `symbols`, each of which names the number at some position.
    """

    def __init__(
        self, symbols: Mapping[str, int], pattern: str, guards: Sequence[str], wanted: str
    ) -> None:
        self.symbols = symbols
        self._pattern, self._guards, self._wanted = pattern, guards, wanted
        lines = [f"{symbol} = numbers[{at}]" for symbol, at in symbols.items()]
        # The pattern first, then the guards in order: each may keep a later divisor from zero.
        lines.append(f"if tuple(numbers) != {pattern}: return None")
        lines += [f"if not ({guard}): return None" for guard in guards]
        scope: dict[str, Any] = {}
        exec("\n    ".join(["def evaluate(numbers):", *lines, f"return {wanted}"]), scope)
        self._evaluate = scope["evaluate"]

    def __call__(self, numbers: Sequence[int]) -> tuple[int, ...] | None:
        return self._evaluate(numbers)

    @cached_property
    def postfix(self) -> list[tuple[int, int]]:
        """The same for a stack machine, as steps with their operands. It ends holding `wanted`."""
        steps = []
        for at, expected in enumerate(_parse(self._pattern).elts):
            steps += [(1, at), *self._steps(expected), (_CHECKS[ast.Eq], 0)]
        for node in (*map(_parse, self._guards), *_parse(self._wanted).elts):
            steps += self._steps(node)
        return steps

    def _steps(self, node: Any) -> Iterator[tuple[int, int]]:
        match node:
            case ast.Constant() | ast.UnaryOp(operand=ast.Constant()):
                yield 0, ast.literal_eval(node)
            case ast.Name(name):
                yield 1, self.symbols[name]
            case ast.UnaryOp(operand=operand):
                yield from [(0, 0), *self._steps(operand), (_STEPS[ast.Sub], 0)]
            case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]):
                known: dict[Any, int] = _STEPS | _CHECKS
                yield from [*self._steps(left), *self._steps(right), (known[type(op)], 0)]
            case _:
                raise ValueError(f"not a size: {ast.unparse(node)}")


def _parse(text: str) -> Any:
    return ast.parse(text, mode="eval").body
