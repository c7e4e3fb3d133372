"""The engine's binary in this process: found in the cache or built, and then loaded once."""

import atexit
import contextlib
import functools
import importlib.util
import os
import shutil
import sys
import tempfile
from concurrent.futures import Future
from pathlib import Path
from threading import Thread
from typing import Any

from ruda_fusion.caching.folders import ENGINE, why_not_writable
from ruda_fusion.engine.build import MODULE, Build, EngineUnavailable

# The extension module, once the engine has started.
module: Any = None


class Loader:
    """Gets the extension module, by a build in this thread or in another."""

    def __init__(self) -> None:
        self._background: Future[None] | None = None
        self._has_rebuilt = False
        self.build = Build()
        if not self.build.is_ready() and why_not_writable(ENGINE):
            self.build = Build(_temporary_folder())

    def load(self, wait: bool) -> Any:
        """The module, or None while it is being built and the caller does not wait."""
        if self._background and not self._background.done() and not wait:
            return None
        if background := self._background:
            self._background = None
            background.result()
        if not self.build.is_ready():
            self.build.require_tools()
            if not wait:
                self._start_in_background()
                return None
            self._announce()
            self.build.run()
        try:
            return import_from(self.build.path)
        except ImportError as error:
            # It was built on another machine, or a library that it needs has changed since.
            if self._has_rebuilt:
                raise EngineUnavailable(
                    f"the engine does not load ({error}); run `ruda-fusion doctor`"
                ) from None
        self._has_rebuilt = True
        self.build.forget()
        return self.load(wait)

    def _announce(self) -> None:
        doing = "checking" if self.build.prebuilt.exists() else "building"
        message = f"ruda_fusion is {doing} its engine, once for this version of PyTorch ..."
        print(message, file=sys.stderr, flush=True)

    def _start_in_background(self) -> None:
        """The build ends with the program, so that Ctrl-C leaves no compiler running."""
        outcome = self._background = Future()

        def build() -> None:
            try:
                self.build.run()
                outcome.set_result(None)
            except Exception as error:
                outcome.set_exception(error)

        _at_exit(self.build.cancel)
        Thread(target=build, name="ruda_fusion build", daemon=True).start()


def import_from(path: Path) -> Any:
    with contextlib.suppress(OSError):
        os.utime(path.parent)  # the build that was used longest ago is the first to be removed
    spec = importlib.util.spec_from_file_location(MODULE, path)
    assert spec is not None and spec.loader is not None
    loaded = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(loaded)
    return loaded


def _temporary_folder() -> Path:
    """A place for the build where the cache cannot be written. It lasts for this process."""
    try:
        folder = tempfile.mkdtemp(prefix="ruda-fusion-")
    except OSError:
        raise EngineUnavailable(
            "no folder for the engine can be written; set RUDA_FUSION_CACHE to one that can"
        ) from None
    _at_exit(functools.partial(shutil.rmtree, folder, ignore_errors=True))
    return Path(folder)


def _at_exit(clean_up: Any) -> None:
    """A forked child, which exits too, leaves the cleaning to its parent."""
    owner = os.getpid()
    atexit.register(lambda: os.getpid() == owner and clean_up())
