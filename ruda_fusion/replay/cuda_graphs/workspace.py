"""Capture a plan as a CUDA graph, with streams and memory that one function has to itself."""

import contextlib
import gc
import warnings
import weakref
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch

from ruda_fusion.devices import cuda
from ruda_fusion.engine import execute
from ruda_fusion.replay.cuda_graphs import lanes
from ruda_fusion.replay.execution.program import Part, Storages
from ruda_fusion.trace.plan import KernelStep


class _Lane:
    """A stream of our own, on which cuBLAS's scratch memory is never freed under a graph.

    PyTorch keeps that memory for each stream, in whichever pool was current at first, and
    torch.compile drops all of it now and then. So it gets a pool that lasts for good.
    """

    def __init__(self, device: torch.device) -> None:
        self.stream = torch.cuda.ExternalStream(cuda.new_stream(device.index), device)
        with torch.cuda.device(device):
            self._pool = torch.cuda.MemPool()

    def prepare_cublas(self) -> None:
        device = self.stream.device
        with torch.cuda.stream(self.stream), torch.cuda.use_mem_pool(self._pool, device):
            x = torch.zeros(16, 16, dtype=torch.float16, device=device)
            # The second goes to cuBLASLt.
            torch.addmm(x[0], torch.mm(x, x), x)


# By device.
_spare_lanes: defaultdict[int, list[_Lane]] = defaultdict(list)


class Workspace:
    """The graphs of one function share their memory, since no value there outlasts a call."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._lanes = device, list[_Lane]()
        weakref.finalize(self, _spare_lanes[device.index].extend, self._lanes)
        # It keeps the pool alive.
        self._first_graph: Any = None
        self._last_handle, self._last_stream = None, None

    def capture(self, part: Part, storages: Storages) -> Any:
        """It runs nothing, and fills in the slots that the part makes."""
        turns, spare = lanes.schedule(part.plan, part.trace), _spare_lanes[self._device.index]
        while len(self._lanes) <= max((turn.lane for turn in turns), default=0):
            self._lanes.append(spare.pop() if spare else _Lane(self._device))
        template = part.plan.template
        with self._capturing(bool(template.calls or template.eager_reason)) as graph:
            if template.eager_reason:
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
        plan, trace, streams = part.plan, part.trace, [lane.stream for lane in self._lanes]
        first = streams[0]
        buffers, scalars = dict(enumerate(own)), trace.scalars()
        if not execute.allocate(plan, buffers, self._device):
            raise torch.OutOfMemoryError("too little memory for a CUDA graph")
        sides = [streams[lane] for lane in {turn.lane for turn in turns} - {0}]
        awaited, events = {at for turn in turns for at in turn.waits}, dict[int, Any]()
        for side in sides:
            side.wait_stream(first)
        try:
            for position, (step, lane, waits, releases) in enumerate(turns):
                torch.cuda.set_stream(stream := streams[lane])
                for at in waits:
                    stream.wait_event(events[at])
                for buffer in releases:
                    buffers.pop(buffer, None)
                if isinstance(step, KernelStep):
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

    @contextlib.contextmanager
    def _capturing(self, calls_pytorch: bool) -> Iterator[Any]:
        graph, current = torch.cuda.CUDAGraph(), torch.cuda.current_stream(self._device)
        stream, pool = self._lanes[0].stream, self._first_graph and self._first_graph.pool()
        with torch.cuda.stream(stream), _uncollected(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The CUDA Graph is empty|Synchronization debug")
            # Graphs that are running use cuBLAS's memory, and the seed that a capture writes.
            for lane in self._lanes:
                lane.stream.wait_stream(current)
                if calls_pytorch:
                    lane.prepare_cublas()
                current.wait_stream(lane.stream)
            graph.capture_begin(pool, capture_error_mode="thread_local")
            try:
                yield graph
            finally:
                graph.capture_end()
                current.wait_stream(stream)
        self._first_graph = self._first_graph or graph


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
