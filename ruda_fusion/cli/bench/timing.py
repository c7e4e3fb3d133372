"""Measures the wall time, GPU time and peak memory of a call that takes no arguments."""

import itertools
import os
import re
import statistics
import time
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity

TimedCall = Callable[[], Any]
# A kernel's name, and its duration in milliseconds.
KernelTime = tuple[str, float]

# A round is this many calls, back to back between two device synchronizations.
CALLS_PER_ROUND = 20
# A slow workload gets fewer calls, since a round this long already hides the synchronizations.
SECONDS_PER_ROUND = 0.5

# The kernel of `torch.cuda._sleep`, which separates the contenders in a profile.
_MARKER = "spin_kernel"
_MARKER_CYCLES = 100_000

# The names of library kernels: matmul, convolution, attention, sort, top-k, FFT, linear algebra.
_LIBRARY = re.compile(
    "gemm|gemv|nvjet|cutlass|cublas|cudnn|xmma|splitk|conv(?!ert)|fprop|dgrad|wgrad|winograd"
    "|nchwtonhwc|nhwctonchw|flash|fmha|sort|topk|fft|cusolver|magma",
    re.IGNORECASE,
)
# The exceptions: generated kernels that are named after a library op, and cuDNN's batch norm.
_NOT_LIBRARY = re.compile("^fused_|^triton_(?!tem)|bn_fw|bn_bw|batch_?norm", re.IGNORECASE)


@dataclass(frozen=True)
class GpuTime:
    """The GPU time and the number of kernels of one call. Copies and fills count as kernels."""

    total_ms: float
    library_ms: float
    kernels: float


def is_library_kernel(name: str) -> bool:
    return bool(_LIBRARY.search(name)) and not _NOT_LIBRARY.search(name)


def synchronize(device: str) -> None:
    if device != "cpu":
        torch.get_device_module(torch.device(device)).synchronize()


def timed(call: TimedCall, device: str, calls: int = 1) -> tuple[float, Any]:
    """Time one round of calls. Return the seconds per call, and the last result."""
    synchronize(device)
    start = time.perf_counter()
    for _ in range(calls - 1):
        call()
    result = call()
    synchronize(device)
    return (time.perf_counter() - start) / calls, result


def calls_that_fit(seconds_per_call: float) -> int:
    """Return how many calls to make in a round."""
    return max(1, min(CALLS_PER_ROUND, int(SECONDS_PER_ROUND / seconds_per_call)))


def wall_ms(
    contenders: Mapping[str, TimedCall],
    device: str,
    rounds: int,
    calls: int,
    progress: Callable[[str], None],
) -> dict[str, float]:
    """Return each contender's median milliseconds per call.

    The contenders take turns round by round, so that drift in the machine's speed affects all
    alike.
    """
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    for index in range(rounds):
        progress(f"round {index + 1} of {rounds}")
        for name, call in contenders.items():
            seconds[name].append(timed(call, device, calls)[0])
    return {name: 1e3 * statistics.median(times) for name, times in seconds.items()}


def gpu_times(contenders: Mapping[str, TimedCall], device: str, calls: int) -> dict[str, GpuTime]:
    """Return the summed kernel durations of each contender whose kernels the profiler sees."""
    if not device.startswith("cuda"):
        return {}

    def each_between_markers() -> None:
        for call in contenders.values():
            torch.cuda._sleep(_MARKER_CYCLES)
            timed(call, device, calls)
        torch.cuda._sleep(_MARKER_CYCLES)

    # One profile serves all contenders, since starting it takes longer than most calls.
    runs = between_markers(_kernels(each_between_markers, device))
    if len(runs) != len(contenders):
        # A marker was lost, or a contender launched nothing.
        runs = [_kernels(partial(timed, c, device, calls), device) for c in contenders.values()]
    return {name: _per_call(run, calls) for name, run in zip(contenders, runs, strict=True) if run}


def between_markers(kernels: list[KernelTime]) -> list[list[KernelTime]]:
    """Split a profile's kernels at the marker kernels."""
    runs = itertools.groupby(kernels, key=lambda kernel: _MARKER in kernel[0])
    return [list(run) for is_marker, run in runs if not is_marker]


def _kernels(call: TimedCall, device: str) -> list[KernelTime]:
    synchronize(device)
    events = _profile(lambda: timed(call, device), activities=[ProfilerActivity.CUDA])
    return [
        (event.name(), event.duration_ns() / 1e6)
        for event in sorted(events, key=lambda event: event.start_ns())
        if event.device_type() == DeviceType.CUDA and not event.is_user_annotation()
    ]


def _per_call(kernels: list[KernelTime], calls: int) -> GpuTime:
    library = sum(ms for name, ms in kernels if is_library_kernel(name))
    return GpuTime(sum(ms for _, ms in kernels) / calls, library / calls, len(kernels) / calls)


def peak_bytes(call: TimedCall, device: str) -> int | None:
    """Return the most bytes that PyTorch's allocator holds during a call, beyond those before."""
    if device.startswith("cuda"):
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call()
        return torch.cuda.max_memory_allocated() - before
    if device != "cpu":
        return None
    events = _profile(call, activities=[ProfilerActivity.CPU], profile_memory=True)
    changes = sorted((e for e in events if e.name() == "[memory]"), key=lambda e: e.start_ns())
    return max(itertools.accumulate((event.nbytes() for event in changes), initial=0))


def _profile(call: TimedCall, **options: Any) -> list[Any]:
    # Silence the profiler. Some versions log each start and stop even at the highest log level.
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message=".*Profiler clears events")
        with torch.profiler.profile(**options) as profile:
            call()
    # Return the raw events, since building `profile.events()` takes seconds for a training step.
    profiler: Any = profile.profiler
    return profiler.kineto_results.events()
