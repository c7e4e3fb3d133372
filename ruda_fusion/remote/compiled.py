"""Run a trace that repeats as one compiled graph, as a replay does.

The numbers that have differed between its runs become symbols. That is a guess, so each run is
compared with it, and one that does not fit runs lazily.
"""

import logging
from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from ruda_fusion.caching.lru import Lru
from ruda_fusion.engine import dispatcher
from ruda_fusion.remote import ops
from ruda_fusion.remote.codec import Words
from ruda_fusion.replay.execution.compiled import CompiledGraph
from ruda_fusion.replay.execution.replayer import Replayer
from ruda_fusion.replay.execution.traces import OpTable
from ruda_fusion.replay.recording.graph import RecordedGraph, RecordedOp
from ruda_fusion.replay.sizes.binding import Binding, Formula, quick, symbols_in
from ruda_fusion.replay.sizes.symbols import LEAST
from ruda_fusion.symbolic import Guards
from ruda_fusion.symbolic.fitting import fit
from ruda_fusion.tensors.traces import TraceForm
from ruda_fusion.trace.events import Callee
from ruda_fusion.trace.options import Options

# A trace is compiled once it has run lazily this often. Each further variant waits twice as long.
LAZY_RUNS = 2
MAX_VARIANTS = 8
# The symbols are fitted to so many runs, and there are at most so many of them.
MAX_SAMPLES, MAX_SYMBOLS = 8, 64
# A trace keeps so many families, and a variant remembers so many bindings that it serves.
MAX_FAMILIES, MAX_BINDINGS = 8, 4096

_log = logging.getLogger(__name__)


class FittedVariant:
    """A trace, compiled for some runs. Each sample has one run's integers and floats."""

    def __init__(
        self,
        form: TraceForm,
        samples: Words,
        float_start: int,
        device: torch.device,
        options: Options,
    ) -> None:
        self._latest, varies = samples[-1], (samples != samples[-1]).any(0)
        self._sizes = np.flatnonzero(varies[:float_start])
        self._floats = np.flatnonzero(varies[float_start:]) + float_start
        # The integers that have changed together share a column.
        columns, first, inverse = np.unique(
            samples[:, self._sizes], axis=1, return_index=True, return_inverse=True
        )
        if len(first) > MAX_SYMBOLS:
            raise OverflowError("too many of its numbers change")
        self._firsts, self._columns = self._sizes[first], inverse.reshape(-1)
        fitted = fit(columns.tolist(), guards := Guards())
        self._relations_hold = quick(guards.evaluator(fitted, []).program)

        binding = self._binding_of(self._latest)
        integers: list[Any] = self._latest[:float_start].tolist()
        floats: list[Any] = self._latest[float_start:].view(np.float64).tolist()
        for at, column in zip(self._sizes, self._columns, strict=True):
            integers[at] = fitted[column]
        for position, at in enumerate(self._floats):
            floats[at - float_start] = Formula(position, binding.floats[position])
        graph = _graph_of(form, integers, floats, device)
        with dispatcher.BelowDispatch():
            compiled = CompiledGraph(graph, options, binding, Callee("a client's trace"))
        self._replayer = Replayer(compiled, {}, form.inputs, form.inputs, None)
        sized = {step.key: step for step in graph.calls if symbols_in(step.symbolic)}
        self._lowered = [step for step in sized.values() if not compiled.ops.infer(step).op.opaque]
        self._served: Lru[tuple[int, ...], bool] = Lru(MAX_BINDINGS)

    def replayer_for(self, numbers: Words) -> Replayer | None:
        """What runs the trace at these numbers, if this variant serves them."""
        expected = self._latest.copy()
        expected[self._sizes] = numbers[self._firsts][self._columns]
        expected[self._floats] = numbers[self._floats]
        if not np.array_equal(expected, numbers):
            return None
        binding = self._binding_of(numbers)
        if self._relations_hold(binding.sizes) is None or not self._infers_alike(binding):
            return None
        compiled = self._replayer.compiled.at(binding)
        return self._replayer.resized(compiled) if compiled else None

    def _binding_of(self, numbers: Words) -> Binding:
        floats = numbers[self._floats].view(np.float64)
        return Binding(tuple(numbers[self._firsts].tolist()), tuple(floats.tolist()))

    def _infers_alike(self, binding: Binding) -> bool:
        """A kernel is right only for calls that the op's rule accepts, with the same results."""

        def essence(table: OpTable, step: RecordedOp) -> Any:
            op = table.infer(step).op
            return op.opaque or op.shape_free_key

        if (is_served := self._served.get(binding.sizes)) is None:
            own = self._replayer.compiled.ops
            other = own.at(binding)
            with dispatcher.BelowDispatch():
                is_served = all(
                    essence(own, step) == essence(other, step) for step in self._lowered
                )
            self._served[binding.sizes] = is_served
        return is_served


def _graph_of(
    form: TraceForm, integers: Sequence[Any], floats: Sequence[Any], device: torch.device
) -> RecordedGraph:
    # An input's size is left as 0, which stands for all of its storage.
    sizes: list[Any] = [0] * form.slot_count
    steps = []
    for step in form.filled(integers, floats):
        steps += (safe := ops.with_safe_indices(step, len(sizes)))
        sizes += [0] * (len(safe) - 1)
    made = {ref.slot: ref for step in steps for ref in step.made}
    for slot, ref in made.items():
        sizes[slot] = ref.layout.span
    outputs = tuple(made[slot] for slot in form.kept)
    return RecordedGraph(device, form.settings.default_dtype, tuple(sizes), tuple(steps), outputs)


class RunFamily:
    """The runs of a trace that agree in every integer below 2, which is never a symbol."""

    def __init__(self) -> None:
        self.variants: list[FittedVariant] = []
        self.samples: deque[Words] = deque(maxlen=MAX_SAMPLES)
        # How many runs have been lazy and regular since the latest try to compile, and the tries.
        self.lazy_runs = self.tries = 0

    @property
    def is_due(self) -> bool:
        """Whether it is time to compile."""
        return self.lazy_runs >= LAZY_RUNS << self.tries and len(self.variants) < MAX_VARIANTS


class CompiledTrace:
    """The compiled variants of one trace."""

    def __init__(
        self, form: TraceForm, float_start: int, device: torch.device, options: Options
    ) -> None:
        self._form, self._float_start = form, float_start
        self._device, self._options = device, options
        self._families: Lru[bytes, RunFamily] = Lru(MAX_FAMILIES)

    def note_lazy_run(self, numbers: Words, was_regular: bool) -> None:
        """A plan hands out an op's results by their order, so only a regular trace gets one."""
        family = self._family_of(numbers)
        family.lazy_runs = family.lazy_runs + 1 if was_regular else 0
        if was_regular and not any(np.array_equal(numbers, own) for own in family.samples):
            family.samples.append(numbers)

    def may_serve(self, numbers: Words) -> bool:
        family = self._family_of(numbers)
        return bool(family.variants) or family.is_due

    def replayer_for(self, numbers: Words) -> Replayer | None:
        """The oldest variant that serves comes first, so the same numbers get the same bits."""
        family = self._family_of(numbers)
        for variant in family.variants:
            if replayer := variant.replayer_for(numbers):
                return replayer
        if not family.is_due:
            return None
        family.lazy_runs, family.tries = 0, family.tries + 1
        samples = np.stack([*family.samples, numbers])
        try:
            variant = FittedVariant(
                self._form, samples, self._float_start, self._device, self._options
            )
        except Exception as error:
            _log.debug("a trace goes on running lazily: %r", error)
            return None
        family.variants.append(variant)
        return variant.replayer_for(numbers)

    def _family_of(self, numbers: Words) -> RunFamily:
        key = np.minimum(numbers[: self._float_start], LEAST).tobytes()
        if (family := self._families.get(key)) is None:
            family = self._families[key] = RunFamily()
        return family
