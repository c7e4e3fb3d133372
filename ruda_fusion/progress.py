"""Tell a person at a terminal what a long wait is for. A log gets nothing.

The note stands after the cursor, and is wiped before the program goes on. So the program's own
output, an unfinished line included, stays as it is.
"""

import contextlib
import os
import sys
import threading
import time
from collections.abc import Iterator
from typing import TextIO

# A shorter wait is not shown.
PATIENCE_SECONDS = 2.0
# A model's first call compiles in many short spells. They are one wait if no gap is longer.
MAX_GAP_SECONDS = 1.0
REFRESH_SECONDS = 0.2

# Save the cursor and stop wrapping, so that a long line cannot scroll; then undo both.
_NOTE = "\x1b7\x1b[?7l\x1b[K{}\x1b[?7h\x1b8"
_WIPE = "\x1b[K"


class _Wait:
    """The latest wait of the process, and the kernels that it has been for."""

    def __init__(self) -> None:
        self.start = self.end = -MAX_GAP_SECONDS
        self.kernels = self.compiled = 0
        # Only the thread that holds it shows the wait.
        self.lock = threading.Lock()

    def text(self) -> str | None:
        if (seconds := time.monotonic() - self.start) < PATIENCE_SECONDS:
            return None
        kernels = f"{self.compiled} of {self.kernels} kernels so far, " if self.kernels else ""
        return f"ruda_fusion is compiling: {kernels}{seconds:.0f} s"


_wait = _Wait()


def count(kernels: int = 0, compiled: int = 0) -> None:
    """Count kernels that are to be compiled, and those that have been."""
    _wait.kernels += kernels
    _wait.compiled += compiled


@contextlib.contextmanager
def compiling() -> Iterator[None]:
    """The program waits for the compiler during this block."""
    if not (terminal := _terminal()) or not _wait.lock.acquire(blocking=False):
        yield
        return
    if time.monotonic() - _wait.end > MAX_GAP_SECONDS:
        _wait.start, _wait.kernels, _wait.compiled = time.monotonic(), 0, 0
    is_over = threading.Event()
    thread = threading.Thread(target=_show, args=[terminal, is_over], name="ruda_fusion progress")
    try:
        with contextlib.suppress(RuntimeError):  # no thread can start once the main one has ended
            thread.start()
        yield
    finally:
        is_over.set()
        _wait.end = time.monotonic()
        _wait.lock.release()
        if thread.ident:
            thread.join()


def _terminal() -> TextIO | None:
    with contextlib.suppress(AttributeError, ValueError):  # there is no stream, or it is closed
        if sys.stderr.isatty() and os.environ.get("TERM") != "dumb":
            return sys.stderr
    return None


def _show(terminal: TextIO, is_over: threading.Event) -> None:
    text = None
    with contextlib.suppress(OSError, ValueError):  # the terminal has been closed
        while not is_over.is_set():
            if text := _wait.text():
                print(_NOTE.format(text), end="", file=terminal, flush=True)
            is_over.wait(REFRESH_SECONDS)
        if text:
            print(_WIPE, end="", file=terminal, flush=True)
