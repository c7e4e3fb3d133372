"""What a device can do at best: copying, arithmetic and launching. Remembered on disk."""

import functools
import json
import math
from dataclasses import asdict, dataclass

import numpy as np
import torch

from ruda_fusion.caching import store
from ruda_fusion.devices import device_for

# This goes up when a figure is measured in another way.
_VERSION = 1
_SHELF = "throughput"
# Bytes of the tensors copied. A GPU's sizes double, to find where its cache ends.
_GPU_COPIES = tuple(2**power for power in range(16, 31))
_CPU_COPIES = tuple(2**power for power in range(16, 29, 2))
_GPU_MATRIX_SIDE = 4096
_CPU_MATRIX_SIDE = 256


@dataclass(frozen=True)
class Throughput:
    """The measured limits of one device."""

    # Bytes read plus bytes written, and the seconds that took, from the smallest copy up.
    copies: tuple[tuple[int, float], ...]
    # Operations a second in a matmul, a multiply-add being two.
    fp32_flops: float
    bf16_flops: float
    # The shortest kernel's time on the device, and the host's time to launch it.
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
    if stored := store.read(_SHELF, key_of(torch.device(device))):
        fields = json.loads(stored)
        return Throughput(tuple(map(tuple, fields.pop("copies"))), **fields)
    figures = measure(device)
    remember(device, figures)
    return figures


def remember(device: torch.device | str, figures: Throughput) -> None:
    store.write(_SHELF, key_of(torch.device(device)), json.dumps(asdict(figures)).encode())


def measure(device: torch.device | str) -> Throughput:
    device = torch.device(device)
    on_gpu = device.type == "cuda"
    smallest, *others = _GPU_COPIES if on_gpu else _CPU_COPIES
    room = device_for(device).spare_bytes / 4
    sizes = [smallest, *(size for size in others if size <= room)]
    side = min(_GPU_MATRIX_SIDE if on_gpu else _CPU_MATRIX_SIDE, math.isqrt(sizes[-1] // 4))
    touch = torch.zeros(1, dtype=torch.float32, device=device).neg_
    return Throughput(
        copies=_copies(sizes, device),
        fp32_flops=_flops(side, torch.float32, device),
        bf16_flops=_flops(side, torch.bfloat16, device),
        kernel_seconds=device_for(device).seconds(touch, calls=100),
        launch_seconds=device_for(device).host_seconds(touch),
    )


def _copies(sizes: list[int], device: torch.device) -> tuple[tuple[int, float], ...]:
    source = _random(sizes[-1] // 4, torch.float32, device)
    target = torch.empty_like(source)
    seconds: dict[int, float] = {}
    # The largest first, which wakes an idle device's clocks.
    for size in reversed(sizes):
        copy = functools.partial(target[: size // 4].copy_, source[: size // 4])
        calls = 20 if device.type == "cuda" else max(1, min(20, 2**24 // size))
        # Only noise makes a copy take longer than a larger one.
        seconds[size] = min([device_for(device).seconds(copy, calls, rounds=5), *seconds.values()])
    return tuple((2 * size, seconds[size]) for size in sizes)


def _flops(side: int, dtype: torch.dtype, device: torch.device) -> float:
    matrix = _random(side * side, dtype, device).view(side, side)
    multiply = functools.partial(torch.mm, matrix, matrix, out=torch.empty_like(matrix))
    return (
        2 * side**3 / device_for(device).seconds(multiply, calls=3 if device.type == "cuda" else 1)
    )


def _random(count: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    # It has its own generator, since the program's random numbers must not depend on a cache miss.
    some = torch.rand(min(count, 2**16), device="cpu", generator=torch.Generator("cpu"))
    return some.to(device, dtype).repeat(math.ceil(count / len(some)))[:count]


def key_of(device: torch.device) -> str:
    """The key of timings on this device in the disk cache."""
    return store.key_of(
        _VERSION, str(torch.__version__), device.type, device_for(device).timing_key
    )
