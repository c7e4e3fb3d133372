"""A trace of the device's ops, split into a form that repeats and the numbers of one run.

Each token of a decoder makes the same ops, on other slots and at another length. So a `TraceForm`
has no size, offset, scalar or slot of the device. Those are in a `TraceRun`.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import torch

from ruda_fusion.replay.recording.graph import EMPTY, RecordedOp, TensorRef
from ruda_fusion.replay.sizes.binding import Formula
from ruda_fusion.symbolic import Expr, hint
from ruda_fusion.trace.ops import Layout

# A trace has at most so many ops.
MAX_STEPS = 50_000


class OpSettings(NamedTuple):
    """PyTorch's global settings that decide what the ops of a trace compute."""

    default_dtype: torch.dtype
    # The `fp32_precision` of `torch.backends.cuda.matmul` and of `torch.backends.cudnn.conv`.
    matmul_precision: str
    convolution_precision: str
    is_deterministic: bool


@dataclass(frozen=True)
class CallForm:
    """A call of an op without its integers and floats. In `blank`, each of them is zero."""

    key: str
    blank: RecordedOp = field(compare=False)
    integer_count: int = field(compare=False)
    float_count: int = field(compare=False)

    def filled(
        self,
        integers: Iterable[Any],
        floats: Iterable[Any],
        slots: Iterable[int] = itertools.repeat(EMPTY),
        offsets: Iterable[Any] = (),
    ) -> RecordedOp:
        """The call with these numbers. There are slots for its operands, and then its results."""
        integers, floats, slots, offsets = map(iter, (integers, floats, slots, offsets))

        def fill(arg: Any) -> Any:
            if (kind := type(arg)) is TensorRef:
                rank = len(arg.layout.shape)
                numbers = tuple(itertools.islice(integers, 2 * rank))
                layout = Layout(numbers[:rank], numbers[rank:], arg.layout.dtype)
                return TensorRef(next(slots), layout, next(offsets, 0))
            return next(integers) if kind is int else next(floats) if kind is float else arg

        return self.blank.changed(fill)


def split(step: RecordedOp) -> tuple[CallForm, list[Any], list[Any]]:
    """A call's form, its integers and its floats. The integers include shapes and strides."""
    integers, floats = list[Any](), list[Any]()

    def blanked(arg: Any) -> Any:
        if (kind := type(arg)) is TensorRef:
            shape, strides, dtype = arg.layout
            integers.extend((*shape, *strides))
            return TensorRef(EMPTY, Layout((0,) * len(shape), (0,) * len(shape), dtype))
        if kind in (int, Expr):
            integers.append(arg)
            return 0
        if kind in (float, Formula):
            floats.append(arg)
            return 0.0
        return arg

    blank = step.changed(blanked)
    key = repr((blank.func.__name__, blank.args, blank.kwargs, blank.results))
    return CallForm(key, blank, len(integers), len(floats)), integers, floats


def is_shaped_by_floats(func: Any) -> bool:
    """Whether an op's floats decide the shape of its result, or which elements it reads."""
    return "range" in func.__name__ or "upsample" in func.__name__


def dense_like(layout: Layout) -> Layout:
    """The layout without gaps or overlaps whose axes are in this one's order."""
    shape, strides, dtype = layout
    dense, step = list[Any](shape), 1
    for axis in sorted(range(len(shape)), key=lambda axis: (hint(strides[axis]), -axis)):
        dense[axis], step = step, step * (shape[axis] or 1)
    return Layout(shape, tuple(dense), dtype)


@dataclass(eq=False)
class SizedCall:
    """A call's form with its integers. The steps of a trace that are alike share one."""

    form: CallForm
    integers: Sequence[Any]


class TraceStep(NamedTuple):
    """One op. It has a slot for each operand and each result, and an offset for each operand."""

    call: SizedCall
    slots: Sequence[int]
    offsets: Sequence[Any]
    floats: Sequence[Any]


@dataclass(frozen=True)
class TraceForm:
    """The ops of a trace, on slots that are numbered by first use. Slot 0 is for empty tensors.

    A run's integers are those of each call, and then the offsets of each step. Its floats are
    those of each step.
    """

    settings: OpSettings
    calls: tuple[CallForm, ...]
    # Each step is the position of its call, followed by its slots.
    steps: tuple[tuple[int, ...], ...]
    # The slots that have their contents before the run, and those that it makes for later.
    inputs: tuple[int, ...]
    kept: tuple[int, ...]

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        return hash((self.settings, self.calls, self.steps, self.kept))

    @cached_property
    def slot_count(self) -> int:
        return 1 + max(max(slots, default=EMPTY) for _, *slots in self.steps)

    @cached_property
    def call_starts(self) -> list[int]:
        """Where each call's integers start, and lastly where the offsets do."""
        return [0, *itertools.accumulate(call.integer_count for call in self.calls)]

    def filled(self, integers: Sequence[Any], floats: Sequence[Any]) -> Iterator[RecordedOp]:
        """Its steps with these numbers, which may be symbolic."""
        starts = self.call_starts
        offsets, next_floats = iter(integers[starts[-1] :]), iter(floats)
        for at, *slots in self.steps:
            call = self.calls[at]
            own = itertools.islice(offsets, len(call.blank.operands))
            yield call.filled(integers[starts[at] : starts[at + 1]], next_floats, slots, own)


class TraceRun(NamedTuple):
    """One run of a trace. `slots` has the device's slot for each input, and each that is kept."""

    form: TraceForm
    integers: Sequence[Any]
    floats: Sequence[Any]
    slots: Sequence[int]

    def steps(self) -> Iterator[TraceStep]:
        """Its ops, on the form's slots. This undoes `assemble`."""
        form, starts = self.form, self.form.call_starts
        integers = (tuple(self.integers[a:b]) for a, b in itertools.pairwise(starts))
        calls = list(map(SizedCall, form.calls, integers))
        offsets, floats = iter(self.integers[starts[-1] :]), iter(self.floats)
        for at, *slots in form.steps:
            own = form.calls[at]
            own_offsets = list(itertools.islice(offsets, len(own.blank.operands)))
            yield TraceStep(
                calls[at], slots, own_offsets, list(itertools.islice(floats, own.float_count))
            )


def assemble(
    settings: OpSettings, steps: Iterable[TraceStep], is_kept: Callable[[int], bool]
) -> TraceRun:
    """The run that these steps come to. `is_kept` tells which results are needed afterwards."""
    positions: dict[SizedCall, int] = {}
    numbers = {EMPTY: EMPTY}
    inputs, kept, rows = list[int](), list[int](), list[tuple[int, ...]]()
    offsets, floats = list[Any](), list[Any]()
    for call, slots, own_offsets, own_floats in steps:
        for at, slot in enumerate(slots):
            if slot not in numbers:
                numbers[slot] = len(numbers)
                if at < len(own_offsets):
                    inputs.append(slot)
                elif is_kept(slot):
                    kept.append(slot)
        rows.append((positions.setdefault(call, len(positions)), *map(numbers.__getitem__, slots)))
        offsets += own_offsets
        floats += own_floats
    calls = tuple(call.form for call in positions)
    local = (tuple(map(numbers.__getitem__, own)) for own in (inputs, kept))
    integers = [*itertools.chain.from_iterable(call.integers for call in positions), *offsets]
    return TraceRun(
        TraceForm(settings, calls, tuple(rows), *local), integers, floats, inputs + kept
    )
