"""The symbols of one recorded call, what is assumed of them, and the tensors that have them."""

import weakref
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage

from ruda_fusion.engine import dispatcher
from ruda_fusion.engine.memory import storage_of
from ruda_fusion.replay.internals import is_plain
from ruda_fusion.replay.sizes.binding import Binding, Formula, hint_of, symbols_in
from ruda_fusion.replay.sizes.formulas import Formulas
from ruda_fusion.replay.sizes.history import Changes, NumberHistory
from ruda_fusion.symbolic import Expr, Guards, Int, Symbol, at_most, hint, product, replace_symbols
from ruda_fusion.symbolic.expr import atoms, terms
from ruda_fusion.symbolic.postfix import Condition, Opcode
from ruda_fusion.trace.lines import Line, current_line

# 0 and 1 are never symbols, since PyTorch treats them apart from other sizes almost everywhere.
LEAST = 2
# Sums and products of larger numbers would soon overflow a size program.
MOST = 2**40


class Geometry(NamedTuple):
    """Where a tensor's elements lie in its storage. A number is an `int` or an `Expr`."""

    shape: tuple[Any, ...]
    strides: tuple[Any, ...]
    offset: Any

    @staticmethod
    def of(tensor: Tensor) -> "Geometry":
        with dispatcher.without_torch_function():
            return Geometry(tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))

    @property
    def numbers(self) -> tuple[Int, ...]:
        return *self.shape, *self.strides, self.offset

    @property
    def is_always_empty(self) -> bool:
        return any(type(size) is int and not size for size in self.shape)

    @property
    def numel(self) -> Int:
        return product(self.shape)

    def mapped(self, change: Any) -> "Geometry":
        shape, strides = tuple(map(change, self.shape)), tuple(map(change, self.strides))
        return Geometry(shape, strides, change(self.offset))


class CallSymbols:
    """Without a history, a call has no symbols."""

    def __init__(self, history: NumberHistory | None) -> None:
        self._history = history = history or NumberHistory()
        self._recording = history.start_recording()
        self.guards, self.formulas = Guards(), Formulas()
        # Where the first symbol was pinned, if any was.
        self.pinned_at: Line | None = None
        self._by_changes: dict[Changes, Expr] = {}
        # The symbols and formulas that have turned out to be constants, or to follow from others.
        self._known: dict[Symbol | Formula, Any] = {}
        self._settled: dict[Expr, Int] = {}
        # For each storage with a symbolic view: the symbolic numbers of all its views, dead or not.
        self._symbolic: weakref.WeakKeyDictionary[UntypedStorage, set[Int]] = (
            weakref.WeakKeyDictionary()
        )
        # For each storage: the geometry of its tensors, by their ids.
        self._views: weakref.WeakKeyDictionary[UntypedStorage, dict[int, Geometry]] = (
            weakref.WeakKeyDictionary()
        )

    def __bool__(self) -> bool:
        return bool(self.guards.positions or self.formulas.steps)

    @property
    def binding(self) -> Binding:
        """The symbols' values in this very call."""
        return Binding(tuple(symbol.hint for symbol in self.guards.positions), self.formulas.hints)

    # Making symbols.

    def has_changed(self, place: Hashable, value: float) -> bool:
        return self._history.note(self._recording, place, value) is not None

    def integer_at(self, place: Hashable, value: int) -> Int:
        """The value itself, or an expression if it has changed since an earlier recording."""
        changes = self._history.note(self._recording, place, value) if value < MOST else None
        if changes is None or value < LEAST:
            return value
        if changes not in self._by_changes:
            position = len(self.guards.positions)
            self._by_changes[changes] = self.guards.symbol(position, value, LEAST)
        symbol = self._by_changes[changes]
        at_most(LEAST, size := symbol + (value - hint(symbol)))
        return self.bounded(size)

    def note_input(self, place: Hashable, tensor: Tensor) -> Geometry:
        """Give an older tensor symbols for its sizes and strides that change."""
        self.assign(tensor, geometry := self.symbolic_geometry(place, tensor))
        return geometry

    def symbolic_geometry(self, place: Hashable, tensor: Tensor) -> Geometry:
        geometry = shape, strides, offset = Geometry.of(tensor)
        if not isinstance(tensor, torch.nn.Parameter) and 0 not in shape:

            def symbolic(what: str, axis: int, value: Any) -> Int:
                own = place, what, axis - len(shape), len(shape)
                return value if value < LEAST else self.integer_at(own, value)

            shape = tuple(symbolic("size", *pair) for pair in enumerate(shape))
            steps: dict[Int, Int] = {}
            for axis in sorted(range(len(shape)), key=lambda axis: hint(strides[axis])):
                step = steps[strides[axis]] = steps.get(strides[axis]) or symbolic(
                    "stride", axis, strides[axis]
                )
                steps.setdefault(hint(step * shape[axis]), step * shape[axis])
            geometry = Geometry(shape, tuple(steps[stride] for stride in strides), offset)
        return geometry

    def bounded(self, size: Int) -> Int:
        """Guard that a size stays small enough for a size program, and return it."""
        if type(size) is Expr:
            for room in (size + MOST, MOST - size):
                self.guards.conditions[Condition(room, Opcode.AT_LEAST, 0)] = None
        return size

    # Tensors.

    def assign(self, tensor: Tensor, geometry: Geometry) -> None:
        storage = _storage_of(tensor)
        self._views.setdefault(storage, {})[id(tensor)] = geometry
        if Expr in map(type, geometry.numbers):
            self._symbolic.setdefault(storage, set()).update(geometry.numbers)

    def concern(self, tensor: Tensor) -> bool:
        """Whether the tensor may have symbolic numbers."""
        if not self._symbolic:
            return False
        with dispatcher.without_torch_function():
            return is_plain(tensor) and storage_of(tensor) in self._symbolic

    def find(self, tensor: Tensor) -> Geometry | None:
        """The tensor's geometry, or None if it is a view that was not followed."""
        real = Geometry.of(tensor)
        if not self.concern(tensor):
            return real
        found = self._views[_storage_of(tensor)].get(id(tensor))
        return found.mapped(self.settled) if found and found.mapped(hint) == real else None

    def geometry_of(self, tensor: Tensor) -> Geometry:
        if (found := self.find(tensor)) is None:
            self.pin_storage(tensor)
        return found or Geometry.of(tensor)

    # Pinning.

    def pin(self, numbers: Iterable[Any]) -> None:
        """From now on these numbers are the constants that they are in this call."""
        numbers = [self.settled(number) for number in numbers]
        formulas = {number for number in numbers if type(number) is Formula}
        for own in sorted(formulas, key=lambda own: own.position):
            self.formulas.computed(repr, [own], repr(own.hint))
        unknowns: list[Symbol | Formula] = [*formulas, *symbols_in(numbers)]
        for unknown in unknowns:
            self.pinned_at = self.pinned_at or current_line()
            self._learn(unknown, unknown.hint)

    def pin_layout(self, tensor: Tensor) -> None:
        """Pin a tensor's sizes and strides. It may still lie anywhere in its storage."""
        if self.concern(tensor):
            self.pin(self.geometry_of(tensor).numbers[:-1])

    def pin_storage(self, tensor: Tensor) -> None:
        """Pin every view of the tensor's storage."""
        if self.concern(tensor):
            del self._views[storage := _storage_of(tensor)]
            self.pin(self._symbolic.pop(storage))

    def pin_all(self, numbers: Iterable[Any] = ()) -> None:
        self.pin([*(symbol.expr for symbol in self.guards.positions), *numbers])
        self._symbolic.clear()

    def make_no_more(self) -> None:
        self._history = NumberHistory()

    def settled(self, number: Any) -> Any:
        """The number in terms of the symbols that are still free."""
        if type(number) is not Expr:
            return self._known.get(number, number) if type(number) is Formula else number
        if number not in self._settled:
            self._settled[number] = replace_symbols(
                number,
                lambda own: self.settled(self._known[own]) if own in self._known else own.expr,
            )
        return self._settled[number]

    def solve(self) -> list[Condition]:
        """Remove each symbol that an equality fixes, and return the conditions that remain."""
        for size, relation, bound in self.guards.conditions:
            if relation is Opcode.EQUAL and (found := _solution(self.settled(size - bound))):
                self._learn(*found)
        settled = (own._replace(size=self.settled(own.size)) for own in self.guards.conditions)
        return [own for own in dict.fromkeys(settled) if type(own.size) is Expr]

    def _learn(self, unknown: Symbol | Formula, value: Any) -> None:
        assert repr(hint_of(value)) == repr(unknown.hint)
        self._known[unknown] = value
        self._settled.clear()


def note_arguments(history: NumberHistory, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
    """Note the numbers of a call that is not recorded, so that the next one may have symbols.

    The places are those at which a recording's guards find the arguments.
    """
    symbols = CallSymbols(history)
    for root, items in (("args", enumerate(args)), ("kwargs", kwargs.items())):
        for key, value in items:
            place = root, f"[{key!r}]"
            if type(value) in (int, float):
                symbols.has_changed(place, value)
            elif type(value) is Tensor and is_plain(value):
                symbols.symbolic_geometry(place, value)


def _storage_of(tensor: Tensor) -> UntypedStorage:
    """The program's function modes are active while it is watched, and must not see this."""
    with dispatcher.without_torch_function():
        return storage_of(tensor)


def _solution(zero: Int) -> tuple[Symbol, Int] | None:
    """A symbol and its value, if an expression that must be zero gives one away."""
    if not all(len(monomial) <= 1 for monomial, _ in terms(zero)):
        return None
    symbols = [own for own in atoms(zero) if isinstance(own, Symbol)]
    if not symbols or len(symbols) < len(atoms(zero)):
        return None
    if len(symbols) == 1:
        return symbols[0], symbols[0].hint
    # The latest one goes, so that those of the arguments stay.
    symbol = max(symbols, key=lambda own: own.guards.positions[own])
    factor = dict(terms(zero))[symbol,]
    return (symbol, symbol.expr - factor * zero) if abs(factor) == 1 else None
