"""Compile kernels side by side, in worker processes.

Threads would not do: LLVM serves one at a time, and much of Triton is Python. The thread that asks
compiles too, and takes whatever no worker has taken. So a worker that starts slowly, fails or dies
changes only the time.
"""

import contextlib
import functools
import logging
import math
import os
import queue
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any

from ruda_fusion.codegen.backend import Source
from ruda_fusion.codegen.threads import OUR_THREADS, is_our_thread

# A worker takes about as long to start as this many kernels take to compile.
KERNELS_PER_WORKER = 4
# Each takes 100 to 200 MB, and more would only wait for the longest kernel.
MAX_WORKERS = 15
# A worker ends after this long without work. A training step's passes come in several waves.
IDLE_SECONDS = 20.0

# The search path comes first, so that no file in the working folder can stand in for a module.
_PROGRAM = (
    "import sys; _, file, descriptor, parent, *sys.path[:] = sys.argv; import runpy; "
    "runpy.run_path(file)['serve'](int(descriptor), int(parent))"
)
_CPU_QUOTA = Path("/sys/fs/cgroup/cpu.max")

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Tool:
    """A compiler that workers can run too, and the machine that it compiles for, as plain data.

    The function's module must import nothing of this package's, and must have `import_compiler`.
    """

    function: Callable[[Any, Source], bytes]
    machine: Any

    def __call__(self, source: Source) -> bytes:
        return self.function(self.machine, source)


class _Jobs:
    """Sources that several threads take one by one, and the binaries that workers have made."""

    def __init__(self, sources: Sequence[Source]) -> None:
        # The longest come first, so that nobody starts on one when the others are nearly done.
        self.left = deque(sorted(enumerate(sources), key=lambda job: -len(job[1].text)))
        # A position with None is that of a source on which a worker has failed.
        self.answers: queue.SimpleQueue[tuple[int, bytes | None]] = queue.SimpleQueue()

    def take(self) -> tuple[int, Source] | None:
        try:
            return self.left.popleft()
        except IndexError:
            return None


def compile_all(
    compile_: Callable[[Source], bytes], sources: Sequence[Source]
) -> Iterator[tuple[int, bytes]]:
    """Yield each source's position with its binary, as soon as that is made."""
    jobs = _Jobs(sources)
    # Background compilation stays on its one thread, to leave the other cores to the program.
    if isinstance(compile_, Tool) and sources and not is_our_thread():
        pools = _pools_of(os.getpid())
        (pools.get(compile_) or pools.setdefault(compile_, _Pool(compile_))).offer(jobs)
    try:
        for _ in sources:
            if jobs.answers.empty() and (job := jobs.take()):
                yield job[0], compile_(job[1])
            else:
                at, binary = jobs.answers.get()
                yield at, binary or compile_(sources[at])
    finally:
        jobs.left.clear()


def expect(kernels: int) -> None:
    """Start workers for about this many kernels, so that they are ready when the passes are done.

    Only a compiler that this process has needed gets any, since the caches may have all the rest.
    """
    for pool in [] if is_our_thread() else list(_pools_of(os.getpid()).values()):
        pool.grow(kernels // KERNELS_PER_WORKER)


def usable_cores() -> int:
    """The cores that this process may use: those of its affinity, within a container's quota."""
    has_affinity = hasattr(os, "sched_getaffinity")
    cores = len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1
    with contextlib.suppress(OSError, ValueError):  # without a quota, the first word is "max"
        quota, period = map(int, _CPU_QUOTA.read_text().split())
        cores = min(cores, math.ceil(quota / period))
    return cores


class _Pool:
    """The workers of one tool. Each has a thread in this process, which feeds it."""

    def __init__(self, tool: Tool) -> None:
        self._tool = tool
        self._offers: queue.SimpleQueue[_Jobs] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._size = 0
        # How many kernels so far could have been compiled beside another.
        self._shareable = 0
        # A frozen program's executable is the program itself.
        self._can_start = bool(sys.executable) and not getattr(sys, "frozen", False)

    def offer(self, jobs: _Jobs) -> None:
        others = len(jobs.left) - 1
        self._shareable += others
        self.grow(min(others, self._shareable // KERNELS_PER_WORKER))
        for _ in range(min(others, self._size)):
            self._offers.put(jobs)

    def grow(self, size: int) -> None:
        # No thread can start once the main one has ended, or at the system's limit.
        with self._lock, contextlib.suppress(RuntimeError):
            while self._can_start and self._size < min(size, MAX_WORKERS, usable_cores() - 1):
                threading.Thread(target=self._run, name=f"{OUR_THREADS} pool", daemon=True).start()
                self._size += 1

    def _run(self) -> None:
        is_ready = False
        try:
            with _worker(self._tool) as connection:
                is_ready = True
                while True:
                    _feed(connection, self._offers.get(timeout=IDLE_SECONDS))
        except queue.Empty:
            pass
        except (OSError, EOFError) as error:
            _log.info("a worker has failed, so its kernels are compiled here: %r", error)
            self._can_start &= is_ready
        finally:
            with self._lock:
                self._size -= 1


def _feed(connection: Connection, jobs: _Jobs) -> None:
    while job := jobs.take():
        (at, source), binary = job, None
        try:
            connection.send({"name": source.name, "text": source.text, "options": source.options})
            binary = connection.recv_bytes()
        finally:
            jobs.answers.put((at, binary))


@contextlib.contextmanager
def _worker(tool: Tool) -> Iterator[Connection]:
    """A connection to a new worker that is ready. In a session of its own, it sees no Ctrl-C."""
    ours, theirs = Pipe()
    arguments = Path(__file__).with_name("worker.py"), theirs.fileno(), os.getpid(), *sys.path
    with ours:
        with theirs:
            process = subprocess.Popen(
                [sys.executable, "-c", _PROGRAM, *map(str, arguments)],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        try:
            module = sys.modules[tool.function.__module__]
            ours.send((module.__name__, module.__file__, tool.function.__name__, tool.machine))
            ours.recv_bytes()
            yield ours
        finally:
            process.kill()
            process.wait()


@functools.lru_cache(maxsize=1)
def _pools_of(process: int) -> dict[Tool, _Pool]:
    """A forked child gets pools of its own, since a fork copies no threads."""
    return {}
