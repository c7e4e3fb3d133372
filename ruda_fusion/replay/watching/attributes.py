"""What getting and setting an attribute read and write, by Python's own rules of lookup.

Whatever Python code a lookup runs, such as a property or `__getattr__`, is watched in its turn.
"""

import operator
import threading
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ruda_fusion.engine import binary
from ruda_fusion.replay import internals
from ruda_fusion.replay.guards.program import MISSING
from ruda_fusion.replay.recording.graph import Uncapturable
from ruda_fusion.replay.watching import functions, kinds
from ruda_fusion.replay.watching.containers import Containers
from ruda_fusion.replay.watching.kinds import ATOMS, lookup
from ruda_fusion.replay.watching.state import Older, OlderState

_THREAD_DICT = operator.attrgetter("__dict__")
_GRADIENT = "grad", internals.GRADIENT
# The members that an instance's dict comes before, and whose loading reads nothing.
_PASSIVE = frozenset((types.FunctionType, types.MethodDescriptorType, *ATOMS))

Shortcut = Callable[["Attributes", Any, str], None]


class Attributes:
    """Follows attribute access. `call` is told of a getter or a setter that is not plain Python."""

    def __init__(
        self, state: OlderState, containers: Containers, call: Callable[[Any, tuple[Any, ...]], Any]
    ) -> None:
        self._state, self._containers, self._call = state, containers, call
        # The objects with a slot, a cell or a gradient that was set, in the order of first writes.
        self.written: list[Older] = []
        # What `_shortcut` has said, by the id of a guarded class and a name.
        self._shortcuts: dict[tuple[int, str], Shortcut | None] = {}

    def load(self, owner: Any, name: str) -> None:
        kind = type(owner)
        if shortcut := self._shortcuts.get(key := (id(kind), name)):
            return shortcut(self, owner, name)
        if kind in ATOMS or kinds.is_pinned(owner):
            return
        if kind is super:
            return self.load_from_super(owner.__thisclass__, owner.__self__, name)
        self._state.guard_class(kind)
        if type(lookup(kind, "__getattribute__")) is not types.FunctionType:
            self.load_by_default(owner, name)
        has_hook = self._follow_hook("__getattr__", owner, name)
        if key not in self._shortcuts:
            self._shortcuts[key] = None if has_hook else _shortcut(kind, name)

    def _load_from_dict(self, owner: Any, name: str) -> None:
        if older := self._state.find(owner):
            self._containers.read_item(self._state.instance_dict(older), name, f".{name}")

    def _load_from_field(self, owner: Any, name: str) -> None:
        self._state.find(owner)  # it refuses an unknown object
        self._load_field(lookup(type(owner), name), owner, name)

    def load_by_default(self, owner: Any, name: str) -> None:
        """What `object.__getattribute__` does, and its relatives for classes and modules."""
        state, kind = self._state, type(owner)
        state.guard_class(kind)
        state.note_member(member := lookup(kind, name), kind)
        if issubclass(kind, type):
            state.guard_class(owner)
            return state.note_member(lookup(owner, name), owner)
        older = state.find_readable(owner)
        if self._load_through(member, owner, name):
            return
        if kind is types.MethodType and member is MISSING:
            self.load(owner.__func__, name)
        elif older and (namespace := self._namespace(older)):
            is_module = issubclass(kind, types.ModuleType)
            self._containers.read_item(namespace, name, f".{name}")
            if is_module and name not in namespace.value:
                self._containers.read_item(namespace, "__getattr__")
                hook = namespace.value.get("__getattr__")
                if hook is not None and type(hook) is not types.FunctionType:
                    raise Uncapturable(f"it reads {name} through a {kinds.name_of(type(hook))}")

    def load_from_super(self, after: type, owner: Any, name: str) -> None:
        is_class = issubclass(type(owner), type) and type.__subclasscheck__(after, owner)
        kind = owner if is_class else type(owner)
        self._state.guard_class(kind)
        self._state.note_member(member := lookup(kind, name, after), kind)
        if not is_class:
            if type(member) in kinds.FIELDS_IN_C and member is not lookup(kind, name):
                raise Uncapturable(f"it reads {name}, which its class hides")
            self._load_through(member, owner, name)

    def store(self, owner: Any, name: str, deletes: bool = False) -> None:
        self._state.guard_class(kind := type(owner))
        special = "__delattr__" if deletes else "__setattr__"
        is_in_python = type(lookup(kind, special)) is types.FunctionType
        if not is_in_python and not self._follow_hook(special, owner, name):
            self.store_by_default(owner, name, deletes)

    def store_by_default(self, owner: Any, name: str, deletes: bool = False) -> None:
        state, kind = self._state, type(owner)
        if issubclass(kind, type):
            raise Uncapturable(f"it sets {name} of the class {owner.__name__}")
        state.guard_class(kind)
        state.note_member(member := lookup(kind, name), kind)
        older = state.find_readable(owner)
        if isinstance(member, property):
            return self._run_accessor(member, "fdel" if deletes else "fset", owner)
        if issubclass(kind, Tensor) and type(member) is types.GetSetDescriptorType:
            if older and name in _GRADIENT:
                self.store_field(older, internals.GRADIENT)
            elif name not in ("requires_grad", *_GRADIENT):
                raise Uncapturable(f"it sets {name} of a tensor")
        elif older and type(member) in kinds.FIELDS_IN_C:
            if type(member) is not types.MemberDescriptorType or kind is types.FunctionType:
                raise Uncapturable(f"it sets {name} of a {kinds.name_of(kind)}")
            self.store_field(older, name, reads=deletes)
        elif older and not _is_data_descriptor(member) and (namespace := self._namespace(older)):
            write = self._containers.remove_item if deletes else self._containers.write_item
            write(namespace.value, name)
        elif _is_data_descriptor(member) and type(member) not in kinds.FIELDS_IN_C:
            self._call(
                lookup(type(member), "__delete__" if deletes else "__set__"), (member, owner)
            )

    def store_field(self, older: Older, name: str, reads: bool = False) -> None:
        """Note a write to an attribute that C code provides."""
        if reads:
            self._state.learn_attribute(older, name)
        if not older.fields:
            self.written.append(older)
        older.fields[name] = None

    def _follow_hook(self, special: str, owner: Any, name: str) -> bool:
        """Follow a hook such as `__getattr__ = dict.get`. Returns whether the class has one."""
        hook = lookup(type(owner), special)
        if type(hook) not in kinds.METHODS_IN_C or hook.__name__ == special:
            return False
        if self._call(hook, (owner, name)).on_result:
            raise Uncapturable(f"it reads {name} through a defaultdict")
        return True

    def _load_through(self, member: Any, owner: Any, name: str) -> bool:
        """Follow a member that comes before the instance's own dict. Returns whether it is one."""
        kind = type(member)
        if kind in kinds.FIELDS_IN_C:
            self._load_field(member, owner, name)
        elif kind is kinds.TUPLE_FIELD:
            self._containers.read_shallowly(owner)
        elif issubclass(kind, property):
            self._run_accessor(member, "fget", owner)
        elif kind is types.FunctionType or member is MISSING:
            return False
        else:
            getter = lookup(kind, "__get__")
            if type(getter) in kinds.METHODS_IN_C and kinds.base_in_c(kind) not in kinds.READABLE:
                raise Uncapturable(f"it reads {name} through a {kinds.name_of(kind)}")
            return getter is not MISSING and _is_data_descriptor(member)
        return True

    def _load_field(self, member: Any, owner: Any, name: str) -> None:
        state = self._state
        older = state.objects.get(id(owner))
        if name == "__dict__":
            if older:
                self._namespace(older)
            elif not issubclass(type(owner), threading.local):
                state.note_new(binary.module.instance_dict(owner))
        elif issubclass(type(owner), Tensor) and type(member) is types.GetSetDescriptorType:
            if older and name in _GRADIENT:
                state.learn_attribute(older, internals.GRADIENT, ".grad")
            elif name == "grad_fn" and not (older and not owner.is_leaf):
                pass  # an older leaf has none
            elif name not in functions.TENSOR_PROPERTIES and name not in _GRADIENT:
                raise Uncapturable(f"it reads {name} of a tensor")
            elif name in functions.SIZED_PROPERTIES:
                state.shadows.follow(member.__get__, (owner,), {})
        elif older and name != "__class__":
            state.learn_attribute(older, name, is_loaded=True)
        elif isinstance(owner, tuple):
            self._containers.read_shallowly(owner)

    def _run_accessor(self, member: property, which: str, owner: Any) -> None:
        if older := self._state.objects.get(id(member)):  # one of a subclass
            self._state.learn_attribute(older, which)
        if (accessor := getattr(member, which)) is not None:
            self._call(accessor, (owner,))

    def _namespace(self, older: Older) -> Older | None:
        kind = type(older.value)
        if issubclass(kind, threading.local):
            return self._state.objects[id(self._state.learn_part(older, _THREAD_DICT))]
        return self._state.instance_dict(older) if kinds.has_instance_dict(kind) else None


def _shortcut(kind: type, name: str) -> Shortcut | None:
    """A quick way to follow further loads of this name from instances of the class, or None.

    It skips what the first load has done about the class. A change to the class fails its guard,
    so the answer holds for a call.
    """
    is_ordinary = (
        kinds.can_change(kind)
        and kinds.base_in_c(kind) in (object, torch._C.TensorBase)
        and kinds.has_instance_dict(kind)
        and not internals.is_module_tagger(kind)
        and lookup(kind, "__getattribute__") is object.__getattribute__
    )
    if not is_ordinary:
        return None
    if (member := lookup(kind, name)) is MISSING or type(member) in _PASSIVE:
        return Attributes._load_from_dict
    return Attributes._load_from_field if type(member) in kinds.FIELDS_IN_C else None


def _is_data_descriptor(member: Any) -> bool:
    kind = type(member)
    return lookup(kind, "__set__") is not MISSING or lookup(kind, "__delete__") is not MISSING
