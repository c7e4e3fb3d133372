"""What is asked of Python's garbage collector: to pause, and to wait while a large model starts."""

import functools
import gc
import threading
from typing import Any

from ruda_fusion.engine import dispatcher

# A full collection waits for so many more of the middle generation. A start causes about ten.
_HEAD_START = 32


class _CollectorPause:
    """Turns the garbage collector off.

    It has one switch, so the last thread out turns it back on.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._threads: list[int] = []
        self._was_on = False

    def __enter__(self) -> None:
        with self._lock:
            if not self._threads:
                self._was_on = gc.isenabled()
            self._threads.append(threading.get_ident())
            gc.disable()

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._threads.remove(threading.get_ident())
            if self._was_on and not self._threads:
                gc.enable()

    def after_fork(self) -> None:
        self._lock = threading.RLock()
        if self._was_on and self._threads and threading.get_ident() not in self._threads:
            gc.enable()
        self._threads = [thread for thread in self._threads if thread == threading.get_ident()]


collector_pause = _CollectorPause()


@functools.cache
def put_off_a_full_collection() -> None:
    """Let the next full collection come later than it would, once in a process.

    The start of a large model makes some 200,000 objects that stay. That would set off a search of
    all the process's objects, which takes a third of a second and finds none of them dead. Young
    objects are collected as ever, and the thresholds are restored at the next full collection.
    """
    *young, old = usual = gc.get_threshold()
    if not old:  # this collector is incremental, or the program has its own plan
        return
    raised = (*young, max(old, gc.get_count()[2]) + _HEAD_START)

    def restore(phase: str, details: dict[str, Any]) -> None:
        if details["generation"] == 2 and gc.get_threshold() == raised:
            gc.set_threshold(*usual)

    dispatcher.hide_from_torch_compile(restore)
    gc.callbacks.append(restore)
    gc.set_threshold(*raised)
