"""What a saved graph takes, in the words of an error message."""

import itertools
from collections.abc import Iterator
from typing import Any

from ruda_fusion.replay.saved import trees
from ruda_fusion.replay.saved.domain import FUNCTION_NAMES, RELATIONS, Domain
from ruda_fusion.replay.saved.graph import SavedGraph
from ruda_fusion.replay.saved.trees import Constant
from ruda_fusion.replay.sizes.symbols import LEAST, MOST
from ruda_fusion.symbolic import Expr, divisor, split_constant
from ruda_fusion.symbolic.expr import from_terms, terms
from ruda_fusion.symbolic.postfix import Opcode

MAX_CONDITIONS = 8
# A bound beyond this only keeps arithmetic from overflowing, and would tell the reader nothing.
_HUGE = 2**31


class _Shown(str):
    """Text that `repr` shows without quotes."""

    __repr__ = str.__str__


def describe(graph: SavedGraph) -> str:
    """Such as `(float32[s0, 8], n=s1) with s0 >= 2, 2 <= s1 <= 16`."""
    shown: Any = [_Shown(ref.layout) for ref in graph.inputs]
    tree = trees.mapped(
        graph.arguments, lambda leaf: leaf if isinstance(leaf, int | Constant) else Constant(leaf)
    )
    args, kwargs = trees.rebuild(tree, shown)
    call = f"({', '.join([*map(repr, args), *(f'{k}={v!r}' for k, v in kwargs.items())])})"
    limits = [*_sizes(graph.domain), *_floats(graph.domain)]
    return f"{call} with {', '.join(limits)}" if limits else call


def _sizes(domain: Domain) -> Iterator[str]:
    """The range of each symbol, and then the conditions that are no such range."""
    least, most = dict.fromkeys(domain.sizes, LEAST), dict.fromkeys(domain.sizes, MOST)
    others = []
    for size, relation, bound in domain.conditions:
        rest, constant = split_constant(size - bound)
        factor = divisor(rest)
        unit = from_terms((monomial, own // factor) for monomial, own in terms(rest))
        assert isinstance(unit, Expr)
        if relation is Opcode.AT_LEAST and unit in least:
            least[unit] = max(least[unit], -(constant // factor))
        elif relation is Opcode.AT_LEAST and (symbol := -unit) in most:
            most[symbol] = min(most[symbol], constant // factor)  # type: ignore[index]
        elif abs(constant) < _HUGE:
            others.append(f"{rest!r:.80} {RELATIONS[relation]} {-constant}")
    for symbol in domain.sizes:
        low, high = least[symbol], most[symbol]
        yield f"{low} <= {symbol} <= {high}" if high < _HUGE else f"{symbol} >= {low}"
    yield from _few(others)


def _floats(domain: Domain) -> Iterator[str]:
    """The floats among the arguments, and the formulas if any of them is a guard."""
    yield from (f"{own} a float" for own in domain.floats)
    positions, lines = itertools.count(len(domain.floats)), []
    for function, operands, expected in domain.steps:
        call = f"{FUNCTION_NAMES[function]}({', '.join(f'{own!r:.40}' for own in operands)})"
        lines.append(
            f"f{next(positions)} = {call}" if expected is float else f"{call} == {expected}"
        )
    if any(step.expected is not float for step in domain.steps):
        yield from _few(lines)


def _few(lines: list[str]) -> list[str]:
    more = len(lines) - MAX_CONDITIONS
    return [*lines[:MAX_CONDITIONS], f"and {more} more"] if more > 0 else lines
