"""A mode sees only its own thread. While another may touch tensors, nothing can stay pending."""

import _thread
import sys
import threading
import traceback
from typing import Any

from ruda_fusion.codegen.threads import OUR_THREADS

# Threads that touch no tensors, by the module of their target or else of their class.
_HARMLESS = (
    *("tqdm", "rich", "tensorboard", "torch.utils.tensorboard", "wandb"),
    *("ipykernel", "IPython", "jupyter_client", "zmq", "debugpy", "pydevd", "_pydevd_bundle"),
    *("execnet", "xdist", "pytest_timeout"),
    *("multiprocessing.queues", "concurrent.futures.process", "torch._inductor"),
    *("huggingface_hub", "transformers.safetensors_conversion"),
)


class Threads:
    def __init__(self) -> None:
        self._count = 0
        self._other: str | None = None
        # A thread that `threading` did not start may not have begun to count yet.
        self.unlisted = False

    def forget(self) -> None:
        """One thread may have ended and another begun, leaving the count as it was."""
        self._count = -1

    def other(self) -> str | None:
        """The name of a thread that may touch tensors, besides the main one."""
        count = _thread._count()
        if count != self._count:
            self._count, self._other = count, _find_other() if count else None
        return self._other or ("unnamed" if self.unlisted else None)


def _find_other() -> str | None:
    listed = {t.ident: t for t in threading.enumerate() if type(t).__name__ != "_DummyThread"}
    for thread in listed.values():
        ours = thread.name.startswith(OUR_THREADS)
        if thread is not threading.main_thread() and not ours and not _is_harmless(_module(thread)):
            return thread.name
    frames = sys._current_frames()
    # Holding this very frame would be a cycle, which keeps every caller's tensors alive.
    del frames[threading.get_ident()]
    for ident, frame in frames.items():
        # Autograd's own threads have frames while they run Python, and they see the mode.
        if ident not in listed:
            *_, (first, _) = traceback.walk_stack(frame)
            module = first.f_globals.get("__name__", "")
            if not _is_harmless(module) and not module.startswith("ruda_fusion"):
                return f"thread {ident}"
    return None


def _module(thread: threading.Thread) -> str:
    target: Any = getattr(thread, "_target", None) or getattr(thread, "function", type(thread))
    return getattr(target, "__module__", None) or ""


def _is_harmless(module: str) -> bool:
    return any(module == name or module.startswith(f"{name}.") for name in _HARMLESS)
