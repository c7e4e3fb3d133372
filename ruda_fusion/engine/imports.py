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
            module = importlib.import_module(name)
            if getattr(module.__spec__, "_initializing", False):
                self._await_the_end_of(module, name)
            else:
                self._arrive(module, name)

    def _await_the_end_of(self, module: Any, name: str) -> None:
        """For an import that this thread is in the middle of. Its last act is to clear a flag."""
        spec, kind = module.__spec__, type(module.__spec__)

        def set_and_tell(_: ModuleSpec, attribute: str, value: Any) -> None:
            object.__setattr__(spec, attribute, value)
            if attribute == "_initializing":
                spec.__class__ = kind
                if name in sys.modules:
                    self._arrive(module, name)

        spec.__class__ = type(kind.__name__, (kind,), {"__setattr__": set_and_tell})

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
