"""Capture a plan as a CUDA graph, with streams and memory that one function has to itself."""

import contextlib
import logging
import threading
import warnings
import weakref
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
from torch import UntypedStorage

from ruda_fusion.devices.cuda import CudaDevice
from ruda_fusion.engine import dispatcher
from ruda_fusion.engine.collector import collector_pause
from ruda_fusion.engine.executor import Execution, PlanRunner, Storages
from ruda_fusion.engine.threads import run_alone
from ruda_fusion.replay.cuda_graphs import lanes
from ruda_fusion.replay.execution.plans import CompiledSegment
from ruda_fusion.replay.execution.segments import may_call_cublas
from ruda_fusion.trace.plan import LibraryStep
from ruda_fusion.trace.trace import Trace

_log = logging.getLogger(__name__)


class _PrivateStream:
    """A stream of our own, on which cuBLAS's scratch memory is never freed under a CUDA graph.

    PyTorch keeps that memory for each stream, in whichever pool was current at first, and
    torch.compile drops all of it now and then. So it gets a pool that lasts for good.
    """

    def __init__(self, device: CudaDevice) -> None:
        self.stream = device.new_stream()
        with torch.cuda.device(device.place):
            self._pool = torch.cuda.MemPool()

    def prepare_cublas(self) -> None:
        device = self.stream.device
        with torch.cuda.stream(self.stream), torch.cuda.use_mem_pool(self._pool, device):
            x = torch.zeros(16, 16, dtype=torch.float16, device=device)
            torch.addmm(x[0], torch.mm(x, x), x)  # `addmm` goes to cuBLASLt, and `mm` does not


# The streams of functions that have gone.
_spare_streams: defaultdict[CudaDevice, list[_PrivateStream]] = defaultdict(list)


class Workspace:
    """The streams and the memory pool of one function's CUDA graphs.

    They can all share that memory, since no value in it outlasts a call. In a workspace that
    `is_frugal`, no graph is made that would hold much of it.
    """

    def __init__(self, device: CudaDevice, is_frugal: bool = False) -> None:
        self.is_frugal = is_frugal
        self.device, self._streams = device, list[_PrivateStream]()
        weakref.finalize(self, _spare_streams[device].extend, self._streams)
        # The first CUDA graph keeps the pool alive.
        self._first_graph: Any = None
        self._arena = device.allocate(0)
        self._last_handle: int | None = None
        self._last_stream: Any = None
        # One thread at a time may use its CUDA graphs.
        self.lock = threading.RLock()

    def capture(self, segment: CompiledSegment, storages: Storages) -> Any:
        """Make a segment's CUDA graph. It runs nothing, and fills in the slots that it makes."""
        template, runner = segment.plan.template, segment.runner
        assert runner is not None
        schedule = self._schedule(runner)
        with self._capturing(_cublas_lanes(schedule)) as graph:
            if template.eager_reason:
                with _refusing_to_wait():
                    segment(storages)
            else:
                execution = runner.start(own := segment.gather(storages))
                self._issue(execution, schedule, segment.trace)
                runner.collect(execution, own)
                segment.scatter(own, storages)
                del execution  # its scratch memory goes back to the pool within the capture
        return graph

    def capture_steps(
        self, runner: PlanRunner, buffers: Storages, wanted: Collection[int], lane_count: int
    ) -> Any:
        """Make a CUDA graph of a part of a plan. The `wanted` buffers get their storages."""
        schedule = self._schedule(runner, lane_count)
        with self._capturing(_cublas_lanes(schedule)) as graph:
            execution = runner.start(buffers)
            self._issue(execution, schedule, runner.trace)
            for buffer in wanted:
                buffers[buffer] = execution.storage(buffer)
            del execution
        return graph

    def arena(self, nbytes: int) -> UntypedStorage:
        """Memory for the temporaries of a plan that keeps them. Later plans that fit share it."""
        if self._arena.nbytes() < nbytes:
            self._arena = self.device.allocate(nbytes)
        return self._arena

    def _schedule(self, runner: PlanRunner, lane_count: int = lanes.LANES) -> list[lanes.LaneStep]:
        """The plan's steps on lanes, each of which gets a stream."""
        schedule = lanes.schedule(runner.plan, runner.trace, lane_count)
        spare = _spare_streams[self.device]
        while len(self._streams) <= max((step.lane for step in schedule), default=0):
            self._streams.append(spare.pop() if spare else _PrivateStream(self.device))
        return schedule

    def take_turn(self) -> None:
        """Keep a call on another stream from overtaking the one before it."""
        if (handle := self.device.current_stream()) != self._last_handle:
            stream = torch.cuda.current_stream(self.device.place)
            if self._last_stream is not None:
                stream.wait_stream(self._last_stream)
            self._last_handle, self._last_stream = handle, stream

    def _issue(self, execution: Execution, schedule: list[lanes.LaneStep], trace: Trace) -> None:
        """Run each step on its lane's stream. The first stream is current before and after."""
        streams = [own.stream for own in self._streams]
        if not execution.allocate():
            raise torch.OutOfMemoryError("too little memory for a CUDA graph")
        sides = [streams[lane] for lane in {step.lane for step in schedule} - {0}]
        awaited, events = {at for step in schedule for at in step.waits}, dict[int, Any]()
        for side in sides:
            side.wait_stream(streams[0])
        try:
            for position, (step, lane, waits, releases) in enumerate(schedule):
                torch.cuda.set_stream(stream := streams[lane])
                for at in waits:
                    stream.wait_event(events[at])
                for buffer in releases:
                    execution.release(buffer)
                with _refusing_to_wait(lanes.may_do_anything(step, trace)):
                    execution.run_step(position)
                if position in awaited:
                    events[position] = stream.record_event()
        finally:
            torch.cuda.set_stream(streams[0])
            for side in sides:
                streams[0].wait_stream(side)

    @contextlib.contextmanager
    def _capturing(self, cublas_lanes: Collection[int]) -> Iterator[Any]:
        graph, current = torch.cuda.CUDAGraph(), torch.cuda.current_stream(self.device.place)
        stream, pool = self._streams[0].stream, self._first_graph and self._first_graph.pool()
        # The collector might destroy another CUDA graph, which would break this capture.
        with torch.cuda.stream(stream), collector_pause, warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The CUDA Graph is empty|Synchronization debug")
            # CUDA graphs that are running use cuBLAS's memory, and the seed that a capture writes.
            for lane, own in enumerate(self._streams):
                own.stream.wait_stream(current)
                if lane in cublas_lanes:
                    own.prepare_cublas()
                current.wait_stream(own.stream)
            graph.capture_begin(pool, capture_error_mode="thread_local")
            try:
                yield graph
            finally:
                graph.capture_end()
                current.wait_stream(stream)
        self._first_graph = self._first_graph or graph


def try_capturing(capture: Callable[[], None]) -> None:
    """Call a function that makes CUDA graphs, if that can be done. It may not get to its end."""

    def unseen() -> None:
        # The generator makes tensors for the first graph, and every later one writes them.
        with torch.inference_mode(False), dispatcher.BelowDispatch():
            capture()

    try:
        if not run_alone(unseen):
            _log.info("replaying without a CUDA graph: another thread's op did not end")
    except RuntimeError as error:
        _log.info("replaying without a CUDA graph: %s", error)


def _cublas_lanes(schedule: list[lanes.LaneStep]) -> set[int]:
    return {
        lane
        for step, lane, *_ in schedule
        if isinstance(step, LibraryStep)
        and may_call_cublas(step.signature.func.overloadpacket.__name__)
    }


@contextlib.contextmanager
def _refusing_to_wait(applies: bool = True) -> Iterator[None]:
    """Make an op that would wait for the GPU raise first, and so leave the capture in order.

    The setting is for every thread, so the caller holds the others back.
    """
    before = torch.cuda.get_sync_debug_mode()
    torch.cuda.set_sync_debug_mode("error" if applies else before)
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)
