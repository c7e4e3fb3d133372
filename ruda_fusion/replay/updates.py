"""Offer the updates of PyTorch's own optimizers, and gradient clipping, for automatic replay.

Each optimizer's `step` gathers its tensors into lists, and hands those to a function in its module,
as `Adam.step` does to `adam`. That function is what a context replays. So hooks, closures and
schedulers run as they are.
"""

import functools
import sys
from collections.abc import Callable
from types import MethodType
from typing import Any

import torch

from ruda_fusion.engine import binary, dispatcher
from ruda_fusion.engine.memory import storage_of
from ruda_fusion.replay import internals


def install() -> None:
    for module_name, name in internals.UPDATES:
        if function := getattr(module := sys.modules.get(module_name), name, None):
            setattr(module, name, _offering(function))


def _offering(function: Callable[..., Any]) -> Callable[..., Any]:
    def on_behalf_of(owner: Any, /, *args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    on_behalf_of.__name__ = function.__name__

    @functools.wraps(function)
    def update(*args: Any, **kwargs: Any) -> Any:
        # A fused optimizer is a single op already.
        if torch.compiler.is_compiling() or kwargs.get("fused"):
            return function(*args, **kwargs)
        return what_to_call(function, on_behalf_of, args)(*args, **kwargs)

    return update


def what_to_call(function: Any, method: Any, args: tuple[Any, ...]) -> Callable[..., Any]:
    """Each group of parameters has its own call site, which dies with its first one's memory."""
    tensors = args[0] if args and type(args[0]) is list else None
    if not (tensors and binary.module and binary.module.is_watching()):
        return function
    target = function
    with dispatcher.without_torch_function():
        if not isinstance(first := tensors[0], torch.Tensor) or not internals.is_plain(first):
            return function
        if first.requires_grad:
            target = MethodType(method, storage_of(first))
    offered = binary.module.hooked(target)
    return function if offered is target else offered
