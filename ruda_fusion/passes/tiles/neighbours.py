"""The schedules that are one step from a kernel's own, for a tuner to try."""

import itertools
from collections.abc import Iterator
from dataclasses import replace

from ruda_fusion.ir.graph import Dim, Kernel
from ruda_fusion.ir.target import STAGED_BYTES, WARP, Target
from ruda_fusion.passes.analysis.memory import dominant_accesses
from ruda_fusion.symbolic import hint

# More of either would take long to compile, and spill.
MAX_PER_THREAD, MAX_SQUARES = 128, 8
MAX_THREADS = 1024


def neighbours(kernel: Kernel, target: Target) -> list[Kernel]:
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
    tile, per_thread = kernel.tile, kernel.elements_per_thread
    free = [dim for dim in tile if dim.mode != "whole"]

    def scaled(doubled: Dim | None, halved: Dim | None) -> tuple[Dim, ...]:
        factors = {doubled: 4, halved: 1}
        return tuple(replace(dim, block=dim.block * factors.get(dim, 2) // 2) for dim in tile)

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
        1 + (scans and dim.mode == "loop") <= dim.block < 2 * hint(dim.size)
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
