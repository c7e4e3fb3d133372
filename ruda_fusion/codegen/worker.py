"""The program of a worker process, which compiles kernels for `pool.py`.

It is run by its path, and loads one toolchain's module by its path too. So it imports neither
PyTorch, nor this package, nor the user's script, which therefore needs no `__main__` guard.
"""

import importlib.util
import os
import threading
import time
from multiprocessing.connection import Connection
from types import SimpleNamespace
from typing import Any

POLL_SECONDS = 0.1


def serve(descriptor: int, parent: int) -> None:
    """Answer each source with its binary. Any error ends the process, and the parent takes over."""
    threading.Thread(target=_end_with, args=[parent], daemon=True).start()
    connection = Connection(descriptor)
    name, path, function, machine = connection.recv()
    spec: Any = importlib.util.spec_from_file_location(name, path)
    toolchain = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(toolchain)
    toolchain.import_compiler()
    connection.send_bytes(b"ready")
    while True:
        source = SimpleNamespace(**connection.recv())
        connection.send_bytes(getattr(toolchain, function)(machine, source))


def _end_with(parent: int) -> None:
    """The connection would not tell in the middle of a kernel, or while a fork has a copy of it."""
    while os.getppid() == parent:
        time.sleep(POLL_SECONDS)
    os._exit(0)
