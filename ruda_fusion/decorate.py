"""Run every call of a function, a generator or a module inside a context."""

import functools
import inspect
import sys
from collections.abc import Callable, Generator
from contextlib import AbstractContextManager
from types import BuiltinFunctionType, MethodType
from typing import Any

from torch import nn

from ruda_fusion.engine import binary

Context = AbstractContextManager[Any]


def decorate(context: Context, target: Any) -> Any:
    if isinstance(target, nn.Module):
        module = inspect.unwrap(target)  # a captured module has the attributes of another
        module.forward = _Forward(context, module)
        return target
    if inspect.isclass(target) or inspect.isasyncgenfunction(target) or not callable(target):
        raise TypeError(
            f"fuse() decorates functions, generators and module instances, not {target!r}"
        )

    def generator(*args: Any, **kwargs: Any) -> Any:
        return (yield from _Steps(context, target(*args, **kwargs)))

    async def coroutine(*args: Any, **kwargs: Any) -> Any:
        return await _Steps(context, target(*args, **kwargs))

    def function(*args: Any, **kwargs: Any) -> Any:
        with context:
            return replayable(target)(*args, **kwargs)

    is_generator, is_coroutine = (
        inspect.isgeneratorfunction(target),
        inspect.iscoroutinefunction(target),
    )
    if not (is_generator or is_coroutine):
        return (
            functools.wraps(target)(function)
            if inspect.isfunction(target)
            else _Decorated(target, context)
        )
    if inspect.ismethod(target):
        return MethodType(decorate(context, target.__func__), target.__self__)
    return functools.wraps(target)(generator if is_generator else coroutine)


def replayable(function: Callable[..., Any]) -> Callable[..., Any]:
    """What to call in the function's place, so that this thread's context may replay the call."""
    return binary.module.hooked(function) if binary.module else function


class Wrapper:
    """A callable around another, which it calls in some `manner`. It binds as that one does.

    A copy or a pickle of it wraps a copy of what it wraps. With a closure, the copy of an object
    that has a wrapped method among its attributes would call the original's method.
    """

    __wrapped__: Callable[..., Any]

    def __init__(self, target: Callable[..., Any], manner: Any) -> None:
        functools.update_wrapper(self, target, updated=())  # type: ignore[arg-type]
        self._manner = manner

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        if instance is None or type(self.__wrapped__) in (MethodType, BuiltinFunctionType):
            return self
        return MethodType(self, instance)  # type: ignore[arg-type]

    def __reduce__(self) -> str | tuple[Any, ...]:
        """One that has taken its function's place in a module is known by that name."""
        name = getattr(self, "__qualname__", "")
        found: Any = sys.modules.get(self.__module__)
        for part in name.split("."):
            found = getattr(found, part, None)
        return name if found is self else (type(self), (self.__wrapped__, self._manner))


class _Decorated(Wrapper):
    """A decorated method, or any other callable that has an object behind it."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        with self._manner:
            return replayable(self.__wrapped__)(*args, **kwargs)


class _Steps(Generator[Any, Any, Any]):
    """A generator or coroutine whose own steps run inside the context, but not the code between."""

    def __init__(self, context: Context, inner: Any) -> None:
        self._context, self._inner = context, inner

    def send(self, value: Any) -> Any:
        with self._context:
            return self._inner.send(value)

    def throw(self, *exception: Any) -> Any:
        with self._context:
            return self._inner.throw(*exception)

    def __await__(self) -> "_Steps":
        return self


class _Forward:
    """A decorated module's `forward`.

    With a closure, a copy of the module would call the original.
    """

    def __init__(self, context: Context, module: nn.Module) -> None:
        self._context, self._module = context, module
        self._own = vars(module).get("forward")
        for name in ("__name__", "__qualname__", "__doc__"):
            setattr(self, name, getattr(self.__wrapped__, name, "forward"))

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        return self._own or type(self._module).forward.__get__(self._module)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with self._context:
            return replayable(self.__wrapped__)(*args, **kwargs)
