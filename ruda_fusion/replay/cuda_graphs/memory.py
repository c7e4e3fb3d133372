"""How much working memory a plan needs. A CUDA graph keeps that for as long as it lives."""

import itertools
from collections.abc import Collection, Iterable, Mapping, Sequence

from ruda_fusion.replay.execution.compiled import CompiledGraph
from ruda_fusion.trace.plan import KernelStep, LibraryStep, Plan, Step
from ruda_fusion.trace.trace import Trace

# The rest of the program cannot use a CUDA graph's working memory. So unless the user has asked for
# the replay, that may be only this many bytes, or this share of the call's inputs.
MAX_HELD_BYTES, MAX_HELD_SHARE = 2**25, 1 / 16
# With graphs of only some of its steps, a call may take this share more memory than in eager.
MAX_EXCESS = 1 / 12
# PyTorch aligns its memory to this many bytes, and libraries choose their kernels by alignment.
ALIGNMENT = 512

# For each buffer, the positions of the steps from the first that touches it to the last.
Lifetimes = Mapping[int, range]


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


def most_at_once(sizes: Mapping[int, int], lives: Lifetimes) -> int:
    """The most bytes that these buffers have at one time."""
    changes = [(lives[own].start, size) for own, size in sizes.items()]
    changes += [(lives[own].stop, -size) for own, size in sizes.items()]
    return max(itertools.accumulate(change for _, change in sorted(changes)), default=0)


def pack(sizes: Mapping[int, int], lives: Lifetimes) -> dict[int, slice]:
    """Each buffer's bytes in one arena. The largest go first, into the lowest gaps that fit."""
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


def side_by_side(sizes: Mapping[int, int]) -> dict[int, slice]:
    """As `pack`, but no two buffers share a byte."""
    starts = itertools.accumulate(map(_aligned, sizes.values()), initial=0)
    return {own: slice(at, at + sizes[own]) for own, at in zip(sizes, starts, strict=False)}


def _aligned(nbytes: int) -> int:
    return -(-nbytes // ALIGNMENT) * ALIGNMENT


def made_sizes(plan: Plan, trace: Trace) -> dict[int, int]:
    """The bytes of each buffer that the plan makes."""
    sizes = {buffer: plan.numbers[size] for buffer, size in plan.template.allocations}
    for call in plan.template.library_steps:
        spans = (layout.span for layout in trace.entries[call.source_op].op.results)
        sizes |= zip((view.buffer for view in call.results), spans, strict=False)
    return sizes


def peak_bytes(plan: Plan, trace: Trace) -> int:
    """The most bytes that the buffers which the plan makes have at one time."""
    sizes, allocations = made_sizes(plan, trace), plan.template.allocations_by_step
    held = peak = 0
    for position, step in enumerate(plan.template.steps):
        made = [own.buffer for own in allocations.get(position, ())]
        made += (view.buffer for view in step.results) if isinstance(step, LibraryStep) else ()
        held += sum(sizes[own] for own in made) - sum(sizes.get(own, 0) for own in step.frees)
        peak = max(peak, held)
    return peak


def holds_little(compiled: CompiledGraph) -> bool:
    """Whether CUDA graphs of the whole call would add little to the program's peak memory."""
    captured = (own for own in compiled.segments if own and own is not compiled.tail)
    held = sum(peak_bytes(own.plan, own.trace) for own in captured)
    return held <= max(MAX_HELD_BYTES, MAX_HELD_SHARE * _input_bytes(compiled))


def spare_bytes(compiled: CompiledGraph) -> int:
    """What CUDA graphs may hold beside the call's own memory, given what fusion has saved."""
    eager = 0 if compiled.graph.symbolic else compiled.graph.eager_bytes
    fused = max(peak_bytes(own.plan, own.trace) for own in compiled.segments if own)
    return max(MAX_HELD_BYTES, int(MAX_EXCESS * (_input_bytes(compiled) + eager)) + eager - fused)


def _input_bytes(compiled: CompiledGraph) -> int:
    return sum(compiled.sizes[slot] for slot in compiled.reads - compiled.graph.made)
