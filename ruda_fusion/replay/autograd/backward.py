"""Record the ops that give a part's gradients, and replay them."""

import functools
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from ruda_fusion.caching.lru import Lru
from ruda_fusion.devices.cuda import CudaDevice
from ruda_fusion.engine import binary, dispatcher
from ruda_fusion.engine.collector import collector_pause
from ruda_fusion.engine.memory import slice_of, storage_of, tensor_on
from ruda_fusion.replay import internals
from ruda_fusion.replay.autograd.entries import TapeEntry
from ruda_fusion.replay.autograd.gradients import Differentiation, Gradients
from ruda_fusion.replay.autograd.parts import Part
from ruda_fusion.replay.base import Replaying, obstacle, outside_contexts
from ruda_fusion.replay.effects.tensors import TensorRecipe
from ruda_fusion.replay.execution.compiled import GuardFailed, TracedGraph
from ruda_fusion.replay.execution.ranges import MAX_RANGES, Replayers
from ruda_fusion.replay.guards import torch_state
from ruda_fusion.replay.recording.graph import (
    EMPTY,
    RecordedGraph,
    RecordedOp,
    TensorRef,
    Uncapturable,
)
from ruda_fusion.replay.recording.observer import Observer
from ruda_fusion.replay.recording.placement import finish_graph
from ruda_fusion.replay.recording.refusal import Refusal
from ruda_fusion.replay.recording.slots import SlotTable
from ruda_fusion.replay.sizes.binding import Binding, position_of, program_for, quick
from ruda_fusion.replay.sizes.marks import Marks
from ruda_fusion.replay.sizes.shadow import Shadows
from ruda_fusion.replay.sizes.symbols import LEAST, CallSymbols, Geometry
from ruda_fusion.report.journal import Journal
from ruda_fusion.symbolic import Expr, hint, replace_symbols
from ruda_fusion.symbolic.postfix import compile_program
from ruda_fusion.trace.ops import Layout
from ruda_fusion.trace.options import Options

# A part keeps so many recordings.
MAX_RECORDINGS = 8
# The formulas are far slower than ordinary autograd. So a call is no longer replayed once they have
# run this often for one of its parts. Each replay makes up for some of that.
MAX_MISSES, MISSES_PER_REPLAY = 6, 1 / 4

# The order of a dense gradient's axes in memory, outermost first.
AxisOrder = tuple[int, ...]


@dataclass(eq=False)
class BackwardRecording:
    """The ops of one part, for one way in which gradients arrive and are wanted."""

    switches: list[Any]
    # From the forward call's symbols to nothing, or to None if it does not serve them.
    admits: Callable[[Sequence[int]], Any]
    graph: RecordedGraph
    constants: dict[int, UntypedStorage]
    # For each slot from outside, a position among the kept storages and then the gradients.
    inputs: dict[int, int]
    # The edges that get a gradient, and what makes those tensors.
    edges: list[int]
    make_tensors: Callable[..., None]
    replayers: Replayers
    # Whether the compiler has been shown it ahead of its first replay.
    is_drafted: bool = False


class Backward(Replaying):
    """The backward passes of one recorded call. `sizes` has the bytes of that call's slots."""

    def __init__(self, options: Options, sizes: Sequence[Any], device: torch.device) -> None:
        super().__init__(options)
        self.sizes, self.device = sizes, device
        # Whose counts it adds to, besides those of the contexts around the backward pass.
        self.journals: list[Journal] = []
        # Why the call should no longer be replayed, if it should not.
        self.objection: str | None = None
        # The edges of the leaves that have been seen with a hook, in either pass.
        self.hooked: set[int] = set()
        self._recordings: dict[Part, Lru[Hashable, list[BackwardRecording]]] = {}
        self._misses: dict[Part, float] = {}

    def gradients(
        self,
        part: Part,
        kept: Mapping[int, UntypedStorage],
        binding: Binding,
        arrived: Gradients,
        wanted: Sequence[int],
        counts: bool,
    ) -> Gradients:
        """The wanted gradients. The pass `counts` as a replay for only one of a call's parts."""
        kept = {slot: kept[slot] for slot in part.slots}
        with outside_contexts():
            if reason := obstacle() or _unusual(arrived.values()):
                self.note_miss(part, reason)
                return Differentiation(part, kept, binding, self.device).run(arrived, wanted)
            arrived = {edge: _dense(own) for edge, own in arrived.items()}
            key = tuple(wanted), *((edge, _axis_order(own)) for edge, own in arrived.items())
            known = self._recordings.setdefault(part, Lru(MAX_RECORDINGS))
            recordings, switches = known.get(key) or [], torch_state.snapshot()
            reason = "its gradients or their sizes keep changing"
            for own in recordings:
                if own.switches == switches and own.admits(binding.sizes) is not None:
                    try:
                        given = [*kept.values(), *map(storage_of, arrived.values())]
                        found = self._replay(own, given, binding, counts)
                    except GuardFailed as failure:
                        reason = str(failure)
                        continue
                    self._misses[part] = max(0, self._misses[part] - MISSES_PER_REPLAY)
                    return found
            recorder = _Recorder(part, kept, binding, self)
            found = self._run_recorded(recorder.run, arrived, wanted, counts=counts)
            self.note_miss(part, recorder.refusal.reason or reason)
            if recorder.recording:
                known[key] = [recorder.recording, *recordings][:MAX_RECORDINGS]
            return found

    def note_hooks(self, tensors: Mapping[int, Tensor]) -> list[int]:
        """Returns the edges of the leaves among these that have a hook."""
        positions = internals.hooked_leaves([*tensors.values()])
        edges = [*map([*tensors].__getitem__, positions)] if positions else []
        self.hooked.update(edges)
        return edges

    def note_miss(self, part: Part, reason: str) -> None:
        self._misses[part] = self._misses.get(part, 0) + 1
        if self._misses[part] >= MAX_MISSES:
            self.objection = f"its backward pass is not replayed, as {reason}"

    def _replay(
        self, own: BackwardRecording, given: list[UntypedStorage], binding: Binding, counts: bool
    ) -> Gradients:
        storages: list[Any] = [None] * len(own.graph.sizes)
        for slot, at in own.inputs.items():
            storages[slot] = given[at]
        while (replayer := own.replayers.find(binding)) is None:
            with self._lock:
                if len(own.replayers) >= MAX_RANGES:
                    raise GuardFailed("its sizes have needed too many different kernels")
                compiled = self._compile(own.graph, binding)
                own.replayers.add(self._replayer(compiled, own.constants, own.inputs, own.inputs))
        replayer.run(storages)
        self._count_replay(replayer, counts=counts)
        tensors: list[Tensor] = []
        own.make_tensors(tensors, storages, binding.sizes)
        return dict(zip(own.edges, tensors, strict=True))

    def _graphs_after(self, graph: RecordedGraph, binding: Binding) -> Iterator[TracedGraph]:
        """The call's other parts follow in this very pass, and so at the same sizes."""
        for own in [own[0] for part in list(self._recordings.values()) for own in part.values()]:
            is_new = own.graph is not graph and not (own.replayers or own.is_drafted)
            if is_new and own.admits(binding.sizes) is not None:
                own.is_drafted = True
                yield TracedGraph(own.graph, self._options, binding)

    def _journals(self) -> list[Journal]:
        return [*dict.fromkeys([*self.journals, *super()._journals()])]

    def _workspace_on(self, device: CudaDevice) -> None:
        """Nearly all that a backward pass reads lies elsewhere each time, so it has no graphs."""


def _unusual(gradients: Collection[Tensor]) -> str | None:
    return None if all(map(internals.is_plain, gradients)) else "a gradient is no plain tensor"


def _axis_order(tensor: Tensor) -> AxisOrder:
    axes = range(tensor.dim())
    return tuple(axes if tensor.is_contiguous() else sorted(axes, key=tensor.stride, reverse=True))


def _dense(gradient: Tensor) -> Tensor:
    """The gradient, or a copy of it, with its elements side by side from the storage's start."""
    is_dense = gradient.is_contiguous() or gradient.permute(_axis_order(gradient)).is_contiguous()
    if is_dense and not gradient.storage_offset():
        return gradient
    with dispatcher.BelowDispatch():
        return (
            gradient.clone() if is_dense else gradient.clone(memory_format=torch.contiguous_format)
        )


class _Recorder(Differentiation):
    """A run of the formulas whose ops are written down. It has a symbol for each of the call's."""

    recording: BackwardRecording | None = None

    def __init__(
        self, part: Part, kept: Mapping[int, UntypedStorage], binding: Binding, site: Backward
    ) -> None:
        super().__init__(part, kept, binding, site.device)
        symbols = self._symbols = CallSymbols(None)
        self._free = [symbols.guards.symbol(*pair, LEAST) for pair in enumerate(binding.sizes)]
        self._slots, self.refusal, self._sizes = SlotTable(symbols), Refusal(), site.sizes
        self._marks = Marks(symbols, binary.module.Tracer())
        self._shadows = Shadows(self._marks, self._slots)
        self._observer = Observer(self._slots, self._shadows, self.refusal, site._options)
        # One of the forward call's numbers, in terms of this recording's symbols.
        self._own = functools.cache(functools.partial(_translated, self._free))

    def call(self, function: Callable[..., Any], *args: Any) -> Any:
        finish = self._shadows.begin(function, args, {})
        with self._observer:
            result = function(*args)
        if finish:
            finish(result)
        return result

    def pass_on(self, entry: TapeEntry, positions: list[int], given: list[Any]) -> Sequence[Any]:
        self._blame(entry.step)
        return super().pass_on(entry, positions, given)

    def _recompute(self, step: RecordedOp) -> None:
        self._blame(step)
        super()._recompute(step)

    def _blame(self, forward: RecordedOp) -> None:
        """The next ops get this op's line. A view has none, and so leaves them its reader's."""
        if forward.line:
            self._observer.line = forward.line._replace(is_gradient=True)

    def number(self, size: Expr) -> int:
        return self._marks.mark(super().number(size), self._own(size))

    def tensor_at(self, ref: TensorRef, is_kept: bool) -> Tensor:
        return self._known(super().tensor_at(ref, is_kept), ref.with_numbers(self._own))

    def _known(self, tensor: Tensor, ref: TensorRef) -> Tensor:
        if tensor.numel():
            self._symbols.assign(tensor, Geometry(*ref.layout[:2], ref.offset))
        return tensor

    def run(self, arrived: Gradients, wanted: Collection[int]) -> Gradients:
        with dispatcher.without_torch_function(), collector_pause:
            sizes = [self._own(self._sizes[slot]) for slot in self._part.slots]
            storages = list(self._kept.values())
            # Each input must be a storage of its own now, as it may be in a replay.
            with dispatcher.BelowDispatch():
                for at, slot in enumerate(self._part.slots):
                    storages[at] = self._kept[slot] = _second_storage(storages[at])
                given = {edge: self._gradient(edge, own) for edge, own in arrived.items()}
            for tensor in given.values():
                storages.append(storage_of(tensor))
                sizes.append(self._symbols.geometry_of(tensor).numel * tensor.itemsize)
            for at, (storage, size) in enumerate(zip(storages, sizes, strict=True)):
                self._note_input(storage, size, at)
            found = self._apart(super().run(given, wanted))
            try:
                self.recording = None if self.refusal.reason else self._finish(found)
            except Uncapturable as reason:
                self.refusal.note(str(reason))
        return found

    def _gradient(self, edge: int, tensor: Tensor) -> Tensor:
        shape, _, dtype = self._part.targets[edge].with_numbers(self._own).layout
        strides: dict[int, Any] = {}
        step: Any = 1
        for axis in reversed(_axis_order(tensor)):
            strides[axis], step = step, step * shape[axis]
        ref = TensorRef(EMPTY, Layout(shape, tuple(map(strides.get, range(len(shape)))), dtype))  # type: ignore[arg-type]
        storage = _second_storage(storage_of(tensor))
        return self._known(tensor_on(storage, ref.with_numbers(hint).layout), ref)

    def _note_input(self, storage: UntypedStorage, nbytes: Any, position: int) -> None:
        ref = TensorRef(EMPTY, Layout((nbytes,), (1,), torch.uint8))
        with dispatcher.BelowDispatch():
            whole = tensor_on(storage, ref.with_numbers(hint).layout)
        self._slots.inputs.note(self._known(whole, ref), position)

    def _apart(self, found: Gradients) -> Gradients:
        """The gradients, each in new memory of its own, since a leaf may keep and add to it."""
        seen = set[UntypedStorage]()
        for edge, tensor in found.items():
            if internals.is_plain(tensor):
                if storage_of(tensor) in seen or not self._slots.is_new(tensor):
                    found[edge] = self.call(torch.clone, tensor)
                seen.add(storage_of(found[edge]))
        return found

    def _finish(self, found: Gradients) -> BackwardRecording:
        symbols = self._symbols
        self._slots.inputs.fixed.clear()  # each input is a whole storage anyway
        graph, windows = finish_graph(self._slots, [self._slots.ref(own) for own in found.values()])
        conditions, pattern = symbols.solve(), map(symbols.settled, self._free)
        admits = quick(compile_program(symbols.guards.positions, [*pattern], conditions, ()))
        graph = graph.with_numbers(symbols.settled)
        recipes = [_recipe(ref, self._device) for ref in graph.outputs]
        numbers = [n for own in recipes for n in (*own.shape, *own.strides, own.offset_bytes)]
        return BackwardRecording(
            torch_state.snapshot(),
            admits,
            graph,
            self._slots.constants,
            {slot: own.window.members[0].register for slot, own in windows.items()},
            list(found),
            binary.module.TensorMaker(recipes, program_for(numbers), []).make,
            Replayers(graph),
        )


def _translated(symbols: Sequence[Expr], size: Any) -> Any:
    if type(size) is not Expr:
        return size
    return replace_symbols(size, lambda symbol: symbols[position_of(symbol)])


def _recipe(ref: TensorRef, device: torch.device) -> TensorRecipe:
    shape, strides, dtype = ref.layout
    return TensorRecipe(ref.slot, dtype, device, shape, strides, ref.offset * dtype.itemsize, 0, -1)


def _second_storage(storage: UntypedStorage) -> UntypedStorage:
    return slice_of(storage) if storage.nbytes() else storage
