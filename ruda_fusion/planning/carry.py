"""Choose the live values that stay pending after a flush."""

from ruda_fusion.program.trace import State, Trace

# Each later flush that needs such a value lowers its entries again.
LONGEST_CHAIN = 4


def carried_entries(trace: Trace) -> frozenset[int]:
    """Those that read no memory, such as `arange` or a mask made from it, unless demanded.

    Recomputing them is cheaper than loading them, and until they are demanded they need no memory.
    """
    overwritten = {entry.slots[at] for entry in trace.entries for at in entry.op.written}
    chains: dict[int, frozenset[int]] = {}
    for position, entry in enumerate(trace.entries):
        *operands, slot = entry.slots
        if len(entry.op.results) != 1 or entry.op.written or slot in overwritten:
            continue
        if not trace.states[slot] & State.DEMANDED and all(o in chains for o in operands):
            chain = frozenset([position]).union(*(chains[operand] for operand in operands))
            if len(chain) <= LONGEST_CHAIN:
                chains[slot] = chain
    alive = (chain for slot, chain in chains.items() if trace.states[slot] & State.ALIVE)
    return frozenset().union(*alive)
