"""Entering and leaving contexts: which mode each thread has, and when the barriers stand."""

import os
import threading
from typing import NamedTuple

from ruda_fusion.program.trace import Options
from ruda_fusion.record import dispatcher
from ruda_fusion.record.barriers import Barriers
from ruda_fusion.record.pending import Listener
from ruda_fusion.record.recorder import Recorder, RecordingMode


class Scope(NamedTuple):
    listener: Listener
    # None turns recording off.
    options: Options | None


class Scopes:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._barriers = Barriers(recorder)
        # For each thread: the mode that it had at first, as autograd's threads do, and its scopes.
        self._threads: dict[int, tuple[dispatcher.Mode | None, list[Scope]]] = {}
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(before=self._before_fork, after_in_child=self._after_fork)

    def enter(self, scope: Scope) -> None:
        with self._recorder.flusher.lock:
            self._recorder.flusher.everything("the start of a context")
            if not self._threads:
                self._barriers.open()
                self._recorder.threads.forget()
            thread = threading.get_ident()
            if thread not in self._threads:
                self._threads[thread] = dispatcher.swap_mode(None), []
            self._threads[thread][1].append(scope)
            self._update(thread)

    def leave(self, scope: Scope) -> None:
        flusher, thread = self._recorder.flusher, threading.get_ident()
        with flusher.lock:
            try:
                flusher.everything("the end of the context")
            except BaseException as error:
                flusher.abandon(error)
                raise
            finally:
                # Generators and coroutines may leave in another order than they entered.
                scopes = self._threads.get(thread, (None, []))[1]
                if scope in scopes:
                    del scopes[len(scopes) - 1 - scopes[::-1].index(scope)]
                    self._update(thread)
                flusher.failures.seal()

    def _update(self, thread: int) -> None:
        inherited, scopes = self._threads[thread]
        if not scopes:
            del self._threads[thread]
            dispatcher.swap_mode(inherited)
        elif (options := scopes[-1].options) is None:
            dispatcher.swap_mode(None)
        else:
            listeners = [*getattr(inherited, "listeners", ())]
            listeners += [scope.listener for scope in scopes if scope.options]
            mode = RecordingMode(self._recorder, options, list(dict.fromkeys(listeners)))
            dispatcher.swap_mode(mode)
        if not self._threads:
            self._barriers.close()
            self._recorder.exposure.forget_addresses()

    def _before_fork(self) -> None:
        self._recorder.flusher.everything("fork")

    def _after_fork(self) -> None:
        """A worker process never leaves the contexts that it was born in, so it starts outside."""
        self._recorder.flusher.lock = threading.RLock()
        if self._threads:
            self._threads.clear()
            self._barriers.close()
            dispatcher.swap_mode(None)
