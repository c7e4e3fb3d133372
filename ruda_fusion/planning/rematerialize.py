"""Choose the live values that stay pending after a flush, to be computed again where they are read.

Until something demands such a value it needs no memory. Much of what autograd saves is such.
"""

from typing import NamedTuple

from ruda_fusion.trace.trace import Entry, SlotState, Trace

# Each later flush that needs such a value lowers its entries again.
LONGEST_FREE_CHAIN, LONGEST_CHAIN = 4, 12


class _Recipe(NamedTuple):
    entries: frozenset[int]
    # The bytes of each slot that must be in memory.
    roots: dict[int, int]


def rematerialized_entries(trace: Trace, least_bytes: float) -> frozenset[int]:
    """Those that read no memory, such as a mask made from `arange`.

    Also elementwise chains that would write `least_bytes` or more, and read no more than that.
    Other ops might give other bits in another kernel, and the program would see two values.
    """
    overwritten = {entry.slots[at] for entry in trace.entries for at in entry.op.written}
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
        if not trace.states[slot] & SlotState.DEMANDED and _pays(entry, recipe, least_bytes):
            recipes[slot] = recipe
    alive = (
        recipe.entries for slot, recipe in recipes.items() if trace.states[slot] & SlotState.ALIVE
    )
    return frozenset().union(*alive)


def _pays(entry: Entry, recipe: _Recipe, least_bytes: float) -> bool:
    if not recipe.roots:
        return len(recipe.entries) <= LONGEST_FREE_CHAIN
    written = entry.op.results[0].span
    # The margin is for a weight, or a statistic of each row.
    smaller = written >= least_bytes and sum(recipe.roots.values()) <= written * 9 / 8
    return entry.op.elementwise and smaller and len(recipe.entries) <= LONGEST_CHAIN


def with_operands_alive(trace: Trace, rematerialized: frozenset[int]) -> Trace:
    """What a rematerialized entry reads must outlast the plan."""
    read = {slot for position in rematerialized for slot in trace.entries[position].slots}
    states = (state | SlotState.ALIVE * (slot in read) for slot, state in enumerate(trace.states))
    return trace._replace(states=tuple(states))
