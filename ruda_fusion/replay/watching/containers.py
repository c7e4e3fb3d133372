"""Reads and writes of the built-in containers, and of all that C code can reach through them."""

import collections
import contextvars
import gc
import types
import weakref
from typing import Any

from torch import Tensor

from ruda_fusion.replay.guards.program import MISSING, Load
from ruda_fusion.replay.recording.graph import Uncapturable
from ruda_fusion.replay.sizes.arguments import leaves
from ruda_fusion.replay.watching import kinds
from ruda_fusion.replay.watching.kinds import ATOMS, container_of
from ruda_fusion.replay.watching.state import Older, OlderState

# A call that reads all of a longer container would spend its time in the guards.
MAX_ITEMS = 2**14
# Among the writes of a container: all of it was changed, or it was only made longer.
REWRITTEN, APPENDED = object(), object()

_PLAIN_KEYS = frozenset((str, int, bytes, bool, type(None))) | kinds.SINGLETONS
# What a container holds besides its items. Its methods read that, and its copies inherit it.
_SETTINGS = {collections.deque: "maxlen", collections.defaultdict: "default_factory"}


def items_of(container: Any) -> list[Any]:
    """The keys or the items, in order, whatever `__iter__` the container's own class has."""
    return list(container_of(type(container)).__iter__(container))


def is_plain_key(key: Any) -> bool:
    """Whether a guard can hold the key, and look it up without running any Python."""
    return type(key) in _PLAIN_KEYS or (type(key) is tuple and all(map(is_plain_key, key)))


class Containers:
    """Turns uses of older containers into guards, and notes their writes. New ones need neither."""

    def __init__(self, state: OlderState) -> None:
        self._state, self._marks = state, state.marks
        # The containers that were written, in the order of their first writes.
        self.written: list[Older] = []
        # What `id` has given for new objects. No guard may depend on one of these.
        self.addresses: set[int] = set()

    # Reading.

    def read_item(self, older: Older, key: Any, label: str | None = None) -> None:
        """Guard one item of a dict, or that it is absent. The running instruction gives it."""
        self._learn_item(older, key, label, may_vary=True)
        if key in older.varying and key not in older.written and REWRITTEN not in older.written:
            self._marks.offer(older.items[key], older.varying[key])

    def _learn_item(self, older: Older, key: Any, label: str | None, may_vary: bool) -> None:
        if key in older.written or REWRITTEN in older.written:
            return
        value = dict.get(older.value, key, MISSING)
        if key in older.items:
            if older.items[key] is not value:
                raise Uncapturable(f"something else changes {key!r:.40} during the call")
        elif key in self.addresses:
            raise Uncapturable("it looks the address of a new object up")
        else:
            self._learn(older, Load.ITEM, key, value, label or f"[{key!r:.40}]", may_vary)

    def _learn(
        self, older: Older, load: Load, key: Any, value: Any, label: str, may_vary: bool
    ) -> None:
        state, older.items[key] = self._state, value
        learn = state.learn_item if may_vary else state.learn
        if (marked := learn(value, load, state.register_of(older), key, label)) is not None:
            older.varying[key] = marked

    def read_arguments(self, given: Any) -> Any:
        """Guard a call's tuple or dict of arguments. Returns it with its symbols marked."""
        older = self._state.objects[id(given)]
        self._read_whole(older, may_vary=True)
        if not older.varying:
            return given
        if type(given) is tuple:
            return tuple(older.varying.get(at, value) for at, value in enumerate(given))
        self._state.note_new(marked := given | older.varying)
        return marked

    def look_up(self, container: Any, key: Any) -> None:
        """`container[key]`, `key in container` for a dict, and their like."""
        base = container_of(type(container))
        self._pin_key(key)
        if base is None or (older := self._state.find(container)) is None:
            self.read_shallowly(container)
        elif base in kinds.MAPPINGS and is_plain_key(key):
            return self.read_item(older, key)
        elif base in (list, tuple) and type(key) is int and not (older.written or older.is_read):
            return self._read_index(older, key)
        else:
            self._read_whole(older)
        self.read_deeply(key)
        if base in kinds.MAPPINGS and not is_plain_key(key):
            self.read_deeply(*items_of(container))

    def read_length(self, value: Any) -> None:
        """The length or the truth of any object."""
        kind = type(value)
        self._marks.test(bool, value)
        self._state.guard_class(kind)
        if (older := self._state.find_readable(value)) and (base := container_of(kind)):
            if older.written:
                return self._read_whole(older)
            self._state.program.instructions[self._state.register_of(older)].length = base.__len__(
                value
            )

    def read_shallowly(self, value: Any) -> None:
        """C code will hand on the items of this object, and will not look into them."""
        kind = type(value)
        if kind in ATOMS:
            return self._marks.pin(value)
        self._state.guard_class(kind)
        older = self._state.find_readable(value)
        if older and container_of(kind):
            self._read_whole(older)
        elif kind is types.MappingProxyType:
            self._read_proxy(value)
        elif kind is contextvars.Context:
            raise Uncapturable("it looks into a copy of the context variables")

    def read_deeply(self, *values: Any) -> dict[int, Any]:
        """C code may look into these objects and all that they hold. Returns them all, by id.

        It reaches the attributes of a Python class's instance only through that class's methods,
        which are watched in their turn.
        """
        visited: dict[int, Any] = {}
        waiting = list(values)
        while waiting:
            own = waiting.pop()
            if (kind := type(own)) in ATOMS:
                self._marks.pin(own)
            elif id(own) not in visited:
                visited[id(own)] = own
                self.read_shallowly(own)
                if not issubclass(kind, Tensor):
                    waiting += self._parts(own, kind)
        return visited

    def read_operands(self, *values: Any) -> None:
        """Like `read_deeply`, but it pins no number that a shadow run will find."""
        for own in values:
            if issubclass(type(own), list | tuple | slice):
                self.read_shallowly(own)
                self.read_operands(*self._parts(own, type(own)))
            elif type(own) not in ATOMS:
                self.read_deeply(own)

    def _pin_key(self, key: Any) -> None:
        if self._marks:
            self._marks.pin(*leaves(key))

    def _parts(self, value: Any, kind: type) -> list[Any]:
        if base := container_of(kind):
            return [*items_of(value), *(dict.values(value) if base in kinds.MAPPINGS else ())]
        base, older = kinds.base_in_c(kind), self._state.objects.get(id(value))
        if base is type:
            self._state.guard_class(value)
        elif base is types.SimpleNamespace:
            return [self._state.instance_dict(older).value] if older else [*vars(value).values()]
        elif base is slice:
            return [value.start, value.stop, value.step]
        elif issubclass(kind, BaseException):
            return [value.args]
        elif base is weakref.ref:
            return [self.dereference(value)]
        elif kind is types.MappingProxyType:
            return list(value.values())
        elif (
            base not in kinds.READABLE
            and base is not types.GeneratorType
            and hasattr(kind, "__iter__")
        ):
            # An iterator or a view. What a generator yields is read when that happens.
            return [own for own in gc.get_referents(value) if own is not kind]
        return []

    def dereference(self, reference: Any) -> Any:
        older = self._state.find(reference)
        if older:
            self._state.learn_part(older, _CALL, "()")
        return _CALL(reference)

    def _read_index(self, older: Older, index: int) -> None:
        sequence = older.value
        base = container_of(type(sequence))
        if index < 0 or index >= base.__len__(sequence):
            self.read_length(sequence)
            index += base.__len__(sequence) if index < 0 else 0
        if index not in older.items and 0 <= index < base.__len__(sequence):
            item = base.__getitem__(sequence, index)
            self._learn(older, Load.INDEX, index, item, f"[{index}]", may_vary=True)
        if index in older.varying:
            self._marks.offer(older.items[index], older.varying[index])

    def _read_whole(self, older: Older, may_vary: bool = False) -> None:
        """Guard a container's length, order and items, as they were before the call."""
        self._marks.pin(*older.varying.values())
        if older.is_read:
            return
        state, container, base = self._state, older.value, container_of(type(older.value))
        items = older.entry if older.written else items_of(container)
        if len(items) > MAX_ITEMS:
            raise Uncapturable(f"it reads all of a {base.__name__} of {len(items):,} items")
        older.is_read, register = True, state.register_of(older)
        state.program.instructions[register].length = len(items)
        if setting := _SETTINGS.get(base):
            state.learn_attribute(older, setting)
        if not items:
            return
        if base in (list, tuple):
            for at, item in enumerate(items):
                if at not in older.items:
                    self._learn(older, Load.INDEX, at, item, f"[{at}]", may_vary)
            return
        self._learn_in_order(register, base.__iter__, items)
        if base in kinds.MAPPINGS and all(map(is_plain_key, items)):
            for key in items:
                self._learn_item(older, key, None, may_vary)
        elif base in kinds.MAPPINGS:
            if older.written:
                raise Uncapturable("it writes to a dict with objects as keys, and then reads it")
            # In the dict's own order, which an OrderedDict's need not be.
            for part in (
                (dict.keys, dict.values) if base is collections.OrderedDict else (dict.values,)
            ):
                self._learn_in_order(register, part, list(part(container)))

    def _learn_in_order(self, source: int, iterate: Any, items: list[Any]) -> None:
        program = self._state.program
        listed = program.add(Load.APPLY, program.add(Load.APPLY, source, iterate, ""), tuple, "")
        for at, item in enumerate(items):
            self._state.learn(item, Load.INDEX, listed, at, "")
            if type(item) in (tuple, frozenset):
                self.read_deeply(item)

    def _read_proxy(self, proxy: Any) -> None:
        """A read-only view: of a class's namespace, or of a dict."""
        (behind,) = gc.get_referents(proxy)
        if owner := self._state.class_with(behind):
            for member in behind.values():
                self._state.note_member(member, owner)
        else:
            self.read_shallowly(behind)

    # Writing. Each of these comes before the write itself.

    def write_item(self, container: Any, key: Any, reads: bool = False) -> None:
        """`container[key] = ...`. With `reads`, what happens depends on the old item."""
        base = container_of(type(container))
        self._pin_key(key)
        if base not in kinds.MAPPINGS or not is_plain_key(key):
            self.look_up(container, key)
            return self.rewrite(container)
        if older := self._state.find(container):
            if reads or key in self.addresses:
                self.read_item(older, key)
            self._note_write(older, key)
            if not dict.__contains__(container, key):  # it will be the dict's last key
                older.written[key] = older.written.pop(key)

    def remove_item(self, container: Any, key: Any) -> None:
        self.write_item(container, key, reads=True)
        if (older := self._state.find(container)) and REWRITTEN not in older.written:
            older.written[key] = True

    def note_added(self, container: Any, key: Any) -> None:
        """A dict has just added a key by itself. The key has been looked up before."""
        if older := self._state.find(container):
            is_first = not older.written
            self._note_write(older, key if is_plain_key(key) else REWRITTEN)
            if is_first:
                older.entry.pop()

    def append_to(self, sequence: Any) -> None:
        if older := self._state.find(sequence):
            self._note_write(older, APPENDED)

    def rewrite(self, value: Any) -> None:
        """C code may change this object in any way, if it is a container that can change."""
        self.read_shallowly(value)
        older, base = self._state.find(value), container_of(type(value))
        if older and base not in (None, tuple, frozenset):
            self._note_write(older, REWRITTEN)

    def check_unchanged(self) -> None:
        """C code that only reads may still make a defaultdict add a key."""
        for older in self._state.objects.values():
            if older.is_read and not older.written:
                length = self._state.program.instructions[self._state.register_of(older)].length
                if container_of(kind := type(older.value)).__len__(older.value) != length:
                    raise Uncapturable(f"C code changes a {kinds.name_of(kind)}")

    def _note_write(self, older: Older, what: Any) -> None:
        if not older.written:
            self.written.append(older)
            older.entry = items_of(older.value)
        older.written.setdefault(what, False)


_CALL = weakref.ref.__call__
