"""Follow symbolic numbers through Python.

A *marked* number is a plain `int` or `float` that nothing else refers to, so its identity says what
it stands for. Variables and containers hand it on by themselves. An instruction that looks at its
value either has a rule here, or pins it.
"""

import gc
import math
import operator
import types
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from ruda_fusion.engine import binary
from ruda_fusion.replay.sizes.binding import Formula
from ruda_fusion.replay.sizes.symbols import MOST, CallSymbols
from ruda_fusion.symbolic import (
    Expr,
    Int,
    at_most,
    decide,
    equal,
    floordiv,
    hint,
    is_same,
    mod,
    product,
)

NUMBERS = int, float, bool
# A higher power of a symbol is guarded to keep its value.
MAX_EXPONENT = 3


def _least(*sizes: Int) -> Int:
    least = min(sizes, key=hint)
    for size in sizes:
        at_most(least, size)
    return least


def _dividing(divide: Callable[[Int, Int], Int]) -> Callable[[Int, Int], Any]:
    return lambda a, b: divide(a, b) if at_most(1, b) else NotImplemented


def _power(base: Int, exponent: Int) -> Any:
    is_small = type(exponent) is int and 0 <= exponent <= MAX_EXPONENT
    return product([base] * hint(exponent)) if is_small else NotImplemented


# What each function gives for symbolic integers. A comparison leaves a guard.
_ON_INTEGERS: dict[Any, Callable[..., Any]] = {
    **{function: function for function in (operator.add, operator.sub, operator.mul, operator.neg)},
    **dict.fromkeys((int, operator.pos, operator.index, math.floor, math.ceil), lambda a: a),
    operator.floordiv: _dividing(floordiv),
    operator.mod: _dividing(mod),
    operator.pow: _power,
    operator.eq: is_same,
    operator.ne: lambda a, b: not is_same(a, b),
    operator.le: decide,
    operator.lt: lambda a, b: decide(a + 1, b),
    operator.ge: lambda a, b: decide(b, a),
    operator.gt: lambda a, b: decide(b + 1, a),
    bool: lambda a: not is_same(a, 0),
    abs: lambda a: a if decide(0, a) else -a,
    min: _least,
    max: lambda *sizes: -_least(*(-size for size in sizes)),
}
# The functions of one sequence of integers.
_ON_SEQUENCES: dict[Any, Callable[..., Any]] = {
    min: _ON_INTEGERS[min],
    max: _ON_INTEGERS[max],
    sum: lambda *sizes: sum(sizes),
    **dict.fromkeys((math.prod, torch.Size.numel), lambda *sizes: math.prod(sizes)),
}
_ORDERING = {min, max, operator.le, operator.lt, operator.ge, operator.gt}


def _are_small(operands: Sequence[Int], result: Any) -> bool:
    """Whether a size program can be trusted with these. Only a constant may be at the limit."""
    within = (abs(own) <= MOST if type(own) is int else abs(hint(own)) < MOST for own in operands)
    return abs(result) < MOST and all(within)


class Marks:
    """The marked numbers of one call."""

    def __init__(self, symbols: CallSymbols, tracer: Any) -> None:
        self.symbols, self._tracer = symbols, tracer
        self.after_instruction: Callable[[Callable[[Any], Any]], None] = tracer.after_instruction
        # By its id: each marked number, what it stands for, and the object whose place it takes.
        self._marked: dict[int, tuple[Any, Expr | Formula, Any]] = {}
        # Whether the call has asked `is` of a number for which no guard can give the answer.
        self.has_used_identity = False

    def __bool__(self) -> bool:
        return bool(self._marked)

    def has(self, value: Any) -> bool:
        return id(value) in self._marked

    def meaning_of(self, value: Any) -> Any:
        """What a marked number stands for. Any other object is returned as it is."""
        found = self._marked.get(id(value))
        return self.symbols.settled(found[1]) if found else value

    def unmarked(self, value: Any) -> Any:
        """The object that eager would have in place of this one."""
        found = self._marked.get(id(value))
        return found[2] if found else value

    def mark(self, value: Any, meaning: Any) -> Any:
        """A number equal to `value` that stands for `meaning`."""
        if type(meaning) is Expr:
            if abs(value) >= MOST:
                self.symbols.pin([meaning])
            if abs(value) >= MOST or (value in (0, 1) and equal(meaning, value)):
                return value
            self.symbols.bounded(meaning)
        elif type(meaning) is not Formula:
            return value
        marked = self._tracer.mark(value)
        self._marked[id(marked)] = marked, meaning, value
        return marked

    def pin(self, *values: Any) -> None:
        if self._marked and (found := [self.meaning_of(own) for own in values if self.has(own)]):
            self.symbols.pin(found)

    def pin_all(self) -> None:
        """C code has kept, or will look at, numbers that no rule can name."""
        self.symbols.pin_all(meaning for _, meaning, _ in self._marked.values())

    def offer(self, value: Any, marked: Any) -> None:
        """The running instruction gives `value`, and `marked` is to take its place."""

        def finish(result: Any) -> Any:
            if type(result) is type(value) and repr(result) == repr(value):
                return marked
            # `hasattr` and `in` look a value up, and only say that it is there.
            return None if type(result) is bool else self.pin(marked)

        self.after_instruction(finish)

    def follow(self, function: Any, args: Sequence[Any]) -> bool:
        """Follow the running call of a pure function, if its arguments are numbers, some marked."""
        rules, numbers = _ON_INTEGERS, args
        if len(args) == 1 and type(args[0]) in (tuple, list, torch.Size):
            rules, numbers = _ON_SEQUENCES, args[0]
        if not any(map(self.has, numbers)) or not all(type(own) in NUMBERS for own in numbers):
            return False
        if numbers is not args and (function not in rules or {*map(type, numbers)} != {int}):
            return False
        try:
            result = function(*args)
        except (ArithmeticError, ValueError, TypeError):
            return False
        if type(result) not in NUMBERS:
            return False
        result = self.unmarked(result)
        meaning = self._apply(rules.get(function), function, numbers, result)
        if type(result) is not bool:
            self.offer(result, self.mark(result, meaning))
        return True

    def test(self, function: Any, *numbers: Any) -> None:
        """Guard the answer of a comparison, or of `bool`."""
        if any(map(self.has, numbers)):
            self._apply(_ON_INTEGERS[function], function, numbers, function(*numbers))

    def _apply(self, rule: Any, function: Any, numbers: Sequence[Any], result: Any) -> Any:
        meanings = [self.meaning_of(own) for own in numbers]
        if not any(type(own) in (Expr, Formula) for own in meanings):
            return result
        given = meanings
        if function in _ORDERING:
            # A limit that means "none", such as `sys.maxsize`, compares as any other large one.
            given = [max(-MOST, min(own, MOST)) if type(own) is int else own for own in meanings]
        are_integers = {*map(type, numbers)} == {int}
        if rule and are_integers and _are_small(given, result):
            meaning = rule(*given)
            if meaning is not NotImplemented:
                return meaning
        return self.symbols.formulas.computed(function, meanings, result)

    def restore(self, roots: Iterable[Any], is_new: Callable[[Any], bool]) -> None:
        """Take the marked numbers out of these objects, and of the new ones within them.

        The program could otherwise tell, by `is`, that this call was recorded.
        """
        waiting, seen = list(roots) if self._marked else [], set[int]()
        while waiting:
            if id(own := waiting.pop()) not in seen:
                seen.add(id(own))
                parts = gc.get_referents(own)
                waiting += (part for part in parts if is_new(part) or issubclass(type(part), tuple))
                if any(map(self.has, parts)):
                    _replace_within(own, self.unmarked)


def _replace_within(holder: Any, replacement: Callable[[Any], Any]) -> None:
    put: Callable[[Any, Any, Any], None]
    if issubclass(kind := type(holder), dict):
        items, put = list(dict.items(holder)), dict.__setitem__
    elif issubclass(kind, list):
        items, put = list(enumerate(list.__iter__(holder))), list.__setitem__
    elif issubclass(kind, tuple):
        items, put = list(enumerate(tuple.__iter__(holder))), binary.module.replace_in_tuple
    elif kind is types.CellType:
        items, put = [("cell_contents", holder.cell_contents)], setattr
    elif kind.__dictoffset__:
        return _replace_within(binary.module.instance_dict(holder), replacement)
    else:
        return None
    for key, value in items:
        if replacement(value) is not value:
            put(holder, key, replacement(value))
