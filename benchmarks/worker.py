"""Measuring in another process, so that a crash or a broken CUDA context costs one workload."""

import gc
import multiprocessing
import traceback
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass

import torch

from ruda_fusion.bench import timing
from ruda_fusion.bench.workload import choose_device, one_line


@dataclass(frozen=True)
class Failure:
    error: str
    process_is_lost: bool


def process_pool(size, device):
    # CUDA does not survive a fork.
    spawn = multiprocessing.get_context("spawn")
    return ProcessPoolExecutor(size, spawn, initializer=choose_device, initargs=(device,))


class Worker:
    """One process, replaced only when it has to be: starting one takes seconds."""

    def __init__(self, device):
        self._device = device
        self._pool = process_pool(1, device)

    def run(self, task, *args):
        """What `task(*args)` returns, or a Failure."""
        result = outcome(self._pool.submit(attempt, self._device, task, *args))
        if isinstance(result, Failure) and result.process_is_lost:
            self.close()
            self._pool = process_pool(1, self._device)
        return result

    def close(self):
        self._pool.shutdown(cancel_futures=True)


def outcome(future):
    try:
        return future.result()
    except BrokenProcessPool:
        return Failure("its process died", process_is_lost=True)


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
