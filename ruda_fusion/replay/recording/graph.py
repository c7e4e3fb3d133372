"""One call of a function as ATen ops on numbered storages. It knows nothing of the compiler."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, TypeVar

import torch

from ruda_fusion.engine import dispatcher
from ruda_fusion.engine.calls import arguments
from ruda_fusion.engine.kinds import OpKind, traits_of
from ruda_fusion.replay.sizes.binding import Symbolic
from ruda_fusion.trace.lines import Line
from ruda_fusion.trace.ops import Layout

# Every tensor without elements lies in this slot.
EMPTY = 0
HOST = torch.device("cpu")


Graph = TypeVar("Graph", bound="RecordedGraph")


class Uncapturable(Exception):
    """A call cannot be replayed. The message says why."""


@dataclass(frozen=True, slots=True)
class TensorRef:
    """A tensor in a slot. In a graph with symbols, its numbers may be symbolic."""

    slot: int
    layout: Layout
    offset: Any = 0

    @property
    def end(self) -> int:
        """In bytes."""
        return self.offset * self.layout.dtype.itemsize + self.layout.span

    @property
    def numbers(self) -> tuple[Any, ...]:
        return *self.layout.shape, *self.layout.strides, self.offset

    def with_numbers(self, change: Callable[[Any], Any]) -> "TensorRef":
        shape, strides, dtype = self.layout
        layout = Layout(tuple(map(change, shape)), tuple(map(change, strides)), dtype)
        return TensorRef(self.slot, layout, change(self.offset))


@dataclass(frozen=True)
class RecordedOp:
    """A call of an op, with tuples in place of lists."""

    func: Any
    args: tuple[Any, ...]
    kwargs: tuple[tuple[str, Any], ...]
    # For each value that it returns, the new tensor or None. Nothing if it makes no new tensor.
    results: tuple[TensorRef | None, ...]
    # Where the program was, if the context asks.
    line: Line | None = field(default=None, compare=False)

    @property
    def name(self) -> str:
        return traits_of(self.func).name

    @property
    def is_library(self) -> bool:
        """Whether a library computes it. The attention of a saved graph is a composite op."""
        return traits_of(self.func).kind in (OpKind.LIBRARY, OpKind.COMPOSITE)

    @property
    def is_random(self) -> bool:
        """Whether it draws numbers. Attention is tagged as random even when it drops nothing."""
        if "nondeterministic_seeded" not in traits_of(self.func).tags:
            return False
        return "attention" not in self.name or bool(self.named("dropout_p"))

    @cached_property
    def operands(self) -> tuple[TensorRef, ...]:
        return tuple(ref for _, ref in self._places())

    @cached_property
    def operands_by_slot(self) -> dict[int, list[TensorRef]]:
        found: dict[int, list[TensorRef]] = {}
        for ref in self.operands:
            found.setdefault(ref.slot, []).append(ref)
        return found

    @cached_property
    def written(self) -> tuple[int, ...]:
        """The positions of the operands that it writes."""
        places = traits_of(self.func).written
        if "batch_norm" in self.name and self.named("training") is False:
            return ()
        return tuple(at for at, (place, _) in enumerate(self._places()) if place in places)

    @cached_property
    def made(self) -> tuple[TensorRef, ...]:
        return tuple(filter(None, self.results))

    @cached_property
    def reads(self) -> frozenset[int]:
        """The slots that it reads. A write keeps the rest of a slot, so it counts as a read too."""
        return frozenset(ref.slot for ref in self.operands) - {EMPTY}

    @cached_property
    def writes(self) -> frozenset[int]:
        refs = (*self.made, *(self.operands[at] for at in self.written))
        return frozenset(ref.slot for ref in refs) - {EMPTY}

    @cached_property
    def key(self) -> tuple[Any, ...]:
        """All but where its tensors lie. Unlike `==` it tells 0.0 from -0.0, and 1 from True."""
        args, kwargs = self.mapped(lambda x: x.layout if type(x) is TensorRef else repr(x), tuple)
        return self.func, args, *kwargs.items(), *(ref and ref.layout for ref in self.results)

    @cached_property
    def symbolic(self) -> frozenset[Symbolic]:
        """Its numbers that depend on symbols."""
        numbers = [n for ref in (*self.operands, *self.made) for n in ref.numbers]
        self.mapped(numbers.append)
        return frozenset([n for n in numbers if type(n) is not int and isinstance(n, Symbolic)])

    def changed(self, change: Callable[[Any], Any]) -> "RecordedOp":
        """The step with each of its arguments and results changed."""
        args, kwargs = self.mapped(change, tuple)
        results = tuple(map(change, self.results))
        return replace(self, args=args, kwargs=tuple(kwargs.items()), results=results)

    def with_numbers(self, change: Callable[[Any], Any]) -> "RecordedOp":
        """`change` gets each symbolic number, and must return anything else as it is."""
        if not self.symbolic:
            return self
        return self.changed(lambda x: x.with_numbers(change) if type(x) is TensorRef else change(x))

    def named(self, name: str) -> Any:
        """The argument of this name, or None if it was not given."""
        names = dispatcher.argument_names(self.func)
        return dict([*zip(names, self.args, strict=False), *self.kwargs]).get(name)

    def mapped(self, change: Callable[[Any], Any], group: Any = list) -> tuple[Any, dict[str, Any]]:
        """Its arguments, each changed. The items of a list are changed and grouped again."""

        def visit(arg: Any) -> Any:
            return group(map(change, arg)) if type(arg) is tuple else change(arg)

        return tuple(map(visit, self.args)), {name: visit(arg) for name, arg in self.kwargs}

    def _places(self) -> Iterator[tuple[int | str, TensorRef]]:
        for place, arg in arguments(self.args, dict(self.kwargs)):
            for item in arg if type(arg) is tuple else (arg,):
                if type(item) is TensorRef:
                    yield place, item


@dataclass(frozen=True)
class RecordedRead:
    """Python looked at these elements. What follows holds only if they are the same again."""

    ref: TensorRef
    value: bytes
    line: Line | None = field(default=None, compare=False)

    @property
    def key(self) -> tuple[Any, ...]:
        return self.ref.layout, self.value


@dataclass(frozen=True)
class RecordedGraph:
    """A call's steps on slots. A slot is filled from outside, or is made by a step."""

    device: torch.device
    default_dtype: torch.dtype
    # The bytes of each slot.
    sizes: tuple[Any, ...]
    steps: tuple[RecordedOp | RecordedRead, ...]
    # The tensors that outlive the call.
    outputs: tuple[TensorRef, ...]
    # The slots on the CPU, if `device` is another. No step has slots on both.
    host_slots: frozenset[int] = field(default=frozenset(), kw_only=True)

    def device_of(self, step: RecordedOp | RecordedRead) -> torch.device:
        slots = [step.ref.slot] if isinstance(step, RecordedRead) else step.reads | step.writes
        return self.device if self.host_slots.isdisjoint(slots) else HOST

    def parts(self) -> list["RecordedGraph"]:
        """A graph for the steps of each device, on the same slots. The CPU's comes first."""
        if not self.host_slots:
            return [self]
        return [
            replace(self, device=device, steps=steps, host_slots=frozenset())
            for device in (HOST, self.device)
            if (steps := tuple(step for step in self.steps if self.device_of(step) == device))
        ]

    @cached_property
    def calls(self) -> list[RecordedOp]:
        return [step for step in self.steps if isinstance(step, RecordedOp)]

    @cached_property
    def symbolic(self) -> frozenset[Symbolic]:
        """The numbers of its steps that depend on symbols."""
        return frozenset[Symbolic]().union(*(step.symbolic for step in self.calls))

    @cached_property
    def made(self) -> frozenset[int]:
        return frozenset(ref.slot for step in self.calls for ref in step.made) - {EMPTY}

    @cached_property
    def returned(self) -> frozenset[int]:
        """The slots that it makes for the caller."""
        return self.made & {ref.slot for ref in self.outputs}

    @cached_property
    def updated(self) -> frozenset[int]:
        """The slots from outside that it writes."""
        return frozenset().union(*(step.writes for step in self.calls)) - self.made

    @cached_property
    def used(self) -> frozenset[int]:
        """The slots that a step, a guard or the caller reads."""
        refs = [*self.outputs, *(step.ref for step in self.steps if isinstance(step, RecordedRead))]
        return frozenset(ref.slot for ref in refs).union(*(s.reads for s in self.calls)) - {EMPTY}

    def refs(self) -> Iterator[TensorRef]:
        """Every tensor of the graph, some of them several times."""
        yield from self.outputs
        for step in self.steps:
            yield from (
                [step.ref] if isinstance(step, RecordedRead) else (*step.operands, *step.made)
            )

    def moved(self: Graph, moves: Mapping[TensorRef, TensorRef], sizes: Sequence[Any]) -> Graph:
        """The same graph on slots of these sizes, with some of its tensors in other places."""

        def move(arg: Any) -> Any:
            return moves.get(arg, arg) if type(arg) is TensorRef else arg

        def move_step(step: RecordedOp | RecordedRead) -> RecordedOp | RecordedRead:
            if isinstance(step, RecordedRead):
                return replace(step, ref=move(step.ref))
            return step.changed(move)

        steps = tuple(map(move_step, self.steps)) if moves else self.steps
        return replace(
            self, sizes=tuple(sizes), steps=steps, outputs=tuple(map(move, self.outputs))
        )

    def with_numbers(self: Graph, change: Callable[[Any], Any]) -> Graph:
        """The graph with its symbolic numbers changed, as in `RecordedOp.with_numbers`."""

        def change_step(step: RecordedOp | RecordedRead) -> RecordedOp | RecordedRead:
            if isinstance(step, RecordedRead):
                return replace(step, ref=step.ref.with_numbers(change))
            return step.with_numbers(change)

        sizes, steps = tuple(map(change, self.sizes)), tuple(map(change_step, self.steps))
        outputs = tuple(ref.with_numbers(change) for ref in self.outputs)
        return replace(self, sizes=sizes, steps=steps, outputs=outputs)

    def difference(self, other: "RecordedGraph") -> str | None:
        """How another call with the same arguments went otherwise, if it did."""
        for mine, theirs in zip(self.steps, other.steps, strict=False):
            if isinstance(mine, RecordedRead) or isinstance(theirs, RecordedRead):
                if mine != theirs:
                    return "a value that it reads from a tensor changes between calls"
            elif mine.func is not theirs.func:
                return f"it calls {mine.name} where it called {theirs.name} before"
            elif mine.key != theirs.key:
                return f"a scalar or a size in its call of {mine.name} changes between calls"
            elif (mine.operands, mine.results) != (theirs.operands, theirs.results):
                return f"an operand or an offset in its call of {mine.name} changes between calls"
        if (len(self.steps), self.sizes) != (len(other.steps), other.sizes):
            return "its ops change between calls"
        return None if self.outputs == other.outputs else "its results change between calls"
