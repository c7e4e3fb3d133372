"""Each stage of a program but its tail as a CUDA graph. No graph's memory reaches the caller."""

import re
from collections.abc import Collection

from torch import UntypedStorage
from torch.cuda import CUDAGraph

from ruda_fusion.devices import cuda
from ruda_fusion.replay.cuda_graphs.workspace import Workspace
from ruda_fusion.replay.execution.program import Program, Run, Storages

# A graph saves a microsecond or two of the GPU's time at each launch, in which this much is copied.
COPIED_BYTES_PER_LAUNCH = 2**21
# Their libraries wait for the GPU, behind PyTorch's back. That would break a capture for good.
_WAITS = re.compile(
    r"_?linalg_(?!vector_norm|cross).*|cholesky.*|triangular_solve|geqrf|ormqr|_fft_.*|.*rnn.*"
)


def pays(program: Program, copied: Collection[int]) -> bool:
    graph = program.graph
    if any(_WAITS.fullmatch(step.name) for step in graph.calls):
        return False
    moved = [*copied, *graph.updated.intersection(copied), *program.copied_results]
    return sum(graph.sizes[slot] for slot in moved) <= program.launches * COPIED_BYTES_PER_LAUNCH


class CudaGraphs:
    def __init__(
        self,
        program: Program,
        given: Storages,
        copied: Collection[int],
        pinned: Collection[int],
        workspace: Workspace,
    ) -> None:
        """It runs nothing. Of the arguments, `copied` get a place of their own."""
        self._program, self._workspace = program, workspace
        graph, storages = program.graph, list(given)
        self._addresses = [(slot, given[slot].data_ptr()) for slot in pinned]
        for slot in copied:
            storages[slot] = UntypedStorage(graph.sizes[slot], device=graph.device)
        self._parts = [
            _replaying(workspace.capture(part, storages))
            if part and part is not program.tail
            else part
            for part in program.parts
        ]
        self._copied = list(copied)
        self._copied_back = [*graph.updated.intersection(copied), *program.copied_results]
        made = [slot for slot in graph.made if storages[slot] is not None]
        self._own = [(slot, storages[slot]) for slot in (*copied, *made)]

    def moved(self, storages: Storages) -> set[int]:
        """The pinned arguments that are no longer where the graphs look for them."""
        return {slot for slot, address in self._addresses if storages[slot].data_ptr() != address}

    def run(self, storages: Storages) -> None:
        program, device = self._program, self._program.graph.device
        self._workspace.take_turn()
        live = list(storages)
        for slot, storage in self._own:
            live[slot] = storage
        # First, so that memory runs out while nothing has been written.
        for slot in program.copied_results:
            storages[slot] = UntypedStorage(live[slot].nbytes(), device=device)
        for slot in self._copied:
            cuda.copy(device.index, live[slot], storages[slot])
        program.run(live, self._parts)
        for slot in self._copied_back:
            cuda.copy(device.index, storages[slot], live[slot])
        for slot in program.graph.returned - program.copied_results:
            storages[slot] = live[slot]


def _replaying(graph: CUDAGraph) -> Run:
    return lambda _: graph.replay()
