"""What each instruction of one frame reads and writes. `engine/cpython/bytecode.py` names them.

A method gets the instruction's argument and its operands, before the instruction runs. It may
return a function, which is then given the instruction's result.
"""

import importlib.util
import inspect
import operator
import sys
import types
from typing import Any

from torch import Tensor

from ruda_fusion.context import Context
from ruda_fusion.engine.cpython.bytecode import listing_of
from ruda_fusion.replay.recording.graph import Uncapturable
from ruda_fusion.replay.watching import kinds, operators
from ruda_fusion.replay.watching.calls import Calls
from ruda_fusion.replay.watching.containers import items_of
from ruda_fusion.replay.watching.kinds import container_of, lookup
from ruda_fusion.replay.watching.outcome import HANDS_ON, IN_C, LENGTH, OPAQUE, Outcome

_IMPORT = __import__


class Listener:
    """Follows one frame, from when it starts or resumes until it returns or yields."""

    def __init__(
        self, frame: types.FrameType, calls: Calls, stack: list["Listener"], made: set[int]
    ) -> None:
        self.listing = listing_of(frame.f_code)
        self._state, self._calls, self._stack, self._made = calls.state, calls, stack, made
        self._containers, self._attributes = calls.containers, calls.attributes
        self._globals, self._builtins = frame.f_globals, frame.f_builtins
        self._yields = bool(frame.f_code.co_flags & inspect.CO_GENERATOR)
        # What the latest instruction that may run other code has said of that code.
        self.outcome = IN_C
        # Whether C code is known to hand on what the frame returns or yields.
        self.is_handed_on = bool(stack) and stack[-1].outcome.collects is frame
        stack.append(self)

    def leave(self, value: Any) -> None:
        """The frame returns or yields this value. C code that has called it may look inside."""
        self._stack.pop()
        if self.is_handed_on:
            return
        outcome, marks = self._stack[-1].outcome if self._stack else HANDS_ON, self._state.marks
        if self._yields or not outcome.hands_on:
            self._containers.read_deeply(value)
        elif outcome.reads_numbers:
            marks.pin(value)
        elif outcome is LENGTH and marks.has(value):
            marks.test(operator.ge, value, 0)
            marks.offer(value, value)

    def _then(self, outcome: Outcome) -> Any:
        """Keep the outcome for as long as the instruction runs."""
        self.outcome = outcome
        return None if outcome is IN_C else self._end_instruction

    def _end_instruction(self, result: Any) -> None:
        outcome, self.outcome = self.outcome, IN_C
        if outcome.on_result:
            outcome.on_result(result)

    def collect(self, _: None, generator: Any) -> None:
        """Python takes the generator's next item, with no C code in between."""
        if type(generator) is types.GeneratorType:
            self.outcome = Outcome(collects=generator.gi_frame)

    def interrupt(self) -> None:
        """The latest instruction has raised."""
        if self.outcome.on_result or self.outcome.is_opaque:
            raise Uncapturable("code that cannot be watched raises an error")
        self.outcome = IN_C

    # Variables.

    def load_global(self, name: str) -> None:
        self._containers.read_item(self._namespace(self._globals), name, name)
        if name not in self._globals:
            self._containers.read_item(self._namespace(self._builtins), name, name)

    def store_global(self, name: str) -> None:
        self._containers.write_item(self._namespace(self._globals).value, name)

    def delete_global(self, name: str) -> None:
        self._containers.remove_item(self._namespace(self._globals).value, name)

    def _namespace(self, names: dict[str, Any]) -> Any:
        if type(names) is not dict or (older := self._state.objects.get(id(names))) is None:
            raise Uncapturable("it runs code with globals of its own")
        return older

    def load_cell(self, name: str, cell: types.CellType) -> None:
        if older := self._state.objects.get(id(cell)):
            self._state.learn_attribute(older, "cell_contents", name, is_loaded=True)

    def store_cell(self, name: str, cell: types.CellType, reads: bool = False) -> None:
        if older := self._state.objects.get(id(cell)):
            self._attributes.store_field(older, "cell_contents", reads)

    def delete_cell(self, name: str, cell: types.CellType) -> None:
        self.store_cell(name, cell, reads=True)

    def make_function(self, _: None, code: types.CodeType, *name: str) -> None:
        self._made.add(id(code))

    def import_module(self, name: str, level: int, names: Any) -> Any:
        self.load_global("__import__")
        if level:
            self.load_global("__package__")
            name = importlib.util.resolve_name("." * level + name, self._globals["__package__"])
        if name not in sys.modules or self._builtins["__import__"] is not _IMPORT:
            raise Uncapturable(f"it imports {name}")
        for own in {name, name.partition(".")[0]}:
            self._containers.read_item(self._state.modules(), own)
        return self._then(OPAQUE)

    # Attributes and items.

    def load_attribute(self, name: str, owner: Any) -> Any:
        self._attributes.load(owner, name)
        return self._then(HANDS_ON)

    def load_from_super(self, name: str, function: Any, after: type, owner: Any) -> Any:
        if function is not super:
            raise Uncapturable("it has a `super` of its own")
        self._attributes.load_from_super(after, owner, name)
        return self._then(HANDS_ON)

    def store_attribute(self, name: str, owner: Any) -> None:
        self._attributes.store(owner, name)

    def delete_attribute(self, name: str, owner: Any) -> None:
        self._attributes.store(owner, name, deletes=True)

    def load_item(self, _: None, container: Any, key: Any) -> Any:
        if self._is_in_python(container, "__getitem__"):
            return self._then(HANDS_ON)
        return self._then(self._calls.subscript(container, key))

    def store_item(self, _: None, value: Any, container: Any, key: Any) -> None:
        if self._is_in_python(container, "__setitem__"):
            return
        if issubclass(type(container), Tensor):
            return self._calls.call_operator(operator.setitem, (container, key, value), {})
        self._containers.write_item(container, key)
        if type(key) is slice or not container_of(type(container)):
            self._containers.read_deeply(value)

    def delete_item(self, _: None, container: Any, key: Any) -> None:
        if not self._is_in_python(container, "__delitem__"):
            self._containers.remove_item(container, key)

    def load_slice(self, _: None, container: Any, *ends: Any) -> Any:
        return self.load_item(None, container, slice(*ends))

    def store_slice(self, _: None, value: Any, container: Any, *ends: Any) -> None:
        self.store_item(None, value, container, slice(*ends))

    def contains(self, _: Any, item: Any, container: Any) -> None:
        if self._is_in_python(container, "__contains__"):
            return
        if container_of(type(container)) in kinds.MAPPINGS:
            self._containers.look_up(container, item)
        else:
            self._containers.read_deeply(item, container)

    def _is_in_python(self, value: Any, special: str) -> bool:
        """Whether the method is Python code, which is watched in its turn."""
        kind = type(value)
        if kind in kinds.CONTAINERS:
            return False
        self._state.guard_class(kind)
        return kinds.is_in_python(kind, special)

    # Operators.

    def test(self, _: Any, value: Any) -> None:
        self._containers.read_length(value)

    def iterate(self, _: Any, value: Any) -> None:
        self._containers.read_shallowly(value)

    def merge(self, _: Any, mapping: Any) -> None:
        self._calls.read_pairs([mapping])

    def inspect(self, _: Any, *values: Any) -> None:
        self._containers.read_deeply(*values)

    def inspect_keys(self, _: None, *pairs: Any) -> None:
        self._containers.read_deeply(*pairs[::2])

    def format(self, _: Any, *values: Any) -> None:
        self._calls.describe(*values)

    def operate(self, name: str, *operands: Any) -> None:
        operators.operate(self._calls, name, operands)

    def compare_identity(self, is_negated: int, left: Any, right: Any) -> None:
        operators.compare_identity(self._state, left, right, bool(is_negated))

    # Calls.

    def call(self, names: tuple[str, ...], function: Any, *args: Any) -> Any:
        kwargs = dict(zip(names, args[-len(names) :], strict=True)) if names else None
        return self._then(self._calls.call(function, args[: len(args) - len(names)], kwargs))

    def call_with_names(self, _: None, *operands: Any) -> Any:
        return self.call(operands[-1], *operands[:-1])

    def call_unpacking(self, _: None, function: Any, args: Any, kwargs: Any = None) -> Any:
        self._containers.read_shallowly(args)
        if kwargs is not None:
            self._calls.read_pairs([kwargs])
        if type(function) is types.FunctionType:
            return self._then(self._calls.call(function, ()))
        if container_of(type(args)) and not self._is_in_python(args, "__iter__"):
            is_plain = kwargs is None or type(kwargs) is dict
            if is_plain:
                return self._then(self._calls.call(function, tuple(items_of(args)), kwargs))
        self._containers.read_deeply(args, kwargs)
        return self._then(self._calls.call_unseen(function))

    def enter_context(self, _: Any, manager: Any) -> Any:
        kind = type(manager)
        self._state.guard_class(kind)
        if issubclass(kind, Context):  # it records nothing here, but its options count
            self._attributes.load(manager, "_options")
            self._containers.read_deeply(manager._options)
            return None
        self._calls.call(lookup(kind, "__exit__"), (manager,))
        return self._then(self._calls.call(lookup(kind, "__enter__"), (manager,)))

    def unknown(self, name: str) -> None:
        raise Uncapturable(f"it runs the instruction {name}")
