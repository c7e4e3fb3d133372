"""Learn of modules as the program imports them, so that none is imported for our sake."""

import importlib
import sys
from collections.abc import Callable, Iterable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class ImportWatcher:
    """Calls `tell` once with each module and its name: now, or when its code has run."""

    def __init__(self, names: Iterable[str], tell: Callable[[ModuleType, str], None]) -> None:
        self._waiting, self._tell = dict.fromkeys(names), tell
        sys.meta_path.insert(0, self)
        for name in filter(sys.modules.get, list(self._waiting)):
            # This waits if another thread is in the middle of it.
            self._arrive(importlib.import_module(name), name)

    def find_spec(self, name: str, *arguments: Any) -> ModuleSpec | None:
        if name not in self._waiting:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        others = (finder for finder in later if hasattr(finder, "find_spec"))
        spec = next(filter(None, (finder.find_spec(name, *arguments) for finder in others)), None)
        if spec is not None and spec.loader is not None:
            loader: Any = spec.loader
            execute = loader.exec_module

            def execute_and_tell(module: ModuleType) -> None:
                execute(module)
                self._arrive(module, module.__name__)

            loader.exec_module = execute_and_tell
        return spec

    def _arrive(self, module: ModuleType, name: str) -> None:
        if name in self._waiting:
            del self._waiting[name]
            self._tell(module, name)
