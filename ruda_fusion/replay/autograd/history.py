"""Give the results of a replay their autograd history: one node for each part of the tape."""

import functools
import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ruda_fusion.engine import dispatcher
from ruda_fusion.engine.executor import Storages, picker
from ruda_fusion.replay import internals
from ruda_fusion.replay.autograd.backward import Backward
from ruda_fusion.replay.autograd.entries import SavedPlace, hollow, link_to
from ruda_fusion.replay.autograd.kept import Kept
from ruda_fusion.replay.autograd.nodes import PartNode, ReplayedCall
from ruda_fusion.replay.autograd.parts import Part
from ruda_fusion.replay.sizes.binding import Binding, NumberList


class Places(NamedTuple):
    """Where a replay's tensors are, in the list of objects that its script leaves."""

    # By edge: the older tensors that require grad, and the results with the names of their nodes.
    inputs: Mapping[int, int]
    results: Mapping[int, tuple[int, str]]
    # By slot: an older tensor in whose storage the slot lies.
    owners: Mapping[int, int]
    # For a saved tensor that the program can change: one of its tensors with that version counter.
    watched: Mapping[SavedPlace, int]
    # Those saved tensors that are the very ones that it has.
    originals: Collection[SavedPlace]


class AutogradHistory:
    """The autograd graph of one recorded call. `cut` gives its parts, for the hooked leaves."""

    def __init__(
        self, cut: Callable[[Collection[int]], Sequence[Part]], places: Places, backward: Backward
    ) -> None:
        self.backward, self._cut, self._places = backward, cut, places
        # The inputs at whose hooks the parts are cut.
        self._hooked = frozenset[int]()
        self._makers = [_NodeMaker(part, places) for part in cut(())]
        tape = [entry for own in self._makers for entry in own.part.entries]
        last_to_first = {entry: place for place, entry in reversed([*enumerate(tape)])}
        self._first_uses = {
            edge: place
            for entry, place in last_to_first.items()
            for edge in entry.sources
            if edge is not None
        }
        savings = sorted((last_to_first[entry], at) for (entry, _), at in places.watched.items())
        self._first_saved = {at: place for place, at in reversed(savings)}
        # What the parts keep for the backward pass. It is the same however they are cut.
        self.kept_slots = {slot for own in self._makers for slot in own.part.slots}

    def attach(self, objects: list[Any], storages: Storages, binding: Binding) -> None:
        """Give the results among the objects their nodes."""
        tensors = {edge: objects[at] for edge, at in self._places.inputs.items()}
        exposed = [(place, weakref.ref(objects[at])) for at, place in self._first_saved.items()]
        with torch.enable_grad(), dispatcher.without_torch_function():
            makers, nodes = self._makers_for(tensors), dict[Part, PartNode]()
            call = ReplayedCall(self.backward, binding, self._hooked, self._first_uses, exposed)
            for maker in makers:
                node = nodes[maker.part] = maker.make(call, tensors, objects, storages)
                node.followers = [nodes[own] for own in maker.part.followers]

    def _makers_for(self, inputs: Mapping[int, Tensor]) -> list["_NodeMaker"]:
        self.backward.note_hooks(inputs)
        if not (hooked := {*self.backward.hooked}) <= self._hooked:
            # Hooks that move from leaf to leaf would have the parts recorded again at each step.
            hooked = {*inputs} if self._hooked else hooked
            self._makers = [_NodeMaker(part, self._places) for part in self._cut(hooked)]
            self._hooked = frozenset(hooked)
        return self._makers


class _NodeMaker:
    """Makes the node of one part, at each replay."""

    def __init__(self, part: Part, places: Places) -> None:
        self.part = part
        results = {edge: places.results[edge] for edge in part.targets if edge in places.results}
        self._results = {edge: at for edge, (at, _) in results.items()}
        name = next((name for _, name in results.values()), "")
        self._apply = internals.plain_apply_of(_function_named(name))
        self._shapes = {edge: NumberList(ref.layout.shape) for edge, ref in part.targets.items()}
        self._pick_kept = picker(part.slots)
        self._owned = [at for at, slot in enumerate(part.slots) if slot in places.owners]
        self._pick_owners = picker([places.owners[part.slots[at]] for at in self._owned])
        entries = set(part.entries)
        watched = {key: at for key, at in places.watched.items() if key[0] in entries}
        self._watched = sorted(set(watched.values()))
        self._watchers = {key: self._watched.index(at) for key, at in watched.items()}
        self._originals = {key: at for key, at in watched.items() if key in places.originals}
        saved = {ref.slot for entry in part.entries for ref in entry.saved.values()}
        self._saved_results = [edge for edge in results if part.targets[edge].slot in saved]
        # The program has these tensors. They may be large, and may get another history later.
        self._visible = [
            own for own in part.sources if own in places.inputs or own in places.results
        ]
        self._fed_results = [own for own in part.sources if own in places.results]

    def make(
        self, call: ReplayedCall, tensors: dict[int, Tensor], objects: list[Any], storages: Storages
    ) -> PartNode:
        """`tensors` has one for each edge so far, and gets those of the part's targets."""
        part = self.part
        watched = [objects[at] for at in self._watched]
        originals = {key: objects[at] for key, at in self._originals.items()}
        kept = Kept(part, [*self._pick_kept(storages)], watched, self._watchers, originals)
        kept.follow_storages(self._owned, [*self._pick_owners(objects)])
        sources = {edge: tensors[edge] for edge in part.sources}
        links = sources | {edge: link_to(tensors[edge]) for edge in self._visible}
        node = PartNode(part, call, kept, links, self._fed_results, self._saved_results)
        targets = [
            objects[self._results[edge]]
            if edge in self._results
            else hollow(self._shapes[edge].at(call.binding), ref.layout.dtype, call.backward.device)
            for edge, ref in part.targets.items()
        ]
        made = self._apply(node, targets, *sources.values())
        tensors.update(zip(part.targets, made, strict=True))
        return node


class _PartFunction(torch.autograd.Function):
    """What autograd sees of a `PartNode`. Its results have been computed already."""

    @staticmethod
    def forward(context: Any, node: PartNode, targets: list[Tensor], *sources: Tensor) -> Any:
        context.set_materialize_grads(False)
        context.part_node = node
        if node.saved_results:
            by_edge = dict(zip(node.part.targets, targets, strict=True))
            context.save_for_backward(*(by_edge[edge] for edge in node.saved_results))
        return tuple(targets)

    @staticmethod
    def backward(context: Any, *given: Tensor | None) -> tuple[Any, ...]:
        with dispatcher.without_torch_function():
            found = context.part_node.run(context, given)
        return None, None, *map(found.get, context.part_node.part.sources)


@functools.cache
def _function_named(name: str) -> Any:
    """The function whose node has this name, so that a result prints as it does in eager."""
    function = type("Replayed", (_PartFunction,), {})
    node: Any = internals.context_class_of(function)
    node.__name__, node.register_hook = name or node.__name__, _refuse_hook
    return function


def _refuse_hook(node: Any, hook: Any) -> None:
    """Such a hook gets and may change the gradients of one op's operands."""
    node.part_node.call.backward.objection = "the program puts hooks on its autograd nodes"
    raise RuntimeError(
        "this node stands for many ops of a replayed call, and so takes no register_hook(); "
        "put the hook on a tensor, or use fuse(replay=False)"
    )


dispatcher.hide_from_torch_compile(_PartFunction.backward)
