"""The engine of this process: starting it, entering and leaving contexts, and forks."""

import atexit
import os
import threading
from collections.abc import Callable
from types import MethodType
from typing import Any

from ruda_fusion.engine import barriers, binary, limits
from ruda_fusion.engine.build import EngineUnavailable
from ruda_fusion.engine.callbacks import NOT_RECORDING, Compiler, CompilerCallbacks, SharedConstants
from ruda_fusion.engine.collector import collector_pause
from ruda_fusion.notices import warn_once
from ruda_fusion.trace.options import Options

# What the engine's `enter` takes after a context's journal: the number of the options, whether to
# note lines, whether to replay, the dry run that begins, whether it is a pause, and whether it is
# for every thread. It is a plain tuple, since a context around one small call feels the making of a
# named one.
ScopeSettings = tuple[int, bool, bool, Any, bool, bool]


class _Leave:
    """A context's `__exit__`. It does nothing until the engine has started.

    A signal handler may raise as soon as a Python function begins, which would leave the context
    open for good. So this calls the engine's C function directly. It looks that function up only
    when it is called, since `with` fetches `__exit__` before `__enter__` has started the engine.
    """

    def __get__(self, context: Any, owner: Any = None) -> Callable[..., None]:
        return self if context is None else MethodType(self, context)

    def __call__(self, *_: Any) -> None:
        pass


leave = _Leave()


class Engine:
    """The C++ engine, with the compiler that it asks. A process has one.

    `on_start` is given the engine's module, just before that comes into use.
    """

    def __init__(self, compiler: Compiler, on_start: Callable[[Any], None] | None = None) -> None:
        self._callbacks, self._on_start = CompilerCallbacks(compiler), on_start
        self._loader: binary.Loader | None = None
        self._lock = threading.RLock()
        # Why it will not start, once that is known.
        self.problem: str | None = None
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._forget_the_build)

    def is_available(self, wait: bool = True) -> bool:
        """Start the engine if it has not started. If it cannot, warn once and return False.

        Without `wait` it also returns False for as long as the engine is being built.
        """
        if binary.module is None and self.problem is None and self._lock.acquire(blocking=wait):
            try:
                if self.problem is None:
                    self._start(wait)
            except EngineUnavailable as problem:
                self.problem = str(problem)
                warn_once(f"ruda_fusion runs plain PyTorch, because {problem}")
            finally:
                self._lock.release()
        return binary.module is not None

    def require(self, retry: bool = False) -> None:
        """Start the engine, or raise `EngineUnavailable`. `retry` forgets an earlier failure."""
        with self._lock:
            if retry and binary.module is None:
                self._loader = binary.Loader()
                if not self._loader.build.is_ready():
                    self._loader.build.forget()
            self._start(wait=True)

    @property
    def path(self) -> str:
        return binary.module.__file__

    def _start(self, wait: bool) -> None:
        if binary.module is None:
            self._loader = self._loader or binary.Loader()
            if module := self._loader.load(wait):
                self.start_with(module)

    def start_with(self, module: Any) -> None:
        """Ctrl-C waits for this, since half an engine would be worse than none."""

        def start() -> None:
            module.start(self._callbacks, SharedConstants())
            module.set_limits(limits)
            barriers.install(module)
            if self._on_start:
                self._on_start(module)
            setattr(_Leave, "__call__", staticmethod(module.leave))  # noqa: B010
            os.register_at_fork(
                before=_before_fork, after_in_parent=module.unlock, after_in_child=_after_fork
            )
            atexit.register(module.disable)
            binary.module = module

        self._callbacks.run_uninterrupted(start)

    def scope_for(self, options: Options | None, dry_run: Any = None) -> ScopeSettings:
        """Without options, nothing in the scope is recorded."""
        if options is None:
            return NOT_RECORDING, False, False, dry_run, False, False
        number = self._callbacks.number_of(options)
        return number, options.lines, options.replay, dry_run, False, False

    def options_of(self, number: int) -> Options | None:
        """The options that the engine knows by this number."""
        return self._callbacks.options_of(number)

    def enable(self, journal: Any, options: Options | None) -> None:
        """Open a scope for every thread that has none of its own."""
        self._callbacks.note_calls_of_other_threads()
        *settings, _ = self.scope_for(options)
        binary.module.enter(journal, *settings, True)

    def forget_plans(self) -> None:
        """Drop all that has been inferred and compiled, and read `limits` anew.

        Then new sizes are constants again, as in a new process, and not symbols.
        """
        self._callbacks.forget()
        if binary.module is not None:
            binary.module.set_limits(limits)

    def _forget_the_build(self) -> None:
        """A fork copies no threads, so the child cannot wait for its parent's build."""
        self._loader, self._lock = None, threading.RLock()


def _before_fork() -> None:
    """Compute everything, and keep other threads from recording until the fork is over."""
    binary.module.lock()
    binary.module.flush_all("fork")
    if dry_run := binary.module.current_dry_run():
        dry_run.before_fork()


def _after_fork() -> None:
    """A worker process never leaves the contexts that it was born in, so it starts outside them."""
    collector_pause.after_fork()
    binary.module.reset_after_fork()
