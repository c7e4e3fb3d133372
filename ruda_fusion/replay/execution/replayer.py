"""Run a compiled graph on a call's arguments, and build the result."""

import functools
import logging
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from ruda_fusion.engine import binary, dispatcher
from ruda_fusion.engine.executor import Storages
from ruda_fusion.engine.memory import storage_of, tensor_on
from ruda_fusion.engine.threads import run_alone
from ruda_fusion.replay.cuda_graphs.graphs import CudaGraphs, pays
from ruda_fusion.replay.cuda_graphs.workspace import Workspace
from ruda_fusion.replay.execution.compiled import CompiledGraph
from ruda_fusion.replay.execution.verification import verify
from ruda_fusion.replay.recording.arguments import CallArguments, as_bytes, is_aligned
from ruda_fusion.replay.recording.graph import EMPTY, RecordedOutput
from ruda_fusion.replay.recording.trees import rebuild

# A smaller argument is always copied to where the CUDA graph reads. That takes one short kernel.
MIN_PINNED_BYTES = 2**20

_log = logging.getLogger(__name__)


class Replayer:
    """Replays one compiled graph, as CUDA graphs where that pays.

    One thread at a time may use the replayers that share a workspace.
    """

    def __init__(
        self, compiled: CompiledGraph, held: Sequence[int], workspace: Workspace | None
    ) -> None:
        """`held` are the slots of the storages that each call is given beside its arguments.

        Without a workspace it makes no CUDA graphs.
        """
        self.compiled, self._held, self._workspace = compiled, held, workspace
        graph = self._graph = compiled.graph
        self._updated = [at for at, ref in enumerate(graph.inputs) if ref.slot in graph.updated]
        self._empty = UntypedStorage(0, device=graph.device)
        used = {ref.slot for ref in graph.inputs} & compiled.reads
        # A CUDA graph uses these arguments where they are, until one of them turns up elsewhere.
        self._pinned = {
            slot for slot in used if slot in graph.updated or graph.sizes[slot] >= MIN_PINNED_BYTES
        }
        self._used = used
        self._cuda_graphs: CudaGraphs | None = None
        # Whether the latest call ran as CUDA graphs.
        self.ran_graphs = False

    def __call__(self, call: CallArguments, held: Sequence[UntypedStorage]) -> Any:
        graph, storages = self._graph, self._storages(call, held)
        with dispatcher.BelowDispatch():
            if self._graph.device.type == "cpu" or binary.module is None:
                self._run(storages)
            else:
                binary.module.call_inside_gate(functools.partial(self._run, storages))
        with dispatcher.without_torch_function():
            if self._updated:
                torch.autograd.graph.increment_version([call.tensors[at] for at in self._updated])
            tensors = [self._tensor(output, storages, call) for output in graph.outputs]
        return rebuild(graph.result, tensors)

    def verify(self, call: CallArguments, held: Sequence[UntypedStorage]) -> None:
        """Raise if a replay would be wrong, and leave everything as it was."""
        storages = self._storages(call, held)
        with dispatcher.BelowDispatch():
            verify(self.compiled, storages, self._run)

    def _storages(self, call: CallArguments, held: Sequence[UntypedStorage]) -> Storages:
        storages: Storages = [self._empty, *[window.memory for window in call.windows]]
        storages += [None] * (len(self._graph.sizes) - len(storages))
        for slot, storage in zip(self._held, held, strict=True):
            storages[slot] = storage
        return storages

    def _run(self, storages: Storages) -> None:
        if graphs := self._cuda_graphs:
            if not (moved := graphs.moved(storages)):
                graphs.run(storages)
                self.ran_graphs = True
                return
            self._pinned -= moved
            self._cuda_graphs, self.ran_graphs = None, False
        given = list(storages)
        unaligned = {slot: storages[slot] for slot in self._used if not is_aligned(storages[slot])}
        for slot, storage in unaligned.items():
            storages[slot] = storage_of(as_bytes(storage, self._graph.sizes[slot]).clone())
        self.compiled.run(storages, self.compiled.segments)
        for slot, storage in unaligned.items():
            if slot in self._graph.updated:
                as_bytes(storage, self._graph.sizes[slot]).copy_(as_bytes(storages[slot]))
        # That run has set up the libraries, which cannot be done during a capture.
        if self._workspace:
            self._pinned -= unaligned.keys()
            self._capture(given, self._workspace)

    def _capture(self, given: Storages, workspace: Workspace) -> None:
        copied = [slot for slot in self._used if slot not in self._pinned]

        def capture() -> None:
            # The generator makes tensors for the first graph, and every later one writes them.
            with torch.inference_mode(False), dispatcher.BelowDispatch():
                graphs = CudaGraphs(self.compiled, given, copied, self._pinned, workspace)
            self._cuda_graphs = graphs

        try:
            if pays(self.compiled, copied) and not run_alone(capture):
                _log.info("replaying without a CUDA graph: another thread's op did not end")
        except RuntimeError as error:
            _log.info("replaying without a CUDA graph: %s", error)
        if self._cuda_graphs is None:
            self._workspace = None

    def _tensor(self, output: RecordedOutput, storages: Storages, call: CallArguments) -> Tensor:
        ref = output.ref
        if output.argument is not None:
            return call.tensors[output.argument]
        if ref.slot == EMPTY:
            shape, strides, dtype = ref.layout
            tensor = torch.empty_strided(shape, strides, dtype=dtype, device=self._graph.device)
        elif ref.slot <= len(call.windows):
            storage, start, _ = call.windows[ref.slot - 1]
            tensor = tensor_on(storage, ref.layout, ref.offset + start // ref.layout.dtype.itemsize)
        else:
            tensor = tensor_on(storages[ref.slot], ref.layout, ref.offset)
        if not output.spent:
            return tensor
        with torch.enable_grad():
            return _Spent.apply(torch.empty(0, requires_grad=True), [tensor])


class _Spent(torch.autograd.Function):
    """Stands for the graph that a loss keeps after its backward pass, and is as little use."""

    @staticmethod
    def forward(context: Any, anchor: Tensor, hidden: list[Tensor]) -> Tensor:
        return hidden[0]

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> None:
        raise RuntimeError("the captured function has already run backward through this graph")
