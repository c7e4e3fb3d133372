"""A trace that a session knows by number. It decides how each run of it is carried out."""

import itertools
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch

from ruda_fusion.caching.lru import Lru
from ruda_fusion.context import engine, fuse
from ruda_fusion.devices import device_for
from ruda_fusion.environment import is_disabled
from ruda_fusion.remote.checks import CallChecker, RunNeeds, TraceChecks
from ruda_fusion.remote.codec import RunDecoder, Words
from ruda_fusion.remote.compiled import CompiledTrace
from ruda_fusion.remote.lazy import LazyRun
from ruda_fusion.remote.memory import SlotFailure, SlotMemory
from ruda_fusion.remote.protocol import digest_of
from ruda_fusion.replay.execution.compiled import GuardFailed
from ruda_fusion.replay.execution.replayer import Replayer
from ruda_fusion.replay.saved.errors import require
from ruda_fusion.tensors import internals
from ruda_fusion.tensors.inference import is_shaped_by_data
from ruda_fusion.tensors.traces import OpSettings, TraceForm
from ruda_fusion.trace.ops import Layout

# So many of the latest compiled runs are not checked again when their numbers come back.
MAX_READY = 1024
_numbers = itertools.count()


class ReadyRun(NamedTuple):
    """A trace at numbers that have passed their checks."""

    replayer: Replayer
    needs: RunNeeds


class TraceExecutor:
    """What the traces of one session share."""

    def __init__(self, memory: SlotMemory, backend: str | None, numerics: str | None) -> None:
        self.memory, self.checker = memory, CallChecker(memory.max_bytes)
        self.context = fuse(backend=backend, numerics=numerics, replay=False)
        options = self.context._options
        assert options is not None
        # These modes work only on lazy runs.
        is_wrapped = options.verify or options.autotune or options.background or is_disabled()
        # A lazy device compiles each run by itself.
        compiles = engine.is_available() and not device_for(memory.device).is_lazy
        self.options = options if compiles and not is_wrapped else None
        self.ready: Lru[tuple[int, bytes], ReadyRun] = Lru(MAX_READY)
        self._counts = Counter(lazy_runs=0, compiled_runs=0, kernels=0)
        # The failure of an op that writes nothing, until the client has been told.
        self.stray_failure: SlotFailure | None = None

    def note_run(self, replayer: Replayer | None) -> None:
        self._counts["compiled_runs" if replayer else "lazy_runs"] += 1
        self._counts["kernels"] += replayer.compiled.counts.kernels if replayer else 0

    def counts(self) -> dict[str, int]:
        kernels = self._counts["kernels"] + self.context.stats.kernels
        return {**self._counts, "kernels": kernels, "memory_allocated": self.memory.held_bytes}


class ServedTrace:
    """A trace, with the numbers of its latest run and what has been compiled for it."""

    def __init__(self, form: TraceForm, executor: TraceExecutor) -> None:
        self._form, self._executor, self._memory = form, executor, executor.memory
        self._number = next(_numbers)
        self._decoder, self._checks = RunDecoder(form), TraceChecks(form, executor.checker)
        self._compiled = executor.options and CompiledTrace(
            form, self._decoder.float_start, self._memory.device, executor.options
        )
        written = {row[1 + at] for row in form.steps for at in form.calls[row[0]].blank.written}
        # The positions of the inputs that it writes.
        self._updated = [at for at, slot in enumerate(form.inputs) if slot in written]
        self._measures = any(is_shaped_by_data(call.blank.func) for call in form.calls)

    def run(self, changes: Any, dead: Collection[int]) -> None:
        require(not self._measures, "a trace has an op whose shapes depend on the data")
        slots, numbers, executor = self._start(changes), self._decoder.numbers, self._executor
        key = self._number, digest_of(numbers.data)
        if (ready := executor.ready.get(key) or self._prepare(numbers)) is not None:
            executor.ready[key] = ready
        if ready and self._fits(ready.needs, slots) and self._run_compiled(ready.replayer, slots):
            executor.note_run(ready.replayer)
        else:
            run = self._decoder.run
            results, lazy = self._checks.results(run), LazyRun(run, self._memory)
            lazy.execute([results[at] for at in self._checks.positions], dead, executor.context)
            executor.stray_failure = executor.stray_failure or lazy.stray_failure
            executor.note_run(None)
            if self._compiled:
                self._compiled.note_lazy_run(numbers, lazy.was_regular)
        self._memory.free(dead)

    def measure(self, changes: Any, slots: Sequence[int]) -> list[Layout]:
        require(self._measures and len(self._form.steps) == 1, "only one op can be measured")
        self._start(changes)
        run = self._decoder.run
        (check,) = self._checks.results(run)
        return LazyRun(run, self._memory).measure(check, slots)

    def _start(self, changes: Any) -> list[int]:
        """Go on to the next run, and return its slots."""
        self._decoder.advance(changes)
        slots = self._decoder.slots
        require(min(slots, default=1) > 0, "a slot's number is not positive")
        _apply(self._form.settings)
        return slots

    def _prepare(self, numbers: Words) -> ReadyRun | None:
        if not self._compiled or not self._compiled.may_serve(numbers):
            return None
        needs = self._checks.needs(self._checks.results(self._decoder.run), numbers)
        replayer = needs and self._compiled.replayer_for(numbers)
        return ReadyRun(replayer, needs) if needs and replayer else None

    def _fits(self, needs: RunNeeds, slots: list[int]) -> bool:
        """Whether the inputs and the memory suffice, and no input that it writes comes twice."""
        memory, inputs = self._memory, slots[: len(self._form.inputs)]
        if max(memory.held_bytes + needs.kept_bytes, needs.largest_bytes) > memory.max_bytes:
            return False
        for slot, nbytes in zip(inputs, needs.input_bytes, strict=True):
            if (storage := memory.storages.get(slot)) is None or storage.nbytes() < nbytes:
                return False
        if not self._updated or len({*inputs}) == len(inputs):
            return True
        uses = Counter(inputs)
        return all(uses[inputs[at]] == 1 for at in self._updated)

    def _run_compiled(self, replayer: Replayer, slots: list[int]) -> bool:
        """Returns False if it has failed and been undone. A lazy run then finds the op."""
        memory, form = self._memory, self._form
        inputs, kept = slots[: len(form.inputs)], slots[len(form.inputs) :]
        storages: list[Any] = [None] * len(replayer.compiled.graph.sizes)
        for own, slot in zip(form.inputs, inputs, strict=True):
            storages[own] = memory.storages[slot]
        try:
            replayer.run(storages)
        except GuardFailed:
            return False
        except Exception as error:
            failure, sizes = SlotFailure.of(error), replayer.compiled.sizes
            for at in self._updated:
                memory.fail(inputs[at], failure)
            for own, slot in zip(form.kept, kept, strict=True):
                memory.fail(slot, failure, sizes[own])
            return True
        for own, slot in zip(form.kept, kept, strict=True):
            memory[slot] = storages[own]
        return True


def _apply(settings: OpSettings) -> None:
    if settings != internals.current_settings():
        torch.set_default_dtype(settings.default_dtype)
        torch.backends.cuda.matmul.fp32_precision = settings.matmul_precision
        torch.backends.cudnn.conv.fp32_precision = settings.convolution_precision  # type: ignore[attr-defined]
        internals.set_deterministic(settings.is_deterministic)
