"""Wall time, GPU time and peak memory of a call that takes no arguments."""

import itertools
import os
import re
import statistics
import time
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity

Call = Callable[[], Any]

CALLS_PER_ROUND = 20
# A slow workload gets fewer calls: so long a round already hides the two synchronizes.
SECONDS_PER_ROUND = 0.5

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


def gpu_time(call: Call, device: str, calls: int) -> GpuTime | None:
    """The sum of the kernels' durations, or None where the profiler cannot see the device."""
    if not device.startswith("cuda"):
        return None
    synchronize(device)
    events = _profile(lambda: timed(call, device, calls), activities=[ProfilerActivity.CUDA])
    kernels = [
        (event.name(), event.duration_ns() / 1e6 / calls)
        for event in events
        if event.device_type() == DeviceType.CUDA and not event.is_user_annotation()
    ]
    if not kernels:
        return None
    library = sum(ms for name, ms in kernels if is_library_kernel(name))
    return GpuTime(sum(ms for _, ms in kernels), library, len(kernels) / calls)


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
