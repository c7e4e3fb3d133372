"""Arguments and results without their tensors: hashable, and enough to build a result again.

A tree is a tensor's position, a `Constant`, a symbolic number, `UNUSED`, or a `Branch`.
"""

import dataclasses
import enum
from collections import UserDict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ruda_fusion.replay.sizes.binding import Symbolic

# Equal in every respect if their types and their texts are.
VALUES = (
    *(type(None), type(...), int, float, complex, str, bytes, range, enum.Enum, np.generic),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format),
)
# A tree has a copy of a container for each way to it, and those can be exponentially many.
MAX_COPIES = 2**16


class Constant:
    """A leaf that is no tensor. Plain values are equal by their text, and others by identity."""

    __slots__ = ("_key", "value")

    def __init__(self, value: Any) -> None:
        self.value = value
        self._key = (type(value), repr(value)) if isinstance(value, VALUES) else id(value)

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return type(other) is Constant and self._key == other._key


class Branch(NamedTuple):
    """A container or an object, with a tree for each of its items."""

    kind: type
    # Of a mapping or an object. A sequence has none.
    keys: tuple[Constant, ...] | None
    children: tuple["Tree", ...]


class Unused:
    """An argument that the function never looks at, so that anything will do in its place."""

    def __repr__(self) -> str:
        return "anything"


UNUSED = Unused()
Tree = int | Constant | Symbolic | Unused | Branch


class Flattener:
    """Numbers the distinct tensors that it meets. It looks into any object that `opens` accepts.

    `number` makes the leaf for an int or a float, from its container, its key there, and itself.
    """

    def __init__(
        self,
        opens: Callable[[Any], bool] = dataclasses.is_dataclass,
        number: Callable[[Any, Any, Any], Tree] | None = None,
    ) -> None:
        self.tensors: list[Tensor] = []
        self._positions: dict[int, int] = {}
        self._opens, self._number = opens, number
        self._seen, self._copies = set[int](), 0

    def __call__(self, value: Any, container: Any = None, key: Any = None) -> Tree:
        kind = type(value)
        if isinstance(value, Tensor):
            position = self._positions.setdefault(id(value), len(self.tensors))
            if position == len(self.tensors):
                self.tensors.append(value)
            return position
        if self._number and kind in (int, float):
            return self._number(container, key, value)
        if isinstance(value, tuple) or kind is list:
            self._visit(value)
            return Branch(kind, None, tuple(self(own, value, at) for at, own in enumerate(value)))
        if kind is slice:
            return Branch(kind, None, tuple(map(self, (value.start, value.stop, value.step))))
        is_mapping = isinstance(value, dict | UserDict)
        if not is_mapping and (isinstance(value, type) or not self._opens(value)):
            return Constant(value)
        self._visit(value)
        value = value if is_mapping else attributes(value)
        children = tuple(self(own, value, name) for name, own in value.items())
        return Branch(kind, tuple(map(Constant, value)), children)

    def _visit(self, container: Any) -> None:
        self._copies += id(container) in self._seen
        self._seen.add(id(container))
        if self._copies > MAX_COPIES:
            raise ValueError(f"its containers repeat more than {MAX_COPIES:,} times")


def attributes(value: Any) -> dict[str, Any]:
    if hasattr(value, "__dict__") or not dataclasses.is_dataclass(value):
        return getattr(value, "__dict__", {})
    return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}


def plain(tree: Tree) -> Tree:
    """The tree as a file has it: of tuples, lists and dicts, with None for any other object."""
    if isinstance(tree, Constant):
        return tree if isinstance(tree.value, VALUES) else Constant(None)
    if not isinstance(tree, Branch):
        return tree
    if tree.keys is None:
        return Branch(list if tree.kind is list else tuple, None, tuple(map(plain, tree.children)))
    keys = tuple(key if isinstance(key.value, VALUES) else Constant(...) for key in tree.keys)
    return Branch(dict, keys, tuple(map(plain, tree.children)))


def leaves(tree: Tree) -> Iterator[Tree]:
    if isinstance(tree, Branch):
        for child in tree.children:
            yield from leaves(child)
    else:
        yield tree


def mapped(tree: Tree, change: Callable[[Tree], Tree]) -> Tree:
    """The tree with each of its leaves changed."""
    if isinstance(tree, Branch):
        return tree._replace(children=tuple(mapped(child, change) for child in tree.children))
    return change(tree)


def leaf_for(value: Any) -> Tree:
    return value if isinstance(value, Symbolic) else Constant(value)


def with_numbers(tree: Tree, change: Callable[[Any], Any]) -> Tree:
    """The tree with each of its symbolic numbers changed, to a constant or to another."""
    return mapped(tree, lambda leaf: leaf_for(change(leaf)) if isinstance(leaf, Symbolic) else leaf)


def rebuild(tree: Tree, tensors: Sequence[Tensor]) -> Any:
    """The value of a plain tree of tensors and constants."""
    if isinstance(tree, int):
        return tensors[tree]
    if isinstance(tree, Constant):
        return tree.value
    assert isinstance(tree, Branch)
    children = [rebuild(child, tensors) for child in tree.children]
    if tree.keys is None:
        return tree.kind(children)
    return {key.value: child for key, child in zip(tree.keys, children, strict=True)}
