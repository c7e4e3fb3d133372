"""Turns a TARGET from the command line into the builder of its workload."""

import importlib
import importlib.machinery
import importlib.util
import inspect
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from ruda_fusion.cli.bench.examples import EXAMPLES
from ruda_fusion.cli.bench.hub import HubOptions, hub_builder
from ruda_fusion.cli.bench.saved import saved_builder
from ruda_fusion.cli.bench.workload import Builder, Built, one_line
from ruda_fusion.cli.usage import UsageError

# Phrases for help texts and errors: what a target may be, and what its function must do.
TARGETS = (
    f"file.py:name, module:name, hf:MODEL, a saved graph or an example ({', '.join(EXAMPLES)})"
)
FUNCTIONS = "take a device and return (fn, args), or take nothing and be the work itself"


def load_target(target: str, hub_options: HubOptions) -> Builder:
    if target in EXAMPLES:
        return EXAMPLES[target]
    if target.startswith("hf:") and target != "hf:":
        return hub_builder(target.removeprefix("hf:"), hub_options)
    if Path(target).is_file() and not target.endswith(".py"):
        return saved_builder(Path(target))
    # Split from the right, since a Windows path has a colon of its own.
    source, _, name = target.rpartition(":")
    if not source or not name:
        raise UsageError(f"unknown target {target!r}; use {TARGETS}")
    module = _load_module(source)
    function = getattr(module, name, None)
    if not callable(function):
        found = ", ".join(_functions_of(module)) or "none"
        raise UsageError(f"{source} has no function {name!r}; its functions: {found}")
    return _as_builder(function, target)


def _load_module(source: str) -> ModuleType:
    path = Path(source).expanduser()
    is_file = path.suffix.lower() == ".py"
    if is_file and not path.is_file():
        raise UsageError(f"no file {source}; use {TARGETS}")
    # Extend the path as `python file.py` and `python -m` do, so the target finds its neighbours.
    sys.path.insert(0, str(path.resolve().parent if is_file else Path.cwd()))
    try:
        return _load_file(path) if is_file else importlib.import_module(source)
    except Exception as error:
        if is_file:
            raise UsageError(f"cannot load {source}: {one_line(error)}") from error
        raise UsageError(f"cannot import {source} ({one_line(error)}); use {TARGETS}") from error


def _load_file(path: Path) -> ModuleType:
    # The prefix keeps a file called queue.py from replacing the standard library's module.
    name = f"ruda_fusion_target_{path.stem.replace('.', '_')}"
    loader = importlib.machinery.SourceFileLoader(name, str(path.resolve()))
    spec = importlib.util.spec_from_loader(name, loader)
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    loader.exec_module(module)
    return module


def _functions_of(module: ModuleType) -> list[str]:
    return [
        name
        for name, function in inspect.getmembers(module, inspect.isfunction)
        if function.__module__ == module.__name__ and not name.startswith("_")
    ]


def _as_builder(function: Callable[..., Any], target: str) -> Builder:
    """Return a builder for a user's function, in either of the forms that `FUNCTIONS` names."""
    try:
        signature = inspect.signature(function)
        first = next(iter(signature.parameters), None)
        if first != "device" and _needs_no_argument(signature):
            return lambda device: (function, ())
        signature.bind("cpu")
    except (TypeError, ValueError):
        raise UsageError(f"{target} must {FUNCTIONS}") from None

    def build(device: str) -> Built:
        match function(device):
            case (fn, tuple() | list() as args) if callable(fn):
                return fn, tuple(args)
            case (fn, torch.Tensor() as only) if callable(fn):
                return fn, (only,)
            case other:
                raise UsageError(f"{target} returned a {type(other).__name__}; it must {FUNCTIONS}")

    return build


def _needs_no_argument(signature: inspect.Signature) -> bool:
    try:
        signature.bind()
    except TypeError:
        return False
    return True
