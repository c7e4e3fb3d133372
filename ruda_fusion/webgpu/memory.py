"""A pool of buffers.

Launches run in order, so a buffer can serve again as soon as its last use has been queued. WebGPU
forbids binding one buffer both to read and to write, so each storage has a whole buffer.

The oldest idle buffer serves first. A loop then gets the same buffers at each turn, in whatever
order it frees them, and so its bind groups serve again.
"""

import functools
import heapq
import itertools
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
import wgpu

from ruda_fusion.symbolic import power_above

MIN_BYTES = 256
# From this size on, sizes are rounded up to an eighth of a power of two, and not to a whole one.
FINE_BYTES = 2**16
# Idle buffers are dropped once they outweigh the most that has been in use, and this too.
MIN_IDLE_BYTES = 2**26


class BufferPool:
    """`release` must make the launcher let go of every buffer that it has seen."""

    def __init__(self, gpu: Any, release: Callable[[], None]) -> None:
        self._gpu, self._release = gpu, release
        limits = gpu.limits["max-buffer-size"], gpu.limits["max-storage-buffer-binding-size"]
        # A kernel indexes bytes with 32 bits.
        self.max_bytes = min(*limits, 2**31 - 2**20) // MIN_BYTES * MIN_BYTES
        # For each size, a heap of buffers by their serial numbers.
        self._idle: defaultdict[int, list[tuple[int, Any]]] = defaultdict(list)
        self._serials: dict[Any, int] = {}
        self._next_serial = itertools.count()
        self.used_bytes = self._idle_bytes = self._peak_bytes = 0

    def take(self, nbytes: int) -> Any:
        """A buffer of at least this size, with any contents."""
        if nbytes > self.max_bytes:
            raise torch.OutOfMemoryError(
                f"{nbytes:,} bytes are needed, and this adapter's limit is {self.max_bytes:,}"
            )
        size = min(_rounded_up(nbytes), self.max_bytes)
        if idle := self._idle.get(size):
            buffer, self._idle_bytes = heapq.heappop(idle)[1], self._idle_bytes - size
        else:
            buffer = self._create(size)
            self._serials[buffer] = next(self._next_serial)
        self.used_bytes += size
        self._peak_bytes = max(self._peak_bytes, self.used_bytes)
        return buffer

    def give_back(self, buffer: Any) -> None:
        heapq.heappush(self._idle[size := buffer.size], (self._serials[buffer], buffer))
        self.used_bytes -= size
        self._idle_bytes += size

    def empty(self) -> None:
        """Hand the idle buffers back to the driver."""
        self._release()
        for _, buffer in itertools.chain.from_iterable(self._idle.values()):
            del self._serials[buffer]
            buffer.destroy()
        self._idle.clear()
        self._idle_bytes = 0

    def _create(self, size: int) -> Any:
        if self._idle_bytes > max(MIN_IDLE_BYTES, self._peak_bytes):
            self.empty()
        try:
            return self._gpu.create_buffer(size=size, usage="STORAGE|COPY_SRC|COPY_DST")
        except wgpu.GPUError as error:
            if "device is lost" in str(error):
                raise RuntimeError("the driver has lost the device; restart the process") from error
            if not self._idle_bytes:
                raise torch.OutOfMemoryError(
                    f"the adapter has no room for {size:,} bytes"
                ) from error
        self.empty()
        return self._create(size)


@functools.lru_cache(maxsize=4096)
def _rounded_up(nbytes: int) -> int:
    size = power_above(max(nbytes, MIN_BYTES))
    return nbytes + -nbytes % (size // 16) if size > FINE_BYTES else size
