"""Spread a plan's steps over lanes, so that a CUDA graph runs small independent ones at once.

A lane is a stream while the graph is being captured, and a parallel branch of the graph afterwards.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from ruda_fusion.replay.cuda_graphs.memory import made_sizes
from ruda_fusion.trace.plan import KernelStep, LibraryStep, Plan, Step
from ruda_fusion.trace.trace import Trace

# There are enough lanes for attention's three projections.
LANES = 3
# A step that writes more fills the GPU alone.
MAX_SIDE_BYTES = 2**22
# Every step reads this buffer. One whose effects are not all known writes it.
_WORLD = -1


class LaneStep(NamedTuple):
    """A step with its lane, and what it must do before it runs."""

    step: Step
    lane: int
    # Positions of the steps in other lanes that it waits for.
    waits: tuple[int, ...]
    # The buffers whose memory its lane may use again from now on.
    releases: tuple[int, ...]


def schedule(plan: Plan, trace: Trace, lane_count: int = LANES) -> list[LaneStep]:
    """Give each step a lane, by list scheduling in the plan's order.

    Memory belongs to the lane that allocated it: the first, or that of the step that made it.
    """
    steps: list[LaneStep] = []
    # Sets of steps are bit masks. For each step: itself, and all that end before it starts.
    pasts: list[int] = []
    tails: dict[int, int] = {}
    writers: dict[int, int] = {}
    users: defaultdict[int, list[int]] = defaultdict(list)
    owners: dict[int, int] = {}
    dead: list[int] = []
    sizes, allocations = made_sizes(plan, trace), plan.template.allocations_by_step
    for position, step in enumerate(plan.template.steps):
        read, written = _touched(step, trace)
        needs = {writers[buffer] for buffer in read if buffer in writers}
        needs.update(
            at for buffer in written for at in users[buffer] if at >= writers.get(buffer, 0)
        )
        is_small = sum(sizes.get(buffer, 0) for buffer in written) <= MAX_SIDE_BYTES
        may_move = is_small and _WORLD not in written
        lane = _lane(needs, tails, pasts, lane_count) if may_move else 0
        past, waits = pasts[tails[lane]] if lane in tails else 0, []
        for at in sorted(needs, reverse=True):
            if not past >> at & 1:
                waits.append(at)
                past |= pasts[at]

        dead += step.frees
        owners |= {own.buffer: lane for own in allocations.get(position, ()) if position}
        if isinstance(step, LibraryStep):
            owners |= {view.buffer: lane for view in step.results}
        own = (buffer for buffer in dead if owners.get(buffer, 0) == lane)
        releases = tuple(b for b in own if all(past >> at & 1 for at in users[b]))
        dead = [buffer for buffer in dead if buffer not in releases]
        steps.append(LaneStep(step, lane, tuple(waits), releases))

        pasts.append(past | 1 << position)
        tails[lane] = position
        writers |= dict.fromkeys(written, position)
        for buffer in read | written:
            users[buffer].append(position)
    return steps


def may_do_anything(step: Step, trace: Trace) -> bool:
    """Whether a step may do more than compute: wait for the GPU, or assert what others rely on."""
    op = trace.entries[step.source_op].op if isinstance(step, LibraryStep) else None
    return op is not None and op.opaque and not op.library


def _touched(step: Step, trace: Trace) -> tuple[set[int], set[int]]:
    read = step.buffers if isinstance(step, KernelStep) else step.read
    written = (*step.written, _WORLD) if may_do_anything(step, trace) else step.written
    return {*read, _WORLD}, set(written)


def _lane(needs: set[int], tails: dict[int, int], pasts: Sequence[int], count: int) -> int:
    """The first lane that holds a step up no longer than its operands do, or else the idlest."""
    past = 0
    for at in needs:
        past |= pasts[at]
    for lane, tail in sorted(tails.items(), key=lambda item: item[1] not in needs):
        if past >> tail & 1:
            return lane
    return min(range(count), key=lambda lane: tails.get(lane, -1))
