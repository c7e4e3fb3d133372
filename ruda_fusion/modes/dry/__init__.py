"""`dry_run=True`: record and compile as a real run would, and run only what the program reads."""

import os

from ruda_fusion.engine import dispatcher
from ruda_fusion.engine.barriers import Remedy
from ruda_fusion.engine.scopes import Scope, Scopes
from ruda_fusion.modes.dry.recorder import DryMode, DryRecorder, aside

NO_RESULT = "it was made in a dry run, which only compiles"


class DryRun(DryRecorder):
    """It serves the thread that begins it, in the contexts inside it too."""

    def __init__(self, scopes: Scopes, scope: Scope) -> None:
        for onlooker in dispatcher.onlookers():
            onlooker.passes(Remedy.PAUSES, "a dry run", [])
        # The barriers stand, and the real recorder rests.
        self._real, self._rest = scopes, (scope[0], None)
        scopes.enter(self._rest)
        super().__init__(scopes.choice.oracle, scopes.recorder.sees_all_threads)
        self._scopes: list[Scope] = []
        self.enter(scope)

    def enter(self, scope: Scope) -> None:
        self.everything("the start of a context")
        self._scopes.append(scope)
        self._update()

    def leave(self, scope: Scope) -> None:
        try:
            self.everything("the end of the context")
        except BaseException:
            self.abandon()
            raise
        finally:
            if scope not in self._scopes:  # a generator's, which began before this run
                self._real.leave(scope)
                self._update()
            elif self._scopes.count(scope) == 1 and self._scopes[0] == scope:
                self._end()
            else:
                del self._scopes[len(self._scopes) - 1 - self._scopes[::-1].index(scope)]
                self._update()

    def _update(self) -> None:
        listening = [self._scopes[0], *(scope for scope in self._scopes if scope[1])]
        listeners = list(dict.fromkeys(listener for listener, _ in listening))
        self.swap_mode(self.make_mode(self._scopes[-1][1], listeners))

    def _end(self) -> None:
        self.swap_mode(None)
        try:
            self.restore_generators()
            self._real.recorder.fail(self.contents.results(), RuntimeError(NO_RESULT))
        finally:
            self._real.leave(self._rest)


def current() -> DryRun | None:
    """That of this thread, or of the thread for which autograd runs it."""
    mode = dispatcher.own_mode()
    return mode.recorder if type(mode) is DryMode and type(mode.recorder) is DryRun else None


def _before_fork() -> None:
    """A worker, such as a data loader's, is no part of the run, and needs real values."""
    if run := current():
        run.everything("fork")
        with aside():
            for storage in run.contents.results():
                if storage.device.type == "cpu":
                    run.contents.fill(storage)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_child=lambda: dispatcher.swap_mode(None))
