"""Filling the compilers' disk caches from several processes at once."""

import collections
import contextlib
import itertools
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from benchmarks.models import TRAINING
from benchmarks.sweeps import HUGE
from benchmarks.wide import WIDE
from benchmarks.worker import Failure, Worker, forget_sizes
from ruda_fusion.cli.bench.measure import FUSED, peer_call
from ruda_fusion.cli.bench.workload import Workload

# Estimates for one process at full size. If one runs out, its workload is only compiled later.
_GPU_BYTES = 8e9
_GPU_BYTES_OF = (
    dict.fromkeys(WIDE.values(), 3e9) | dict.fromkeys(HUGE, 12e9) | dict.fromkeys(TRAINING, 40e9)
)


def jobs_that_fit(builders, free_bytes):
    """How many can run at once, even if they are the largest ones."""
    needs = [_GPU_BYTES_OF.get(build, _GPU_BYTES) for build in builders]
    return sum(total <= free_bytes for total in itertools.accumulate(sorted(needs, reverse=True)))


def precompile(builders, contenders, device, settings, jobs):
    jobs = min(jobs, len(builders))
    if jobs < 2 or not contenders:
        return
    if device.startswith("cuda"):
        jobs = min(jobs, jobs_that_fit(builders.values(), torch.cuda.mem_get_info(device)[0]))
        if jobs < 2:
            return
    print(f"compiling for {', '.join(contenders)} in {jobs} processes", file=sys.stderr)
    threads = max(1, (os.cpu_count() or 1) // jobs)
    waiting = collections.deque(builders.items())

    def work():
        # A worker each, since a pool of several is lost with any one of its processes.
        with contextlib.closing(Worker(device)) as worker, contextlib.suppress(IndexError):
            while True:
                name, build = waiting.popleft()
                result = worker.run(
                    _compile, Workload(build, device), contenders, settings, threads
                )
                if isinstance(result, Failure):
                    print(f"compiling {name} failed: {result.error}", file=sys.stderr)

    with _tuning_discarded(contenders), ThreadPoolExecutor(jobs) as pool:
        try:
            for future in [pool.submit(work) for _ in range(jobs)]:
                future.result()
        finally:
            waiting.clear()


def _compile(workload, contenders, settings, threads):
    fn, args = built = workload.fresh()
    for name in contenders:
        if name == FUSED:
            forget_sizes()
            settings.context()(fn)(*args)
            continue
        from torch._inductor import config

        config.compile_threads = threads
        call = peer_call(name, built)
        try:
            # An optimizer's second step is another program than its first.
            call()
            call()
        finally:
            torch.compiler.reset()


@contextlib.contextmanager
def _tuning_discarded(contenders):
    """Block sizes timed on a shared GPU would be unfair to a peer: it picks them again, alone.

    What coordinate descent finds is kept in the same files.
    """
    if contenders == [FUSED]:
        yield
        return
    before = _tuning_results()
    try:
        yield
    finally:
        for path in _tuning_results() - before:
            path.unlink(missing_ok=True)


def _tuning_results():
    from torch._inductor.runtime.cache_dir_utils import cache_dir

    return set(Path(cache_dir()).glob("*/*.best_config"))
