"""Measuring in another process, so that a crash or a broken CUDA context costs one workload."""

import gc
import importlib
import traceback
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass

import torch

from benchmarks.processes import start_method
from ruda_fusion import context
from ruda_fusion.cli.bench import timing
from ruda_fusion.cli.bench.workload import choose_device, one_line


@dataclass(frozen=True)
class Failure:
    error: str
    process_is_lost: bool


class Worker:
    """One process, replaced only when it has to be: starting one takes seconds."""

    def __init__(self, device):
        self._device = device
        self._pool = self._new_pool()

    def warm_up(self):
        """Begin, without waiting, what the first measurement would wait for."""
        self._pool.submit(attempt, self._device, _warm_up, self._device)

    def run(self, task, *args):
        """What `task(*args)` returns, or a Failure."""
        try:
            result = self._pool.submit(attempt, self._device, task, *args).result()
        except BrokenProcessPool:
            result = Failure("its process died", process_is_lost=True)
        if isinstance(result, Failure) and result.process_is_lost:
            self.close()
            self._pool = self._new_pool()
        return result

    def close(self):
        self._pool.shutdown(cancel_futures=True)

    def _new_pool(self):
        return ProcessPoolExecutor(1, start_method(), initializer=_begin, initargs=(self._device,))


def forget_sizes():
    context.engine.forget_plans()


def _begin(device):
    choose_device(device)
    gc.freeze()  # or the collection after each task would walk through all of PyTorch


def _warm_up(device):
    importlib.import_module("torch._dynamo")  # dispatch modes and the profiler would
    timing.gpu_times({"fill": lambda: torch.ones(1, device=device)}, device, calls=1)
    gc.freeze()


def attempt(device, task, *args):
    """Run a task, and leave the device's memory free for the next."""
    result = error = None
    try:
        result = task(*args)
    except Exception as raised:
        traceback.print_exc()
        error = one_line(raised)
    try:
        gc.collect()
        timing.synchronize(device)
        torch.cuda.empty_cache()
    except RuntimeError as raised:  # after a bad address every CUDA call fails
        return Failure(error or one_line(raised), process_is_lost=True)
    return Failure(error, process_is_lost=False) if error else result
