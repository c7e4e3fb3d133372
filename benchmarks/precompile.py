"""Filling torch.compile's disk cache from several processes at once."""

import itertools
import os
import sys
from concurrent.futures import as_completed
from pathlib import Path

import torch

from benchmarks.models import TRAINING
from benchmarks.worker import Failure, attempt, outcome, process_pool
from ruda_fusion.bench.measure import compiled_call
from ruda_fusion.bench.workload import Workload

# Estimates for one process at full size. If one runs out, its workload is only compiled later.
_GPU_BYTES = 8e9
_GPU_BYTES_FOR_TRAINING = 40e9


def jobs_that_fit(builders, free_bytes):
    """How many can run at once, even if they are the largest ones."""
    needs = [_GPU_BYTES_FOR_TRAINING if build in TRAINING else _GPU_BYTES for build in builders]
    return sum(total <= free_bytes for total in itertools.accumulate(sorted(needs, reverse=True)))


def precompile(builders, device, jobs):
    jobs = min(jobs, len(builders))
    if device.startswith("cuda"):
        jobs = min(jobs, jobs_that_fit(builders, torch.cuda.mem_get_info(device)[0]))
    if jobs < 2:
        return
    print(f"torch.compile: filling its cache from {jobs} processes", file=sys.stderr)
    threads = max(1, (os.cpu_count() or 1) // jobs)
    tuned_before = _tuning_results()
    pool = process_pool(jobs, device)
    try:
        names = {
            pool.submit(attempt, device, _compile, Workload(build, device), threads): build.__name__
            for build in builders
        }
        for future in as_completed(names):
            result = outcome(future)
            state = f"failed: {result.error}" if isinstance(result, Failure) else "compiled"
            print(f"torch.compile: {names[future]} {state}", file=sys.stderr)
    finally:
        pool.shutdown(cancel_futures=True)
        # Block sizes timed on a shared GPU would be unfair to it: it picks them again, alone.
        for path in _tuning_results() - tuned_before:
            path.unlink(missing_ok=True)


def _compile(workload, threads):
    from torch._inductor import config

    config.compile_threads = threads
    call = compiled_call(workload.fresh())
    # An optimizer's second step is another program than its first.
    call()
    call()
    torch.compiler.reset()


def _tuning_results():
    from torch._inductor.runtime.cache_dir_utils import cache_dir

    return set(Path(cache_dir()).glob("*/*.best_config"))
