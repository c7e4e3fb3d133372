"""Capture a plan as a CUDA graph, with streams and memory that one function has to itself."""

import contextlib
import gc
import warnings
import weakref
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch

from ruda_fusion.capturing import lanes
from ruda_fusion.capturing.program import Part, Storages
from ruda_fusion.program.plan import Launch
from ruda_fusion.runtime import cuda, execute

# By device. PyTorch's allocator may remember a stream for good, so none is destroyed.
_spare_streams: defaultdict[int, list[Any]] = defaultdict(list)


class Workspace:
    """The graphs of one function share their memory, since no value there outlasts a call.

    cuBLAS keeps scratch memory for each stream. On a stream from PyTorch's pool that could be
    another graph's, or be freed while a graph still uses it.
    """

    def __init__(self, device: torch.device) -> None:
        self._device, self._streams = device, list[Any]()
        weakref.finalize(self, _spare_streams[device.index].extend, self._streams)
        self._pool = torch.cuda.graph_pool_handle()
        # An empty graph for each stream. They keep the pool, and free cuBLAS's memory with it.
        self._anchors: list[Any] = []
        self._last_handle, self._last_stream = None, None

    def capture(self, part: Part, storages: Storages) -> Any:
        """It runs nothing, and fills in the slots that the part makes."""
        turns = lanes.schedule(part.plan, part.trace)
        while len(self._streams) <= max((turn.lane for turn in turns), default=0):
            self._streams.append(self._new_stream())
            with self._capturing(self._streams[-1]) as anchor:
                self._anchors.append(anchor)
        with self._capturing(self._streams[0]) as graph:
            if part.plan.template.replay:
                with _refusing_to_wait():
                    part(storages)
            else:
                with part.buffers(storages) as own:
                    own[:] = map(self._issue(part, turns, own).get, range(len(own)))
        return graph

    def take_turn(self) -> None:
        """A call on another stream must not overtake the one before it."""
        handle: Any = cuda.current_stream(self._device.index)
        if handle != self._last_handle:
            stream: Any = torch.cuda.current_stream(self._device)
            if self._last_stream is not None:
                stream.wait_stream(self._last_stream)
            self._last_handle, self._last_stream = handle, stream

    def _issue(self, part: Part, turns: list[lanes.Turn], own: Storages) -> dict[int, Any]:
        plan, trace, first = part.plan, part.trace, self._streams[0]
        buffers, scalars = dict(enumerate(own)), trace.scalars()
        if not execute.allocate(plan, buffers, self._device):
            raise torch.OutOfMemoryError("too little memory for a CUDA graph")
        sides = [self._streams[lane] for lane in {turn.lane for turn in turns} - {0}]
        awaited, events = {at for turn in turns for at in turn.waits}, dict[int, Any]()
        for side in sides:
            side.wait_stream(first)
        try:
            for position, (step, lane, waits, releases) in enumerate(turns):
                torch.cuda.set_stream(stream := self._streams[lane])
                for at in waits:
                    stream.wait_event(events[at])
                for buffer in releases:
                    buffers.pop(buffer, None)
                if isinstance(step, Launch):
                    execute.launch(step, plan.numbers, scalars, buffers, self._device)
                else:
                    with _refusing_to_wait(lanes.may_do_anything(step, trace)):
                        execute.invoke(step._replace(frees=()), plan.numbers, buffers)
                if position in awaited:
                    events[position] = stream.record_event()
        finally:
            torch.cuda.set_stream(first)
            for side in sides:
                first.wait_stream(side)
        return buffers

    def _new_stream(self) -> Any:
        if spare := _spare_streams[self._device.index]:
            return spare.pop()
        return torch.cuda.ExternalStream(cuda.new_stream(self._device.index), self._device)

    @contextlib.contextmanager
    def _capturing(self, stream: Any) -> Iterator[Any]:
        graph, current = torch.cuda.CUDAGraph(), torch.cuda.current_stream(self._device)
        # A capture begins by writing the seed that every graph reads.
        stream.wait_stream(current)
        with torch.cuda.stream(stream), _uncollected(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The CUDA Graph is empty|Synchronization debug")
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                yield graph
            finally:
                graph.capture_end()
                current.wait_stream(stream)


@contextlib.contextmanager
def _uncollected() -> Iterator[None]:
    """To destroy one graph breaks the capture of another."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextlib.contextmanager
def _refusing_to_wait(applies: bool = True) -> Iterator[None]:
    """An op that would wait for the GPU raises first, and so leaves the capture in order.

    The setting is for every thread, so it lasts for one op where it can.
    """
    before = torch.cuda.get_sync_debug_mode()
    torch.cuda.set_sync_debug_mode("error" if applies else before)
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)
