"""One workload in eager PyTorch, fused, and under torch.compile: its times and its results."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

import ruda_fusion
from ruda_fusion.bench import timing
from ruda_fusion.bench.check import Checker, Verdict, observe
from ruda_fusion.bench.workload import Built, UsageError, Workload, one_line, tensors

EAGER, FUSED, COMPILED = "eager", "fused", "torch.compile"
COUNTERS = ("kernels", "fused_ops", "discarded_ops", "library_ops", "eager_ops")
# An optimizer's second step is another program than its first.
WARM_UP_CALLS = 2
# Kernel durations repeat well, and a profile is slow to read.
PROFILED_CALLS = 5

Progress = Callable[[str], None]


@dataclass(frozen=True)
class Settings:
    backend: str | None = None
    numerics: str = "eager"
    compile: bool = False
    rounds: int = 5
    calls: int | None = None

    def context(self) -> Any:
        """A new fusing context."""
        options: dict[str, Any] = {"backend": self.backend, "numerics": self.numerics}
        try:
            return ruda_fusion.fuse(**options)
        except ValueError as error:
            raise UsageError(str(error)) from error

    def validate(self) -> None:
        self.context()
        if self.backend is not None:
            backends = ruda_fusion.backends()
            if why_not := backends.get(self.backend):
                working = ", ".join(name for name, why in backends.items() if why is None)
                raise UsageError(
                    f"backend {self.backend!r} does not work here ({why_not}); "
                    f"use one of: {working}"
                )


@dataclass(frozen=True)
class Times:
    """Of one call by one contender. None is what this device cannot tell."""

    first_call_ms: float
    wall_ms: float
    gpu_ms: float | None
    gpu_library_ms: float | None
    kernels: float | None
    peak_bytes: int | None


@dataclass
class Measurement:
    contenders: dict[str, Times]
    check: Verdict
    stats: dict[str, int]
    eager_reasons: list[dict[str, Any]]
    calls_per_round: int
    bytes_moved: int
    compile_error: str | None


def measure(workload: Workload, settings: Settings, progress: Progress) -> Measurement:
    run = _Run(workload, settings, progress)
    contenders = run.time()
    progress("checking results")
    # By now the timed model is gone, which leaves room for the check to build another.
    checker = Checker(workload, run.seen[EAGER], exact=settings.numerics == "exact")
    return Measurement(
        contenders,
        checker.judge(run.seen[FUSED]),
        {name: getattr(run.stats, name) for name in COUNTERS} | {"compiled": run.compiled},
        [
            {"op": op, "reason": reason, "count": count}
            for (op, reason), count in run.stats.eager_reasons.most_common()
        ],
        run.calls,
        run.bytes_moved,
        run.compile_error,
    )


def compiled_call(built: Built) -> timing.Call:
    # Workloads share code objects: without this, a second shape would be compiled as dynamic.
    torch.compiler.reset()
    fn, args = built
    return functools.partial(torch.compile(fn), *args)


class _Run:
    def __init__(self, workload: Workload, settings: Settings, progress: Progress) -> None:
        self._workload = workload
        self._device = workload.device
        self._settings = settings
        self._progress = progress
        self._first_call: dict[str, float] = {}
        self.seen: dict[str, list[torch.Tensor | str]] = {}
        self.stats: Any = None  # of the latest fused call
        self.compiled = self.calls = self.bytes_moved = 0
        self.compile_error: str | None = None

    def time(self) -> dict[str, Times]:
        fn, args = built = self._first_calls()
        contenders: dict[str, timing.Call] = {
            EAGER: lambda: fn(*args),
            FUSED: lambda: self._fused(built),
        }
        if self._settings.compile:
            self._progress(f"first call: {COMPILED}")
            try:
                call = compiled_call(built)
                self._first_call[COMPILED] = timing.timed(call, self._device)[0]
                contenders[COMPILED] = call
            except Exception as error:
                self.compile_error = one_line(error)

        self._progress("warming up")
        slowest = max(
            min(timing.timed(call, self._device)[0] for _ in range(WARM_UP_CALLS))
            for call in contenders.values()
        )
        self.calls = self._settings.calls or timing.calls_that_fit(slowest)
        rounds = self._settings.rounds
        wall = timing.wall_ms(contenders, self._device, rounds, self.calls, self._progress)
        self._progress("profiling")
        return {name: self._times(name, call, wall[name]) for name, call in contenders.items()}

    def _first_calls(self) -> Built:
        """Give eager and fused a workload each: a call may change its arguments, or a model."""
        self._progress(f"first call: {EAGER}")
        # Held until the end: reused memory would hold right answers that no kernel wrote.
        _held = self._first_eager_call()
        self._progress(f"first call: {FUSED}")
        built = self._workload.fresh()
        self._first_call[FUSED], result = timing.timed(lambda: self._fused(built), self._device)
        self.seen[FUSED] = observe(built, result)
        return built

    def _first_eager_call(self) -> Any:
        fn, args = built = self._workload.fresh()
        self._first_call[EAGER], result = timing.timed(lambda: fn(*args), self._device)
        self.seen[EAGER] = observe(built, result)
        self.bytes_moved = sum(t.numel() * t.element_size() for t in tensors((args, result)))
        return result

    def _fused(self, built: Built) -> Any:
        fn, args = built
        with self._settings.context() as context:
            # Bound to a name past the context's end, since a dropped result is never computed.
            result = fn(*args)
        self.stats = context.stats
        self.compiled += self.stats.compiled
        return result

    def _times(self, name: str, call: timing.Call, wall_ms: float) -> Times:
        gpu = timing.gpu_time(call, self._device, min(self.calls, PROFILED_CALLS))
        return Times(
            first_call_ms=1e3 * self._first_call[name],
            wall_ms=wall_ms,
            gpu_ms=gpu.total_ms if gpu else None,
            gpu_library_ms=gpu.library_ms if gpu else None,
            kernels=gpu.kernels if gpu else self._cpu_kernels(name),
            peak_bytes=timing.peak_bytes(call, self._device),
        )

    def _cpu_kernels(self, name: str) -> int | None:
        """A CPU has no launches to count, so count each op that computes as one."""
        if self._device != "cpu" or name == COMPILED:
            return None
        stats = self.stats
        own = stats.kernels if name == FUSED else stats.fused_ops + stats.discarded_ops
        return own + stats.library_ops + stats.eager_ops
