"""Signal handlers and finalizers may use any tensor, so they wait while a flush is half done."""

import _signal  # type: ignore[import-not-found]
import contextlib
import signal
import threading
from collections.abc import Callable
from typing import Any

from ruda_fusion.engine.collector import collector_pause

_NUMBERS = list(map(int, signal.valid_signals()))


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
