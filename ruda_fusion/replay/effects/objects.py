"""Build anew, in each replay, the objects that a call has made and that outlive it.

No constructor of the program's runs: an object is allocated by its C base, and then filled in.
"""

import collections
import functools
import types
import weakref
from typing import Any

from torch import Tensor

from ruda_fusion.engine import binary
from ruda_fusion.replay.effects.script import Handle, ScriptWriter
from ruda_fusion.replay.effects.tensors import TensorBuilder
from ruda_fusion.replay.guards.program import MISSING
from ruda_fusion.replay.recording.graph import Uncapturable
from ruda_fusion.replay.watching import kinds
from ruda_fusion.replay.watching.containers import items_of
from ruda_fusion.replay.watching.kinds import ATOMS, container_of, field_of, is_pinned
from ruda_fusion.replay.watching.state import OlderState

_FUNCTION_FIELDS = "__defaults__", "__kwdefaults__", "__qualname__", "__doc__", "__module__"


class ObjectBuilder:
    """Writes the steps that give each value. An object that turns up twice is built once."""

    def __init__(
        self, script: ScriptWriter, state: OlderState, tensors: TensorBuilder, addresses: set[int]
    ) -> None:
        self._script, self._state, self._tensors, self._addresses = (
            script,
            state,
            tensors,
            addresses,
        )
        self._built: dict[int, tuple[Any, Handle]] = {}

    def build(self, value: Any) -> Handle:
        kind, script = type(value), self._script
        if kind is int and value in self._addresses:
            raise Uncapturable("it keeps the address of a new object")
        if kind in ATOMS or is_pinned(value):
            return script.constant(self._state.marks.meaning_of(value))
        if older := self._state.objects.get(id(value)):
            return script.older(self._state.register_of(older))
        if issubclass(kind, type):
            register = self._state.guard_class(value)
            return script.older(register) if register else script.constant(value)
        if id(value) not in self._built:
            self._state.find(value)
            handle = self._allocate(value, kind)
            # A tuple may be reached again through one of its own items.
            if id(value) not in self._built:
                self._built[id(value)] = value, handle
                self.fill(value, handle)
                self._fill_attributes(value, kind, handle)
        return self._built[id(value)][1]

    def fill(self, container: Any, handle: Handle) -> None:
        """Put a container's items into the empty one at `handle`."""
        base = container_of(type(container))
        if base in kinds.MAPPINGS:
            # An OrderedDict's own order would take the `__hash__` of each key.
            values = {id(key): value for key, value in dict.items(container)}
            for key in items_of(container):
                self._script.call(
                    base.__setitem__, handle, self.build(key), self.build(values[id(key)])
                )
        elif base in (list, set, collections.deque) and (items := items_of(container)):
            self._script.call(
                set.update if base is set else base.extend, handle, self.sequence(items)
            )

    def sequence(self, items: Any) -> Handle:
        return self._script.call(_tuple_of, *map(self.build, items))

    def _allocate(self, value: Any, kind: type) -> Handle:
        """The object, with all that it cannot be given afterwards."""
        base, call, build = kinds.base_in_c(kind), self._script.call, self.build
        if issubclass(kind, Tensor):
            made = self._tensors.build(value)
            return made if kind is Tensor else call(Tensor.as_subclass, made, build(kind))
        if kind is tuple:
            return self.sequence(value)
        if issubclass(kind, tuple | frozenset):
            return call(base.__new__, build(kind), self.sequence(items_of(value)))
        if base is collections.deque:
            made = call(base.__new__, build(kind))
            call(base.__init__, made, self._script.constant(()), build(value.maxlen))
            return made
        if base in (object, types.SimpleNamespace, *kinds.CONTAINERS):
            return call(base.__new__, build(kind))
        if kind is types.CellType:
            return call(kind)
        if kind is types.FunctionType:
            given = value.__code__, value.__globals__, value.__name__, None
            closure = self.sequence(value.__closure__) if value.__closure__ else build(None)
            return call(kind, *map(build, given), closure)
        if kind in (types.MethodType, slice):
            return call(kind, *(build(getattr(value, name)) for name in kinds.WRAPPERS[kind]))
        if kind is functools.partial:
            keywords = self.sequence([*value.keywords.items()])
            return call(_partial_of, build(value.func), self.sequence(value.args), keywords)
        if kind is weakref.ref and value() is not None:
            return call(kind, build(value()))
        raise Uncapturable(f"it leaves a new {kinds.name_of(kind)} behind")

    def _fill_attributes(self, value: Any, kind: type, handle: Handle) -> None:
        call = self._script.call
        names = {types.CellType: ("cell_contents",), types.FunctionType: _FUNCTION_FIELDS}.get(
            kind, ()
        )
        for name in (*names, *_slots_of(kind)):
            if (field := field_of(value, name)) is not MISSING:
                call(object.__setattr__, handle, self.build(name), self.build(field))
        if kinds.has_instance_dict(kind) and (own := binary.module.instance_dict(value)):
            if id(own) in self._built or id(own) in self._state.objects:
                call(object.__setattr__, handle, self.build("__dict__"), self.build(own))
            else:
                self._built[id(own)] = own, call(binary.module.instance_dict, handle)
                self.fill(own, self._built[id(own)][1])


def _slots_of(kind: type) -> list[str]:
    names = ["default_factory"] if issubclass(kind, collections.defaultdict) else []
    for members in kinds.members_of(kind):
        if "__slots__" in members:
            names += [
                name for name, own in members.items() if type(own) is types.MemberDescriptorType
            ]
    return names


def _tuple_of(*items: Any) -> tuple[Any, ...]:
    return items


def _partial_of(function: Any, args: Any, keywords: Any) -> Any:
    return functools.partial(function, *args, **dict(keywords))
