"""Run a program as it is and replayed, and compare all that can be seen after each call."""

import collections
import contextvars
import functools
import re
import types
import warnings

import torch

from tests.replay import Wrap
from tests.replay.fuzz.programs import PRELUDE, generate

_PRELUDE = compile(PRELUDE, "<prelude>", "exec")
_PLAIN = (type(None), int, float, str, type, types.BuiltinFunctionType)


def check(seed, how, backend):
    """Return the number of replays, or raise with the program and its first difference."""
    program = generate(seed)
    code = compile(program.source, "<program>", "exec")
    wrap = Wrap(how, backend)
    got, want = (
        contextvars.Context().run(_run, code, program.schedule, own) for own in (wrap, None)
    )
    for call, pair in enumerate(zip(got, want, strict=True)):
        if pair[0] != pair[1]:
            differences = [f"got  {a}\nwant {b}" for a, b in zip(*pair, strict=False) if a != b]
            heading = f"seed {seed}, call {call} of {program.schedule}"
            raise AssertionError("\n".join([heading, program.source, *differences[:1]]))
    return wrap.replays


def _run(code, schedule, wrap):
    """What can be seen after each call."""
    names = {"__name__": "program"}
    exec(_PRELUDE, names)
    exec(code, names)
    model, results, seen = names["model"], [], []
    function = wrap(model) if wrap else model
    torch.manual_seed(0)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for call, which in enumerate(schedule):
            x = torch.arange(3.0) + call % 2
            if which is not None:
                _attempt(names["change"], model, x + 1, which)
            results.append(_attempt(function, x, names["argument"]))
            state = [names[name] for name in ("SETTING", "LOG", "holder")], names["places"]()
            hidden = (
                names["FILE"].getvalue(),
                names["variable"].get(),
                names["Box"].shared,
                len(caught),
            )
            seen.append(
                _describe([results[-3:], x, state, hidden, model.child.weight, torch.rand(1)])
            )
    return seen


def _attempt(function, *args):
    try:
        return function(*args)
    except Exception as error:
        return type(error).__name__


def _describe(root):
    """A line for each object that can be reached, with numbers that show which are shared."""
    lines, numbers, waiting = [], {}, collections.deque([root])

    def name(value):
        if isinstance(value, _PLAIN):
            # A program may keep the `repr` of an object, whose address differs between the runs.
            return getattr(value, "__name__", None) or re.sub(" at 0x[0-9a-f]+", "", repr(value))
        if type(value) is tuple:
            return f"({', '.join(map(name, value))})"
        if id(value) not in numbers:
            numbers[id(value)] = len(numbers), value
            waiting.append(value)
        return f"#{numbers[id(value)][0]}"

    while waiting:
        own = waiting.popleft()
        lines.append(f"{type(own).__name__}: {', '.join(map(name, _parts(own)))}")
    return lines


def _parts(value):
    if isinstance(value, torch.Tensor):
        layout = tuple(value.shape), value.stride(), value.storage_offset(), str(value.dtype)
        return str(value.tolist()), layout, value._version, value.untyped_storage()
    if isinstance(value, torch.UntypedStorage | torch.nn.Module):
        return ()
    if isinstance(value, dict):
        return *value.items(), getattr(value, "default_factory", None)
    if isinstance(value, set):
        return sorted(value, key=repr)
    if isinstance(value, list | tuple | collections.deque):
        return *value, getattr(value, "maxlen", None)
    if isinstance(value, types.FunctionType):
        return value.__qualname__, *(cell.cell_contents for cell in value.__closure__ or ())
    if isinstance(value, functools.partial):
        return value.func, *value.keywords.items()
    slots = (getattr(value, slot, "unset") for slot in getattr(value, "__slots__", ()))
    return *getattr(value, "__dict__", {}).items(), *slots
