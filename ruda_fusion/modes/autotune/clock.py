"""How long a call keeps a device busy, and how long the host takes to make it."""

import time
from collections.abc import Callable

import torch

Call = Callable[[], object]

# In the GPU's clock cycles. The spin grows until the host can queue a whole round behind it.
_SHORTEST_SPIN = 2**20
_LONGEST_SPIN = 2**26


def device_seconds(call: Call, device: torch.device, calls: int = 10, rounds: int = 3) -> float:
    """Seconds per call in the best round of calls back to back, after one call to warm up.

    On CUDA a round waits behind a spinning kernel until all of it is queued, so the host's time
    does not count; the GPU's own gap between two kernels does. `call` must use the current stream
    and must not synchronize. Caches are not flushed. On other devices this is wall time.
    """
    call()
    if device.type != "cuda":
        return min(_wall_seconds(call, device, calls)[1] for _ in range(rounds))
    seconds: list[float] = []
    spin = _SHORTEST_SPIN
    with torch.cuda.device(device):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        while len(seconds) < rounds:
            torch.cuda._sleep(spin)
            start.record()
            for _ in range(calls):
                call()
            end.record()
            still_spinning = not start.query()
            end.synchronize()
            if still_spinning or spin >= _LONGEST_SPIN:
                seconds.append(start.elapsed_time(end) / 1e3 / calls)
            else:
                spin *= 4
    return min(seconds)


def host_seconds(call: Call, device: torch.device, calls: int = 100, rounds: int = 3) -> float:
    """Seconds until a call returns, in the best round. The device may still be working then."""
    call()
    return min(_wall_seconds(call, device, calls)[0] for _ in range(rounds))


def _wall_seconds(call: Call, device: torch.device, calls: int) -> tuple[float, float]:
    """Per call: until the last one has returned, and until the device has finished."""
    _synchronize(device)
    start = time.perf_counter()
    for _ in range(calls):
        call()
    returned = time.perf_counter()
    _synchronize(device)
    return (returned - start) / calls, (time.perf_counter() - start) / calls


def _synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
