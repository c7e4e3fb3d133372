"""Signal handlers and finalizers may use any tensor, so they wait while a flush is half done."""

import _signal  # type: ignore[import-not-found]
import contextlib
import gc
import signal
import threading
from collections.abc import Callable
from typing import Any

_NUMBERS = list(map(int, signal.valid_signals()))


def uninterrupted(work: Callable[[], Any]) -> None:
    caught: list[tuple[Any, int, Any]] = []
    with contextlib.ExitStack() as restore:
        restore.callback(_deliver, caught)
        if gc.isenabled():
            restore.callback(gc.enable)
            gc.disable()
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
