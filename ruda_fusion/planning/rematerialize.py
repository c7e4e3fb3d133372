"""Rematerialization: choose live values that a plan does not store, although it may use them.

Such a value stays pending, and is computed again inside each later kernel that reads it. Until
something demands it, it needs no memory. Much of what autograd saves for the backward pass is such.
"""

import math
from collections.abc import Collection
from typing import NamedTuple

from ruda_fusion.trace.trace import Entry, SlotState, Trace

# Each later flush that needs such a value lowers its entries again, so their number is bounded.
MAX_CHAIN = 12
# A chain that reads no memory is rematerialized at any size, so its bound is tighter.
MAX_FREE_CHAIN = 4


class _Recipe(NamedTuple):
    """What it takes to compute a value again."""

    entries: frozenset[int]
    # The bytes of each slot that must be in memory.
    roots: dict[int, int]


def rematerialized_entries(
    trace: Trace, min_bytes: float, changing: Collection[int] = ()
) -> frozenset[int]:
    """The positions of the entries whose results stay pending.

    There are three kinds: dropout's masks, chains that read no memory, such as a mask made from
    `arange`, and elementwise chains that would write `min_bytes` or more and read no more than they
    write. Other ops might give other bits in another kernel, and the program would then see two
    values. No chain touches a slot that the trace overwrites, or one that may be `changing` later.
    """
    overwritten = {entry.slots[at] for entry in trace.entries for at in entry.op.written}
    overwritten.update(changing)
    recipes: dict[int, _Recipe] = {}
    for position, entry in enumerate(trace.entries):
        *operands, slot = entry.slots
        called = entry.op.library or entry.op.opaque
        if called or len(entry.op.results) != 1 or not overwritten.isdisjoint(entry.slots):
            continue
        parts = [
            recipes.get(operand) or _Recipe(frozenset(), {operand: layout.span})
            for operand, layout in zip(operands, entry.op.operands, strict=True)
        ]
        recipe = _Recipe(
            frozenset([position]).union(*(part.entries for part in parts)),
            {root: nbytes for part in parts for root, nbytes in part.roots.items()},
        )
        if not trace.states[slot] & SlotState.DEMANDED and _pays(entry, recipe, min_bytes):
            recipes[slot] = recipe
    alive = (
        recipe.entries for slot, recipe in recipes.items() if trace.states[slot] & SlotState.ALIVE
    )
    return frozenset().union(*alive)


def _pays(entry: Entry, recipe: _Recipe, min_bytes: float) -> bool:
    if entry.op.name == "drawn_dropout_mask":
        return min_bytes < math.inf
    if not recipe.roots:
        return len(recipe.entries) <= MAX_FREE_CHAIN
    written = entry.op.results[0].span
    # The margin is for a weight, or a statistic of each row.
    smaller = written >= min_bytes and sum(recipe.roots.values()) <= written * 9 / 8
    return entry.op.elementwise and smaller and len(recipe.entries) <= MAX_CHAIN


def with_operands_alive(trace: Trace, rematerialized: frozenset[int]) -> Trace:
    """The trace, with all that a rematerialized entry reads marked as outlasting the plan."""
    read = {slot for position in rematerialized for slot in trace.entries[position].slots}
    states = (s | SlotState.ALIVE if slot in read else s for slot, s in enumerate(trace.states))
    return trace._replace(states=tuple(states))
