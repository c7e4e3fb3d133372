"""Notice any change to some Python objects, and to the layouts and addresses of some memory."""

import ctypes
import gc
import itertools
import logging
import re
import types
import weakref
from collections.abc import Iterable
from typing import Any

from torch import Tensor, UntypedStorage

from ruda_fusion.engine import binary, dispatcher
from ruda_fusion.replay import internals
from ruda_fusion.replay.guards.reach import STATEFUL, Binding
from ruda_fusion.replay.recording.arguments import is_plain
from ruda_fusion.replay.recording.trees import VALUES, Constant

# From a module to its cache, and on to that cache's layers.
DEEPEST_OBJECT = 2
# Of a longer container, such as a vocabulary, only the length is watched.
MAX_ITEMS = 1024

_CLOSED = (*VALUES, type, types.ModuleType, types.FunctionType, logging.Logger)
# Of a module. The first have no part in a call, and the others change only along with the hooks.
_IDLE = re.compile(r"_\w*state_dict_\w*hooks|_non_persistent_buffers_set|_forward_\w*hooks_\w+")


class _Weak(weakref.ref[Tensor]):
    """Unlike a weak reference that the program itself holds."""


def followed(references: Iterable[weakref.ref[Any]]) -> list[Any]:
    return [reference() for reference in references]


class Watch:
    """It looks into the roots' containers and plain objects. A module must be a root itself."""

    def __init__(
        self,
        roots: Iterable[Any],
        bindings: Iterable[Binding] = (),
        tensors: Iterable[Tensor] = (),
        storages: Iterable[UntypedStorage] = (),
    ) -> None:
        self._found = {id(tensor): tensor for tensor in tensors}
        self._names: dict[int, str] = {}
        # Most of a module's containers are empty dicts of hooks, and `any` tests those fastest.
        self._empty: list[Any] = []
        self._full: list[Any] = []
        # The garbage collector lists the values of these dicts in a fifth of the time of a loop.
        self._listed: list[dict[Any, Any]] = []
        # Live views of what else the containers hold, each with its container.
        self._views: list[Any] = []
        self._owners: list[Any] = []
        self.bindings = list(bindings)
        for root in roots:
            self._visit(root, type(root).__name__, DEEPEST_OBJECT + 1, is_root=True)
        for binding in self.bindings:
            self._visit(binding.value(), binding.name, DEEPEST_OBJECT)
        self._lengths = list(map(len, self._full))
        plain = list(filter(is_plain, self._found.values()))
        self._found.clear()
        self._tensor_ids = set(map(id, plain))
        self._remember(self._now())
        self._tensors = list(map(weakref.ref, plain))
        self._storages = list(map(weakref.ref, storages))
        self._addresses = _memory_of(plain, followed(self._storages))
        self._same_layouts = internals.layout_test(plain)
        self._sight: bytes | None = None

    @property
    def tensors(self) -> list[Tensor]:
        return [tensor for tensor in followed(self._tensors) if tensor is not None]

    def holds(self) -> bool:
        """This runs before every replay. What was once found unchanged is known by sight."""
        containers = [*self._empty, *self._full, list(map(Binding.value, self.bindings))]
        sight = binary.module.fingerprint(containers, MAX_ITEMS, self._tensors, self._storages)
        if sight and sight == self._sight:
            return True
        holds = self._compare()
        self._sight = sight if holds else None
        return holds

    def _compare(self) -> bool:
        """Whether all is as it was, looked at item by item."""
        if any(self._empty) or list(map(len, self._full)) != self._lengths:
            return False
        if not self._memory_holds():
            return False
        if _addresses(now := self._now()) != self._item_addresses:
            if len(now) != len(self._items) or self._first_other() is not None:
                return False
            self._remember(now)
        return True

    def change(self) -> str | None:
        """The name of something that has changed, if anything has."""
        if self.holds():
            return None
        lengths = zip(self._full, self._lengths, strict=True)
        for container in (*filter(None, self._empty), *(c for c, n in lengths if len(c) != n)):
            return self._names[id(container)]
        if (position := self._first_other()) is None:
            return "a tensor's storage, layout or requires_grad"
        for view, owner in zip(
            self._listed + self._views, self._listed + self._owners, strict=True
        ):
            if position < len(view):
                name = self._names[id(owner)]
                return f"{name}.{list(owner)[position]}" if isinstance(owner, dict) else name
            position -= len(view)
        return self.bindings[position].name

    def _now(self) -> tuple[Any, ...]:
        items = gc.get_referents(*self._listed)
        items += itertools.chain(*self._views, map(Binding.value, self.bindings))
        return tuple(items)

    def _remember(self, items: tuple[Any, ...]) -> None:
        """No other object can pass for an item at its address, while the item is held here.

        A tensor is left to die, so that replaced weights are freed. Its death is itself a change.
        """
        self._item_addresses = _addresses(items)
        self._items = [_Weak(item) if id(item) in self._tensor_ids else item for item in items]

    def _first_other(self) -> int | None:
        """A number that was computed again is another object, and no change."""
        items = (item() if type(item) is _Weak else item for item in self._items)
        for position, (now, then) in enumerate(zip(self._now(), items, strict=False)):
            if now is not then and Constant(now) != Constant(then):
                return position
        return None

    def _memory_holds(self) -> bool:
        tensors, storages = followed(self._tensors), followed(self._storages)
        # The first test also fails for the None of a tensor that is gone.
        return (
            self._same_layouts(*tensors)
            and None not in storages
            and _memory_of(tensors, storages) == self._addresses
        )

    def _visit(self, value: Any, name: str, depth: int, is_root: bool = False) -> None:
        if isinstance(value, Tensor):
            self._found[id(value)] = value
        elif isinstance(value, tuple):
            for item in value[:MAX_ITEMS]:
                self._visit(item, name, depth)
        elif isinstance(value, dict | list | set):
            self._open(value, name, depth)
        elif is_root or (depth and _is_plain_object(value)):
            self._open(getattr(value, "__dict__", {}), name, depth - 1, has_names=True)

    def _open(self, container: Any, name: str, depth: int, has_names: bool = False) -> None:
        if id(container) in self._names:
            return
        self._names[id(container)] = name
        (self._full if container else self._empty).append(container)
        if not 0 < len(container) <= MAX_ITEMS:
            return
        is_dict = isinstance(container, dict)
        views = [] if has_names else [container]
        if is_dict and _is_listed(container):
            self._listed.append(container)
        elif is_dict:
            views.append(dict.values(container))
        self._views += views
        self._owners += [container] * len(views)
        for key, item in list(container.items() if is_dict else enumerate(container)):
            if not isinstance(item, _CLOSED) and not (has_names and _IDLE.fullmatch(str(key))):
                self._visit(item, f"{name}.{key}" if type(key) is str else name, depth)


def _memory_of(tensors: list[Tensor], storages: list[UntypedStorage]) -> list[int]:
    return [
        *map(dispatcher.without_barrier(Tensor.data_ptr), tensors),
        *map(dispatcher.without_barrier(UntypedStorage.data_ptr), storages),
    ]


def _addresses(items: tuple[Any, ...]) -> bytes:
    """Equal for two tuples of the very same objects. A tuple ends in its pointers."""
    return ctypes.string_at(id(items) + tuple.__basicsize__, len(items) * tuple.__itemsize__)


def _is_listed(container: dict[Any, Any]) -> bool:
    """Whether the garbage collector sees just its values. That depends on how it is stored."""
    listed, values = tuple(gc.get_referents(container)), tuple(dict.values(container))
    return _addresses(listed) == _addresses(values)


def _is_plain_object(value: Any) -> bool:
    ours = type(value).__module__.startswith(("ruda_fusion.replay", "ruda_fusion.context"))
    return not ours and not isinstance(value, (*_CLOSED, *STATEFUL))
