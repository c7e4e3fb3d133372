"""A bounded table for remembered answers."""

from collections import OrderedDict
from typing import Generic, TypeVar

Key = TypeVar("Key")
Item = TypeVar("Item")


class Lru(Generic[Key, Item]):
    """A mapping that drops its least recently used item when it grows beyond its capacity."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._items: OrderedDict[Key, Item] = OrderedDict()

    def __len__(self) -> int:
        return len(self._items)

    def get(self, key: Key) -> Item | None:
        item = self._items.get(key)
        if item is not None:
            try:
                self._items.move_to_end(key)
            except KeyError:  # another thread has just dropped it
                return item
        return item

    def values(self) -> list[Item]:
        return list(self._items.values())

    def discard(self, key: Key) -> None:
        self._items.pop(key, None)

    def clear(self) -> None:
        self._items.clear()

    def __setitem__(self, key: Key, item: Item) -> None:
        self._items[key] = item
        if len(self._items) > self._capacity:
            self._items.popitem(last=False)
