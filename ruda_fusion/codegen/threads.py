"""The thread pool for numpy's kernels, and the name by which we know our own threads."""

import contextlib
import functools
import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

# The prefix of the name of every thread that this package starts.
OUR_THREADS = "ruda_fusion"


def is_our_thread() -> bool:
    """Whether the package has started this thread, so that the program is not waiting for it."""
    return threading.current_thread().name.startswith(OUR_THREADS)


def map_in_threads(work: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """Do the work for each item. This thread takes the first, and any that the pool refuses.

    A pool refuses all work once the program's main thread has ended, though others may go on.
    """
    futures: dict[int, Future[Result]] = {}
    try:
        with contextlib.suppress(RuntimeError):
            for at in range(1, len(items)):
                futures[at] = _pool_of(os.getpid()).submit(work, items[at])
        own = {at: work(item) for at, item in enumerate(items) if at not in futures}
    finally:
        # Wait even after an error: the other threads write to memory that the caller may free.
        wait(futures.values())
    return [own[at] if at in own else futures[at].result() for at in range(len(items))]


@functools.lru_cache(maxsize=1)
def _pool_of(process: int) -> ThreadPoolExecutor:
    """A forked child gets a new pool, since a fork copies no threads."""
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix=OUR_THREADS)
