"""What a device can do at best: copying, arithmetic and launching. Remembered on disk."""

import contextlib
import functools
import hashlib
import json
import math
import os
import platform
import tempfile
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
import torch

from ruda_fusion.program.folders import cache_folder
from ruda_fusion.tuning.clock import device_seconds, host_seconds

# Goes up when a figure is measured in another way.
_VERSION = 1
# Bytes of the tensors copied. A GPU's sizes double, to find where its cache ends.
_GPU_COPIES = tuple(2**power for power in range(16, 31))
_CPU_COPIES = tuple(2**power for power in range(16, 29, 2))
_GPU_MATRIX_SIDE = 4096
_CPU_MATRIX_SIDE = 256


@dataclass(frozen=True)
class Throughput:
    # Bytes read plus bytes written, and the seconds that took, from the smallest copy up.
    copies: tuple[tuple[int, float], ...]
    # Operations a second in a matmul, a multiply-add being two.
    fp32_flops: float
    bf16_flops: float
    # Of the shortest kernel: its time on the device, and the host's time to launch it.
    kernel_seconds: float
    launch_seconds: float

    @property
    def bandwidth(self) -> float:
        """Bytes read plus bytes written in a second, by the largest copy."""
        moved, seconds = self.copies[-1]
        return moved / seconds

    def seconds_to_move(self, moved: int) -> float:
        """The time of a copy that reads and writes so many bytes in all."""
        sizes, seconds = zip(*self.copies, strict=True)
        if moved >= sizes[-1]:
            return moved / self.bandwidth
        nothing = min(self.kernel_seconds, seconds[0])
        return float(np.interp(moved, (0, *sizes), (nothing, *seconds)))


def remembered(device: torch.device | str) -> Throughput:
    """The figures on disk for this kind of device. Without any, it measures and stores them."""
    figures = _read(_path(torch.device(device)))
    if figures is None:
        figures = measure(device)
        remember(device, figures)
    return figures


def remember(device: torch.device | str, figures: Throughput) -> None:
    path = _path(torch.device(device))
    # A cache that cannot be written costs the next process time, and nothing else.
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=path.parent, delete=False) as file:
            json.dump(asdict(figures), file)
        os.replace(file.name, path)


def measure(device: torch.device | str) -> Throughput:
    device = torch.device(device)
    on_gpu = device.type == "cuda"
    smallest, *others = _GPU_COPIES if on_gpu else _CPU_COPIES
    room = _room(device)
    sizes = [smallest, *(size for size in others if size <= room)]
    side = min(_GPU_MATRIX_SIDE if on_gpu else _CPU_MATRIX_SIDE, math.isqrt(sizes[-1] // 4))
    touch = torch.zeros(1, dtype=torch.float32, device=device).neg_
    return Throughput(
        copies=_copies(sizes, device),
        fp32_flops=_flops(side, torch.float32, device),
        bf16_flops=_flops(side, torch.bfloat16, device),
        kernel_seconds=device_seconds(touch, device, calls=100),
        launch_seconds=host_seconds(touch, device),
    )


def _room(device: torch.device) -> float:
    """The bytes that one tensor may take."""
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0] / 4
    try:
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 8
    except (AttributeError, ValueError, OSError):
        return math.inf


def _copies(sizes: list[int], device: torch.device) -> tuple[tuple[int, float], ...]:
    source = _random(sizes[-1] // 4, torch.float32, device)
    target = torch.empty_like(source)
    seconds: dict[int, float] = {}
    # The largest first, which wakes an idle device's clocks.
    for size in reversed(sizes):
        copy = functools.partial(target[: size // 4].copy_, source[: size // 4])
        calls = 20 if device.type == "cuda" else max(1, min(20, 2**24 // size))
        # Only noise makes a copy take longer than a larger one.
        seconds[size] = min([device_seconds(copy, device, calls, rounds=5), *seconds.values()])
    return tuple((2 * size, seconds[size]) for size in sizes)


def _flops(side: int, dtype: torch.dtype, device: torch.device) -> float:
    matrix = _random(side * side, dtype, device).view(side, side)
    multiply = functools.partial(torch.mm, matrix, matrix, out=torch.empty_like(matrix))
    return 2 * side**3 / device_seconds(multiply, device, calls=3 if device.type == "cuda" else 1)


def _random(count: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    # From a generator of its own: the program's random numbers must not depend on a cache miss.
    return torch.rand(count, dtype=dtype, device=device, generator=torch.Generator(device))


def _path(device: torch.device) -> Path:
    """Named by all that the figures depend on, so that a stale file is never looked at."""
    hardware: tuple[object, ...]
    if device.type == "cuda":
        gpu = torch.cuda.get_device_properties(device)
        precision = torch.backends.cuda.matmul.fp32_precision
        hardware = (gpu.name, gpu.multi_processor_count, gpu.total_memory, precision)
    else:
        hardware = (platform.node(), platform.machine(), torch.get_num_threads())
    key = repr((_VERSION, str(torch.__version__), hardware))
    digest = hashlib.sha256(key.encode()).hexdigest()[:16]
    return cache_folder() / "throughput" / f"{device.type}-{digest}.json"


def _read(path: Path) -> Throughput | None:
    try:
        fields = dict(json.loads(path.read_text()))
        copies = tuple((moved, seconds) for moved, seconds in fields.pop("copies"))
        sizes = [moved for moved, _ in copies]
        numbers = [*fields.values(), *sizes, *(seconds for _, seconds in copies)]
        if sizes and sizes == sorted(sizes) and all(0 < n < math.inf for n in numbers):
            return Throughput(copies, **fields)
    except (OSError, ValueError, TypeError, KeyError):
        pass
    return None
