"""The objects that are older than the call, each with the register in which the guards find it.

An object is *older* if the call has reached it from its arguments or its function, and *new* if it
was seen being made. Any other object is unknown, and using one ends the watch.
"""

import functools
import gc
import sys
import types
import weakref
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from torch import Tensor

from ruda_fusion.engine import binary
from ruda_fusion.replay import internals
from ruda_fusion.replay.guards.program import MISSING, Demand, GuardWriter, Load
from ruda_fusion.replay.recording.graph import Uncapturable
from ruda_fusion.replay.recording.slots import SlotTable
from ruda_fusion.replay.sizes.marks import Marks
from ruda_fusion.replay.sizes.shadow import Shadows
from ruda_fusion.replay.watching import kinds
from ruda_fusion.replay.watching.counters import Counters
from ruda_fusion.replay.watching.kinds import ATOMS, EQUATABLE, SINGLETONS, field_of, is_pinned

# Objects that need not be older or new: they cannot change, and what they hold is checked in turn.
_BY_VALUE = (
    *(tuple, frozenset, slice, type, Tensor, BaseException, types.MethodType, types.CellType),
    *(super, *kinds.FUNCTIONS_IN_C),
)
_EXACT_VALUE = {int: int.__int__, float: float.__float__, str: str.__str__}
_FUNCTION_HOLDERS = types.FunctionType, staticmethod, classmethod, property
_MODULES = functools.partial(getattr, sys, "modules")


class Older:
    """An older object, and what the call has done with it so far."""

    __slots__ = (
        "entry",
        "fields",
        "is_read",
        "items",
        "owner",
        "parts",
        "register",
        "value",
        "varying",
        "varying_fields",
        "written",
    )

    def __init__(self, value: Any, register: int | None, owner: type | None = None) -> None:
        self.value, self.register = value, register
        # The class that it is a member of. Such an object has no register until it needs one.
        self.owner = owner
        # What the guards demand of its items, by key, and of its other parts, by name or by getter.
        self.items: dict[Any, Any] = {}
        self.parts: dict[Any, Any] = {}
        # The marked number for each item and each attribute that may vary.
        self.varying: dict[Any, Any] = {}
        self.varying_fields: dict[str, Any] = {}
        # The keys that were written, in order, each with whether it was ever removed.
        self.written: dict[Any, bool] = {}
        # The names of the attributes in C that were set, such as slots.
        self.fields: dict[str, None] = {}
        # For a container: whether all of it is guarded, and its keys or items before any write.
        self.is_read = False
        self.entry: list[Any] = []


class OlderState:
    """All the older objects that one call has reached."""

    def __init__(self, tracer: Any, slots: SlotTable) -> None:
        self.program = GuardWriter()
        self.marks = Marks(slots.symbols, tracer)
        self.shadows = Shadows(self.marks, slots)
        self.counters = Counters(slots, self.marks, self.program)
        self.is_new: Callable[[Any], bool] = tracer.is_new
        self.note_new: Callable[[Any], None] = tracer.note_new
        self._note_tensor = slots.inputs.note
        # By their ids. Each is held until the watch ends, so that its id stays its own.
        self.objects: dict[int, Older] = {}
        # The older functions that have not run yet, by the ids of their code objects.
        self.functions: defaultdict[int, list[Older]] = defaultdict(list)
        # The rest are by ids too: each guarded class with its register, the class that each
        # namespace belongs to, and the members of classes that have been noted.
        self._classes: dict[int, tuple[type, int]] = {}
        self._namespaces: dict[int, type] = {}
        self._members: set[int] = set()
        self._answers: dict[Any, Any] = {}
        # For each number or string: the guards that take an equal one, or that none may.
        self._equal: defaultdict[int, list[int]] = defaultdict(list)
        self._identical: set[int] = set()

    def find(self, value: Any) -> Older | None:
        """The object's entry if it is older, or None if it is new. It raises for an unknown one."""
        older = self.objects.get(id(value))
        if older is None and not self.is_new(value):
            kind = type(value)
            if kind not in ATOMS and not issubclass(kind, _BY_VALUE) and not is_pinned(value):
                raise Uncapturable(f"it uses a {kinds.name_of(kind)} from an unknown source")
        return older

    def find_readable(self, value: Any) -> Older | None:
        """Like `find`, for an object that C code is about to look into."""
        older, kind = self.find(value), type(value)
        is_readable = older is None or kinds.base_in_c(kind) in kinds.READABLE
        if not is_readable and not issubclass(kind, tuple):
            raise Uncapturable(f"it uses a {kinds.name_of(kind)}, whose state cannot be guarded")
        return older

    def register_of(self, older: Older) -> int:
        if older.register is None:
            assert older.owner is not None
            source, label = self.guard_class(older.owner), f".{older.value.__name__}"
            older.register = self.program.add(Load.CONSTANT, source, older.value, label)
            self.program.expect(older.register, Demand.TYPE, type(older.value))
        return older.register

    def learn(self, value: Any, load: Load, source: int, operand: Any, label: str) -> None:
        """Guard that this load gives the value again, or another object that can stand for it."""
        program, kind = self.program, type(value)
        if kind in SINGLETONS or kind in EQUATABLE:
            register = program.add(load, source, operand, label)
            if kind in SINGLETONS or id(value) in self._identical:
                return program.expect(register, Demand.IS, value)
            self._equal[id(value)].append(register)
            return program.expect(register, Demand.EQUAL, value)
        if older := self.objects.get(id(value)):
            same = self.register_of(older)
            return program.expect(
                program.add(load, source, operand, label), Demand.SAME, None, same
            )
        if is_pinned(value):
            return program.expect(program.add(load, source, operand, label), Demand.IS, value)
        is_class = issubclass(kind, type)
        self.guard_class(value if is_class else kind)
        register = program.add(load, source, operand, label)
        if is_class:
            program.expect(register, Demand.IS, value)
        elif kind in ATOMS:
            program.expect(program.add(Load.APPLY, register, type, ""), Demand.IS, kind)
            self.learn(repr(value), Load.APPLY, register, repr, "")
        else:
            program.expect(register, Demand.TYPE, kind)
            self._add(Older(value, register))

    def learn_item(self, value: Any, load: Load, source: int, operand: Any, label: str) -> Any:
        """Like `learn`, but a number that has changed becomes a symbol, and is returned marked."""
        program, symbols = self.program, self.marks.symbols
        register = len(program.instructions)
        if type(value) not in (int, float):
            return self.learn(value, load, source, operand, label)
        place = *program.place_of(source), label
        if type(value) is float and symbols.has_changed(place, value):
            program.add(load, source, operand, label)
            program.expect(program.add(Load.APPLY, register, type, ""), Demand.IS, float)
            return self.marks.mark(value, symbols.formulas.found(register, value))
        if type(value) is int and type(size := symbols.integer_at(place, value)) is not int:
            program.expect(program.add(load, source, operand, label), Demand.INTEGER, value)
            program.varying[register] = [size]
            return self.marks.mark(value, size)
        return self.learn(value, load, source, operand, label)

    def insist_on(self, atom: Any) -> None:
        """The call has used a number's or a string's identity, so an equal one will not do."""
        self._identical.add(id(atom))
        for register in self._equal.pop(id(atom), ()):
            self.program.instructions[register].check = Demand.IS

    def learn_attribute(
        self, older: Older, name: str, label: str | None = None, is_loaded: bool = False
    ) -> Any:
        """Guard an attribute that C code provides, unless the call has set it, and return it.

        `is_loaded` says that the running instruction gives the attribute to Python.
        """
        value = field_of(older.value, name)
        if name not in older.parts and name not in older.fields:
            older.parts[name] = value
            member = kinds.lookup(type(older.value), name)
            # A descriptor is quicker, but that of a slot would keep the user's class alive.
            is_lasting = type(member) in kinds.FIELDS_IN_C and "__slots__" not in vars(
                member.__objclass__
            )
            operand = member if is_lasting else name
            learn = self.learn_item if is_loaded else self.learn
            source = self.register_of(older)
            marked = learn(value, Load.ATTRIBUTE, source, operand, label or f".{name}")
            if marked is not None:
                older.varying_fields[name] = marked
        if name in older.varying_fields and name not in older.fields:
            marked = older.varying_fields[name]
            self.marks.offer(value, marked) if is_loaded else self.marks.pin(marked)
        return value

    def learn_part(self, older: Older, getter: Callable[[Any], Any], label: str = "") -> Any:
        """Guard `getter(object)`, and return it. A `LookupError` counts as MISSING."""
        if getter not in older.parts:
            try:
                value = older.parts[getter] = getter(older.value)
            except LookupError:
                value = older.parts[getter] = MISSING
            self.learn(value, Load.APPLY, self.register_of(older), getter, label)
        return older.parts[getter]

    def ask(self, getter: Callable[[], Any], label: str) -> Any:
        """Guard what a function of no arguments returns, and return that."""
        if getter not in self._answers:
            self._answers[getter] = getter()
            self.learn(self._answers[getter], Load.ASK, 0, getter, label)
        return self._answers[getter]

    def modules(self) -> Older:
        return self.objects[id(self.ask(_MODULES, "sys.modules"))]

    def instance_dict(self, older: Older) -> Older:
        if (own := older.parts.get("__dict__")) is None:
            own = older.parts["__dict__"] = binary.module.instance_dict(older.value)
            self.learn(own, Load.INSTANCE_DICT, self.register_of(older), None, "")
        return self.objects[id(own)]

    def guard_class(self, kind: type) -> int:
        """Guard all the attributes of a class and its bases. Returns the class's register."""
        if known := self._classes.get(id(kind)):
            return known[1]
        if not kinds.can_change(kind) or internals.is_module_tagger(kind):
            return 0
        if not (version := binary.module.version_of_class(kind)):
            raise Uncapturable(f"the class {kind.__name__} has been changed too often")
        register = self.program.add(Load.ASK, 0, weakref.ref(kind), f"the class {kind.__name__}")
        self.program.expect(register, Demand.CLASS, kind, version)
        self._classes[id(kind)] = kind, register
        self.guard_class(type(kind))
        # C code may call any special method, with no instruction that looks it up.
        for members in kinds.members_of(kind):
            if (key := id(gc.get_referents(members)[0])) not in self._namespaces:
                self._namespaces[key] = kind
                for name, member in members.items():
                    if str(name)[:2] == "__" and type(member) in _FUNCTION_HOLDERS:
                        self.note_member(member, kind)
                    if str(name)[:2] == "__" and kinds.is_borrowed(name, member):
                        raise Uncapturable(f"{kind.__name__}.{name} is another method in C")
        return register

    def class_with(self, namespace: dict[str, Any]) -> type | None:
        """The guarded class that has this namespace, or has a base that does."""
        return self._namespaces.get(id(namespace))

    def note_member(self, member: Any, owner: type) -> None:
        """Note an attribute of a class. The class's guard covers which object that is."""
        kind = type(member)
        if kind in ATOMS or id(member) in self._members or is_pinned(member):
            return
        self._members.add(id(member))
        if issubclass(kind, type):
            self.guard_class(member)
        elif kind is types.FunctionType and id(member) not in self.objects:
            self._add(Older(member, None, owner))
        elif kind in _FUNCTION_HOLDERS and id(member) not in self.objects:
            self.note_new(member)  # it cannot change
            for name in kinds.WRAPPERS[kind]:
                self.note_member(getattr(member, name), owner)
        else:
            self.learn(member, Load.CONSTANT, self.guard_class(owner), member, ".(a member)")

    def _add(self, older: Older) -> None:
        value, kind = older.value, type(older.value)
        self.objects[id(value)] = older
        if kind is types.FunctionType:
            self.functions[id(value.__code__)].append(older)
        elif issubclass(kind, Tensor):
            self._add_tensor(value, self.register_of(older))
        elif exact := _EXACT_VALUE.get(kinds.base_in_c(kind)):  # such as an enum of integers
            self.learn_part(older, exact)
        elif kind in kinds.WRAPPERS:
            for name in kinds.WRAPPERS[kind]:
                self.learn_attribute(older, name)

    def _add_tensor(self, tensor: Tensor, register: int) -> None:
        self._note_tensor(tensor, register)
        self.counters.note(tensor, register)
        program, words = self.program, binary.module.describe_tensor(tensor)
        numbers = self.marks.symbols.note_input(program.place_of(register), tensor).numbers[:-1]
        for at, number in enumerate(numbers, len(words) - len(numbers)):
            words[at] = words[at] if type(number) is int else ~words[at]
        program.varying[register] = [number for number in numbers if type(number) is not int]
        program.instructions[register].signature = words
