"""The threads that kernels run on, where they cannot use PyTorch's."""

import functools
import os
from concurrent.futures import ThreadPoolExecutor

# The start of the name of each thread that this package starts.
OUR_THREADS = "ruda_fusion"


def pool() -> ThreadPoolExecutor:
    """One for each process, since a fork copies no threads."""
    return _pool_of(os.getpid())


@functools.lru_cache(maxsize=1)
def _pool_of(process: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix=OUR_THREADS)
