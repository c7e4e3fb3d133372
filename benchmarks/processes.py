"""How workers are started. This imports no PyTorch, so that both can import it at once."""

import multiprocessing
import sys


def start_method():
    """CUDA does not survive a fork, so workers come from a server that has only imported torch."""
    if sys.platform != "linux":
        return multiprocessing.get_context("spawn")
    from multiprocessing import forkserver

    forkserver.set_forkserver_preload(["torch"])
    forkserver.ensure_running()
    return multiprocessing.get_context("forkserver")
