"""Times and checks one workload under each *contender*.

The contenders are eager PyTorch and `fuse()`, and optionally `capture()` and the *peers*, which are
the modes of torch.compile.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

import ruda_fusion
from ruda_fusion.cli.bench import timing, traffic
from ruda_fusion.cli.bench.check import Checker, Verdict, observe, worst
from ruda_fusion.cli.bench.workload import Built, Workload, one_line
from ruda_fusion.cli.usage import UsageError

# The contenders' names.
EAGER, FUSED, COMPILED, MAX_AUTOTUNE = "eager", "fused", "torch.compile", "max-autotune"
CAPTURED, REDUCE_OVERHEAD = "captured", "reduce-overhead"
_PEER_OPTIONS: dict[str, dict[str, Any]] = {
    COMPILED: {},
    MAX_AUTOTUNE: {"mode": "max-autotune-no-cudagraphs"},
    REDUCE_OVERHEAD: {"mode": "reduce-overhead"},
}
# The fields of a context's stats that a measurement reports.
COUNTERS = ("kernels", "fused_ops", "discarded_ops", "library_ops", "eager_ops", "replays")
# One call is not enough, since an optimizer's second step runs other ops than its first.
WARM_UP_CALLS = 2
# How many calls to wait for `capture()` to replay. Lazily created state and leftover gradients
# each delay the first replay by a call or two.
MAX_CALLS_TO_REPLAY = 8
# Fused calls are at full speed once so many in a row have recorded and compiled nothing.
SETTLED_CALLS = 3
# Few calls are profiled, since kernel durations vary little and a profile is slow to read.
PROFILED_CALLS = 5

Progress = Callable[[str], None]


@dataclass(frozen=True)
class Settings:
    """What to measure, and with which options. Most fields are command-line options."""

    backend: str | None = None
    numerics: str = "eager"
    compile: bool = False
    rounds: int = 5
    calls: int | None = None
    max_autotune: bool = False
    # Skip peak memory, the check's copies, and wall time where there is GPU time. This is meant
    # for many small workloads, and needs a builder whose builds share no tensors.
    brief: bool = False
    autotune: bool = False
    capture: bool = False
    reduce_overhead: bool = False

    @property
    def peers(self) -> list[str]:
        wanted = {
            COMPILED: self.compile,
            MAX_AUTOTUNE: self.max_autotune,
            REDUCE_OVERHEAD: self.reduce_overhead,
        }
        return [name for name, is_wanted in wanted.items() if is_wanted]

    def context(self, **others: Any) -> Any:
        """Return a new `fuse()` context with these settings."""
        options: dict[str, Any] = {"backend": self.backend, "numerics": self.numerics}
        try:
            return ruda_fusion.fuse(**options | others, autotune=self.autotune)
        except ValueError as error:
            raise UsageError(str(error)) from error

    def captured(self, fn: Callable[..., Any]) -> Any:
        return ruda_fusion.capture(fn, backend=self.backend, numerics=self.numerics)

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
    """One contender's figures for one call. None means not measurable here, or not asked for."""

    first_call_ms: float
    wall_ms: float | None
    gpu_ms: float | None
    gpu_library_ms: float | None
    kernels: float | None
    peak_bytes: int | None
    # The time of all the calls that came before full speed.
    ready_ms: float | None = None


@dataclass
class Measurement:
    """Everything that was found out about one workload. An error says why a contender failed."""

    contenders: dict[str, Times]
    check: Verdict
    stats: dict[str, int]
    eager_reasons: list[dict[str, Any]]
    calls_per_round: int
    bytes_moved: int
    compile_error: str | None
    max_autotune_error: str | None
    reduce_overhead_error: str | None = None
    # With `capture`: how many calls came before the first replay, or else why there was no replay.
    calls_before_replay: int | None = None
    capture_error: str | None = None

    @property
    def peer_errors(self) -> dict[str, str]:
        errors = {
            COMPILED: self.compile_error,
            MAX_AUTOTUNE: self.max_autotune_error,
            REDUCE_OVERHEAD: self.reduce_overhead_error,
            CAPTURED: self.capture_error,
        }
        return {name: error for name, error in errors.items() if error}


def measure(workload: Workload, settings: Settings, progress: Progress) -> Measurement:
    """Time each contender on the workload, and check our results against eager's."""
    run = _Benchmark(workload, settings, progress)
    contenders = run.time()
    progress("checking results")
    # The timed model has been freed by now, which leaves room for the check to build another.
    checker = Checker(
        workload, run.seen[EAGER], exact=settings.numerics == "exact", copy=not settings.brief
    )
    verdict = checker.judge(run.seen[FUSED])
    if run.calls_before_replay is not None:
        calls = run.calls_before_replay + 1
        verdict = worst(verdict, _check_a_replay(workload, settings, CAPTURED, calls))
    if run.stats.replays:
        verdict = worst(verdict, _check_a_replay(workload, settings, FUSED, run.calls_to_settle))
    return Measurement(
        contenders,
        verdict,
        {name: getattr(run.stats, name) for name in COUNTERS} | {"compiled": run.compiled},
        [
            {"op": op, "reason": reason, "count": count}
            for (op, reason), count in run.stats.eager_reasons.most_common()
        ],
        run.calls,
        run.bytes_moved,
        run.errors.get(COMPILED),
        run.errors.get(MAX_AUTOTUNE),
        run.errors.get(REDUCE_OVERHEAD),
        run.calls_before_replay,
        run.errors.get(CAPTURED),
    )


def _check_a_replay(
    workload: Workload, settings: Settings, name: str, earlier_calls: int
) -> Verdict:
    """Compare a replayed call with eager's.

    Both first make the same number of earlier calls, since each call may change the workload.
    """

    def warmed_up(wrap: Callable[[Any], Any], device: str) -> Built:
        fn, args = workload.build(device)
        wrapped = wrap(fn)
        if hasattr(fn, "observe"):
            wrapped.observe = fn.observe
        for _ in range(earlier_calls):
            wrapped(*args)
        return wrapped, args

    def seen(source: Workload) -> list[torch.Tensor | str]:
        fn, args = source.fresh()
        return observe((fn, args), fn(*args))

    def fused(fn: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *args: _call_fused(settings, (fn, args))[0]

    eager, replayed = (
        Workload(functools.partial(warmed_up, wrap), workload.device)
        for wrap in (lambda fn: fn, settings.captured if name == CAPTURED else fused)
    )
    got = seen(replayed)
    verdict = Checker(eager, seen(eager), exact=settings.numerics == "exact").judge(got)
    return Verdict(verdict.status, f"{name if name == CAPTURED else 'replayed'}: {verdict.detail}")


def _call_fused(settings: Settings, built: Built) -> tuple[Any, Any]:
    """The result must outlive the context, since a dropped result is never computed."""
    fn, args = built
    with settings.context() as context:
        return fn(*args), context


def peer_call(peer: str, built: Built) -> timing.TimedCall:
    fn, args = built
    return functools.partial(torch.compile(fn, **_PEER_OPTIONS[peer]), *args)


class _Benchmark:
    """Runs the contenders on one workload. It keeps their first results for the check."""

    def __init__(self, workload: Workload, settings: Settings, progress: Progress) -> None:
        self._workload = workload
        self._device = workload.device
        self._settings = settings
        self._progress = progress
        # By contender: the seconds of its first call, and what `observe` saw after that call.
        self._first_call: dict[str, float] = {}
        self.seen: dict[str, list[torch.Tensor | str]] = {}
        self._ready: dict[str, float] = {}
        # The context of the latest fused call. Its stats are read later, since reading them would
        # add to the time of each call.
        self._context: Any = None
        self.calls = self.bytes_moved = self.compiled = 0
        self.calls_to_settle = 1
        self._steps_an_optimizer = False
        self.errors: dict[str, str] = {}
        self.calls_before_replay: int | None = None

    @property
    def stats(self) -> Any:
        return self._context.stats

    def time(self) -> dict[str, Times]:
        fn, args = built = self._first_calls()
        self._settle(built)
        contenders: dict[str, timing.TimedCall] = {
            EAGER: lambda: fn(*args),
            FUSED: lambda: self._fused(built),
        }
        if self._settings.capture:
            contenders |= self._captured(built)
        contenders |= self._peers(built)

        self._progress("warming up")
        slowest = 0.0
        for name, call in contenders.items():
            seconds = [timing.timed(call, self._device)[0] for _ in range(WARM_UP_CALLS)]
            slowest = max(slowest, min(seconds))
            self._ready.setdefault(name, self._first_call[name] + seconds[0] - min(seconds))
        self.calls = self._settings.calls or timing.calls_that_fit(slowest)
        # Take wall times first: once the profiler has been started, every launch may stay slower.
        brief = self._settings.brief
        wall = {} if brief else self._wall_ms(contenders)
        self._progress("profiling")
        gpu = timing.gpu_times(contenders, self._device, min(self.calls, PROFILED_CALLS))
        if brief and len(gpu) < len(contenders):
            wall = self._wall_ms(contenders)
        return {
            name: self._times(name, call, wall.get(name), gpu.get(name))
            for name, call in contenders.items()
        }

    def _wall_ms(self, contenders: dict[str, timing.TimedCall]) -> dict[str, float]:
        rounds = self._settings.rounds
        return timing.wall_ms(contenders, self._device, rounds, self.calls, self._progress)

    def _captured(self, built: Built) -> dict[str, timing.TimedCall]:
        """Call `capture()` until it replays. Its "first call" time is that of all those calls."""
        self._progress(f"first calls: {CAPTURED}")
        fn, args = built
        step = self._settings.captured(fn)
        call, self._first_call[CAPTURED] = functools.partial(step, *args), 0
        for earlier in range(MAX_CALLS_TO_REPLAY):
            self._first_call[CAPTURED] += timing.timed(call, self._device)[0]
            if step.stats.replays:
                self.calls_before_replay = earlier
                return {CAPTURED: call}
        self.errors[CAPTURED] = step.stats.reasons.most_common(1)[0][0]
        return {}

    def _peers(self, built: Built) -> dict[str, timing.TimedCall]:
        """Make each peer's first call, and return the peers that did not fail."""
        if self._settings.peers:
            # Workloads share code objects, so Dynamo would compile a second shape as dynamic.
            torch.compiler.reset()
        calls = {}
        for name in self._settings.peers:
            self._progress(f"first call: {name}")
            try:
                # torch.compile moves an optimizer's step counts to the GPU. Any other contender
                # that shared them would then wait for the GPU at each parameter.
                own = self._workload.fresh() if self._steps_an_optimizer else built
                call = peer_call(name, own)
                self._first_call[name] = timing.timed(call, self._device)[0]
                calls[name] = call
            except Exception as error:
                self.errors[name] = one_line(error)
        return calls

    def _first_calls(self) -> Built:
        """Make the first eager and fused calls, and return the built workload to be timed.

        Each of the two gets its own build, since a call may change its arguments or its model.
        """
        self._progress(f"first call: {EAGER}")
        # Keep eager's result alive. If the fused call reused its memory, that could hold right
        # answers that no kernel wrote.
        _held = self._first_eager_call()
        self._progress(f"first call: {FUSED}")
        built = self._workload.fresh()
        self._first_call[FUSED], result = timing.timed(lambda: self._fused(built), self._device)
        self.seen[FUSED] = observe(built, result, copy=not self._settings.brief)
        return self._workload.fresh() if self._settings.brief else built

    def _first_eager_call(self) -> Any:
        fn, args = built = self._workload.fresh()
        with register_optimizer_step_post_hook(self._note_optimizer):
            self._first_call[EAGER], result = timing.timed(lambda: fn(*args), self._device)
        self.seen[EAGER] = observe(built, result, copy=not self._settings.brief)
        self.bytes_moved = traffic.bytes_held(args) + traffic.bytes_held(result)
        return result

    def _note_optimizer(self, *_: Any) -> None:
        self._steps_an_optimizer = True

    def _fused(self, built: Built) -> Any:
        result, self._context = _call_fused(self._settings, built)
        return result

    def _settle(self, built: Built) -> None:
        """Make fused calls until they have recorded and compiled all that they need."""
        self.compiled, seconds = self.stats.compiled, [self._first_call[FUSED]]
        while len(seconds) < min(self.calls_to_settle + SETTLED_CALLS, MAX_CALLS_TO_REPLAY):
            replays = self.stats.replays
            seconds.append(timing.timed(lambda: self._fused(built), self._device)[0])
            stats = self.stats
            self.compiled += stats.compiled
            # A first replay compiles its plans, even if it finds all their kernels cached.
            if stats.recordings or stats.compiled or stats.replays > replays:
                self.calls_to_settle = len(seconds)
            elif not stats.reasons and not stats.replays and len(seconds) > WARM_UP_CALLS:
                break
        self._ready[FUSED] = sum(seconds[: self.calls_to_settle])

    def _times(
        self, name: str, call: timing.TimedCall, wall_ms: float | None, gpu: timing.GpuTime | None
    ) -> Times:
        return Times(
            first_call_ms=1e3 * self._first_call[name],
            wall_ms=wall_ms,
            gpu_ms=gpu.total_ms if gpu else None,
            gpu_library_ms=gpu.library_ms if gpu else None,
            kernels=gpu.kernels if gpu else self._cpu_kernels(name),
            peak_bytes=None if self._settings.brief else timing.peak_bytes(call, self._device),
            ready_ms=1e3 * self._ready[name],
        )

    def _cpu_kernels(self, name: str) -> int | None:
        """Return the kernels of one call on a CPU, where each op that computes counts as one."""
        if self._device != "cpu" or name not in (EAGER, FUSED):
            return None
        stats = self.stats
        own = stats.kernels if name == FUSED else stats.fused_ops + stats.discarded_ops
        return own + stats.library_ops + stats.eager_ops
