"""What `save` must know of a recorded call beyond its graph: what it took, and what it returned.

This is noted while the call's objects are at hand, and keeps none of them alive.
"""

import functools
import weakref
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor, UntypedStorage

from ruda_fusion.engine.memory import slice_of
from ruda_fusion.replay.guards.program import UNKNOWN, Found
from ruda_fusion.replay.recording.graph import EMPTY, RecordedGraph, TensorRef, Uncapturable
from ruda_fusion.replay.recording.placement import PlacedWindow
from ruda_fusion.replay.recording.slots import SlotTable
from ruda_fusion.replay.saved import recorded_numbers, trees
from ruda_fusion.replay.saved.arguments import CallArguments
from ruda_fusion.replay.saved.graph import Saved, SavedGraph
from ruda_fusion.replay.saved.trees import UNUSED, VALUES, Branch, Constant, Flattener, Tree
from ruda_fusion.replay.sizes.binding import Symbolic, symbols_in
from ruda_fusion.replay.watching.state import OlderState


class Interface:
    """The arguments and the result of one recorded call."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        # Why the call cannot be saved, if it cannot.
        self.obstacle: str | None = None
        # The slots of the graph that are arguments', each with its slot in a file, and the bytes
        # from the start of that slot to its own.
        self.argument_slots: dict[int, tuple[int, int]] = {}
        self._objects = [_weakly(value) for value in args]
        self._named_objects = {name: _weakly(value) for name, value in kwargs.items()}
        self._state: dict[int, tuple[weakref.ref[UntypedStorage], int]] = {}
        # Until `note_inputs`: the tensors among the arguments, the ids of those in the result, and
        # the container and the key of each number, by the id of its leaf.
        self._tensors: list[Tensor] = []
        self._returned: set[int] = set()
        self._places: dict[int, tuple[Any, Any]] = {}
        try:
            tree, self._tensors = _flatten((args, kwargs), Flattener(number=self._note_number))
        except Uncapturable as reason:
            self.obstacle, tree = str(reason), Constant(None)
        self._arguments, self._form = trees.plain(tree), tuple(_form(tree))
        constants = (leaf.value for leaf in trees.leaves(tree) if isinstance(leaf, Constant))
        self._object_ids = {id(value) for value in constants if not isinstance(value, VALUES)}

    def _note_number(self, container: Any, key: Any, value: Any) -> Tree:
        self._places[id(leaf := Constant(value))] = container, key
        return leaf

    def note_result(
        self, result: Any, slots: SlotTable, state: OlderState, obstacle: str | None
    ) -> list[TensorRef]:
        """Returns the result's tensors, which must be the graph's first outputs."""

        def number(container: Any, key: Any, value: Any) -> Tree:
            meaning = recorded_numbers.number_left(state, container, key, value)
            return meaning if isinstance(meaning, Symbolic) else Constant(value)

        self.obstacle = self.obstacle or obstacle
        try:
            flatten = Flattener(functools.partial(_holds_new_tensors, slots), number)
            tree, tensors = _flatten(result, flatten)
            if not all(
                slots.is_new(own) or slots.inputs.beside(own) or not own.numel() for own in tensors
            ):
                raise Uncapturable("it returns an object with tensors that it has not looked at")
        except Uncapturable as reason:
            self.obstacle, tree, tensors = self.obstacle or str(reason), Constant(None), []
        self._result, self._output_count = trees.plain(tree), len(tensors)
        self._returned = set(map(id, tensors))
        return [slots.ref(tensor) for tensor in tensors]

    def note_inputs(self, windows: Mapping[int, PlacedWindow], state: OlderState) -> None:
        """Place the arguments and the state. No symbol may be pinned after this."""
        self._form += tuple(map(_tensor_form, self._tensors))
        try:
            self._note_symbols(state)
            self._note_windows(windows, self._place_arguments(state))
        except Uncapturable as reason:
            self.obstacle = self.obstacle or str(reason)
        del self._tensors, self._returned, self._places

    def _note_symbols(self, state: OlderState) -> None:
        """Put the symbols into the two trees, and leave out the tensors that were never reached.

        The sizes of those have no symbols, and would hold the graph to the recorded ones.
        """
        symbols, given = state.marks.symbols, dict[Hashable, Any]()
        if symbols and recorded_numbers.changes_a_number(state):
            self.obstacle = self.obstacle or "it changes Python state that it reads"
        positions: dict[int, int] = {}
        for at, own in enumerate(self._tensors):
            if not symbols or id(own) in state.objects or id(own) in self._returned:
                positions[at] = len(positions)
        self._tensors = [self._tensors[at] for at in positions]

        def change(leaf: Tree) -> Tree:
            if isinstance(leaf, int):
                return positions.get(leaf, UNUSED)
            container, key = self._places.get(id(leaf), (None, None))
            number = recorded_numbers.number_read(state, container, key)
            if not isinstance(number, Symbolic):
                return leaf
            given[id(container), key] = number
            return number

        self._arguments = trees.mapped(self._arguments, change)
        self._result = trees.with_numbers(self._result, symbols.settled)
        self._given = list(given.values())

    def _place_arguments(self, state: OlderState) -> CallArguments:
        layouts = [recorded_numbers.layout_read(state, own) for own in self._tensors]
        # No fixed distance can lie between tensors whose sizes change.
        apart = {at for at, own in enumerate(layouts) if symbols_in(own.shape + own.strides)}
        call = CallArguments(self._tensors, apart)
        self._inputs = tuple(
            TensorRef(ref.slot, layout, ref.offset)
            for ref, layout in zip(call.refs, layouts, strict=True)
        )
        self._sizes = [own.end - own.start for own in call.windows]
        for at in apart:
            self._sizes[self._inputs[at].slot - 1] = self._inputs[at].end
        given = [number for ref in self._inputs for number in ref.numbers]
        self._numbers = recorded_numbers.RecordedNumbers(state, [*given, *self._given])
        return call

    def _note_windows(self, windows: Mapping[int, PlacedWindow], call: CallArguments) -> None:
        places = {id(own): ref.slot for own, ref in zip(call.tensors, call.refs, strict=True)}
        for slot, (storage, window) in windows.items():
            are_given = [id(own.tensor) in places for own in window.members]
            if all(are_given):
                place = places[id(window.members[0].tensor)]
                self.argument_slots[slot] = place, window.start - call.windows[place - 1].start
            elif any(are_given):
                self.obstacle = self.obstacle or "an argument shares memory with its own state"
            else:
                self._state[slot] = weakref.ref(storage), window.start

    def stand_ins(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Arguments for the guards: objects that are still there, such as `self`, or UNKNOWN."""

        def follow(reference: Any) -> Any:
            return UNKNOWN if reference is None or (value := reference()) is None else value

        return tuple(map(follow, self._objects)), {
            name: follow(own) for name, own in self._named_objects.items()
        }

    def saved(
        self, graph: RecordedGraph, held: dict[int, UntypedStorage], found: Found, switches: Any
    ) -> Saved | None:
        """The graph as a file has it, given its constants and what the guards have `found`.

        `switches` are PyTorch's during the call. None means that some of its state is gone.
        """
        if self.obstacle:
            raise ValueError(self.obstacle)
        if graph.host_slots:
            raise ValueError(f"it computes on both the CPU and {graph.device}")
        if any(found.storages[slot] is not None for slot in self.argument_slots):
            raise ValueError("an argument is also a part of its own state")
        held = dict(held)
        for slot, (storage, start) in self._state.items():
            if (own := found.storages[slot]) is None and (own := storage()) is not None:
                own = slice_of(own, start) if start else own
            if own is None:
                return None
            held[slot] = own

        shift = len(self._sizes)  # the arguments' slots come first

        def move(ref: TensorRef) -> TensorRef:
            slot, start = self.argument_slots.get(ref.slot, (ref.slot + shift, 0))
            return (
                ref
                if ref.slot == EMPTY
                else TensorRef(slot, ref.layout, ref.offset + start // ref.layout.dtype.itemsize)
            )

        sizes = [
            0 if slot in self.argument_slots else size for slot, size in enumerate(graph.sizes)
        ]
        moved = graph.moved({ref: move(ref) for ref in graph.refs()}, [0, *self._sizes, *sizes[1:]])
        outputs = moved.outputs[: self._output_count]
        parts = moved.device, moved.default_dtype, moved.sizes, moved.steps, outputs
        saved = SavedGraph(*parts, self._arguments, self._inputs, self._result)
        saved = self._numbers.specialized(saved, found.binding)
        saved = replace(saved, circumstances=self._circumstances(switches))
        return saved, {slot + shift: storage for slot, storage in held.items()}

    def _circumstances(self, switches: Any) -> Any:
        """None if an argument was an object that the guards can no longer look into."""
        args, kwargs = self.stand_ins()
        are_there = self._object_ids <= set(map(id, (*args, *kwargs.values())))
        return (switches, self._form) if are_there else None


def _form(tree: Tree) -> Iterator[Any]:
    """What `plain` takes from a tree: its classes, the order of its keys, and its objects."""
    if isinstance(tree, Branch):
        yield id(tree.kind), [hash(key) for key in tree.keys or ()]
        for child in tree.children:
            yield from _form(child)
    elif isinstance(tree, Constant) and not isinstance(tree.value, VALUES):
        yield id(tree.value)


def _tensor_form(tensor: Tensor) -> Any:
    """What the guards can tell of a tensor, beyond its layout. Attributes make it unlike any."""
    attributes = object() if vars(tensor) else None
    return id(type(tensor)), tensor.requires_grad, tensor.is_inference(), attributes


def _flatten(value: Any, flatten: Flattener) -> tuple[Tree, list[Tensor]]:
    try:
        return flatten(value), flatten.tensors
    except Exception as error:  # this runs the program's own `__iter__` and `__getattr__`
        raise Uncapturable(f"looking into its arguments or results raised {error!r:.80}") from None


def _holds_new_tensors(slots: SlotTable, value: Any, depth: int = 3) -> bool:
    """A file has such an object as a dict of its attributes."""
    if isinstance(value, VALUES) or not depth:
        return False
    inner = Flattener(functools.partial(_holds_new_tensors, slots, depth=depth - 1))
    inner(trees.attributes(value))
    return any(map(slots.is_new, inner.tensors))


def _weakly(value: Any) -> weakref.ref[Any] | None:
    """A reference to an argument whose tensors a file has as constants, such as a module."""
    is_data = isinstance(value, Tensor | tuple | list | dict) or hasattr(
        type(value), "__dataclass_fields__"
    )
    return None if is_data or not type(value).__weakrefoffset__ else weakref.ref(value)
