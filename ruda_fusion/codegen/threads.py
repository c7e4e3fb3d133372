"""The thread pool for CPU kernels that cannot run on PyTorch's own OpenMP threads."""

import functools
import os
from concurrent.futures import ThreadPoolExecutor

# The prefix of the name of every thread that this package starts.
OUR_THREADS = "ruda_fusion"


def pool() -> ThreadPoolExecutor:
    """Return this process's pool. A forked child gets a new pool, since fork copies no threads."""
    return _pool_of(os.getpid())


@functools.lru_cache(maxsize=1)
def _pool_of(process: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix=OUR_THREADS)
