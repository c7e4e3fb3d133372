"""What is asked of Python's garbage collector: to pause, and to wait while a large model starts."""

import gc
import threading

from ruda_fusion.engine import binary

# A full collection waits for this many more collections of the middle generation than usual. The
# start of a large model causes about ten.
_EXTRA_COLLECTIONS = 32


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


_has_put_off = False


def put_off_a_full_collection() -> None:
    """Let the next full collection come later than it would. Only a process's first call counts.

    The start of a large model makes some 200,000 objects that stay. That would set off a search of
    all the process's objects, which takes a third of a second and finds none of ours dead. Young
    objects are collected as ever, and the threshold is restored at the next full collection.
    """
    global _has_put_off
    first, second, usual = gc.get_threshold()
    if _has_put_off or not usual:  # an incremental collector has no third threshold
        return
    _has_put_off, raised = True, max(usual, gc.get_count()[2]) + _EXTRA_COLLECTIONS
    gc.callbacks.append(binary.module.threshold_restorer(raised, usual))
    gc.set_threshold(first, second, raised)
