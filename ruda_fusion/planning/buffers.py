"""Buffer assignment: give each value of a graph the memory that it lives in.

To keep the peak low, values whose lifetimes do not overlap take turns in one buffer:

- After its last use, a temporary's buffer serves another temporary.
- A result's buffer serves temporaries until the result is written.
- A donatable input's buffer serves both, after the input's last use.

A buffer is held from its first use to its last, so sharing can also cost memory. A temporary
shares no large buffer where that would raise the plan's peak. A library call allocates an unknown
amount, so neither does it keep one alive across a call that would have found that memory free.

In a replay with symbols, a temporary of constant size shares only with others like it. It can then
keep its address from call to call, as a device's graphs need. For that reason a small result serves
no temporary in a plan that has library calls, where it would save only one allocation of many.

Only the result of a library call brings its own memory.
"""

import itertools
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ruda_fusion.ir.graph import Graph
from ruda_fusion.ir.node import Value
from ruda_fusion.symbolic import Int, hint, is_general, matches
from ruda_fusion.symbolic.guards import never_negative
from ruda_fusion.trace.plan import Donation
from ruda_fusion.trace.trace import Trace

# A temporary below this size takes turns with any other, which saves an allocation.
LARGE_BYTES = 2**18

# A set of steps, with a bit for the position of each.
Steps = int


class Assignment(NamedTuple):
    """Where each value lives."""

    buffers: dict[Value, int]
    # The bytes of each buffer that must be allocated.
    sizes: dict[int, Int]
    donations: tuple[Donation, ...]


@dataclass
class _Memory:
    """A buffer that values can take turns in."""

    buffer: int
    nbytes: Int
    # The steps during which it holds something.
    busy: Steps


class _Usage:
    """The bytes that are held at each step, if each value not yet placed gets its own buffer."""

    def __init__(self, steps: int, lives: dict[Value, Steps]) -> None:
        self._held = np.zeros(steps, np.int64)
        for value, life in lives.items():
            self._held[_span(life)] += hint(value.nbytes)
        self._limit = self._held.max(initial=0) + LARGE_BYTES

    def has_room(self, memory: _Memory, value: Value, life: Steps) -> bool:
        return bool((self._after(memory, value, life) <= self._held.clip(self._limit)).all())

    def share(self, memory: _Memory, value: Value, life: Steps) -> None:
        self._held = self._after(memory, value, life)

    def _after(self, memory: _Memory, value: Value, life: Steps) -> np.ndarray:
        held = self._held.copy()
        held[_span(life)] -= hint(value.nbytes)
        held[_span(memory.busy)] -= hint(memory.nbytes)
        held[_span(memory.busy | life)] += hint(memory.nbytes)
        return held


def _span(steps: Steps) -> slice:
    """From the first of some steps to the last."""
    return slice(max((steps & -steps).bit_length() - 1, 0), steps.bit_length())


def assign_buffers(trace: Trace, graph: Graph, used: Sequence[Sequence[Value]]) -> Assignment:
    """`used` has, for each step, the backing buffers of the values that it touches."""
    lives = _lifetimes(graph, used)
    buffers = {value: slot for slot, value in graph.inputs.items()}
    buffers |= {
        graph.backing_buffer(v): slot for slot, v in graph.outputs.items() if slot in graph.inputs
    }
    donatable = {slot: graph.inputs[slot] for slot in trace.donatable()}
    pool = [_Memory(slot, value.nbytes, lives.get(value, 0)) for slot, value in donatable.items()]
    donors = list(pool)
    sizes: dict[int, Int] = {}
    numbers = itertools.count(len(trace.states))

    def place(value: Value, memory: _Memory | None, slot: int | None = None) -> None:
        if memory is None:
            new = next(numbers) if slot is None else slot
            memory, sizes[new] = _Memory(new, value.nbytes, 0), value.nbytes
            pool.append(memory)
        buffers[value] = memory.buffer
        memory.busy |= lives.get(value, 0)

    def idle(value: Value, among: list[_Memory]) -> list[_Memory]:
        life = lives.get(value, 0)
        return [memory for memory in among if not memory.busy & life]

    # A result keeps its memory, so it takes none that is larger than it needs.
    results = {
        slot: graph.backing_buffer(v)
        for slot, v in graph.outputs.items()
        if slot not in graph.inputs
    }
    owners = {value: slot for slot, value in results.items()}
    for made in (result.value for call in graph.calls for result in call.results):
        buffers[made] = owners[made] if made in owners else next(numbers)
    for slot, value in results.items():
        if value not in buffers:
            alike = (m for m in idle(value, donors) if matches(m.nbytes, value.nbytes))
            place(value, next(alike, None) if value in lives else None, slot)
    calls = [position for position, kernel in enumerate(graph.kernels) if kernel.call]

    if calls:
        pool[len(donors) :] = (m for m in pool[len(donors) :] if hint(m.nbytes) >= LARGE_BYTES)

    def calls_during(steps: Steps) -> int:
        span = _span(steps)
        return bisect_left(calls, span.stop) - bisect_left(calls, span.start)

    def is_free(memory: _Memory) -> bool:
        """Whether holding the buffer for longer costs nothing that counts."""
        return memory.buffer in donatable or not memory.busy or hint(memory.nbytes) < LARGE_BYTES

    def is_thrifty(memory: _Memory, value: Value) -> bool:
        if is_free(memory):
            return True
        life = lives[value]
        more = calls_during(memory.busy | life) - calls_during(memory.busy)
        needed = calls_during(life) if hint(memory.nbytes - value.nbytes) == 0 else 0
        # A buffer that is used before the first call would be allocated when the plan starts.
        is_early = not calls or _span(life).start <= calls[0]
        return more <= needed and (is_early or usage.has_room(memory, value, life))

    # The memory of an input is held whatever the plan does.
    made_lives = {v: life for v, life in lives.items() if buffers.get(v) not in graph.inputs}
    usage = _Usage(len(used), made_lives)
    scratch = [value for value in lives if value not in buffers]
    is_replayed = any(is_general(value.nbytes) for value in lives)
    for value in sorted(scratch, key=lambda value: -hint(value.nbytes)):
        roomy = [
            memory for memory in idle(value, pool) if never_negative(memory.nbytes - value.nbytes)
        ]
        if is_replayed and isinstance(value.nbytes, int):
            roomy = [
                m for m in roomy if isinstance(m.nbytes, int) and m.buffer >= len(trace.states)
            ]
        roomy.sort(key=lambda memory: hint(memory.nbytes))
        snuggest = next((memory for memory in roomy if is_thrifty(memory, value)), None)
        if snuggest and not is_free(snuggest):
            usage.share(snuggest, value, lives[value])
        place(value, snuggest)
    donations = (
        Donation(buffers[value], slot) for slot, value in results.items() if buffers[value] != slot
    )
    return Assignment(buffers, sizes, tuple(donations))


def _lifetimes(graph: Graph, used: Sequence[Sequence[Value]]) -> dict[Value, Steps]:
    """The steps during which each value must be in memory."""
    first = dict.fromkeys(graph.inputs.values(), 0)
    last = {}
    for position, values in enumerate(used):
        for value in values:
            first.setdefault(value, position)
            last[value] = position
    outputs = set(map(graph.backing_buffer, graph.outputs.values()))
    return {
        value: 2 ** (len(used) if value in outputs else end + 1) - 2 ** first[value]
        for value, end in last.items()
    }
