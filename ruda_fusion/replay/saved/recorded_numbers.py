"""Which of a recording's symbols stay free in a file.

A loaded function has only its arguments to take numbers from. So a symbol that comes from the
function's own state becomes the constant that it is at the time of saving.
"""

import functools
import itertools
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import replace
from typing import Any

from torch import Tensor

from ruda_fusion.engine.memory import layout_of
from ruda_fusion.replay.saved.domain import Domain, is_portable
from ruda_fusion.replay.saved.graph import SavedGraph
from ruda_fusion.replay.sizes.binding import Binding, Formula, Symbolic, position_of, symbols_in
from ruda_fusion.replay.sizes.formulas import FormulaStep, FoundFloat
from ruda_fusion.replay.sizes.symbols import LEAST
from ruda_fusion.replay.watching.containers import REWRITTEN
from ruda_fusion.replay.watching.kinds import field_of
from ruda_fusion.replay.watching.state import OlderState
from ruda_fusion.symbolic import Expr, Guards, replace_symbols
from ruda_fusion.symbolic.guards import never_negative
from ruda_fusion.symbolic.postfix import Condition, Opcode
from ruda_fusion.trace.ops import Layout


def layout_read(state: OlderState, tensor: Tensor) -> Layout:
    """An older tensor's layout as the guards have it, in terms of the symbols."""
    layout, older = layout_of(tensor), state.objects.get(id(tensor))
    if older is None or older.register is None or not state.program.varying.get(older.register):
        return layout
    free = map(state.marks.symbols.settled, state.program.varying[older.register])
    words = state.program.instructions[older.register].signature[-2 * tensor.ndim :]
    numbers = tuple(next(free) if word < 0 else word for word in words)
    return Layout(numbers[: tensor.ndim], numbers[tensor.ndim :], layout.dtype)


def number_read(state: OlderState, container: Any, key: Any) -> Any:
    """What the call took a container's item for, or None if that was no symbol."""
    older = state.objects.get(id(container))
    return state.marks.meaning_of(older.varying.get(key)) if older else None


def number_left(state: OlderState, container: Any, key: Any, value: Any) -> Any:
    """What a container's item stands for after the call, or None if that is no symbol."""
    if state.marks.has(value):
        return state.marks.meaning_of(value)
    older = state.objects.get(id(container))
    is_written = older and not older.written.keys().isdisjoint((key, REWRITTEN))
    return None if is_written else number_read(state, container, key)


def changes_a_number(state: OlderState) -> bool:
    """Whether a number that the call reads and writes back would change at other sizes."""
    pairs: list[tuple[Any, Any]] = []
    for own in state.objects.values():
        for key in own.written.keys() & own.items.keys() if isinstance(own.value, dict) else ():
            pairs.append((own.varying.get(key, own.items[key]), dict.get(own.value, key)))
        for name in own.fields.keys() & own.parts.keys():
            pairs.append((own.varying_fields.get(name, own.parts[name]), field_of(own.value, name)))
    marks = state.marks
    return any(
        repr(marks.meaning_of(before)) != repr(marks.meaning_of(after))
        for before, after in pairs
        if marks.has(before) or marks.has(after)
    )


class RecordedNumbers:
    """A finished recording's conditions and formulas. `given` are the numbers of its arguments."""

    def __init__(self, state: OlderState, given: Iterable[Any]) -> None:
        program, settled = state.program, state.marks.symbols.settled
        self._conditions = program.conditions
        self._steps = [
            own._replace(operands=tuple(map(settled, own.operands)))
            if isinstance(own, FormulaStep)
            else own
            for own in program.formulas
        ]
        read = Counter(settled(size) for sizes in program.varying.values() for size in sizes)
        self._of_state = {symbol.expr for symbol in symbols_in(read - Counter(given))}

    def specialized(self, graph: SavedGraph, binding: Binding) -> SavedGraph:
        """The graph on symbols of its own. Those that it cannot keep get the binding's values."""
        fixed = self._of_state | self._beyond_the_format()
        free = [own for own in dict.fromkeys(graph.given) if own not in fixed]
        guards, renamed = Guards(), dict[Any, Any]()
        for at, own in enumerate(own for own in free if _sources([own]) == {own}):
            renamed[own] = guards.symbol(at, binding.value_of(own), LEAST)
        sizes, floats = tuple(renamed.values()), dict[int, Formula]()
        for own in free:
            if type(own) is Formula:
                floats[own.position] = Formula(len(floats), binding.value_of(own))
        given_floats = tuple(floats.values())

        @functools.cache
        def change_size(size: Expr) -> Any:
            return replace_symbols(
                size, lambda symbol: renamed.get(symbol.expr, binding.sizes[position_of(symbol)])
            )

        def change(number: Any) -> Any:
            if type(number) is Formula:
                return floats.get(number.position, binding.value_of(number))
            return change_size(number) if type(number) is Expr else number

        steps = []
        for position, step in self._computed():
            operands = tuple(map(change, step.operands))
            if any(isinstance(operand, Symbolic) for operand in operands):
                steps.append(step._replace(operands=operands))
                if position is not None:
                    floats[position] = Formula(len(floats), binding.floats[position])
        conditions = dict.fromkeys(own._replace(size=change(own.size)) for own in self._conditions)
        domain = Domain(sizes, tuple(filter(_may_fail, conditions)), given_floats, tuple(steps))
        return replace(graph.with_numbers(change), domain=domain)

    def _computed(self) -> Iterable[tuple[int | None, FormulaStep]]:
        """Each step that computes, with the position of its float. A guard has none."""
        positions = itertools.count()
        for step in self._steps:
            gives_float = isinstance(step, FoundFloat) or step.expected is float
            position = next(positions) if gives_float else None
            if isinstance(step, FormulaStep):
                yield position, step

    def _beyond_the_format(self) -> set[Symbolic]:
        """The symbols and floats that lead to a step which a file cannot have."""
        needed: set[Symbolic] = set()
        positions: set[int] = set()
        for position, step in reversed(list(self._computed())):
            if position in positions or not is_portable(step):
                floats = {own for own in step.operands if type(own) is Formula}
                needed |= floats | _sources(step.operands)
                positions |= {own.position for own in floats}
        return needed


def _sources(numbers: Collection[Any]) -> set[Expr]:
    return {symbol.expr for symbol in symbols_in(numbers)}


def _may_fail(condition: Condition) -> bool:
    """Whether a condition that holds now may fail for other values of its symbols."""
    gap = condition.size - condition.bound
    if type(gap) is not Expr:
        return False
    if condition.relation is Opcode.UNEQUAL:
        return not never_negative(gap - 1) and not never_negative(-gap - 1)
    return condition.relation is Opcode.EQUAL or not never_negative(gap)
