"""How often calls may be recorded in vain. Recording is slower than eager."""

from collections.abc import Hashable

from ruda_fusion.caching.lru import Lru

# For one kind of arguments: a few recordings settle lazy state, and each branch takes two.
MAX_DEBT = 12
# A recording costs 1. Only a first call is likely to be refused where later ones are not.
REFUSAL = MAX_DEBT / 2
# What a call pays back, so that a function that has settled down is captured in the end.
REPLAYED, RAN_FUSED = 1 / 4, 1 / 256
# Beyond so many, a kind of arguments is recorded only when it comes back.
FIRST_SIGHTS = 32
MAX_KEYS = 256


class Account:
    """The recordings of one kind of arguments that replays have not yet paid for."""

    __slots__ = ("debt", "reason")

    def __init__(self) -> None:
        self.debt = 0.0
        # Why its last recording came to nothing.
        self.reason = "these arguments are new"

    def pay(self, amount: float) -> None:
        self.debt = max(0.0, self.debt - amount)


class Budget:
    """A function's accounts, one for each kind of arguments."""

    def __init__(self) -> None:
        self._accounts: Lru[int, Account] = Lru(MAX_KEYS)
        self._first_sights = 0

    def ask(self, key: Hashable) -> tuple[Account, bool]:
        """Whether a call may be recorded. A key may hold large objects, so its hash is kept."""
        account = self._accounts.get(hash(key))
        if account is None:
            account = self._accounts[hash(key)] = Account()
            self._first_sights += 1
            if self._first_sights > FIRST_SIGHTS:
                return account, False
        if account.debt + 1 > MAX_DEBT:
            account.pay(RAN_FUSED)
            return account, False
        account.debt += 1
        return account, True
