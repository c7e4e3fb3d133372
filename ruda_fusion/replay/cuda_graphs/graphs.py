"""Each segment of a compiled graph as a CUDA graph. No CUDA graph's memory reaches the caller."""

from collections.abc import Collection

from torch.cuda import CUDAGraph

from ruda_fusion.engine import binary
from ruda_fusion.engine.executor import Storages
from ruda_fusion.replay.cuda_graphs.workspace import Workspace
from ruda_fusion.replay.execution.compiled import CompiledGraph, RunSegment
from ruda_fusion.replay.execution.segments import may_wait

# A CUDA graph saves a microsecond or two of the GPU's time at each step. This much can be copied in
# that time.
COPIED_BYTES_PER_STEP = 2**21
# To copy a tensor in or out takes the host as long as to launch this many steps.
STEPS_PER_COPY = 4
# So few copies never matter.
FEW_INPUTS, FEW_RESULTS = 8, 32


def pays(compiled: CompiledGraph, copied: Collection[int]) -> bool:
    """Whether CUDA graphs can be made, and save more than copying these arguments costs."""
    graph = compiled.graph
    if any(map(may_wait, graph.calls)):
        return False
    affordable = compiled.step_count / STEPS_PER_COPY
    if len(copied) > max(FEW_INPUTS, affordable):
        return False
    if len(compiled.copied_results) > max(FEW_RESULTS, affordable):
        return False
    moved = [*copied, *graph.updated.intersection(copied), *compiled.copied_results]
    return (
        sum(compiled.sizes[slot] for slot in moved) <= compiled.step_count * COPIED_BYTES_PER_STEP
    )


class CudaGraphs:
    """A CUDA graph for each segment on the GPU, but for the tail. Making them runs nothing.

    A CUDA graph has addresses built in. The inputs in `copied` get memory of their own, to which
    each call copies them. The others must stay where they are.
    """

    def __init__(
        self,
        compiled: CompiledGraph,
        given: Storages,
        copied: Collection[int],
        workspace: Workspace,
    ) -> None:
        self._compiled, self._workspace = compiled, workspace
        graph, storages = compiled.graph, list(given)
        for slot in copied:
            storages[slot] = workspace.device.allocate(compiled.sizes[slot])
        self._segments = [
            _replaying(workspace.capture(segment, storages))
            if segment and segment.has_graphs and segment is not compiled.tail
            else segment
            for segment in compiled.segments
        ]
        self._copied, self._copied_results = list(copied), list(compiled.copied_results)
        self._copied_back = [*graph.updated.intersection(copied), *compiled.copied_results]
        made = [slot for slot in graph.made if storages[slot] is not None]
        self._own = [(slot, storages[slot]) for slot in (*copied, *made)]

    def run(self, storages: Storages) -> None:
        compiled, engine = self._compiled, binary.module
        self._workspace.take_turn()
        live = list(storages)
        for slot, storage in self._own:
            live[slot] = storage
        # This comes first, so that memory runs out while nothing has been written.
        engine.allocate_like(storages, live, self._copied_results)
        engine.copy_slots(live, storages, self._copied)
        compiled.run(live, self._segments)
        engine.copy_slots(storages, live, self._copied_back)
        for slot in compiled.graph.returned - compiled.copied_results:
            storages[slot] = live[slot]


def _replaying(graph: CUDAGraph) -> RunSegment:
    return lambda _: graph.replay()
