"""Run every call of a function, a generator or a module inside a context."""

import functools
import inspect
from collections.abc import Callable, Generator
from contextlib import AbstractContextManager
from typing import Any

from torch import nn

Context = AbstractContextManager[Any]


def decorate(context: Context, target: Any) -> Any:
    if isinstance(target, nn.Module):
        target.forward = _Forward(context, target)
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
            return target(*args, **kwargs)

    if inspect.isgeneratorfunction(target):
        return functools.wraps(target)(generator)
    return functools.wraps(target)(coroutine if inspect.iscoroutinefunction(target) else function)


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
            return self.__wrapped__(*args, **kwargs)
