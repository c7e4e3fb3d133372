"""The threads that kernels run on, where they cannot use PyTorch's."""

import functools
import os
from concurrent.futures import ThreadPoolExecutor


def pool() -> ThreadPoolExecutor:
    """One for each process, since a fork copies no threads."""
    return _pool_of(os.getpid())


@functools.lru_cache(maxsize=1)
def _pool_of(process: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="ruda_fusion")
