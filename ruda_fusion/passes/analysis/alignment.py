"""Loop alignment: map the loops of two nests onto common ones, so that their accesses agree.

If one nest writes `a[i]` for `i < 32`, and another reads `a[8*j + k]` for `j < 4, k < 8`, then `i`
is split in two, and `j` and `k` are mapped onto its parts.
"""

import itertools
from collections.abc import Iterable, Sequence

from ruda_fusion.symbolic import Int, Var, affine, hint, matches, quotient, substitute, variables


class LoopAlignment:
    """A guess at common loops for two nests, which the caller must verify.

    `first` and `second` map each nest's axes to expressions of the common axes. An axis is free
    until it has a partner in the other nest.
    """

    def __init__(self, first: Sequence[Var], second: Sequence[Var], whole: Iterable[Var]) -> None:
        """The axes in `whole` are never split."""
        self._names = (f"a{number}" for number in itertools.count(len(first)))
        fresh = {axis: Var(f"g{at}", axis.size) for at, axis in enumerate(second)}
        self.first: dict[Var, Int] = {axis: axis.expr for axis in first}
        self.second: dict[Var, Int] = {axis: var.expr for axis, var in fresh.items()}
        self._free_first, self._free_second = list(first), list(fresh.values())
        self._whole = {var for axis in whole for var in (axis, fresh.get(axis))}
        self._used = {axis.name for axis in first}

    def match(self, first_index: Int, second_index: Int) -> None:
        """Pair up the free axes that have equal strides in the two indices."""
        while self._free_first and self._free_second:
            ours = affine(substitute(first_index, dict(self.first.items())))
            theirs = affine(substitute(second_index, dict(self.second.items())))
            pairs = [
                (a, b)
                for a in self._free_first
                for b in self._free_second
                if a in ours and b in theirs and hint(ours[a]) == hint(theirs[b])
            ]
            if not any(self._join(a, b) for a, b in pairs):
                return

    def finish(self) -> None:
        """Pair up the other axes by size. An axis of `second` with no partner becomes a new one."""
        for var in list(self._free_second):
            partner = next((a for a in self._free_first if matches(a.size, var.size)), None)
            if partner is None:
                self._replace(self.second, var, self._fresh(var.size).expr)
            else:
                self._join(partner, var)

    def _join(self, ours: Var, theirs: Var) -> bool:
        """Pair two axes of one size, or else split the longer. Returns whether anything changed."""
        if hint(ours.size) > hint(theirs.size):
            return self._split(self.first, self._free_first, ours, theirs.size)
        if hint(ours.size) < hint(theirs.size):
            return self._split(self.second, self._free_second, theirs, ours.size)
        if not matches(ours.size, theirs.size):
            return False
        self._replace(self.second, theirs, ours.expr)
        self._free_first.remove(ours)
        self._free_second.remove(theirs)
        return True

    def _split(self, side: dict[Var, Int], free: list[Var], var: Var, inner: Int) -> bool:
        outer = None if var in self._whole or hint(inner) == 1 else quotient(var.size, inner)
        if outer is None:
            return False
        high, low = self._fresh(outer), self._fresh(inner)
        self._replace(side, var, high.expr * inner + low.expr)
        at = free.index(var)
        free[at : at + 1] = [high, low]
        return True

    def _fresh(self, size: Int) -> Var:
        return Var(next(name for name in self._names if name not in self._used), size)

    @staticmethod
    def _replace(side: dict[Var, Int], var: Var, new: Int) -> None:
        side.update({a: substitute(e, {var: new}) for a, e in side.items() if var in variables(e)})
