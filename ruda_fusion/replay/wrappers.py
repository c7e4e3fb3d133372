"""`capture()`, and what it returns.

Within a call that is being recorded, a wrapper only calls what it wraps. The watcher follows that,
like any other code of the program's.
"""

import copy
import functools
import os
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn

from ruda_fusion.decorate import Wrapper
from ruda_fusion.replay.base import callee_of
from ruda_fusion.replay.captured import CapturedSite
from ruda_fusion.replay.recording.observer import is_recording
from ruda_fusion.report.journal import Stats


def capture(
    fn: Callable[..., Any],
    *,
    backend: str | None = None,
    numerics: str | None = None,
    verify: bool | None = None,
) -> Any:
    """Wrap a function or a module, so that calls that repeat run without its Python.

    A call is replayed only if all that it reads and writes is known, and has the same effects then.
    The options are those of `fuse()`. With `verify` the function runs at every call, and a replay
    that would differ from it raises.
    """
    if not callable(fn) or isinstance(fn, type):
        raise TypeError(f"capture() takes a function or a module instance, not {fn!r}")
    site = CapturedSite(backend, numerics, verify)
    site.callee = callee_of(fn, site._options)
    return CapturedModule(fn, site) if isinstance(fn, nn.Module) else Captured(fn, site)


class Captured(Wrapper):
    """A captured function. A copy has the same options, and starts without variants."""

    _manner: CapturedSite

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_recording(self._manner._options):
            return self.__wrapped__(*args, **kwargs)
        return self._manner.call(self.__wrapped__, args, kwargs)

    @property
    def stats(self) -> Stats:
        """A context's counts, over the replays and the calls that ran under `fuse()`."""
        return self._manner.stats

    def dump(self, path: str | os.PathLike[str]) -> None:
        """As `Context.dump`. Each plan is shown once, however often it was replayed."""
        self._manner.dump(path)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the variants that would replay now, with the tensors that they use, for `load`."""
        self._manner.save(self.__wrapped__, path)


# The attributes that a captured module takes from its captured function, and not from the module.
_OF_THE_CAPTURE = frozenset(("stats", "dump", "save", "__wrapped__"))
# The methods that return their module, so that they can be chained.
_CHAINING = frozenset(
    "train eval to to_empty type cpu cuda xpu mtia half bfloat16 float double apply _apply "
    "requires_grad_ share_memory".split()
)


class CapturedModule(nn.Module):
    """A captured module. It has no state of its own: every attribute is the module's."""

    def __init__(self, module: nn.Module, site: CapturedSite) -> None:
        object.__setattr__(self, "_captured", Captured(module, site))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return _captured(self)(*args, **kwargs)

    def __getattribute__(self, name: str) -> Any:
        captured = _captured(self)
        if name in _OF_THE_CAPTURE:
            return getattr(captured, name)
        # A parametrization extends the class that it finds, and gives the module that subclass.
        if name.startswith("__") and name not in ("__dict__", "__class__"):
            return object.__getattribute__(self, name)
        found = getattr(captured.__wrapped__, name)
        if name == "forward":
            return Captured(found, captured._manner)
        return functools.partial(_chain, self, found) if name in _CHAINING else found

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(
            f"{type(self.__wrapped__).__name__!r} object has no attribute {name!r}"
        )

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.__wrapped__, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self.__wrapped__, name)

    def __dir__(self) -> list[str]:
        return [*dir(self.__wrapped__), *_OF_THE_CAPTURE]

    def __repr__(self) -> str:
        return f"capture({self.__wrapped__!r})"

    def __bool__(self) -> bool:
        return bool(self.__wrapped__)

    def __len__(self) -> int:
        return len(self.__wrapped__)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.__wrapped__)

    def __getitem__(self, key: Any) -> Any:
        return self.__wrapped__[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        self.__wrapped__[key] = value

    def __delitem__(self, key: Any) -> None:
        del self.__wrapped__[key]

    def __copy__(self) -> "CapturedModule":
        return CapturedModule(copy.copy(self.__wrapped__), copy.copy(_captured(self)._manner))

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return type(self), (self.__wrapped__, _captured(self)._manner)


def _captured(module: CapturedModule) -> Captured:
    return object.__getattribute__(module, "_captured")


def _chain(module: CapturedModule, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    result = method(*args, **kwargs)
    return module if result is module.__wrapped__ else result
