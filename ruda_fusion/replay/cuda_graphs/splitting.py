"""Choose the runs of a plan's steps that become CUDA graphs, when the whole plan cannot be one.

In a decoder's layer only the cache's `cat` and the attention depend on the length. Those are
launched one by one, between the graphs:

    graph(norm, q, k, v)   cat   attention   graph(o, norm, mlp, norm, q, k, v)   cat   ...

In a convolutional network the first layers need too much memory for a graph to hold. They keep the
GPU busy for longer than it takes to launch them, so it is the many small layers that need one:

    conv   norm   pool   conv   norm   graph(conv, norm, conv, norm, ...)   head

A graph has addresses built in. So the buffers that it touches are *fixed*: they are inputs that
have stayed where they are, such as weights, or temporaries that have their places in an arena.
"""

import itertools
from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

from ruda_fusion.replay.cuda_graphs import memory
from ruda_fusion.replay.cuda_graphs.memory import Places, touched
from ruda_fusion.replay.execution.plans import CompiledSegment
from ruda_fusion.replay.execution.segments import may_call_cublas
from ruda_fusion.trace.plan import LibraryStep, Step

# Launching a graph takes the host about as long as this many steps do.
MIN_STEPS = 3
# An arena that is kept between calls has at most this many bytes.
MAX_FIXED_BYTES = 2**26
# Graphs in a borrowed arena must save this many launches, which take one or two milliseconds.
MIN_SAVED_LAUNCHES = 128
# Each try allows temporaries of this share of the size that the try before it did.
SHRINKING = 3 / 4
# At each size, it also tries without so many of the first graphs.
MAX_DROPPED_GRAPHS = 3
# A library's result that lives for more steps is copied out of the graphs' own memory.
MAX_PASSING_STEPS = 8
CUBLAS_BYTES = 2**25


class PlanPiece(NamedTuple):
    """Some steps that follow each other, and whether they become a graph."""

    steps: Sequence[Step]
    is_graph: bool


class Split(NamedTuple):
    """A plan's pieces, and the places of the temporaries that its graphs touch.

    A library's result that has no place lies in the graphs' own memory.
    """

    pieces: list[PlanPiece]
    # In an arena that is kept between calls, side by side.
    kept: Places
    # In an arena that each call borrows after its first piece. These take turns in their bytes, so
    # no two steps may run at once.
    borrowed: Places | None = None


def constant_temporaries(segment: CompiledSegment) -> dict[int, int]:
    """The bytes of each buffer that only this plan uses, and whose size is no symbol."""
    template, numbers, states = segment.plan.template, segment.plan.numbers, segment.trace.states
    sizes = {
        own.buffer: numbers[own.size]
        for own in template.allocations
        if segment.is_constant([own.size])
    }
    for view in (view for step in template.library_steps for view in step.results):
        if segment.is_constant([*view.shape, *view.strides]):
            last = sum(
                (numbers[n] - 1) * numbers[s] for n, s in zip(view.shape, view.strides, strict=True)
            )
            sizes[view.buffer] = max(0, last + 1) * view.dtype.itemsize
    return {at: size for at, size in sizes.items() if at >= len(states) or not states[at]}


def captured(pieces: Sequence[PlanPiece]) -> list[Step]:
    return [step for piece in pieces if piece.is_graph for step in piece.steps]


class Splitter:
    """The ways to split one segment. The inputs in `pinned` stay where they are."""

    def __init__(self, segment: CompiledSegment, pinned: Collection[int]) -> None:
        self._plan, self._trace = segment.plan, segment.trace
        self._peak = memory.peak_bytes(segment.plan, segment.trace)
        self._steps, self._sizes = segment.plan.template.steps, constant_temporaries(segment)
        uses = [touched([step]) for step in self._steps]
        self._lives = memory.lifetimes(uses)
        # For each step, its largest temporary, or None if it can be in no graph.
        self._largest = [
            max((self._sizes.get(own, 0) for own in buffers), default=0)
            if all(own in self._sizes or own in pinned for own in buffers) and segment.repeats(step)
            else None
            for step, buffers in zip(self._steps, uses, strict=True)
        ]

    def with_a_kept_arena(self) -> Split | None:
        """All that can be in a graph, if each temporary can keep memory of its own."""
        pieces = self._pieces(MAX_FIXED_BYTES)
        sizes = self._temporaries_of(steps := captured(pieces))
        if not steps or sum(sizes.values()) > MAX_FIXED_BYTES:
            return None
        made = _results(steps)
        return Split(pieces, memory.side_by_side({at: sizes[at] for at in sizes.keys() - made}))

    def with_a_borrowed_arena(self, may_hold: float) -> Split | None:
        """As many steps as can be in graphs that add no more than this to the plan's peak."""
        largest = may_hold
        while largest >= 1 and _saved(pieces := self._pieces(largest, 1)) >= MIN_SAVED_LAUNCHES:
            for _ in range(MAX_DROPPED_GRAPHS + 1):
                if self._added_bytes(split := self._borrowing(pieces)) <= may_hold:
                    return split
                # An early graph would have the arena borrowed while large temporaries are alive.
                pieces = self._pieces(largest, sum(len(own.steps) for own in pieces[:2]))
                if _saved(pieces) < MIN_SAVED_LAUNCHES:
                    break
            largest *= SHRINKING
        return None

    def _borrowing(self, pieces: list[PlanPiece]) -> Split:
        """A library's result is copied to the arena, unless it dies soon and within its graph."""
        piece_at = [at for at, piece in enumerate(pieces) for _ in piece.steps]
        lives = {own: self._lives[own] for own in _results(captured(pieces))}
        passing = {
            own
            for own, life in lives.items()
            if len(life) <= MAX_PASSING_STEPS and piece_at[life[0]] == piece_at[life[-1]]
        }
        sizes, early = self._temporaries_of(captured(pieces)), touched(pieces[0].steps)
        kept = memory.side_by_side({own: sizes[own] for own in sizes.keys() & early})
        late = {own: sizes[own] for own in sizes.keys() - early - passing}
        return Split(pieces, kept, memory.pack(late, self._lives))

    def _added_bytes(self, split: Split) -> int:
        """What the split adds to the plan's peak, as far as the libraries' needs are known."""
        steps, start = captured(split.pieces), len(split.pieces[0].steps)
        others = memory.bytes_by_step(self._plan, self._trace, but=self._temporaries_of(steps))
        borrowed = split.borrowed or {}
        excess = max(others[start:]) + memory.arena_bytes(borrowed) - self._peak
        names = {own.signature.func.overloadpacket.__name__ for own in _calls(steps)}
        in_use = Counter[int]()
        for own in _results(steps):
            life = self._lives[own][:1] if own in borrowed else self._lives[own]
            in_use.update(dict.fromkeys(life, self._sizes[own]))
        in_pool = max(in_use.values(), default=0) + CUBLAS_BYTES * any(map(may_call_cublas, names))
        return max(0, excess) + memory.arena_bytes(split.kept) + in_pool

    def _pieces(self, largest: float, first: int = 0) -> list[PlanPiece]:
        """No graph has a larger temporary than this, or a step before the first."""
        fits = [own is not None and own <= largest for own in self._largest]
        fits[:first] = [False] * first
        runs = ([*own] for _, own in itertools.groupby(fits))
        in_graph = [fit and len(run) >= MIN_STEPS for run in runs for fit in run]
        pieces = itertools.groupby(zip(in_graph, self._steps, strict=True), key=lambda own: own[0])
        return [PlanPiece([step for _, step in pairs], is_graph) for is_graph, pairs in pieces]

    def _temporaries_of(self, steps: Sequence[Step]) -> dict[int, int]:
        return {own: self._sizes[own] for own in touched(steps) if own in self._sizes}


def _saved(pieces: Sequence[PlanPiece]) -> int:
    """The launches that the graphs save."""
    return sum(len(own.steps) - 1 for own in pieces if own.is_graph)


def _results(steps: Sequence[Step]) -> set[int]:
    return {view.buffer for step in _calls(steps) for view in step.results}


def _calls(steps: Sequence[Step]) -> list[LibraryStep]:
    return [step for step in steps if isinstance(step, LibraryStep)]
