"""Entering and leaving contexts: which mode each thread has, and when the barriers stand."""

import os
import threading
from typing import Any, NamedTuple

from ruda_fusion.program.events import Listener
from ruda_fusion.program.trace import Options
from ruda_fusion.record.barriers import Barriers
from ruda_fusion.record.choice import Choice
from ruda_fusion.record.engine import Oracle, Recorder
from ruda_fusion.record.native import NativeRecorder


class Scope(NamedTuple):
    listener: Listener
    # None turns recording off.
    options: Options | None


class Scopes:
    def __init__(self, oracle: Oracle) -> None:
        self.choice = Choice(oracle)
        self.recorder: Recorder = self.choice.portable
        self._barriers = Barriers()
        self._lock = threading.RLock()
        # For each thread: the mode that it had at first, as autograd's threads do, and its scopes.
        self._threads: dict[int, tuple[Any, list[Scope]]] = {}
        # The scope of every thread that has none of its own.
        self._everywhere: Scope | None = None
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(before=self._before_fork, after_in_child=self._after_fork)

    def enter(self, scope: Scope) -> None:
        thread = threading.get_ident()
        with self._lock:
            self._open(wait=False)
            if thread not in self._threads:
                self._threads[thread] = self.recorder.swap_mode(None), []
            self._threads[thread][1].append(scope)
            self._update(thread)

    def leave(self, scope: Scope) -> None:
        thread = threading.get_ident()
        try:
            self._finish()
        finally:
            with self._lock:
                # Generators and coroutines may leave in another order than they entered.
                scopes = self._threads.get(thread, (None, []))[1]
                if scope in scopes:
                    del scopes[len(scopes) - 1 - scopes[::-1].index(scope)]
                    self._update(thread)
                    self._close()

    def enable(self, scope: Scope) -> None:
        """Only the native recorder sees every thread. The other gives the scope to this one."""
        with self._lock:
            self.disable()
            self._open(wait=True)
            self._everywhere = scope
            if isinstance(self.recorder, NativeRecorder):
                self.recorder.set_everywhere(scope.options, [scope.listener])
            else:
                self.enter(scope)

    def disable(self) -> None:
        with self._lock:
            mine = self._threads.get(threading.get_ident(), (None, []))[1]
            native = isinstance(self.recorder, NativeRecorder)
            if self._everywhere and not native and self._everywhere not in mine:
                raise RuntimeError("with the Python recorder, disable() needs enable()'s thread")
            scope, self._everywhere = self._everywhere, None
            if scope is not None and isinstance(self.recorder, NativeRecorder):
                self.recorder.set_everywhere(None, [])
            if scope is not None:
                self.leave(scope)
                self._close()

    def _open(self, wait: bool) -> None:
        if self._barriers.recorder:
            self.recorder.everything("the start of a context")
            self._barriers.follow_imports()
            return
        self.recorder = self.choice.recorder(wait)
        self.recorder.open()
        self._barriers.open(self.recorder)

    def _finish(self) -> None:
        try:
            self.recorder.everything("the end of the context")
        except BaseException:
            self.recorder.abandon()
            raise

    def _close(self) -> None:
        if self._barriers.recorder and not self._threads and self._everywhere is None:
            self._barriers.close()
            self.recorder.close()

    def _update(self, thread: int) -> None:
        inherited, scopes = self._threads[thread]
        if not scopes:
            del self._threads[thread]
            self.recorder.swap_mode(inherited)
            return
        listeners = [*inherited.listeners] if inherited else []
        for scope in (self._everywhere, *scopes):
            if scope and scope.options and scope.listener not in listeners:
                listeners.append(scope.listener)
        mode = self.recorder.make_mode(scopes[-1].options, listeners)
        self.recorder.swap_mode(mode)

    def _before_fork(self) -> None:
        self.recorder.everything("fork")

    def _after_fork(self) -> None:
        """A worker process never leaves the contexts that it was born in, so it starts outside."""
        self._lock = threading.RLock()
        self.recorder.after_fork()
        self._threads.clear()
        self._everywhere = None
        self.recorder.swap_mode(None)
        self._close()
