"""Work out the history of a recorded call, while its tensors and its slots are still at hand."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from ruda_fusion.engine import binary
from ruda_fusion.engine.memory import layout_of, storage_of
from ruda_fusion.replay.autograd import parts, saving
from ruda_fusion.replay.autograd.backward import Backward
from ruda_fusion.replay.autograd.entries import SavedPlace
from ruda_fusion.replay.autograd.history import AutogradHistory, Places
from ruda_fusion.replay.autograd.tape import GradientTape, NotedEntry
from ruda_fusion.replay.effects.script import Handle, ScriptWriter
from ruda_fusion.replay.effects.tensors import TensorBuilder
from ruda_fusion.replay.recording.graph import RecordedGraph, TensorRef, Uncapturable
from ruda_fusion.replay.recording.placement import PlacedWindow
from ruda_fusion.replay.recording.slots import SlotTable
from ruda_fusion.replay.sizes.binding import Formula
from ruda_fusion.trace.options import Options


class HistoryWriter:
    """It is made once `tensors` has built all that the call leaves behind.

    The recorded graph's outputs must end with `saved`.
    """

    def __init__(
        self, tape: GradientTape, slots: SlotTable, script: ScriptWriter, tensors: TensorBuilder
    ) -> None:
        self._slots, self._script = slots, script
        _check_results([tensor for tensor, _ in tensors.with_history], slots)
        self._results = {
            tape.edge_of(tensor): (handle, tensor.grad_fn.name())  # type: ignore[union-attr]
            for tensor, handle in tensors.with_history
        }
        noted = tape.leading_to(list(self._results))
        self._entries = [own.entry for own in noted]
        # A node keeps its scalars as they were.
        numbers = (number for entry in self._entries for number in entry.step.symbolic)
        slots.symbols.pin(own for own in numbers if type(own) is Formula)
        saving.find_saved(noted, slots.steps, tape.reshaped)
        self.saved: list[TensorRef] = [ref for own in self._entries for ref in own.saved.values()]

        sources = {edge for entry in self._entries for edge in entry.sources}
        inputs = {edge: own for edge, own in tape.inputs.items() if edge in sources}
        self.leaves = [own.tensor for own in inputs.values() if own.tensor.is_leaf]
        self._inputs = {edge: script.older(own.register) for edge, own in inputs.items()}
        self._leaf_bytes = {edge: own.end - own.start for edge, own in inputs.items()}
        self._note_watched(noted, tensors)

    def _note_watched(self, noted: Sequence[NotedEntry], tensors: TensorBuilder) -> None:
        """The program can change a saved tensor through an older one, or through a result."""
        slots, script = self._slots, self._script
        # Each with its handle, or with its register if it is older.
        theirs: list[tuple[Tensor, Any]] = [*tensors.built, *tensors.with_history]
        theirs += ((own.tensor, own.register) for own in slots.inputs)
        by_identity = {id(tensor): place for tensor, place in theirs}
        by_family = {
            (slots.slot_of(storage_of(tensor)), binary.module.version_counter_of(tensor)): place
            for tensor, place in theirs
        }
        self._watched, self._originals = dict[SavedPlace, Handle](), set[SavedPlace]()
        for own in noted:
            # What an op in place saves of the operand that it writes is its result.
            operands = {
                at: ref() for at, ref in enumerate(own.operands) if at not in own.entry.step.written
            }
            for at, ref in own.entry.saved.items():
                place = by_identity.get(id(operands.get(at)))
                if place is not None:
                    self._originals.add((own.entry, at))
                else:
                    place = by_family.get((ref.slot, own.families[at]))
                if place is not None:
                    handle = script.older(place) if type(place) is int else place
                    self._watched[own.entry, at] = handle

    def note_windows(self, graph: RecordedGraph, windows: Mapping[int, PlacedWindow]) -> None:
        saved = {ref.slot for ref in graph.outputs[len(graph.outputs) - len(self.saved) :]}
        self._owners = {
            slot: self._script.older(own.window.members[0].register)
            for slot, own in windows.items()
            if slot in saved
        }

    def finish(
        self, graph: RecordedGraph, options: Options
    ) -> tuple[AutogradHistory, RecordedGraph]:
        """The history, and the graph with only those saved outputs that are not computed again.

        The script must be complete, and no symbol may be pinned after this.
        """
        symbols, at = self._slots.symbols, self._script.index_of
        own_outputs = graph.outputs[: len(graph.outputs) - len(self.saved)]
        placed, entries = iter(graph.outputs[len(own_outputs) :]), {}
        for entry in self._entries:
            entries[entry] = entry.with_numbers(symbols.settled)
            entries[entry].saved = {position: next(placed) for position in entry.saved}
        if any(ref.slot in graph.host_slots for own in entries.values() for ref in own.refs):
            raise Uncapturable("a result requires grad, and its history is on two devices")
        visible = {ref.slot for ref in own_outputs}
        graph, recomputed = saving.with_recomputed_steps(graph, visible, options, symbols.binding)
        exposed = {entries[own] for own, _ in self._watched}
        given = [*entries.values()], [*self._results], self._leaf_bytes, recomputed, exposed
        places = Places(
            {edge: at(handle) for edge, handle in self._inputs.items()},
            {edge: (at(handle), name) for edge, (handle, name) in self._results.items()},
            {slot: at(handle) for slot, handle in self._owners.items()},
            {(entries[own], place): at(handle) for (own, place), handle in self._watched.items()},
            {(entries[own], place) for own, place in self._originals},
        )
        backward = Backward(options, graph.sizes, graph.device)
        history = AutogradHistory(functools.partial(parts.cut, *given), places, backward)
        kept = history.kept_slots
        refs = {ref.slot: ref for step in graph.calls for ref in step.made if ref.slot in kept}
        return history, replace(graph, outputs=(*own_outputs, *refs.values()))


def _check_results(results: list[Tensor], slots: SlotTable) -> None:
    """A node's results are no views, so a write to one would not reach another's history."""
    if any(type(own) is not Tensor or not own.numel() for own in results):
        raise Uncapturable("a result that requires grad is empty, or of a subclass")
    if any(layout_of(own).may_overlap_itself for own in results):
        raise Uncapturable("a result that requires grad overlaps itself")
    storages = {storage_of(own) for own in results if slots.is_new(own)}
    if len(storages) < len(results):
        raise Uncapturable(
            "a result that requires grad shares memory with an older tensor or another result"
        )
