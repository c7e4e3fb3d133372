"""Choose the runs of a plan's steps that become CUDA graphs, when the whole plan cannot be one.

In a decoder's layer only the cache's `cat` and the attention depend on the length. Those are
launched one by one, between the graphs:

    graph(norm, q, k, v)   cat   attention   graph(o, norm, mlp, norm, q, k, v)   cat   ...

In a convolutional network the first layers need too much memory for a graph to hold. They keep the
GPU busy for longer than it takes to launch them, so it is the many small layers that need one:

    conv   norm   pool   conv   norm   graph(conv, norm, conv, norm, ...)   head

A graph has addresses built in. So the buffers that it touches are *fixed*: they are inputs that
have stayed where they are, such as weights, or temporaries that keep their memory between calls.
"""

import itertools
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from ruda_fusion.replay.cuda_graphs.memory import (
    lifetimes,
    most_at_once,
    pack,
    side_by_side,
    touched,
)
from ruda_fusion.replay.execution.plans import CompiledSegment
from ruda_fusion.replay.execution.segments import may_call_cublas
from ruda_fusion.trace.plan import LibraryStep, Step

# Launching a graph takes the host about as long as this many steps do.
MIN_STEPS = 3
# Temporaries of up to so many bytes in all get memory of their own.
MAX_FIXED_BYTES = 2**26
# The graphs of one plan never hold more than this. Larger temporaries keep a GPU busy.
MAX_PACKED_BYTES = 2**27
# Where memory is scarce, graphs must save this many launches, which take one or two milliseconds.
MIN_SAVED_LAUNCHES = 128
# Each try allows temporaries of this share of the size that the try before it did.
SHRINKING = 7 / 8
CUBLAS_BYTES = 2**25


class PlanPiece(NamedTuple):
    """Some steps that follow each other, and whether they become a graph."""

    steps: list[Step]
    is_graph: bool


class Split(NamedTuple):
    """A plan's pieces, and where the temporaries that its graphs touch are kept."""

    pieces: list[PlanPiece]
    # Their bytes in an arena. A library call within a graph brings its result's memory instead.
    places: dict[int, slice]
    # Whether they take turns in those bytes. Then no two steps may run side by side.
    is_packed: bool

    @property
    def arena_bytes(self) -> int:
        return max((own.stop for own in self.places.values()), default=0)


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
        self._steps, self._sizes = segment.plan.template.steps, constant_temporaries(segment)
        uses = [touched([step]) for step in self._steps]
        self._lives = lifetimes(uses)
        # For each step, its largest temporary, or None if it can be in no graph.
        self._largest = [
            max((self._sizes.get(own, 0) for own in buffers), default=0)
            if all(own in self._sizes or own in pinned for own in buffers) and segment.repeats(step)
            else None
            for step, buffers in zip(self._steps, uses, strict=True)
        ]

    def roomy(self) -> Split | None:
        """All that can be in a graph, if each temporary can have memory of its own."""
        pieces = self._pieces(MAX_FIXED_BYTES)
        in_arena, in_pool = self._fixed(pieces)
        if not captured(pieces) or sum((in_arena | in_pool).values()) > MAX_FIXED_BYTES:
            return None
        return Split(pieces, side_by_side(in_arena), is_packed=False)

    def within(self, spare_bytes: int) -> Split | None:
        """As many steps as this much memory allows. Those with large temporaries are left out."""
        limit = largest = min(spare_bytes, MAX_PACKED_BYTES)
        while largest > 0:
            pieces = self._pieces(largest)
            if sum(len(own.steps) - 1 for own in pieces if own.is_graph) < MIN_SAVED_LAUNCHES:
                return None
            in_arena, in_pool = self._fixed(pieces)
            room = limit - self._library_bytes(pieces, in_pool)
            if most_at_once(in_arena, self._lives) <= room:
                split = Split(pieces, pack(in_arena, self._lives), is_packed=True)
                if split.arena_bytes <= room:
                    return split
            largest = int(largest * SHRINKING)
        return None

    def _pieces(self, largest: int) -> list[PlanPiece]:
        fits = [own is not None and own <= largest for own in self._largest]
        runs = itertools.groupby(zip(fits, self._steps, strict=True), key=lambda pair: pair[0])
        found = (([step for _, step in pairs], is_graph) for is_graph, pairs in runs)
        return [PlanPiece(steps, is_graph and len(steps) >= MIN_STEPS) for steps, is_graph in found]

    def _fixed(self, pieces: Sequence[PlanPiece]) -> tuple[dict[int, int], dict[int, int]]:
        """The bytes of the graphs' temporaries: those in the arena, and the libraries' results."""
        steps = captured(pieces)
        sizes = {own: self._sizes[own] for own in touched(steps) if own in self._sizes}
        made = {view.buffer for step in _calls(steps) for view in step.results}
        return {own: sizes[own] for own in sizes.keys() - made}, {own: sizes[own] for own in made}

    def _library_bytes(self, pieces: Sequence[PlanPiece], results: Mapping[int, int]) -> int:
        """What the libraries in the graphs hold. A result that leaves its graph is never freed."""
        piece_at = [at for at, piece in enumerate(pieces) for _ in piece.steps]
        lives = {own: self._lives[own] for own in results}
        for own, life in lives.items():
            if piece_at[life[0]] != piece_at[life[-1]]:
                lives[own] = range(len(piece_at))
        names = {own.signature.func.overloadpacket.__name__ for own in _calls(captured(pieces))}
        return most_at_once(results, lives) + CUBLAS_BYTES * any(map(may_call_cublas, names))


def _calls(steps: Sequence[Step]) -> list[LibraryStep]:
    return [step for step in steps if isinstance(step, LibraryStep)]
