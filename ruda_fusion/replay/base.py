"""What a captured function and a loaded one have in common: options, counts, and a dump."""

import contextlib
import os
import threading
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import UntypedStorage

from ruda_fusion import context
from ruda_fusion.devices import Device, device_for
from ruda_fusion.devices.cuda import CudaDevice
from ruda_fusion.engine import binary, dispatcher
from ruda_fusion.replay.cuda_graphs.workspace import Workspace
from ruda_fusion.replay.execution.compiled import CompiledGraph
from ruda_fusion.replay.execution.replayer import Replayer
from ruda_fusion.replay.recording.graph import RecordedGraph
from ruda_fusion.report.journal import REASONS_SHOWN, Stats
from ruda_fusion.trace.events import Counts

_NOTHING = contextlib.nullcontext()


@dataclass
class CaptureStats(Stats):
    """A context's counts, and those of replays.

    The ops of a call that is recorded count nowhere.
    """

    replays: int = 0
    # How many of the replays ran as CUDA graphs.
    cuda_graphs: int = 0
    recordings: int = 0
    variants: int = 0
    # For the calls that were not replayed, how often each reason applied.
    reasons: Counter[str] = field(default_factory=Counter)

    def __str__(self) -> str:
        common = self.reasons.most_common(REASONS_SHOWN)
        return "\n".join(
            [super().__str__(), *(f"  {n} x not replayed: {why}" for why, n in common)]
        )


def outside_contexts() -> Any:
    """A context manager under which nothing is pending, and no op is deferred."""
    return context.Context(None) if binary.module and binary.module.is_watching() else _NOTHING


class Replaying:
    """A callable that replays graphs, and has a context's stats and dump."""

    def __init__(self, backend: str | None, numerics: str | None, verify: bool | None) -> None:
        self._context = context.fuse(backend=backend, numerics=numerics, verify=verify)
        self._journal, options = self._context._journal, self._context._options
        assert options is not None
        # A tuner would run the function's random ops, and its plans change from call to call.
        self._options = options._replace(autotune=False, background=False)
        self._stats = self._journal.stats = CaptureStats()
        self._lock = threading.RLock()
        self._workspaces: dict[Device, Workspace] = {}

    @property
    def stats(self) -> CaptureStats:
        """A context's counts, over the replays and the calls that ran under `fuse()`, and more."""
        stats = self._context.stats
        assert isinstance(stats, CaptureStats)
        return stats

    def dump(self, path: str | os.PathLike[str]) -> None:
        """As `Context.dump`. Each plan is shown once, however often it was replayed."""
        self._context.dump(path)

    def _compile(self, graph: RecordedGraph) -> CompiledGraph:
        with dispatcher.BelowDispatch():
            compiled = CompiledGraph(graph, self._options)
        self._journal.count(Counts(compiled=compiled.new_kernels))
        self._journal.keep(compiled.events())
        return compiled

    def _replayer(
        self,
        compiled: CompiledGraph,
        held: Mapping[int, UntypedStorage],
        inputs: Collection[int],
        arguments: Collection[int],
    ) -> Replayer:
        device = device_for(compiled.graph.device)
        if isinstance(device, CudaDevice) and binary.module and device not in self._workspaces:
            self._workspaces[device] = Workspace(device)
        return Replayer(compiled, held, inputs, arguments, self._workspaces.get(device))

    def _count_replay(self, replayer: Replayer) -> None:
        self._journal.count(replayer.compiled.counts)
        self._stats.replays += 1
        self._stats.cuda_graphs += replayer.ran_graphs
