"""The build run: turn a trace into a graph of stages, by running each entry's rule."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from ruda_fusion.ir.graph import Graph, Stage
from ruda_fusion.ir.library import LibraryCall, View
from ruda_fusion.ir.node import Value
from ruda_fusion.ir.target import Target
from ruda_fusion.lowering.array import (
    Array,
    Operand,
    Scalar,
    Scatter,
    Shape,
    Slabs,
    address,
    convert,
    every_index,
    from_torch,
    loops_over,
    same_shape,
    stored_as,
    view,
)
from ruda_fusion.lowering.call import LoweringCall
from ruda_fusion.lowering.complex.expansion import expand_complex
from ruda_fusion.lowering.table import Overload, overload_of
from ruda_fusion.symbolic import Int, equal, hint
from ruda_fusion.trace.ops import Number, OpSignature, ScalarArg, SizeArg, TensorArg
from ruda_fusion.trace.trace import Entry, SlotState, Trace


def bind(
    overload: Overload,
    signature: OpSignature,
    operand: Callable[[int], View],
    sizes: Sequence[Int],
    scalars: Sequence[Number],
    first_scalar: int = 0,
) -> dict[str, Any]:
    """A rule's arguments by name, with `Operand`s, `Scalar`s and sizes in place of the stand-ins.

    `first_scalar` is the position of the op's first scalar among those of the trace.
    """

    def fill(arg: TensorArg | ScalarArg | SizeArg) -> Any:
        if isinstance(arg, SizeArg):
            return sizes[arg.position]
        if isinstance(arg, ScalarArg):
            dtype = from_torch(arg.dtype) if arg.dtype else None
            return Scalar(first_scalar + arg.position, scalars[arg.position], dtype, arg.literal)
        place = operand(arg.position)
        return Operand(place.shape, view(place).element, arg.position, place)

    return overload.named(*signature.bind(fill))


def lower(
    trace: Trace, numbers: Sequence[Int], rematerialized: frozenset[int], target: Target
) -> Graph:
    """The graph of a trace.

    `numbers` are the sizes, strides and offsets of `trace.numbers()`, some of them symbolic. The
    results of the entries in `rematerialized` stay pending, and so are not outputs.
    """
    source = iter(numbers)
    geometry = [_read_numbers(entry, source) for entry in trace.entries]
    # A storage reaches at least as far as any view of it.
    ends: dict[int, Int] = {}
    for entry, (_, views) in zip(trace.entries, geometry, strict=True):
        for slot, place in zip(entry.slots, views, strict=True):
            ends[slot] = max(ends.get(slot, 0), place.end, key=hint)
    real = (slot for slot, state in enumerate(trace.states) if state & SlotState.REAL)
    inputs = {slot: Value(f"x{slot}", ends[slot]) for slot in real}
    builder = _GraphBuilder(dict(inputs), trace.states, target)
    for position, (entry, (sizes, views)) in enumerate(zip(trace.entries, geometry, strict=True)):
        builder.add(position, entry, sizes, views)
    pending = {slot for position in rematerialized for slot in trace.entries[position].slots[-1:]}
    outputs = {
        slot: value
        for slot, value in builder.current.items()
        if trace.states[slot] & SlotState.ALIVE
        and value is not inputs.get(slot)
        and slot not in pending
    }
    graph = Graph(inputs, outputs, calls=builder.calls, replaced_calls=builder.replaced_calls)
    return graph.with_stages(expand_complex(builder.stages))


# A view's value until the builder knows which version of the storage is current.
_UNKNOWN = Value("unknown", 0)


def _read_numbers(entry: Entry, source: Iterator[Int]) -> tuple[Shape, list[View]]:
    """Take one entry's numbers from `source`: its size arguments, and a view for each tensor."""

    def take(like: Sequence[Any]) -> Shape:
        return tuple(itertools.islice(source, len(like)))

    sizes = take(entry.op.sizes)
    views = [
        View(_UNKNOWN, take(shape), take(strides), 0, stored_as(dtype))
        for shape, strides, dtype in entry.op.layouts
    ]
    for position, offset in enumerate(take(entry.offsets)):
        views[position] = views[position]._replace(offset=offset)
    return sizes, views


def _is_library_result(array: Array, made: View, wanted: View) -> bool:
    """Whether the array is the library result `made`, laid out as `wanted`, so needs no copy."""
    if array.element is not view(made).element:
        return False
    steps = zip(made.shape, made.strides, wanted.strides, strict=True)
    return same_shape(made.shape, wanted.shape) and all(n == 1 or equal(a, b) for n, a, b in steps)


class _GraphBuilder:
    """Collects the stages and library calls of a trace. Each write makes a new value, as in SSA."""

    def __init__(self, inputs: dict[int, Value], states: Sequence[int], target: Target) -> None:
        # The latest value of each slot.
        self.current = inputs
        self.stages: list[Stage] = []
        self.calls: list[LibraryCall] = []
        self.replaced_calls: list[int] = []
        self._states, self._target = states, target
        # How many scalars the entries so far have had.
        self._scalars = 0

    def add(self, position: int, entry: Entry, sizes: Shape, views: list[View]) -> None:
        op = entry.op

        def operand(at: int) -> View:
            return views[at]._replace(value=self.current[entry.slots[at]])

        name, made = f"{op.name.strip('_')}{position}", range(len(op.operands), len(views))
        if op.opaque:
            return self._add_opaque(name, position, entry, sizes, views)
        overload = overload_of(op.signature.func, op.signature.features.has_libraries)
        assert overload is not None
        if overload.rule.replaces_call:
            self.replaced_calls.append(position)
        first, first_call = len(self.stages), len(self.calls)
        # Items may share a storage, so each reads the version that the one before it left.
        for item, args in enumerate(overload.items(op.signature.args)):
            signature = replace(op.signature, args=args)
            named = bind(overload, signature, operand, sizes, entry.scalars, self._scalars)
            if overload.lists:
                self._add_item(
                    f"{name}_{item}", overload, named, made[item : item + 1], entry, views
                )
            else:
                self._add_item(name, overload, named, made, entry, views)
        self._scalars += len(entry.scalars)
        source_ops = frozenset([position])
        self.stages[first:] = [
            replace(stage, source_ops=source_ops) for stage in self.stages[first:]
        ]
        self.calls[first_call:] = [replace(c, origin=position) for c in self.calls[first_call:]]

    def _add_opaque(
        self, name: str, position: int, entry: Entry, sizes: Shape, views: list[View]
    ) -> None:
        """Add an op that has no rule, as a library call."""
        op, slots = entry.op, entry.slots
        count = len(op.operands)
        operands = [views[at]._replace(value=self.current[slots[at]]) for at in range(count)]
        updates: dict[Value, Value] = {}
        for slot in dict.fromkeys(slots[at] for at in op.written):
            old = self.current[slot]
            self.current[slot] = Value(f"{name}.{len(updates)}", old.nbytes)
            updates[self.current[slot]] = old
        results = [
            x._replace(value=Value(f"{name}_{n}", x.end)) for n, x in enumerate(views[count:])
        ]
        self.current.update(zip(slots[count:], (x.value for x in results), strict=True))
        call = LibraryCall(op.signature, tuple(operands), tuple(results), position, updates)
        self.calls.append(replace(call, sizes=sizes, first_scalar=self._scalars))
        self._scalars += len(entry.scalars)

    def _add_item(
        self,
        name: str,
        overload: Overload,
        named: dict[str, Any],
        made: Sequence[int],
        entry: Entry,
        views: list[View],
    ) -> None:
        """Run the rule, and store its results. `made` are the new tensors' positions in `views`."""
        returned = [named[argument].position for argument in overload.destinations] or made
        places = [views[at] for at in returned]
        private = {at for at, slot in enumerate(entry.slots) if not self._states[slot]}
        dtypes = [place.dtype for place in places]
        call = LoweringCall(
            entry.op.signature, name, dtypes, places, private, returned, self._target
        )
        call.scalars_end = self._scalars + len(entry.scalars)
        writes = list(zip(returned, overload.build(call, named, entry.op.undefined), strict=True))
        writes += [(operand.position, array) for operand, array in call.updates]

        self.stages += call.stages
        self.calls += call.calls
        for number, (at, result) in enumerate(writes):
            label = f"{name}_{number}" if number else name
            if isinstance(result, Scatter):
                if not (isinstance(result.base, Operand) and result.base.position == at):
                    self._write(f"{label}.base", entry.slots[at], views[at], result.base)
                self._scatter(label, entry.slots[at], views[at], result)
            elif isinstance(result, Slabs):
                self._write_slabs(label, entry.slots[at], views[at], result)
            elif call.calls and _is_library_result(result, call.calls[-1].results[0], views[at]):
                self.current[entry.slots[at]] = call.calls[-1].results[0].value
            elif 0 not in views[at].shape:
                self._write(label, entry.slots[at], views[at], result)

    def _write(self, name: str, slot: int, place: View, array: Array) -> None:
        """Store an array to a view of a slot. The rest of the slot keeps its elements."""
        base = self.current.get(slot)
        nbytes = base.nbytes if base else place.nbytes
        # Overwriting all of a pending storage needs nothing of its old memory.
        if not self._states[slot] & SlotState.REAL and equal(place.nbytes, nbytes):
            base = None
        index = every_index(place.shape)
        at = address(index, place.strides, place.offset)
        value, expr = Value(name, nbytes), convert(array[index], place.dtype)
        self._add_stage(slot, Stage(value, loops_over(place.shape), at, expr, base))

    def _write_slabs(self, name: str, slot: int, place: View, slabs: Slabs) -> None:
        # Nothing writes the first version. A stage without a base would have to write it all.
        base, offset = Value(f"{name}.unset", place.nbytes), place.offset
        for number, part in enumerate(slabs.parts):
            value, index = Value(f"{name}.slab{number}", place.nbytes), every_index(part.shape)
            at, expr = address(index, place.strides, offset), convert(part[index], place.dtype)
            self._add_stage(slot, Stage(value, loops_over(part.shape), at, expr, base))
            base, offset = value, offset + part.shape[0] * place.strides[0]

    def _scatter(self, name: str, slot: int, place: View, scatter: Scatter) -> None:
        base = self.current[slot]
        self._add_stage(slot, scatter.stage(Value(name, base.nbytes), place._replace(value=base)))

    def _add_stage(self, slot: int, stage: Stage) -> None:
        self.stages.append(stage)
        self.current[slot] = stage.value
