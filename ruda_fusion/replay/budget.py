"""How often calls may be recorded in vain. Recording is many times slower than eager."""

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from ruda_fusion.caching.lru import Lru

# For one kind of arguments: a few recordings settle lazy state, and each branch takes two.
MAX_DEBT = 12
# For all the kinds of one function together.
MAX_TOTAL_DEBT = 48
# A recording costs 1, and one that is refused this much more.
REFUSAL = 2
# So many calls pass between the last recording that was within the limit and the next. Each later
# pause is twice as long, so a function that settles down is replayed in the end.
FIRST_PAUSE = 256
MAX_KINDS = 256
# The items of a longer argument do not count for its kind.
MAX_ITEMS = 16


class Account:
    """The recordings that replays have not yet paid for."""

    __slots__ = ("_limit", "_pause", "_waited", "debt", "has_failed", "reason")

    def __init__(self, limit: int) -> None:
        self._limit, self.debt = limit, 0.0
        self._pause, self._waited = FIRST_PAUSE, 0
        # Why its latest call was not replayed.
        self.reason = "these arguments are new"
        # Whether one of its variants has been given up halfway.
        self.has_failed = False

    def allows_recording(self, calls: int) -> bool:
        """`calls` is the number of calls since it was last asked."""
        if self.debt + 1 > self._limit:
            self._waited += calls
            if self._waited < self._pause:
                return False
            self._pause, self._waited, self.debt = 2 * self._pause, 0, self._limit - 2
        return True

    def note_refusal(self, reason: str) -> None:
        """A first call may be refused for its lazy work. The same reason twice is there to stay."""
        self.debt = self._limit if reason == self.reason else self.debt + REFUSAL
        self.reason = reason

    def close(self, reason: str) -> None:
        """Allow no recording until after the next pause."""
        self.debt, self.reason = self._limit, reason

    def pay(self, amount: float) -> None:
        if self.debt:
            self.debt = max(0.0, self.debt - amount)
            self._pause = self._pause if self.debt else FIRST_PAUSE


class Budget:
    """A function's accounts: one for each kind of arguments, and one for all."""

    def __init__(self) -> None:
        self.total = Account(MAX_TOTAL_DEBT)
        self._accounts: Lru[int, Account] = Lru(MAX_KINDS)

    def account_for(self, kind: int) -> Account:
        if (account := self._accounts.get(kind)) is None:
            account = self._accounts[kind] = Account(MAX_DEBT)
        return account

    def charge(self, account: Account, calls: int = 1) -> str | None:
        """Charge for one recording, or else return why the function is no longer recorded."""
        for own in (self.total, account):
            if not own.allows_recording(calls):
                return own.reason
        account.debt += 1
        self.total.debt += 1
        return None

    def pay(self, account: Account, amount: float) -> None:
        account.pay(amount)
        self.total.pay(amount)


def kind_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> int:
    """A hash of a call's sketch. Calls of one kind are *alike*, and may well share a variant."""
    return hash(
        (torch.is_grad_enabled(), *map(_sketch, args), *kwargs, *map(_sketch, kwargs.values()))
    )


def _sketch(value: Any, looks_inside: bool = True) -> Hashable:
    """An argument without its numbers, and without its sizes from 2 up."""
    kind = type(value)
    # A subclass may have properties of its own, which are the program's code.
    if (kind is Tensor or kind is Parameter) and not value.is_nested:
        return value.dtype, value.device, value.requires_grad, *[min(n, 2) for n in value.shape]
    if kind in (list, tuple, dict) and looks_inside and len(value) <= MAX_ITEMS:
        return tuple(_sketch(item, False) for item in (value.values() if kind is dict else value))
    return value if kind in (bool, str) else id(kind)
