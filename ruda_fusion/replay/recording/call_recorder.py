"""Run one call for real, while the watcher follows its Python and the observer its ops."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from ruda_fusion.engine import dispatcher
from ruda_fusion.engine.collector import collector_pause
from ruda_fusion.engine.memory import storage_of
from ruda_fusion.replay.autograd.history import AutogradHistory
from ruda_fusion.replay.autograd.tape import GradientTape
from ruda_fusion.replay.autograd.writer import HistoryWriter
from ruda_fusion.replay.effects.objects import ObjectBuilder
from ruda_fusion.replay.effects.script import Script, ScriptWriter
from ruda_fusion.replay.effects.tensors import TensorBuilder
from ruda_fusion.replay.effects.writes import lasting_change, write_effects
from ruda_fusion.replay.guards.program import GuardProgram, InputWindow, WindowMember
from ruda_fusion.replay.recording.attention import wants_eagers_bits, without_plans
from ruda_fusion.replay.recording.decoding import limit_decoding, with_generated_decoding
from ruda_fusion.replay.recording.draws import limit_draws, with_split_draws
from ruda_fusion.replay.recording.graph import RecordedGraph, RecordedOp, RecordedRead, Uncapturable
from ruda_fusion.replay.recording.observer import Observer
from ruda_fusion.replay.recording.placement import PlacedWindow, finish_graph
from ruda_fusion.replay.recording.refusal import Refusal
from ruda_fusion.replay.recording.slots import SlotTable
from ruda_fusion.replay.saved.interface import Interface
from ruda_fusion.replay.sizes.binding import Binding
from ruda_fusion.replay.sizes.history import NumberHistory
from ruda_fusion.replay.sizes.symbols import CallSymbols
from ruda_fusion.replay.watching.watcher import Watcher
from ruda_fusion.trace.options import Options


@dataclass(eq=False)
class Recording:
    """All that one call read and did. It keeps none of the program's objects alive."""

    guards: GuardProgram
    graph: RecordedGraph
    # The graph with none but PyTorch's ops, as it is saved.
    portable: RecordedGraph
    # By slot: the tensors that it made from Python data.
    constants: dict[int, UntypedStorage]
    # The slots that the guards fill.
    inputs: tuple[int, ...]
    script: Script
    interface: Interface
    # It is None unless a result requires grad.
    history: AutogradHistory | None
    # The values that its symbols had in the recorded call.
    binding: Binding
    # Under `verify`: every step, even those that only made constants for Python.
    steps: Sequence[RecordedOp | RecordedRead]

    @property
    def has_symbols(self) -> bool:
        return self.binding != Binding()

    def difference(self, other: "Recording", binding: Binding) -> str | None:
        """How this call, which has no symbols, went otherwise than `other` does at these sizes."""
        # What is computed from symbols alone is a constant here, and so needs no guard.
        kinds = RecordedOp if other.has_symbols else RecordedOp | RecordedRead
        mine, theirs = (
            replace(
                own.graph, steps=tuple(s for s in own.steps if isinstance(s, kinds))
            ).with_numbers(binding.value_of)
            for own in (self, other)
        )
        pairs = zip(mine.steps, theirs.steps, strict=False)
        is_alike = len(mine.steps) == len(theirs.steps) and all(
            a.key == b.key or (other.has_symbols and self._is_made_from_a_number(a, b))
            for a, b in pairs
        )
        return None if is_alike else mine.difference(theirs)

    def _is_made_from_a_number(self, mine: Any, theirs: Any) -> bool:
        """Whether this call has a constant where the other makes a tensor of a symbolic number."""
        is_constant = mine.name == "clone" and mine.reads <= self.constants.keys()
        return is_constant and theirs.name in ("full", "scalar_tensor")


class CallRecorder:
    """Records one call. Its attributes have the outcome once `run` has returned."""

    # None means that the call cannot be replayed, and `refusal` says why.
    recording: Recording | None = None
    # A hash of the ops, their sizes and scalars, and the values read. None if any was missed.
    likeness: int | None = None

    def __init__(self, options: Options, history: NumberHistory | None = None) -> None:
        """The numbers that have changed since the recordings of the `history` become symbols."""
        self.refusal, self._history, self._options = Refusal(), history, options
        slots = self._slots = SlotTable(CallSymbols(history))
        self._watcher = Watcher(slots, self.refusal)
        self._tape = GradientTape(slots)
        shadows = self._watcher.state.shadows
        self._observer = Observer(slots, shadows, self.refusal, options, self._tape)

    def run(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._interface = Interface(args, kwargs)
        # A cast that an earlier call left there would never follow its weight.
        torch.clear_autocast_cache()
        try:
            with self._observer:
                result = self._watcher.run(function, args, kwargs)
            self.recording = self._finish_or_refuse(result)
            self._watcher.restore_numbers(result)
            if self._history and self._slots.symbols and not self.recording:
                self._history.forget()  # with constants it may yet replay
            if self._observer.is_whole:
                self.likeness = hash(tuple(step.key for step in self._slots.steps))
            return self._watcher.state.marks.unmarked(result)
        finally:
            self._watcher.close()
            del self._watcher, self._observer, self._slots, self._interface, self._tape

    def _finish_or_refuse(self, result: Any) -> Recording | None:
        try:
            with dispatcher.without_torch_function(), collector_pause:
                return None if self.refusal.reason else self._finish(result)
        except Uncapturable as reason:
            self.refusal.note(str(reason))
        except OverflowError:
            self.refusal.note("it computes with integers that need more than 64 bits")
        except RecursionError:
            self.refusal.note("it leaves objects behind that are nested too deeply")
        return None

    def _finish(self, result: Any) -> Recording:
        slots, state, calls = self._slots, self._watcher.state, self._watcher.calls
        slots.inputs.check_unchanged()
        if state.marks.has_used_identity:
            raise Uncapturable("it asks whether two numbers that change are one object")
        if self._observer.ran_backward and not all(own.tensor.is_leaf for own in slots.inputs):
            raise Uncapturable("its backward pass may reach beyond the call")

        program = state.program
        script = ScriptWriter(program.exported)
        tensors = TensorBuilder(script, slots, self._observer.spent)
        objects = ObjectBuilder(script, state, tensors, calls.containers.addresses)
        returned = objects.build(result)
        write_effects(calls, script, objects)
        writes = [(script.older(own.register), count) for own, count in slots.inputs.writes()]
        if tensors.with_history and self._observer.ran_backward:
            raise Uncapturable("it runs a backward pass, and a result still requires grad")
        writer = HistoryWriter(self._tape, slots, script, tensors) if tensors.with_history else None
        # A part's formulas give each gradient the type of its tensor.
        for leaf in writer.leaves if writer else ():
            if state.learn_attribute(state.objects[id(leaf)], "grad_dtype") is not leaf.dtype:
                raise Uncapturable("a result requires grad, and a leaf has its own grad_dtype")
        obstacle = "a result requires grad; use no_grad()" if writer else lasting_change(calls)
        obstacle = "it counts in a tensor, and reads the count" if state.counters else obstacle
        outputs = self._interface.note_result(result, slots, state, obstacle)

        saved = writer.saved if writer else ()
        graph, windows = finish_graph(slots, [*outputs, *tensors.refs, *saved])
        if writer:
            writer.note_windows(graph, windows)
        for own in slots.inputs:
            if storage_of(own.tensor) in slots.inputs.fixed:
                state.learn_part(state.objects[id(own.tensor)], Tensor.storage_offset, "'s offset")
        symbols = slots.symbols
        limit_draws(graph)
        limit_decoding(graph, self._options)
        program.finish_sizes(symbols, script.position_of)
        self._interface.note_inputs(windows, state)
        portable = graph = graph.with_numbers(symbols.settled) if symbols else graph
        graph = with_generated_decoding(graph, self._options)
        graph = with_split_draws(graph, self._options, has_backward=bool(writer))
        if symbols and not wants_eagers_bits(self._options):
            portable, graph = without_plans(portable), without_plans(graph)
        history, graph = writer.finish(graph, self._options) if writer else (None, graph)
        program.slot_count = len(graph.sizes)
        program.windows = [_guard_for(slot, own, graph) for slot, own in windows.items()]
        finished = Script(script, returned, writes, symbols.settled)
        parts = graph, portable, slots.constants, tuple(windows), finished, self._interface
        return Recording(
            GuardProgram(program),
            *parts,
            history,
            symbols.binding,
            slots.steps if self._options.verify else (),
        )


def _guard_for(slot: int, placed: PlacedWindow, graph: RecordedGraph) -> InputWindow:
    window = placed.window
    families = [own.family for own in window.members]
    members = [
        WindowMember(own.register, own.start - window.start, families.index(own.family))
        for own in window.members
    ]
    return InputWindow(slot, graph.sizes[slot], slot in graph.updated, members)
