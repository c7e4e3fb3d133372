"""Entering and leaving contexts: which mode each thread has, and when the barriers stand."""

import functools
import os
import threading
from typing import Any

from ruda_fusion.engine.barriers import Barriers
from ruda_fusion.engine.choice import Choice
from ruda_fusion.engine.engine import Oracle, Recorder
from ruda_fusion.engine.interrupts import collector_pause
from ruda_fusion.trace.events import Listener
from ruda_fusion.trace.trace import Options

# Without options, recording is off.
Scope = tuple[Listener, Options | None]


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
        # The recorder that each thread has stopped for a fork.
        self._forking: dict[int, Recorder] = {}
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(
                before=self._before_fork,
                after_in_parent=functools.partial(self._after_fork, in_child=False),
                after_in_child=functools.partial(self._after_fork, in_child=True),
            )

    @property
    def is_open(self) -> bool:
        """Whether any thread is inside a context."""
        return self._barriers.recorder is not None

    def enter(self, scope: Scope) -> None:
        thread = threading.get_ident()
        with self._lock:
            if self._open(wait=False):
                mode = self.recorder.make_mode(scope[1], scope[:1] if scope[1] else ())
                self._threads[thread] = self.recorder.swap_mode(mode), [scope]
                return
            if thread not in self._threads:
                self._threads[thread] = self.recorder.swap_mode(None), []
            self._threads[thread][1].append(scope)
            self._update(thread)

    def leave(self, scope: Scope) -> None:
        thread = threading.get_ident()
        try:
            self.recorder.everything("the end of the context")
        except BaseException:
            self.recorder.abandon()
            raise
        finally:
            with self._lock:
                inherited, scopes = self._threads.get(thread, (None, []))
                if scopes == [scope]:
                    del self._threads[thread]
                    self.recorder.swap_mode(inherited)
                    self._close()
                elif scope in scopes:
                    # Generators and coroutines may leave in another order than they entered.
                    del scopes[len(scopes) - 1 - scopes[::-1].index(scope)]
                    self._update(thread)

    def enable(self, scope: Scope) -> None:
        """A recorder that does not see every thread gives the scope to this one."""
        with self._lock:
            self.disable()
            self._open(wait=True)
            self._everywhere = scope
            if self.recorder.sees_all_threads:
                self.recorder.set_everywhere(self.recorder.make_mode(scope[1], scope[:1]))
            else:
                self.enter(scope)

    def disable(self) -> None:
        with self._lock:
            if (scope := self._everywhere) is None:
                return
            mine = self._threads.get(threading.get_ident(), (None, []))[1]
            if not self.recorder.sees_all_threads and scope not in mine:
                raise RuntimeError("with the Python recorder, disable() needs enable()'s thread")
            self._everywhere = None
            self.recorder.set_everywhere(None)
            self.leave(scope)
            self._close()

    def _open(self, wait: bool) -> bool:
        """Whether this is the outermost context of the process."""
        if self._barriers.recorder:
            self.recorder.everything("the start of a context")
            return False
        self.recorder = self.choice.recorder(wait)
        self.recorder.open()
        self._barriers.open(self.recorder)
        return True

    def _close(self) -> None:
        if self._barriers.recorder and not self._threads and self._everywhere is None:
            self._barriers.close()
            self.recorder.close()

    def _update(self, thread: int) -> None:
        inherited, scopes = self._threads[thread]
        listeners = [*inherited.listeners] if inherited else []
        for listener, options in filter(None, (self._everywhere, *scopes)):
            if options and listener not in listeners:
                listeners.append(listener)
        self.recorder.swap_mode(self.recorder.make_mode(scopes[-1][1], listeners))

    def _before_fork(self) -> None:
        recorder = self._forking[threading.get_ident()] = self.recorder
        recorder.before_fork()

    def _after_fork(self, in_child: bool) -> None:
        """A worker process never leaves the contexts that it was born in, so it starts outside."""
        self._forking.pop(threading.get_ident()).after_fork(in_child)
        if in_child:
            collector_pause.after_fork()
            self._lock = threading.RLock()
            self._threads.clear()
            self._everywhere = None
            self.recorder.set_everywhere(None)
            self.recorder.swap_mode(None)
            self._close()
