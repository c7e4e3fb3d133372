"""Run a compiled graph on the storages of one call, as CUDA graphs where that pays."""

import functools
from collections.abc import Collection, Mapping, Sequence

import numpy as np
from torch import UntypedStorage

from ruda_fusion.caching.lru import Lru
from ruda_fusion.devices import device_for
from ruda_fusion.engine import binary, dispatcher
from ruda_fusion.engine.executor import Storages, shallow_copy
from ruda_fusion.engine.memory import as_bytes, storage_of
from ruda_fusion.replay.cuda_graphs.graphs import CudaGraphs, pays
from ruda_fusion.replay.cuda_graphs.memory import holds_little
from ruda_fusion.replay.cuda_graphs.piecewise import Piecewise
from ruda_fusion.replay.cuda_graphs.workspace import Workspace, try_capturing
from ruda_fusion.replay.execution.compiled import CompiledGraph, GuardFailed, RunSegment
from ruda_fusion.replay.execution.verification import verify
from ruda_fusion.replay.recording.graph import EMPTY, RecordedGraph
from ruda_fusion.trace.events import PLAN_RANGE

# A smaller argument is always copied to where the CUDA graph reads. That takes one short kernel.
MIN_PINNED_BYTES = 2**20
# When at most so many inputs have moved, they are copied from then on. When more have, as for a
# second model of the same kind, those addresses get CUDA graphs of their own.
MAX_MOVED = 4
# So many sets of addresses keep their CUDA graphs.
MAX_PLACES = 8
# So many replays earn the making of one more set.
REPLAYS_PER_CAPTURE = 64


def _read_by_dropout(graph: RecordedGraph, inputs: Collection[int]) -> list[int]:
    """Eager's mask depends on the alignment of these inputs, so an aligned copy will not do."""
    is_split = any(step.name == "next_key" for step in graph.calls)
    names = {"native_dropout", "native_dropout_backward"} if is_split else {"native_dropout"}
    read = {step.operands[0].slot for step in graph.calls if step.name in names}
    return sorted(read.intersection(inputs))


class Replayer:
    """Replays one compiled graph. Without a workspace it makes no CUDA graphs.

    `held` are the storages that every call uses. The caller fills the slots in `inputs`, of which
    those in `arguments` are likely to be elsewhere at each call.
    """

    def __init__(
        self,
        compiled: CompiledGraph,
        held: Mapping[int, UntypedStorage],
        inputs: Collection[int],
        arguments: Collection[int],
        workspace: Workspace | None,
    ) -> None:
        self.compiled = compiled
        graph = self._graph = compiled.graph
        self._held = [(EMPTY, UntypedStorage(0, device=graph.device)), *held.items()]
        self._alignment = device_for(graph.device).alignment
        self._used = sorted(compiled.reads.intersection(inputs))
        self._arguments = set(arguments) - graph.updated
        self._dropped = _read_by_dropout(graph, self._used) if self._alignment > 1 else []
        self._start_graphs(workspace)
        staying = {*inputs, *held} - {*arguments}
        staying = {slot for slot in staying if isinstance(graph.sizes[slot], int)}
        # Every replayer that `resized` makes shares this.
        self._piecewise = Piecewise(staying, workspace) if workspace else None

    def resized(self, compiled: CompiledGraph) -> "Replayer":
        """A replayer of the same graph at other sizes. It makes no CUDA graphs until asked to."""
        other = shallow_copy(self)
        other.compiled, other._workspace, other.ran_graphs = compiled, None, False
        return other

    def use_graphs_like(self, other: "Replayer") -> None:
        self._start_graphs(other._workspace)

    def _start_graphs(self, workspace: Workspace | None) -> None:
        small = {slot for slot in self._arguments if self.compiled.sizes[slot] < MIN_PINNED_BYTES}
        # A CUDA graph uses these inputs where they are.
        self._pinned = [slot for slot in self._used if slot not in small]
        # By the addresses of the pinned inputs, and the latest of those.
        self._cuda_graphs: Lru[bytes, CudaGraphs] = Lru(MAX_PLACES)
        self._place: bytes | None = None
        self._credit = float(MAX_PLACES)
        # Whether the latest call ran as CUDA graphs.
        self.ran_graphs = False
        self._workspace = workspace

    def run(self, storages: Storages) -> None:
        """Run the graph, and fill in the slots that it makes."""
        for slot, storage in self._held:
            storages[slot] = storage
        if self._dropped and binary.module and self._unaligned(storages, self._dropped):
            raise GuardFailed("dropout's operand has another alignment")
        with dispatcher.BelowDispatch():
            if dispatcher.is_profiled() and binary.module:
                binary.module.call_in_range(PLAN_RANGE, functools.partial(self._run, storages))
            else:
                self._run(storages)

    def verify(self, storages: Storages) -> None:
        """Raise if a replay would be wrong, and leave everything as it was."""
        for slot, storage in self._held:
            storages[slot] = storage
        with dispatcher.BelowDispatch():
            verify(self.compiled, storages, self._run)

    def _run(self, storages: Storages) -> None:
        if self._alignment == 1 or binary.module is None:
            self.compiled.run(storages, self.compiled.segments)
        elif workspace := self._workspace:
            with workspace.lock:
                binary.module.call_inside_gate(
                    functools.partial(self._run_graphs, storages, workspace)
                )
        elif (piecewise := self._piecewise) and not piecewise.has_given_up:
            with piecewise.workspace.lock:
                run = functools.partial(
                    self._run_steps, storages, piecewise.segments_of(self.compiled)
                )
                binary.module.call_inside_gate(run)
                self.ran_graphs = piecewise.ran_graphs
        else:
            self.ran_graphs = False
            binary.module.call_inside_gate(functools.partial(self._run_steps, storages))

    def _run_graphs(self, storages: Storages, workspace: Workspace) -> None:
        place = binary.module.addresses(storages, self._pinned)
        graphs = self._cuda_graphs.get(place)
        self.ran_graphs = graphs is not None
        if graphs:
            self._credit = min(self._credit + 1 / REPLAYS_PER_CAPTURE, MAX_PLACES)
            return graphs.run(storages)
        given = list(storages)
        # This run sets up the libraries, which cannot be done during a capture.
        unpinned = self._run_steps(storages)
        if self._place is not None:
            differ = np.frombuffer(place, np.uint64) != np.frombuffer(self._place, np.uint64)
            if differ.sum() <= MAX_MOVED or self._credit < 1:
                unpinned.update(self._pinned[at] for at in np.flatnonzero(differ))
        if not unpinned.isdisjoint(self._pinned):
            self._pinned = [slot for slot in self._pinned if slot not in unpinned]
            self._cuda_graphs = Lru(MAX_PLACES)
        self._place, self._credit = binary.module.addresses(given, self._pinned), self._credit - 1
        self._capture(given, workspace, self._place)

    def _run_steps(
        self, storages: Storages, segments: Sequence[RunSegment | None] = ()
    ) -> set[int]:
        """Launch each step. Returns the inputs that had to be copied, as they were not aligned."""
        graph = self._graph
        slots = self._unaligned(storages, self._used)
        unaligned = {slot: as_bytes(storages[slot], self.compiled.sizes[slot]) for slot in slots}
        for slot, own in unaligned.items():
            storages[slot] = storage_of(own.clone())
        self.compiled.run(storages, segments or self.compiled.segments)
        for slot in graph.updated.intersection(unaligned):
            unaligned[slot].copy_(as_bytes(storages[slot]))
        return set(slots)

    def _unaligned(self, storages: Storages, slots: list[int]) -> list[int]:
        return binary.module.unaligned_slots(storages, slots, self._alignment)

    def _capture(self, given: Storages, workspace: Workspace, place: bytes) -> None:
        copied = {*self._used} - {*self._pinned}

        def capture() -> None:
            self._cuda_graphs[place] = CudaGraphs(self.compiled, given, copied, workspace)

        is_affordable = not workspace.is_frugal or holds_little(self.compiled)
        if is_affordable and pays(self.compiled, copied):
            try_capturing(capture)
        if self._cuda_graphs.get(place) is None:
            self._workspace, self._cuda_graphs = None, Lru(MAX_PLACES)
