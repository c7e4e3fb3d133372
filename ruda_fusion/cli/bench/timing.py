"""Wall time, GPU time and peak memory of a call that takes no arguments."""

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

Call = Callable[[], Any]
Kernel = tuple[str, float]  # its name and its milliseconds

CALLS_PER_ROUND = 20
# A slow workload gets fewer calls: so long a round already hides the two synchronizes.
SECONDS_PER_ROUND = 0.5

# The kernel of `torch.cuda._sleep`, which parts one contender from the next in a profile.
_MARKER = "spin_kernel"
_MARKER_CYCLES = 100_000

# Matmul, convolution, attention, sort, top-k, FFT and linear algebra, by their kernels' names.
_LIBRARY = re.compile(
    "gemm|gemv|nvjet|cutlass|cublas|cudnn|xmma|splitk|conv(?!ert)|fprop|dgrad|wgrad|winograd"
    "|nchwtonhwc|nhwctonchw|flash|fmha|sort|topk|fft|cusolver|magma",
    re.IGNORECASE,
)
# Generated kernels may be named after a library op beside them, and cuDNN also does batch norm.
_NOT_LIBRARY = re.compile("^fused_|^triton_(?!tem)|bn_fw|bn_bw|batch_?norm", re.IGNORECASE)


@dataclass(frozen=True)
class GpuTime:
    """Of one call. Copies and fills count as kernels."""

    total_ms: float
    library_ms: float
    kernels: float


def is_library_kernel(name: str) -> bool:
    return bool(_LIBRARY.search(name)) and not _NOT_LIBRARY.search(name)


def synchronize(device: str) -> None:
    if device != "cpu":
        torch.accelerator.synchronize()


def timed(call: Call, device: str, calls: int = 1) -> tuple[float, Any]:
    """Seconds per call, back to back between two synchronizes, and the last result."""
    synchronize(device)
    start = time.perf_counter()
    for _ in range(calls - 1):
        call()
    result = call()
    synchronize(device)
    return (time.perf_counter() - start) / calls, result


def calls_that_fit(seconds_per_call: float) -> int:
    return max(1, min(CALLS_PER_ROUND, int(SECONDS_PER_ROUND / seconds_per_call)))


def wall_ms(
    contenders: Mapping[str, Call],
    device: str,
    rounds: int,
    calls: int,
    progress: Callable[[str], None],
) -> dict[str, float]:
    """Median times. Contenders take turns, so that a drifting host slows them all alike."""
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    for index in range(rounds):
        progress(f"round {index + 1} of {rounds}")
        for name, call in contenders.items():
            seconds[name].append(timed(call, device, calls)[0])
    return {name: 1e3 * statistics.median(times) for name, times in seconds.items()}


def gpu_times(contenders: Mapping[str, Call], device: str, calls: int) -> dict[str, GpuTime]:
    """The sums of the kernels' durations, for each contender whose kernels the profiler sees."""
    if not device.startswith("cuda"):
        return {}

    def each_between_markers() -> None:
        for call in contenders.values():
            torch.cuda._sleep(_MARKER_CYCLES)
            timed(call, device, calls)
        torch.cuda._sleep(_MARKER_CYCLES)

    # One profile serves them all, since starting one takes longer than most calls.
    runs = between_markers(_kernels(each_between_markers, device))
    if len(runs) != len(contenders):
        # A marker was lost, or a contender launched nothing.
        runs = [_kernels(partial(timed, c, device, calls), device) for c in contenders.values()]
    return {name: _per_call(run, calls) for name, run in zip(contenders, runs, strict=True) if run}


def between_markers(kernels: list[Kernel]) -> list[list[Kernel]]:
    runs = itertools.groupby(kernels, key=lambda kernel: _MARKER in kernel[0])
    return [list(run) for is_marker, run in runs if not is_marker]


def _kernels(call: Call, device: str) -> list[Kernel]:
    synchronize(device)
    events = _profile(lambda: timed(call, device), activities=[ProfilerActivity.CUDA])
    return [
        (event.name(), event.duration_ns() / 1e6)
        for event in sorted(events, key=lambda event: event.start_ns())
        if event.device_type() == DeviceType.CUDA and not event.is_user_annotation()
    ]


def _per_call(kernels: list[Kernel], calls: int) -> GpuTime:
    library = sum(ms for name, ms in kernels if is_library_kernel(name))
    return GpuTime(sum(ms for _, ms in kernels) / calls, library / calls, len(kernels) / calls)


def peak_bytes(call: Call, device: str) -> int | None:
    """The most that PyTorch's allocator holds during a call, beyond what it held before."""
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


def _profile(call: Call, **options: Any) -> list[Any]:
    # Above every level: some versions log each start and stop to stderr at the highest.
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message=".*Profiler clears events")
        with torch.profiler.profile(**options) as profile:
            call()
    # The raw events: building `profile.events()` takes seconds for a training step.
    profiler: Any = profile.profiler
    return profiler.kineto_results.events()
