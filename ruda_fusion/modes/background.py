"""`background=True`: ops run in PyTorch, while one thread compiles their kernels."""

import atexit
import os
import queue
import sys
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from ruda_fusion.codegen.threads import OUR_THREADS
from ruda_fusion.compiler import Compilation, warn_of
from ruda_fusion.engine.callbacks import Compile
from ruda_fusion.trace.plan import Compiled, Template
from ruda_fusion.trace.trace import Trace

WAITING = "its kernels are being compiled"
MAX_JOBS = 256
# The compiler is mostly Python. Every op of the program lets go of the interpreter's lock, and by
# default would wait 5 ms to get it back.
SWITCH_SECONDS = 2e-5


def in_background(compile_: Compile, trace: Trace, samples: Sequence[Sequence[int]]) -> Compiled:
    """A template that runs the ops in PyTorch, with a hook that puts the real one in its place."""
    waiting = Compilation(trace, samples).unfused(WAITING)
    finished: list[Template] = []
    given_to: _Worker | None = None

    def job() -> None:
        try:
            finished.append(compile_(trace, samples).template)
        except Exception as error:
            # Even with a named backend: the program has long gone on, and has its results.
            finished.append(replace(waiting, eager_reason="compiling failed"))
            warn_of(error)

    def poll(*_: Any) -> Template | None:
        nonlocal given_to
        if finished:
            return finished[0]
        if given_to is not worker() and worker().offer(job):
            given_to = worker()
        return None

    return Compiled(replace(waiting, before_run=poll))


class _Worker:
    """The thread that compiles, with its queue of jobs."""

    def __init__(self) -> None:
        self.jobs: queue.Queue[Callable[[], None]] = queue.Queue(MAX_JOBS)
        # Neither a fork nor the end of the program may come in the middle of a job.
        self._make_locks()
        atexit.register(self._hold)
        if hasattr(os, "register_at_fork"):
            # Hooks that are added later run first, so the engine is not locked while this one
            # waits.
            os.register_at_fork(
                before=self._hold,
                after_in_parent=lambda: self._busy.release(),
                after_in_child=self._make_locks,
            )
        threading.Thread(target=self._work, name=f"{OUR_THREADS} compiler", daemon=True).start()

    def offer(self, job: Callable[[], None]) -> bool:
        try:
            self.jobs.put_nowait(job)
        except queue.Full:
            return False
        return True

    def _hold(self) -> None:
        """Wait for the job that is under way. Whoever waits here comes before the next job."""
        with self._turn:
            self._busy.acquire()

    def _make_locks(self) -> None:
        self._busy, self._turn = threading.RLock(), threading.Lock()

    def _work(self) -> None:
        while True:
            job = self.jobs.get()
            self._hold()
            usual = sys.getswitchinterval()
            sys.setswitchinterval(min(usual, SWITCH_SECONDS))
            try:
                job()
            except Warning:
                pass  # warnings are errors here, and there is nobody to raise one to
            finally:
                sys.setswitchinterval(usual)
                self._busy.release()
                self.jobs.task_done()


_workers: dict[int, _Worker] = {}


def worker() -> _Worker:
    """This process's worker, since a fork copies no threads. Callers hold the engine's lock."""
    return _workers.get(os.getpid()) or _workers.setdefault(os.getpid(), _Worker())
