"""Where an op comes from: its line and its module, or for a gradient those of the forward op.

This runs for each op under `lines=True`, and never otherwise.
"""

import sys
import threading
from collections import deque
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from ruda_fusion.trace.lines import Line, ModulePath, current_line, is_the_users

# The lines of the autograd nodes are kept in this many places, by their sequence numbers.
MAX_NODES = 2**16
# Views make nodes too, but pass no hook. Up to this many get the line of the op that follows them.
MAX_UNSEEN_NODES = 16

_MODULE_CALL = nn.Module._wrapped_call_impl.__code__
_BACKWARD_PASS = torch.autograd.graph._engine_run_backward.__code__
_AUTOGRAD: Any = torch._C._autograd
_running_node = torch._C._current_autograd_node

_node_lines: dict[int, tuple[int, Line]] = {}
# Its `seen` is the sequence number up to which this thread's nodes have lines.
_thread = threading.local()


def current_origin() -> Line | None:
    """The line that the running op is to be shown with, with all of its fields filled in."""
    line, module = _on_the_stack()
    if (node := _running_node()) is not None:
        forward = _line_of(node)
        if line is None:
            line = forward or current_line()
            return line and line._replace(is_gradient=True)
        module = module or (forward and forward.module)
    if line is not None:
        _note_new_nodes(line := line._replace(module=module))
    return line


def path_of(module: nn.Module) -> ModulePath | None:
    """The path of a module that is being called, or one of whose methods is."""
    return _on_the_stack([module])[1]


def _on_the_stack(inner: Sequence[nn.Module] = ()) -> tuple[Line | None, ModulePath | None]:
    """The user's innermost line and the running module, within the backward pass if one runs."""
    line, within, modules = None, None, list(inner)
    frame: Any = sys._getframe(1)
    while frame and (code := frame.f_code) is not _BACKWARD_PASS:
        if code is _MODULE_CALL:
            # No other frame's locals are read, since Python would keep its tensors alive then.
            modules.append(frame.f_locals["self"])
        elif line is None and is_the_users(frame):
            line = Line(code.co_filename, frame.f_lineno or 0, code.co_name, within=within)
        elif line is None and _is_library_code(name := str(frame.f_globals.get("__name__"))):
            within = within or name
        frame = frame.f_back
    return line, _path(modules[::-1]) if modules else None


def _is_library_code(module: str) -> bool:
    """Whether it is Python of PyTorch's that has ops of its own, unlike a tensor's methods."""
    return module.startswith("torch.") and not module.startswith("torch._")


def _path(modules: list[nn.Module]) -> ModulePath:
    """`modules` are those that are running, outermost first."""
    called, names = modules[:1], [type(modules[0]).__name__]
    for module in modules[1:]:
        if module is not called[-1]:
            names.append(_name_in(called[-1], module) or type(module).__name__)
            called.append(module)
    return ModulePath(".".join(names), tuple(type(module).__name__ for module in called))


def _name_in(parent: nn.Module, module: nn.Module) -> str | None:
    """The module's shortest dotted name among the parent's descendants, if it is one."""
    waiting, seen = deque([("", parent)]), {id(parent)}
    while waiting:
        prefix, holder = waiting.popleft()
        for name, child in vars(holder).get("_modules", {}).items():
            if child is module:
                return prefix + name
            if child is not None and id(child) not in seen:
                seen.add(id(child))
                waiting.append((f"{prefix}{name}.", child))
    return None


def _note_new_nodes(line: Line) -> None:
    """Autograd numbers an op's node before the op reaches the engine."""
    count = _AUTOGRAD._get_sequence_nr()
    for number in range(max(getattr(_thread, "seen", 0), count - MAX_UNSEEN_NODES), count):
        _node_lines[number % MAX_NODES] = number, line
    _thread.seen = count


def _line_of(node: Any) -> Line | None:
    # After a write to a view, a node of this name is wrapped around the op's own.
    number = node._sequence_nr() - node.name().endswith("CopySlices")
    kept, line = _node_lines.get(number % MAX_NODES, (None, None))
    return line if kept == number else None
