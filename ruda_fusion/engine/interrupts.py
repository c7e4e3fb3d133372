"""Signal handlers and finalizers may use any tensor, so they wait while a flush is half done."""

import _signal  # type: ignore[import-not-found]
import contextlib
import gc
import signal
import threading
from collections.abc import Callable
from typing import Any

_NUMBERS = list(map(int, signal.valid_signals()))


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


def uninterrupted(work: Callable[[], Any]) -> None:
    """Do some work with the garbage collector off, and deliver any signals only afterwards."""
    caught: list[tuple[Any, int, Any]] = []
    with contextlib.ExitStack() as restore:
        restore.callback(_deliver, caught)
        restore.enter_context(collector_pause)
        if threading.current_thread() is threading.main_thread():
            # `signal`'s own functions spend microseconds on converting to enums.
            for number, handler in zip(_NUMBERS, map(_signal.getsignal, _NUMBERS), strict=True):
                if callable(handler):
                    restore.callback(_signal.signal, number, handler)
                    _signal.signal(number, lambda *args, h=handler: caught.append((h, *args)))
        work()


def _deliver(caught: list[tuple[Any, int, Any]]) -> None:
    while caught:
        handler, number, frame = caught.pop(0)
        handler(number, frame)
