"""Find the Python state that a function depends on: the modules it touches, and its variables."""

import contextlib
import dis
import functools
import inspect
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

STATEFUL = (
    torch.nn.Module,
    torch.optim.Optimizer,
    torch.optim.lr_scheduler.LRScheduler,
    torch.amp.GradScaler,
)


@contextlib.contextmanager
def touched() -> Iterator[dict[int, Any]]:
    """Collects the objects of which any attribute is read. One thread may do so at a time.

    A forward hook would miss a module whose `forward` or `generate` is called directly.
    """
    found: dict[int, Any] = {}
    newborn: dict[int, Any] = {}

    def note(self: Any, name: str) -> Any:
        if id(self) not in found and id(self) not in newborn:
            # One that has no attributes yet is being made, as is each slice of a ModuleList.
            (found if object.__getattribute__(self, "__dict__") else newborn)[id(self)] = self
        return object.__getattribute__(self, name)

    kinds: Any = STATEFUL
    for kind in kinds:
        kind.__getattribute__ = note
    try:
        yield found
    finally:
        for kind in kinds:
            del kind.__getattribute__


class Binding(NamedTuple):
    """A variable: a cell of a closure, an entry among globals, or an attribute of a tensor."""

    name: str
    home: Any

    def value(self) -> Any:
        if isinstance(self.home, dict):
            return self.home.get(self.name)
        if isinstance(self.home, torch.Tensor):
            return getattr(self.home, self.name)
        try:
            return self.home.cell_contents
        except ValueError:
            return None


def bindings(fn: Any) -> list[Binding]:
    """The variables from outside that the function's own code names."""
    if isinstance(fn, functools.partial):
        held = {"arguments": (fn.args, fn.keywords)}
        return [Binding("arguments", held), *bindings(fn.func)]
    if inspect.ismethod(fn):
        return [Binding("self", {"self": fn.__self__}), *bindings(fn.__func__)]
    if not inspect.isfunction(fn):
        return [Binding("self", {"self": fn})]
    if hasattr(fn, "__wrapped__"):
        return bindings(fn.__wrapped__)
    cells = map(Binding, fn.__code__.co_freevars, fn.__closure__ or ())
    return [*cells, *(Binding(name, fn.__globals__) for name in sorted(_globals(fn.__code__)))]


def _globals(code: Any) -> set[str]:
    names = {op.argval for op in dis.get_instructions(code) if op.opname == "LOAD_GLOBAL"}
    return names.union(*map(_globals, filter(inspect.iscode, code.co_consts)))
