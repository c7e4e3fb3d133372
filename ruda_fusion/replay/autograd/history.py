"""Give the results of a replay their autograd history: one node for each part of the tape."""

import contextlib
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage

from ruda_fusion.engine import binary, dispatcher
from ruda_fusion.engine.executor import Storages
from ruda_fusion.engine.memory import address_of, slice_of, storage_of
from ruda_fusion.replay import internals
from ruda_fusion.replay.autograd.backward import Backward
from ruda_fusion.replay.autograd.entries import TapeEntry, hollow, link_to
from ruda_fusion.replay.autograd.gradients import Gradients, LinkedDifferentiation, entries_to_run
from ruda_fusion.replay.autograd.parts import Part
from ruda_fusion.replay.base import outside_contexts
from ruda_fusion.replay.sizes.binding import Binding, NumberList


class Places(NamedTuple):
    """Where a replay's tensors are, in the list of objects that its script leaves."""

    # By edge: the older tensors that require grad, and the results with the names of their nodes.
    inputs: Mapping[int, int]
    results: Mapping[int, tuple[int, str]]
    # By slot: an older tensor in whose storage the slot lies.
    owners: Mapping[int, int]
    # By entry and position: a tensor of the program's that has a saved tensor's version counter.
    watched: Mapping[tuple[TapeEntry, int], int]


class History:
    """The autograd graph of one recorded call."""

    def __init__(self, parts: Sequence[Part], places: Places, backward: Backward) -> None:
        self.backward, self._inputs = backward, places.inputs
        self._makers = [_NodeMaker(part, places, backward) for part in parts]

    def attach(self, objects: list[Any], storages: Storages, binding: Binding) -> None:
        """Give the results among the objects their nodes."""
        tensors = {edge: objects[at] for edge, at in self._inputs.items()}
        call = _ReplayedCall(binding)
        with torch.enable_grad(), dispatcher.without_torch_function():
            for maker in self._makers:
                maker.make(call, tensors, objects, storages)


@dataclass
class _ReplayedCall:
    """What the nodes of one replay share."""

    binding: Binding
    # The backward pass that was last counted.
    counted: int = -1


class _NodeMaker:
    """Makes the node of one part, at each replay."""

    def __init__(self, part: Part, places: Places, backward: Backward) -> None:
        self.part, self.backward = part, backward
        self._results = {
            edge: places.results[edge] for edge in part.targets if edge in places.results
        }
        self._function = _function_named(next((name for _, name in self._results.values()), ""))
        self._shapes = {
            edge: NumberList(ref.layout.shape)
            for edge, ref in part.targets.items()
            if edge not in self._results
        }
        self._owners = [
            (at, places.owners[s]) for at, s in enumerate(part.slots) if s in places.owners
        ]
        entries = set(part.entries)
        watched = {key: at for key, at in places.watched.items() if key[0] in entries}
        self._watched = sorted(set(watched.values()))
        # By entry and position: the place of its tensor in `_PartState.watched`.
        self.watched_by = {key: self._watched.index(at) for key, at in watched.items()}
        saved = {ref.slot for entry in part.entries for ref in entry.saved.values()}
        self.saved_results = [edge for edge in self._results if part.targets[edge].slot in saved]
        # The sources whose tensors may be large, and may get another history later.
        self._visible = [edge in places.inputs or edge in places.results for edge in part.sources]

    def make(
        self,
        call: _ReplayedCall,
        tensors: dict[int, Tensor],
        objects: list[Any],
        storages: Storages,
    ) -> None:
        """`tensors` has one for each edge so far, and gets those of the part's targets."""
        part, device = self.part, self.backward.device
        sources = [tensors[edge] for edge in part.sources]
        pairs = zip(sources, self._visible, strict=True)
        links = [link_to(own) if is_visible else own for own, is_visible in pairs]
        watched = [
            own if own.is_leaf and own.requires_grad else own.detach()
            for own in map(objects.__getitem__, self._watched)
        ]
        state = _PartState(self, call, [storages[slot] for slot in part.slots], watched, links)
        for at, owner in self._owners:
            state.follow_storage(at, storage_of(objects[owner]))
        targets = [
            objects[self._results[edge][0]]
            if edge in self._results
            else hollow(self._shapes[edge].at(call.binding), ref.layout.dtype, device)
            for edge, ref in part.targets.items()
        ]
        tensors.update(
            zip(part.targets, self._function.apply(state, targets, *sources), strict=True)
        )


class _PartState:
    """All that the node of one part keeps until its backward pass."""

    def __init__(
        self,
        maker: _NodeMaker,
        call: _ReplayedCall,
        kept: list[UntypedStorage],
        watched: list[Tensor],
        links: list[Tensor],
    ) -> None:
        self.maker, self._call, self._kept, self._links = maker, call, kept, links
        self._sizes = [own.nbytes() for own in kept]
        self._watched, self._versions = watched, internals.versions_of(watched)
        # For a slot that is only a part of a storage: where in that it starts.
        self._starts: dict[int, int] = {}
        # The entries whose saved tensors eager would have freed by now.
        self._spent: set[TapeEntry] = set()

    def follow_storage(self, at: int, whole: UntypedStorage) -> None:
        """A sharded parameter's storage is emptied, and gets other memory for the backward pass."""
        if whole is not self._kept[at]:
            self._starts[at] = start = address_of(self._kept[at]) - address_of(whole)
            self._kept[at], self._sizes[at] = whole, start + self._sizes[at]

    def gradients(self, context: Any, given: Sequence[Tensor | None]) -> Gradients:
        part, needs = self.maker.part, binary.module.needed_gradients()
        wanted = (
            part.sources
            if all(needs)
            else [e for e, n in zip(part.sources, needs, strict=True) if n]
        )
        entries = part.entries if all(needs) else entries_to_run(part, wanted)[0]
        self._check(entries)
        arrived = {
            edge: own for edge, own in zip(part.targets, given, strict=True) if own is not None
        }
        found = self._compute(context, arrived, wanted) if arrived else {}
        if not internals.keeps_graph():
            self._spent.update(entries)
            if len(self._spent) == len(part.entries):
                self._kept, self._watched, self._versions = [], [], []
        return found

    def _check(self, entries: Sequence[TapeEntry]) -> None:
        """Raise eager's errors for what these entries have saved."""
        if self._spent and any(entry.saves_any for entry in self._spent.intersection(entries)):
            raise RuntimeError(_FREED)
        if (versions := internals.versions_of(self._watched)) != self._versions:
            for (entry, _), at in self.maker.watched_by.items():
                if versions[at] != self._versions[at] and entry in entries:
                    shape = list(self._watched[at].shape)
                    raise RuntimeError(_CHANGED.format(shape, versions[at], self._versions[at]))

    def _compute(self, context: Any, arrived: Gradients, wanted: Sequence[int]) -> Gradients:
        maker, call, part = self.maker, self._call, self.maker.part
        kept = self._storages()
        if not torch.is_grad_enabled():
            counts, call.counted = (
                call.counted != internals.backward_pass(),
                internals.backward_pass(),
            )
            return maker.backward.gradients(part, kept, call.binding, arrived, wanted, counts)
        maker.backward.note_miss(part, "it is differentiated again")
        by_slot, results = dict(zip(part.slots, kept, strict=True)), {}
        # If that fails, no entry that is about to run has saved those results.
        with contextlib.suppress(RuntimeError):
            results = dict(zip(maker.saved_results, context.saved_tensors, strict=True))
        watched = {key: self._watched[at] for key, at in maker.watched_by.items() if self._watched}
        run = LinkedDifferentiation(part, by_slot, call.binding, maker.backward.device)
        run.link(dict(zip(part.sources, self._links, strict=True)), results, watched)
        with outside_contexts():
            return run.run(arrived, wanted)

    def _storages(self) -> list[UntypedStorage]:
        """The part's slots. Once they have been freed, only entries that need none may still run."""
        if not self._kept:
            return [UntypedStorage(own, device=self.maker.backward.device) for own in self._sizes]
        if any(own.nbytes() < size for own, size in zip(self._kept, self._sizes, strict=True)):
            raise RuntimeError("the storage of a tensor that was saved for backward has been freed")
        kept = list(self._kept)
        for at, start in self._starts.items():
            kept[at] = slice_of(kept[at], start, self._sizes[at])
        return kept


class _PartFunction(torch.autograd.Function):
    """A part's node. Its results have been computed already."""

    @staticmethod
    def forward(context: Any, state: _PartState, targets: list[Tensor], *sources: Tensor) -> Any:
        context.set_materialize_grads(False)
        context.state, maker = state, state.maker
        if maker.saved_results:
            by_edge = dict(zip(maker.part.targets, targets, strict=True))
            context.save_for_backward(*(by_edge[edge] for edge in maker.saved_results))
        return tuple(targets)

    @staticmethod
    def backward(context: Any, *given: Tensor | None) -> tuple[Any, ...]:
        with dispatcher.without_torch_function():
            found = context.state.gradients(context, given)
        return None, None, *map(found.get, context.state.maker.part.sources)


@functools.cache
def _function_named(name: str) -> Any:
    """The function whose node has this name, so that a result prints as it does in eager."""
    function = type("Replayed", (_PartFunction,), {})
    if name:
        internals.context_class_of(function).__name__ = name
    return function


_FREED = (
    "Trying to backward through the graph a second time (or directly access saved tensors after "
    "they have already been freed). Specify retain_graph=True to keep them."
)
_CHANGED = (
    "one of the variables needed for gradient computation has been modified by an inplace "
    "operation: a tensor of shape {} is at version {}; expected version {} instead."
)
dispatcher.hide_from_torch_compile(_PartFunction.backward)
