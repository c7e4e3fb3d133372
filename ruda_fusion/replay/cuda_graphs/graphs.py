"""Each segment of a compiled graph as a CUDA graph. No CUDA graph's memory reaches the caller."""

from collections.abc import Collection

from torch.cuda import CUDAGraph

from ruda_fusion.engine.executor import Storages
from ruda_fusion.replay.cuda_graphs import lanes
from ruda_fusion.replay.cuda_graphs.workspace import Workspace
from ruda_fusion.replay.execution.compiled import CompiledGraph, RunSegment
from ruda_fusion.replay.execution.segments import may_wait

# A CUDA graph saves a microsecond or two of the GPU's time at each step. This much can be copied in
# that time.
COPIED_BYTES_PER_STEP = 2**21
# Steps that write this much on average take the GPU longer than the host takes to launch them. A
# CUDA graph would then gain little, and would keep much memory from the rest of the program.
MAX_WRITTEN_BYTES_PER_STEP = 2**23


def pays(compiled: CompiledGraph, copied: Collection[int]) -> bool:
    """Whether CUDA graphs can be made, and save more than they and copying these arguments cost."""
    graph = compiled.graph
    if any(map(may_wait, graph.calls)):
        return False
    if _written_bytes(compiled) > compiled.step_count * MAX_WRITTEN_BYTES_PER_STEP:
        return False
    moved = [*copied, *graph.updated.intersection(copied), *compiled.copied_results]
    return (
        sum(compiled.sizes[slot] for slot in moved) <= compiled.step_count * COPIED_BYTES_PER_STEP
    )


def _written_bytes(compiled: CompiledGraph) -> int:
    total = 0
    for segment in compiled.segments:
        if segment and segment is not compiled.tail:
            sizes = lanes.made_sizes(segment.plan, segment.trace)
            steps = segment.plan.template.steps
            total += sum(sizes.get(buffer, 0) for step in steps for buffer in step.written)
    return total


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
        self._copied = list(copied)
        self._copied_back = [*graph.updated.intersection(copied), *compiled.copied_results]
        made = [slot for slot in graph.made if storages[slot] is not None]
        self._own = [(slot, storages[slot]) for slot in (*copied, *made)]

    def run(self, storages: Storages) -> None:
        compiled, device = self._compiled, self._workspace.device
        self._workspace.take_turn()
        live = list(storages)
        for slot, storage in self._own:
            live[slot] = storage
        # This comes first, so that memory runs out while nothing has been written.
        for slot in compiled.copied_results:
            storages[slot] = device.allocate(live[slot].nbytes())
        for slot in self._copied:
            device.copy(live[slot], storages[slot])
        compiled.run(live, self._segments)
        for slot in self._copied_back:
            device.copy(storages[slot], live[slot])
        for slot in compiled.graph.returned - compiled.copied_results:
            storages[slot] = live[slot]


def _replaying(graph: CUDAGraph) -> RunSegment:
    return lambda _: graph.replay()
