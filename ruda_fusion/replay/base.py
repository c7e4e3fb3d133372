"""What all that replays has in common, be it a call site or a loaded graph: options and counts."""

import contextlib
import functools
import os
import threading
from collections.abc import Callable, Collection, Iterator, Mapping
from types import FunctionType, MethodType
from typing import Any

from torch import UntypedStorage, nn

from ruda_fusion import context
from ruda_fusion.codegen.threads import is_our_thread
from ruda_fusion.devices import Device, device_for
from ruda_fusion.devices.cuda import CudaDevice
from ruda_fusion.engine import binary, dispatcher
from ruda_fusion.engine.collector import collector_pause
from ruda_fusion.engine.cpython import bytecode
from ruda_fusion.modes import dry_run
from ruda_fusion.replay.cuda_graphs.workspace import Workspace
from ruda_fusion.replay.execution.compiled import CompiledGraph, TracedGraph
from ruda_fusion.replay.execution.replayer import Replayer
from ruda_fusion.replay.guards import torch_state
from ruda_fusion.replay.recording.graph import RecordedGraph
from ruda_fusion.replay.sizes.binding import Binding
from ruda_fusion.report.journal import Journal, Stats, VariantTag
from ruda_fusion.trace.events import RECORDING_RANGE, Callee, Counts, Recorded
from ruda_fusion.trace.lines import current_line
from ruda_fusion.trace.options import Options
from ruda_fusion.trace.origins import path_of

DRY = "a dry run is active"
_NOTHING = contextlib.nullcontext()


def outside_contexts() -> Any:
    """A context manager under which nothing is pending, and no op is deferred."""
    return context.Context(None) if binary.module and binary.module.is_watching() else _NOTHING


def obstacle(may_be_dry: bool = False) -> str | None:
    """Why no call at all can be recorded or replayed just now, if that is so."""
    if not context.engine.is_available():
        return str(context.engine.problem)
    if dry_run.current() and not may_be_dry:
        return DRY
    if torch_state.is_traced() or binary.module.is_tracing():
        return "a mode, a transform or a tracer is active"
    if bytecode.is_debugged():
        return "a debugger or a coverage tool is active"
    return None if bytecode.IS_KNOWN else "the bytecode of this Python is not known"


def callee_of(target: Any, options: Options) -> Callee:
    """The name of a module or a function that is about to be called. It runs none of its code."""
    is_method = type(target) is MethodType
    owner, function = (target.__self__, target.__func__) if is_method else (target, target)
    name = function.__name__ if type(function) is FunctionType else None
    if issubclass(type(owner), nn.Module):
        module = path_of(owner) if options.lines else None
        path = module.path if module else type(owner).__name__
        name = path if name in (None, "forward") else f"{path}.{name}"
    return Callee(name or type(function).__name__, current_line() if options.lines else None)


class Replaying:
    """Something that compiles graphs and replays them, and tells the contexts around it."""

    # What dumps call it.
    callee = Callee("a saved graph")

    def __init__(self, options: Options) -> None:
        # A replay's plans are compiled once, by `_compile`, and are never exchanged for others.
        self._options = options._replace(autotune=False, background=False, replay=True)
        self._lock = threading.RLock()
        self._workspaces: dict[Device, Workspace | None] = {}

    def _journals(self) -> list[Journal]:
        """The journals that count what this thread does."""
        return binary.module.journals() if binary.module else []

    def _compile(self, graph: RecordedGraph, binding: Binding) -> CompiledGraph:
        ahead = (one for own in self._graphs_after(graph, binding) for one in own.requests)
        # The collector would walk the growing graph again and again, and find nothing.
        with dispatcher.BelowDispatch(), _NOTHING if is_our_thread() else collector_pause:
            compiled = CompiledGraph(graph, self._options, binding, self.callee, ahead)
        for journal in self._journals():
            journal.count(Counts(compiled=compiled.new_kernels))
        return compiled

    def _graphs_after(self, graph: RecordedGraph, binding: Binding) -> Iterator[TracedGraph]:
        """Those that are likely to be compiled soon after this one."""
        return iter(())

    def _replayer(
        self,
        compiled: CompiledGraph,
        held: Mapping[int, UntypedStorage],
        inputs: Collection[int],
        arguments: Collection[int],
    ) -> Replayer:
        device = device_for(compiled.graph.device)
        if isinstance(device, CudaDevice) and binary.module and device not in self._workspaces:
            self._workspaces[device] = self._workspace_on(device)
        return Replayer(compiled, held, inputs, arguments, self._workspaces.get(device))

    def _workspace_on(self, device: CudaDevice) -> Workspace | None:
        return Workspace(device)

    def _count_replay(
        self, replayer: Replayer, variant: VariantTag | None = None, counts: bool = True
    ) -> None:
        """Unless it `counts` as a replay, it adds only its ops and kernels."""
        compiled = replayer.compiled
        if binary.module:
            binary.module.note_replay(compiled.event, len(compiled.graph.calls))
        for journal in self._journals():
            if counts:
                journal.count_call((self.callee, compiled.counts, replayer.ran_graphs, variant))
            else:
                journal.count(compiled.counts)

    def _run_recorded(self, run: Callable[..., Any], *args: Any, counts: bool = True) -> Any:
        """Call `run`, which records a call, in a region of plain PyTorch."""
        for journal in self._journals() if counts else ():
            journal.count_recording(self.callee)
        with context.Context(None):
            result = binary.module.call_in_range(RECORDING_RANGE, functools.partial(run, *args))
        binary.module.tell(Recorded(self.callee, current_line() if self._options.lines else None))
        return result


class Standalone(Replaying):
    """A callable that needs no context around it, as it has its own, with stats and a dump."""

    def __init__(self, backend: str | None, numerics: str | None, verify: bool | None) -> None:
        # Its stats are about its own calls, so the modules within those are not replayed apart.
        self._context = context.fuse(
            backend=backend, numerics=numerics, verify=verify, replay=False
        )
        self._journal, options = self._context._journal, self._context._options
        assert options is not None
        super().__init__(options)
        self._stats = self._journal.stats

    @property
    def stats(self) -> Stats:
        """A context's counts, over the replays and the calls that ran under `fuse()`."""
        return self._context.stats

    def dump(self, path: str | os.PathLike[str]) -> None:
        """As `Context.dump`. Each plan is shown once, however often it was replayed."""
        self._context.dump(path)

    def _journals(self) -> list[Journal]:
        around = super()._journals()
        return around if self._journal in around else [self._journal, *around]

    def _compile(self, graph: RecordedGraph, binding: Binding) -> CompiledGraph:
        compiled = super()._compile(graph, binding)
        self._journal.history.keep([compiled.event])
        return compiled
