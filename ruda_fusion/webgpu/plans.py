"""From a run of the device's ops to the compiler's trace, and from that to a plan."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch

from ruda_fusion.caching.lru import Lru
from ruda_fusion.codegen.wgsl import WgslBackend
from ruda_fusion.compiler import Compilation
from ruda_fusion.engine import dispatcher, limits
from ruda_fusion.engine.size_history import SizeHistory
from ruda_fusion.replay.recording.graph import EMPTY, RecordedOp, TensorRef
from ruda_fusion.replay.sizes.binding import quick
from ruda_fusion.symbolic import Guards
from ruda_fusion.symbolic.fitting import Pattern, fit
from ruda_fusion.tensors.traces import TraceForm, TraceRun, split
from ruda_fusion.trace.call import scalar_range
from ruda_fusion.trace.ops import Layout, Number, Op
from ruda_fusion.trace.overlap import Place, may_overlap
from ruda_fusion.trace.plan import Plan, Template
from ruda_fusion.trace.trace import Entry, SlotState, Trace
from ruda_fusion.webgpu.calls import DeviceOp, DeviceOps

MAX_PLANS = 1024
# A trace of this many ops is too slow to compile again for a little more speed at another size.
MIN_GENERAL_OPS = 128
_INPUT, _KEPT = int(SlotState.REAL | SlotState.ALIVE), int(SlotState.DEMANDED | SlotState.ALIVE)

# A template, and a function from a trace's numbers to its plan's, or to None.
KnownTemplate = tuple[Template, Callable[[Sequence[int]], Any]]


class PreparedRun(NamedTuple):
    """All that runs share if they differ only in their slots, floats and random keys."""

    trace: Trace
    # For each of its entries, the position of the run's step that it comes from.
    positions: list[int]
    plan: Plan | None
    # For each slot of the form, the plan's buffer.
    buffers: dict[int, int]
    scalars: list[Number]
    # Each pair is a position among the scalars, and one among the run's floats.
    float_places: list[tuple[int, int]]
    # Where each random key begins among the scalars.
    key_places: list[int]
    # False if some float is compiled in.
    serves_other_floats: bool
    # The runtime fills this in at the first run.
    launches: list[Any]

    def scalars_for(
        self, floats: Sequence[float], key: Callable[[], Sequence[int]]
    ) -> list[Number]:
        scalars = list(self.scalars)
        for place, at in self.float_places:
            scalars[place] = floats[at]
        for place in self.key_places:
            scalars[place : place + 2] = key()
        return scalars


class Planner:
    """Compiles runs for one adapter, and keeps their plans."""

    def __init__(self, backend: WgslBackend) -> None:
        self._backend, self.ops = backend, DeviceOps(backend.target)
        self._prepared: Lru[Hashable, PreparedRun] = Lru(MAX_PLANS)
        self._templates: Lru[Hashable, list[KnownTemplate]] = Lru(MAX_PLANS)
        self._history = SizeHistory()
        self.new_kernels = 0

    def prepare(self, run: TraceRun) -> PreparedRun:
        key: tuple[Hashable, ...] = run.form, tuple(run.integers), *map(scalar_range, run.floats)
        if (found := self._prepared.get(key)) and not found.serves_other_floats:
            found = self._prepared.get(key := (*key, repr(run.floats)))
        if found is None:
            found = self._prepared[key] = _TraceBuilder(run.form, self.ops).build(
                run, self._plan_for
            )
        return found

    def _plan_for(self, trace: Trace) -> Plan:
        key = trace.states, tuple((entry.op.shape_free_key, entry.slots) for entry in trace.entries)
        templates, numbers = self._templates.get(key) or [], trace.numbers()
        for template, evaluate in templates:
            if (filled := evaluate(numbers)) is not None:
                return Plan(template, filled)
        guards = Guards(is_general=len(trace.entries) >= MIN_GENERAL_OPS)
        sizes = fit(self._history.samples_for(trace), guards)
        compilation = Compilation(trace, Pattern(guards, sizes, sizes))
        with dispatcher.BelowDispatch():
            compilation.optimise(self._backend)
            template = compilation.template(compilation.build(compilation.kernels))
        self._history.add(trace)
        self.new_kernels += compilation.new_kernels
        known = template, quick(template.evaluate.program)
        self._templates[key] = [*templates, known][-limits.MAX_TEMPLATES :]
        return Plan.of(template, trace)


class _TraceBuilder:
    """Collects the entries of one trace. Its slots are numbered by first use."""

    def __init__(self, form: TraceForm, ops: DeviceOps) -> None:
        self._ops, self._kept = ops, set(form.kept)
        self._default_dtype = form.settings.default_dtype
        self._entries: list[Entry] = []
        self._positions: list[int] = []
        self._states: list[int] = []
        self._buffers: dict[int, int] = {}

    def build(self, run: TraceRun, plan_for: Callable[[Trace], Plan]) -> PreparedRun:
        float_places, key_places = list[tuple[int, int]](), list[int]()
        scalar_count, float_count, serves_others = 0, 0, True
        for position, (call, slots, offsets, floats) in enumerate(run.steps()):
            first_float, float_count = float_count, float_count + len(floats)
            found = self._ops.of(call.form, tuple(call.integers), floats, self._default_dtype)
            if found.op is None:
                continue
            scalars = [*found.scalars, *(0, 0) * found.draws]
            serves_others &= found.float_places is not None
            for at, place in enumerate(found.float_places or ()):
                scalars[place] = floats[at]
                float_places.append((scalar_count + place, first_float + at))
            scalar_count += len(scalars)
            key_places += [scalar_count - 2] * found.draws
            self._add(found.op, slots, list(offsets), scalars)
            self._positions += [position] * (len(self._entries) - len(self._positions))
        trace = Trace(tuple(self._entries), tuple(self._states))
        plan = plan_for(trace) if trace.entries else None
        places = float_places, key_places, serves_others
        return PreparedRun(
            trace, self._positions, plan, self._buffers, trace.scalars(), *places, []
        )

    def _add(self, op: Op, slots: Sequence[int], offsets: list[int], scalars: list[Number]) -> None:
        used = [self._buffer_of(slot, is_new=at >= len(offsets)) for at, slot in enumerate(slots)]
        if op.written and may_overlap(op, list(map(Place, used, op.operands, offsets))):
            # The op then reads copies, so that it sees the elements as they were.
            written = {used[at] for at in op.written}
            for at, layout in enumerate(op.operands):
                if used[at] in written and at not in op.written:
                    used[at], offsets[at] = self._copy(used[at], layout, offsets[at]), 0
        self._entries.append(Entry(op, tuple(used), tuple(offsets), tuple(scalars)))

    def _buffer_of(self, slot: int, is_new: bool) -> int:
        # Sharing one slot would make empty tensors depend on each other.
        if slot == EMPTY or slot not in self._buffers:
            self._buffers[slot], state = len(self._states), _INPUT
            if is_new and slot != EMPTY:
                state = _KEPT if slot in self._kept else 0
            self._states.append(state)
        return self._buffers[slot]

    def _copy(self, buffer: int, layout: Layout, offset: int) -> int:
        """Add a copy of the memory that an operand spans, and return the copy's slot."""
        flat = TensorRef(EMPTY, Layout((layout.span // layout.dtype.itemsize,), (1,), layout.dtype))
        form, integers, _ = split(RecordedOp(torch.ops.aten.clone.default, (flat,), (), (flat,)))
        found: DeviceOp = self._ops.of(form, tuple(integers), (), self._default_dtype)
        assert found.op is not None
        self._entries.append(Entry(found.op, (buffer, len(self._states)), (offset,), ()))
        self._states.append(0)
        return len(self._states) - 1
