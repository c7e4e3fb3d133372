"""A trace that a session knows by number. It decides how each run of it is carried out."""

from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any

import torch

from ruda_fusion.context import engine, fuse
from ruda_fusion.environment import is_disabled
from ruda_fusion.remote.checks import CallChecker, CheckResult, TraceChecks
from ruda_fusion.remote.codec import RunDecoder
from ruda_fusion.remote.compiled import CompiledTrace
from ruda_fusion.remote.lazy import LazyRun
from ruda_fusion.remote.memory import SlotFailure, SlotMemory
from ruda_fusion.replay.execution.compiled import GuardFailed
from ruda_fusion.replay.execution.replayer import Replayer
from ruda_fusion.replay.saved.errors import require
from ruda_fusion.tensors import internals
from ruda_fusion.tensors.inference import is_shaped_by_data
from ruda_fusion.tensors.traces import OpSettings, TraceForm, TraceRun
from ruda_fusion.trace.ops import Layout


class TraceExecutor:
    """What the traces of one session share."""

    def __init__(self, memory: SlotMemory, backend: str | None, numerics: str | None) -> None:
        self.memory, self.checker = memory, CallChecker(memory.max_bytes)
        self.context = fuse(backend=backend, numerics=numerics, replay=False)
        options = self.context._options
        assert options is not None
        # These modes work only on lazy runs.
        is_wrapped = options.verify or options.autotune or options.background or is_disabled()
        self.options = options if engine.is_available() and not is_wrapped else None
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
        run, results = self._start(changes)
        numbers = self._decoder.words[: self._decoder.slot_start]
        family = self._compiled and self._compiled.family_of(numbers)
        replayer = None
        if self._compiled and family and self._may_run_whole(run, results):
            replayer = self._compiled.replayer_for(family, numbers)
        if replayer and not self._run_compiled(run, replayer):
            replayer = None
        if not replayer:
            lazy, executor = LazyRun(run, self._memory), self._executor
            lazy.execute([results[at] for at in self._checks.positions], dead, executor.context)
            executor.stray_failure = executor.stray_failure or lazy.stray_failure
            if family:
                family.note_lazy_run(numbers, lazy.was_regular)
        self._executor.note_run(replayer)
        self._memory.free(dead)

    def measure(self, changes: Any, slots: Sequence[int]) -> list[Layout]:
        require(self._measures and len(self._form.steps) == 1, "only one op can be measured")
        run, results = self._start(changes)
        return LazyRun(run, self._memory).measure(results[0], slots)

    def _start(self, changes: Any) -> tuple[TraceRun, list[CheckResult]]:
        run = self._decoder.advance(changes)
        require(min(run.slots, default=1) > 0, "a slot's number is not positive")
        _apply(self._form.settings)
        return run, self._checks.results(run)

    def _may_run_whole(self, run: TraceRun, results: list[CheckResult]) -> bool:
        """Whether no step is bound to fail, and no input that it writes is in two of its slots."""
        memory, inputs = self._memory, run.slots[: len(self._form.inputs)]
        try:
            sizes = [memory.storages[slot].nbytes() for slot in inputs]
        except KeyError:
            return False
        if self._updated and len({*inputs}) < len(inputs):
            uses = Counter(inputs)
            if any(uses[inputs[at]] > 1 for at in self._updated):
                return False
        kept = self._checks.kept_bytes(results, self._decoder.words, sizes, memory.max_bytes)
        return kept is not None and memory.held_bytes + kept <= memory.max_bytes

    def _run_compiled(self, run: TraceRun, replayer: Replayer) -> bool:
        """Returns False if it has failed while all could be undone. A lazy run then finds the op."""
        memory, form = self._memory, self._form
        inputs, kept = run.slots[: len(form.inputs)], run.slots[len(form.inputs) :]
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
