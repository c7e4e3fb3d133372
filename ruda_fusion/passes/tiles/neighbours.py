"""The autotuner's search space: the schedules that are one step from a kernel's own."""

import itertools
from collections.abc import Iterator
from dataclasses import replace

from ruda_fusion.ir.graph import Dim, Kernel
from ruda_fusion.ir.target import STAGED_BYTES, WARP, Target
from ruda_fusion.passes.analysis.memory import dominant_accesses
from ruda_fusion.symbolic import hint

# More elements per thread would take long to compile, and spill registers.
MAX_PER_THREAD = 128
# The largest tile, in multiples of the target's `square_tile`, for the same reasons.
MAX_SQUARES = 8
# The threads of one tile.
MAX_THREADS = 1024


def neighbours(kernel: Kernel, target: Target) -> list[Kernel]:
    """Copies of the kernel, each with another schedule that is worth timing."""
    if kernel.has_dots:
        return []
    found = dict.fromkeys(
        (tile, per_thread if target.is_gpu else kernel.elements_per_thread)
        for tile, per_thread in _steps(kernel)
    )
    found.pop((kernel.tile, kernel.elements_per_thread), None)
    variants = (
        replace(kernel, tile=tile, elements_per_thread=per_thread)
        for tile, per_thread in found
        if tile and per_thread
    )
    return [variant for variant in variants if _is_worth_trying(variant, kernel, target)]


def _steps(kernel: Kernel) -> Iterator[tuple[tuple[Dim, ...], int]]:
    """Schedules with a block or the elements per thread doubled or halved, and the flat one."""
    tile, per_thread = kernel.tile, kernel.elements_per_thread
    free = [dim for dim in tile if dim.mode != "whole"]

    def scaled(doubled: Dim | None, halved: Dim | None) -> tuple[Dim, ...]:
        factors = {doubled: 2, halved: 0.5}
        return tuple(replace(dim, block=int(dim.block * factors.get(dim, 1))) for dim in tile)

    yield from ((tile, 2 * per_thread), (tile, per_thread // 2))
    for dim in free:
        yield from ((scaled(dim, None), new) for new in (per_thread, 2 * per_thread))
        yield from ((scaled(None, dim), new) for new in (per_thread, per_thread // 2))
    yield from ((scaled(*pair), per_thread) for pair in itertools.permutations(free, 2))
    if len(tile) > 1 and not kernel.reductions:
        yield (Dim(kernel.axes, kernel.lanes),), per_thread


def _is_worth_trying(new: Kernel, old: Kernel, target: Target) -> bool:
    scans = any(node.op == "scan" for node in new.reductions)
    blocks = (
        (2 if scans and dim.mode == "loop" else 1) <= dim.block < 2 * hint(dim.size)
        for dim in new.tile
        if dim not in old.tile
    )
    min_threads = min(WARP, old.lanes // old.elements_per_thread)
    threads_fit = (
        new.elements_per_thread <= MAX_PER_THREAD
        and min_threads <= new.lanes // new.elements_per_thread <= MAX_THREADS
    )
    fits = new.lanes <= MAX_SQUARES * target.square_tile
    # A transpose passes through shared memory, and a kernel that needs too much ends the search.
    widest = max(access.itemsize for access in dominant_accesses(new.stages))
    grown = len(new.tile) > 1 and not new.reductions and new.lanes > old.lanes
    overflows = grown and new.lanes * widest > STAGED_BYTES
    return all(blocks) and fits and ((threads_fit and not overflows) or not target.is_gpu)
