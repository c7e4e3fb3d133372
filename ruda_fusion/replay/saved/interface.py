"""What `save` must know of a recorded call beyond its graph: what it took, and what it returned.

This is noted while the call's objects are at hand, and keeps none of them alive.
"""

import functools
import weakref
from collections.abc import Mapping
from typing import Any

from torch import Tensor, UntypedStorage

from ruda_fusion.engine import dispatcher
from ruda_fusion.engine.executor import Storages
from ruda_fusion.engine.memory import slice_of
from ruda_fusion.replay.guards.program import UNKNOWN
from ruda_fusion.replay.recording.graph import EMPTY, RecordedGraph, TensorRef, Uncapturable
from ruda_fusion.replay.recording.placement import PlacedWindow
from ruda_fusion.replay.recording.slots import SlotTable
from ruda_fusion.replay.saved.arguments import CallArguments
from ruda_fusion.replay.saved.graph import Saved, SavedGraph
from ruda_fusion.replay.saved.trees import VALUES, Flattener, Tree, attributes, plain


class Interface:
    """The arguments and the result of one recorded call."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        # Why the call cannot be saved, if it cannot.
        self.obstacle: str | None = None
        # The slots of the graph that are arguments', each with its slot in a file, and the bytes
        # from the start of that slot to its own.
        self.argument_slots: dict[int, tuple[int, int]] = {}
        self._call: CallArguments | None = None
        self._objects = [_weakly(value) for value in args]
        self._named_objects = {name: _weakly(value) for name, value in kwargs.items()}
        self._state: dict[int, tuple[weakref.ref[UntypedStorage], int]] = {}
        try:
            self._arguments, tensors = _flatten((args, kwargs), Flattener())
            with dispatcher.without_torch_function():
                self._call = CallArguments(tensors)
            self._inputs, self._sizes = (
                self._call.refs,
                [own.end - own.start for own in self._call.windows],
            )
        except Uncapturable as reason:
            self.obstacle = str(reason)

    def note_result(self, result: Any, slots: SlotTable, obstacle: str | None) -> list[TensorRef]:
        """Returns the result's tensors, which must be the graph's first outputs."""
        self.obstacle = self.obstacle or obstacle
        try:
            self._result, tensors = _flatten(
                result, Flattener(functools.partial(_holds_new_tensors, slots))
            )
            if not all(
                slots.is_new(own) or slots.inputs.beside(own) or not own.numel() for own in tensors
            ):
                raise Uncapturable("it returns an object with tensors that it has not looked at")
        except Uncapturable as reason:
            self.obstacle, tensors = self.obstacle or str(reason), []
        self._output_count = len(tensors)
        return [slots.ref(tensor) for tensor in tensors]

    def note_windows(self, windows: Mapping[int, PlacedWindow]) -> None:
        call, self._call = self._call, None
        given = {*map(id, call.tensors)} if call else set()
        places = {
            own.storage: (slot, own.start)
            for slot, own in enumerate(call.windows if call else (), 1)
        }
        for slot, (storage, window) in windows.items():
            are_given = [id(own.tensor) in given for own in window.members]
            if all(are_given):
                self.argument_slots[slot] = places[storage][0], window.start - places[storage][1]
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
        self, graph: RecordedGraph, held: dict[int, UntypedStorage], found: Storages
    ) -> Saved | None:
        """The graph as a file has it, given its constants and what the guards have `found`.

        None means that some of its state is gone.
        """
        if self.obstacle:
            raise ValueError(self.obstacle)
        if any(found[slot] is not None for slot in self.argument_slots):
            raise ValueError("an argument is also a part of its own state")
        held = dict(held)
        for slot, (storage, start) in self._state.items():
            if (own := found[slot]) is None and (own := storage()) is not None:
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
        return saved, {slot + shift: storage for slot, storage in held.items()}


def _flatten(value: Any, flatten: Flattener) -> tuple[Tree, list[Tensor]]:
    try:
        return plain(flatten(value)), flatten.tensors
    except Exception as error:  # this runs the program's own `__iter__` and `__getattr__`
        raise Uncapturable(f"looking into its arguments or results raised {error!r:.80}") from None


def _holds_new_tensors(slots: SlotTable, value: Any, depth: int = 3) -> bool:
    """A file has such an object as a dict of its attributes."""
    if isinstance(value, VALUES) or not depth:
        return False
    inner = Flattener(functools.partial(_holds_new_tensors, slots, depth=depth - 1))
    inner(attributes(value))
    return any(map(slots.is_new, inner.tensors))


def _weakly(value: Any) -> weakref.ref[Any] | None:
    """A reference to an argument whose tensors a file has as constants, such as a module."""
    is_data = isinstance(value, Tensor | tuple | list | dict) or hasattr(
        type(value), "__dataclass_fields__"
    )
    return None if is_data or not type(value).__weakrefoffset__ else weakref.ref(value)
