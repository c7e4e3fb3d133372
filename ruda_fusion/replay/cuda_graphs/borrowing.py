"""A plan in pieces whose arena is borrowed from PyTorch's allocator, for one call at a time.

Its graphs so take next to no memory from the rest of the program. They serve only an arena at the
address that they were made for, but in a loop the allocator hands out the same few again and again.
"""

import contextlib
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import UntypedStorage

from ruda_fusion.engine.executor import PlanRunner, Storages
from ruda_fusion.engine.memory import address_of
from ruda_fusion.replay.cuda_graphs import pieces
from ruda_fusion.replay.cuda_graphs.memory import arena_bytes, touched
from ruda_fusion.replay.cuda_graphs.splitting import Split
from ruda_fusion.replay.cuda_graphs.workspace import Workspace, try_capturing
from ruda_fusion.replay.execution.plans import CompiledSegment
from ruda_fusion.trace.plan import Step

# So many addresses get graphs. The oldest makes room for another after so many calls without any.
MAX_ADDRESSES, MISSES_PER_CAPTURE = 4, 64


class _Rest(NamedTuple):
    """What runs the steps after the first piece, and the storages that those have in every run."""

    runner: PlanRunner
    fixed: Mapping[int, UntypedStorage]


class BorrowingPlan:
    """A segment's plan, at its constant sizes. Its first piece, the head, has no graph."""

    def __init__(self, segment: CompiledSegment, split: Split, workspace: Workspace) -> None:
        (head, _), *self._pieces = split.pieces
        self._workspace, self._places = workspace, split.borrowed or {}
        self._arena_bytes = arena_bytes(self._places)
        self._kept_arena = workspace.arena(arena_bytes(split.kept))
        self._kept = pieces.storages_in(self._kept_arena, split.kept)
        # The buffers that the head may pass on.
        self._passed = sorted(touched(head).union(segment.trace.inputs()))
        self._head = self._runner_of(segment, head, self._kept)
        rest = [step for piece in self._pieces for step in piece.steps]
        self._without_graphs = _Rest(self._runner_of(segment, rest, self._passed), {})
        self._by_address: dict[int, _Rest] = {}
        self._misses = 0

    def run(self, segment: CompiledSegment, storages: Storages) -> bool:
        """Returns whether graphs ran."""
        if (rest := self._try(segment, storages)) is None:
            segment(storages)
        return rest is not None and rest is not self._without_graphs

    def _try(self, segment: CompiledSegment, storages: Storages) -> _Rest | None:
        """What ran after the head, or None if memory ran out with the inputs still as they were."""
        buffers = pieces.buffers_of(segment, storages, self._kept)
        if not _run(self._head, buffers, self._passed):
            return None
        rest, arena = self._without_graphs, None
        with contextlib.suppress(torch.OutOfMemoryError):
            arena = self._workspace.device.allocate(self._arena_bytes)
            rest = self._rest_for(arena, segment, storages)
        if rest is self._without_graphs:
            del arena
        for buffer, storage in rest.fixed.items():
            buffers[buffer] = storage
        if not _run(rest.runner, buffers, rest.runner.results):
            if self._pieces[0].steps[0].restartable:
                return None
            raise torch.OutOfMemoryError("too little memory for the rest of a replayed call")
        segment.scatter(buffers, storages)
        return rest

    def _rest_for(self, arena: UntypedStorage, segment: CompiledSegment, given: Storages) -> _Rest:
        known, address = self._by_address, address_of(arena)
        if address not in known and len(known) == MAX_ADDRESSES:
            self._misses += 1
            if self._misses % MISSES_PER_CAPTURE:
                return self._without_graphs
            del known[next(iter(known))]

        def capture() -> None:
            placed = self._kept | pieces.storages_in(arena, self._places)
            own = pieces.CapturedPieces(segment, self._pieces, given, placed, self._workspace, 1)
            runner = pieces.runner_of(segment, own.steps, {*self._passed, *own.fixed})
            known[address] = _Rest(runner, own.fixed)

        if address not in known:
            known[address] = self._without_graphs
            try_capturing(capture)
        return known[address]

    def _runner_of(
        self, segment: CompiledSegment, steps: Sequence[Step], existing: Collection[int]
    ) -> PlanRunner:
        own = [pieces.keeping_places(step, self._kept) for step in steps]
        return pieces.runner_of(segment, own, existing)


def _run(runner: PlanRunner, buffers: Storages, wanted: list[int]) -> bool:
    """Run some steps. The list lets go of its buffers meanwhile, so that those can be freed."""
    execution = runner.start(buffers)
    buffers[:] = [None] * len(buffers)
    if has_run := execution.allocate() and execution.run():
        execution.collect(buffers, wanted)
    return has_run
