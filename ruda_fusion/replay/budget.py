"""How often calls may be recorded in vain. Recording is many times slower than eager."""

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from ruda_fusion.caching.lru import Lru
from ruda_fusion.engine import binary

# For one kind of arguments: a few recordings settle lazy state, and each branch takes two.
MAX_DEBT = 12
# For all the kinds of one function together.
MAX_TOTAL_DEBT = 48
# A recording costs 1, and one that is refused this much more.
REFUSAL = 2
# What a replay pays back.
REPLAYED = 1 / 4
# So many calls pass between the last recording that was within the limit and the next. Each later
# pause is twice as long, so a function that settles down is replayed in the end.
FIRST_PAUSE = 256
# Beyond so many, a kind of arguments is recorded only when it comes back.
FIRST_SIGHTS = 16
MAX_KINDS = 256
# The items of a longer argument do not count for its kind.
MAX_ITEMS = 16


class Account:
    """The recordings that replays have not yet paid for."""

    __slots__ = ("_limit", "_pause", "_waited", "debt", "reason")

    def __init__(self, limit: int) -> None:
        self._limit, self.debt = limit, 0.0
        self._pause, self._waited = FIRST_PAUSE, 0
        # Why its latest call was not replayed.
        self.reason = "these arguments are new"

    def allows_recording(self) -> bool:
        if self.debt + 1 > self._limit:
            self._waited += 1
            if self._waited < self._pause:
                return False
            self._pause, self._waited, self.debt = 2 * self._pause, 0, self._limit - 2
        return True

    def note_refusal(self, reason: str) -> None:
        """A first call may be refused for its lazy work. The same reason twice is there to stay."""
        self.debt = self._limit if reason == self.reason else self.debt + REFUSAL
        self.reason = reason

    def pay(self) -> None:
        if self.debt:
            self.debt = max(0.0, self.debt - REPLAYED)
            self._pause = self._pause if self.debt else FIRST_PAUSE


class Budget:
    """A function's accounts: one for each kind of arguments, and one for all."""

    def __init__(self) -> None:
        self.total = Account(MAX_TOTAL_DEBT)
        self._accounts: Lru[int, Account] = Lru(MAX_KINDS)
        self._first_sights = 0

    def ask(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Account, bool]:
        """The call's account, and whether the call may be recorded. If so, that is charged."""
        if not self.total.allows_recording():
            return self.total, False
        key = hash(
            (
                torch.is_grad_enabled(),
                *map(_kind_of, args),
                *kwargs,
                *map(_kind_of, kwargs.values()),
            )
        )
        if (account := self._accounts.get(key)) is None:
            account = self._accounts[key] = Account(MAX_DEBT)
            self._first_sights += 1
            if self._first_sights > FIRST_SIGHTS:
                return account, False
        if not account.allows_recording():
            return account, False
        account.debt += 1
        self.total.debt += 1
        return account, True


def _kind_of(value: Any, looks_inside: bool = True) -> Hashable:
    """A quick sketch of an argument. Calls that differ in it seldom share a variant."""
    kind = type(value)
    if issubclass(kind, Tensor):
        return tuple(binary.module.describe_tensor(value))
    if kind in (list, tuple, dict) and looks_inside and len(value) <= MAX_ITEMS:
        return tuple(_kind_of(item, False) for item in (value.values() if kind is dict else value))
    return value if kind in (int, float, bool, str) else id(kind)
