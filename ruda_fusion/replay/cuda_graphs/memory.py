"""How much working memory a plan needs. A CUDA graph keeps that for as long as it lives."""

import itertools
from collections.abc import Collection, Iterable, Mapping, Sequence

from ruda_fusion.replay.execution.compiled import CompiledGraph
from ruda_fusion.trace.plan import KernelStep, LibraryStep, Plan, Step
from ruda_fusion.trace.trace import Trace

# The rest of the program cannot use a CUDA graph's working memory. So unless the user has asked for
# the replay, that may be only this many bytes, or this share of the call's inputs.
MAX_HELD_BYTES, MAX_HELD_SHARE = 2**25, 1 / 16
# PyTorch aligns its memory to this many bytes, and libraries choose their kernels by alignment.
ALIGNMENT = 512

# For each buffer, the positions of the steps from the first that touches it to the last.
Lifetimes = Mapping[int, range]
# For each buffer, its bytes in an arena.
Places = Mapping[int, slice]


def touched(steps: Sequence[Step]) -> set[int]:
    kernels = (buffer for step in steps if isinstance(step, KernelStep) for buffer in step.buffers)
    return {buffer for step in steps for buffer in (*step.read, *step.written)}.union(kernels)


def lifetimes(uses: Iterable[Collection[int]]) -> dict[int, range]:
    """`uses` has the buffers that each step touches."""
    first, last = dict[int, int](), dict[int, int]()
    for position, buffers in enumerate(uses):
        for buffer in buffers:
            first.setdefault(buffer, position)
            last[buffer] = position
    return {buffer: range(start, last[buffer] + 1) for buffer, start in first.items()}


def pack(sizes: Mapping[int, int], lives: Lifetimes) -> Places:
    """Places for these buffers. The largest go first, into the lowest gaps that fit."""
    places, by_step = dict[int, slice](), dict[int, list[int]]()
    for buffer in sorted(sizes, key=lambda own: (-sizes[own], own)):
        others = {other for at in lives[buffer] for other in by_step.get(at, ())}
        start = 0
        for taken in sorted((places[other] for other in others), key=lambda own: own.start):
            if start + sizes[buffer] <= taken.start:
                break
            start = max(start, _aligned(taken.stop))
        places[buffer] = slice(start, start + sizes[buffer])
        for at in lives[buffer]:
            by_step.setdefault(at, []).append(buffer)
    return places


def side_by_side(sizes: Mapping[int, int]) -> Places:
    """As `pack`, but no two buffers share a byte."""
    starts = itertools.accumulate(map(_aligned, sizes.values()), initial=0)
    return {own: slice(at, at + sizes[own]) for own, at in zip(sizes, starts, strict=False)}


def arena_bytes(places: Places) -> int:
    return max((own.stop for own in places.values()), default=0)


def _aligned(nbytes: int) -> int:
    return -(-nbytes // ALIGNMENT) * ALIGNMENT


def made_sizes(plan: Plan, trace: Trace) -> dict[int, int]:
    """The bytes of each buffer that the plan makes."""
    sizes = {buffer: plan.numbers[size] for buffer, size in plan.template.allocations}
    for call in plan.template.library_steps:
        spans = (layout.span for layout in trace.entries[call.source_op].op.results)
        sizes |= zip((view.buffer for view in call.results), spans, strict=False)
    return sizes


def bytes_by_step(plan: Plan, trace: Trace, but: Collection[int] = ()) -> list[int]:
    """At each step, the bytes of the buffers that the plan has made and not freed, but for some."""
    sizes = made_sizes(plan, trace) | dict.fromkeys(but, 0)
    held, allocations = [0], plan.template.allocations_by_step
    for position, step in enumerate(plan.template.steps):
        made = [own.buffer for own in allocations.get(position, ())]
        made += (view.buffer for view in step.results) if isinstance(step, LibraryStep) else ()
        freed = sum(sizes.get(own, 0) for own in step.frees)
        held.append(held[-1] + sum(sizes[own] for own in made) - freed)
    return held[1:]


def peak_bytes(plan: Plan, trace: Trace) -> int:
    return max(bytes_by_step(plan, trace), default=0)


def may_hold(compiled: CompiledGraph) -> float:
    """The bytes that CUDA graphs may keep, and so add to the program's peak memory."""
    inputs = sum(compiled.sizes[slot] for slot in compiled.reads - compiled.graph.made)
    return max(MAX_HELD_BYTES, MAX_HELD_SHARE * inputs)


def holds_little(compiled: CompiledGraph) -> bool:
    """Whether CUDA graphs of the whole call would keep no more than they may."""
    captured = (own for own in compiled.segments if own and own is not compiled.tail)
    return sum(peak_bytes(own.plan, own.trace) for own in captured) <= may_hold(compiled)
