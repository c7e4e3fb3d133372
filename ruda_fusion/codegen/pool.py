"""Compile kernels side by side, in worker processes.

Threads would not do: LLVM serves one at a time, and much of Triton is Python. Workers can be given
kernels ahead of need, while the passes go on. A thread that needs a kernel which no worker makes
compiles it itself. So a worker that starts slowly, fails or dies changes only the time.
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
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any

from ruda_fusion.caching.lru import Lru
from ruda_fusion.codegen.backend import Source
from ruda_fusion.codegen.threads import OUR_THREADS, is_our_thread

# A worker takes about as long to start as this many kernels take to compile.
KERNELS_PER_WORKER = 4
# Each takes 100 to 200 MB, and more would only wait for the longest kernel.
MAX_WORKERS = 15
# A worker ends after this long without work. A training step's passes come in several waves.
IDLE_SECONDS = 20.0
# With so many workers, a thread that waits does not compile. It would hold the GIL, which is needed
# to feed them.
ENOUGH_WORKERS = 4
# It looks this often whether they are still there.
POLL_SECONDS = 0.05
# So many kernels that were started ahead of need are kept until they are asked for.
MAX_AHEAD = 4096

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


class _Job:
    """One kernel. Whichever thread takes it first sees to it."""

    def __init__(self, source: Source) -> None:
        self.source, self.done = source, threading.Event()
        self._takers: list[object] = []
        # It stays None if compiling has failed. Whoever needs the kernel then meets the error anew.
        self.binary: bytes | None = None

    def __lt__(self, other: "_Job") -> bool:
        """The longest come first, so that nobody starts on one when the others are nearly done."""
        return len(self.source.text) > len(other.source.text)

    def run(self, compile_: Callable[[Source], bytes]) -> None:
        """Compile it, unless another thread has taken it."""
        me = object()
        # Unlike a lock, the list tells who has it even if Ctrl-C comes right after the taking.
        try:
            self._takers.append(me)
            if self._takers[0] is me:
                self.binary = compile_(self.source)
        finally:
            if self._takers[:1] == [me]:
                self.done.set()

    @property
    def is_taken(self) -> bool:
        return bool(self._takers)


def compile_ahead(compile_: Callable[[Source], bytes], sources: Mapping[str, Source]) -> None:
    """Have workers start on the sources. `compile_all` will know them by the same keys."""
    if sources and (pool := _pool_for(compile_)):
        pool.offer(sources)


def compile_all(
    compile_: Callable[[Source], bytes], sources: Mapping[str, Source]
) -> Iterator[tuple[str, bytes]]:
    """Yield each source's key with its binary, as that is made."""
    if not sources or (pool := _pool_for(compile_)) is None:
        yield from ((key, compile_(source)) for key, source in sources.items())
        return
    jobs = pool.offer(sources)
    try:
        for key, job in jobs.items():
            yield key, pool.result_of(job) or compile_(job.source)
    finally:
        pool.withdraw(jobs)


def is_busy() -> bool:
    """Whether workers have kernels in hand."""
    return any(pool.is_busy() for pool in list(_pools_of(os.getpid()).values()))


def expect(compile_: Tool, kernels: int) -> None:
    """Start workers for about this many kernels, so that they are ready when the passes end."""
    if pool := _pool_for(compile_):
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
        self._queue: queue.PriorityQueue[_Job] = queue.PriorityQueue()
        self._jobs: Lru[str, _Job] = Lru(MAX_AHEAD)
        self._lock = threading.Lock()
        # The workers, and those of them that have answered.
        self._size = self._ready = 0
        # How many kernels so far could have been compiled beside another.
        self._shareable = 0
        # A frozen program's executable is the program itself.
        self._can_start = bool(sys.executable) and not getattr(sys, "frozen", False)

    def offer(self, sources: Mapping[str, Source]) -> dict[str, _Job]:
        """The job for each source. Those that it does not have yet join the queue."""
        jobs = {}
        for key, source in sorted(sources.items(), key=lambda item: -len(item[1].text)):
            if (job := self._jobs.get(key)) is None:
                job = self._jobs[key] = _Job(source)
                self._shareable += not self._queue.empty()
                self._queue.put(job)
            jobs[key] = job
        self.grow(min(self._queue.qsize() - 1, self._shareable // KERNELS_PER_WORKER))
        return jobs

    def result_of(self, job: _Job) -> bytes | None:
        """Wait for a job. Unless there are workers enough, compile it or others meanwhile."""
        while not job.done.is_set():
            is_left_to_workers = self._ready >= ENOUGH_WORKERS and not self._queue.empty()
            if is_left_to_workers or not self._help_with(job):
                job.done.wait(POLL_SECONDS)
        return job.binary

    def _help_with(self, awaited: _Job) -> bool:
        """Compile the job here, or the next if it is taken. Returns False if none is left."""
        try:
            job = self._queue.get_nowait() if awaited.is_taken else awaited
        except queue.Empty:
            return False
        with contextlib.suppress(Exception):
            job.run(self._tool)
        return True

    def withdraw(self, jobs: Mapping[str, _Job]) -> None:
        """Forget the jobs. After an error, nobody starts on those that are left."""
        for key, job in jobs.items():
            job.run(lambda _: b"")
            self._jobs.discard(key)
        # Without workers nothing would empty the queue. Whoever needs a job in it then runs that.
        with contextlib.suppress(queue.Empty):
            while not self._size:
                self._queue.get_nowait()

    def is_busy(self) -> bool:
        return self._size > 0 and any(not job.done.is_set() for job in self._jobs.values())

    def grow(self, size: int) -> None:
        if size <= self._size:
            return
        # No thread can start once the main one has ended, or at the system's limit.
        with self._lock, contextlib.suppress(RuntimeError):
            while self._can_start and self._size < min(size, MAX_WORKERS, usable_cores() - 1):
                threading.Thread(target=self._run, name=f"{OUR_THREADS} pool", daemon=True).start()
                self._size += 1

    def _run(self) -> None:
        is_ready = False
        try:
            with _worker(self._tool) as connection:
                with self._lock:
                    is_ready, self._ready = True, self._ready + 1
                while True:
                    self._queue.get(timeout=IDLE_SECONDS).run(functools.partial(_ask, connection))
        except queue.Empty:
            pass
        except (OSError, EOFError) as error:
            _log.info("a worker has failed, so its kernels are compiled here: %r", error)
            self._can_start &= is_ready
        finally:
            with self._lock:
                self._size, self._ready = self._size - 1, self._ready - is_ready


def _ask(connection: Connection, source: Source) -> bytes:
    connection.send({"name": source.name, "text": source.text, "options": source.options})
    return connection.recv_bytes()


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


def _pool_for(compile_: Callable[[Source], bytes]) -> _Pool | None:
    """Background compilation stays on its one thread, to leave the other cores to the program."""
    if not isinstance(compile_, Tool) or is_our_thread():
        return None
    pools = _pools_of(os.getpid())
    return pools.get(compile_) or pools.setdefault(compile_, _Pool(compile_))


@functools.lru_cache(maxsize=1)
def _pools_of(process: int) -> dict[Tool, _Pool]:
    """A forked child gets pools of its own, since a fork copies no threads."""
    return {}
