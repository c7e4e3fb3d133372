"""Pending CUDA work belongs to the stream that it was recorded on."""

import contextlib
from collections.abc import Iterator

import torch

from ruda_fusion.devices.cuda import current_stream


class Streams:
    def __init__(self) -> None:
        self._recorded: dict[int, tuple[int, torch.cuda.Stream]] = {}

    def note(self, device: torch.device) -> bool:
        """False if work must not stay pending on the device's stream: a graph is being captured."""
        if device.type != "cuda":
            return True
        raw = current_stream(device.index)
        if raw and torch.cuda.is_current_stream_capturing():
            return False
        if self._recorded.get(device.index, (None,))[0] != raw:
            self._recorded[device.index] = raw, torch.cuda.current_stream(device)
        return True

    def changed(self) -> bool:
        return any(current_stream(device) != raw for device, (raw, _) in self._recorded.items())

    @contextlib.contextmanager
    def as_recorded(self, device: torch.device) -> Iterator[None]:
        """The stream that is current may rely on an event from before this work, so it waits."""
        raw, stream = self._recorded.get(device.index, (0, None))
        if device.type != "cuda" or stream is None or current_stream(device.index) == raw:
            yield
            return
        with torch.cuda.stream(stream):
            yield
        # Not through `torch.cuda.Stream`'s own methods, which are barriers.
        torch.Stream.wait_stream(torch.cuda.current_stream(device), stream)
