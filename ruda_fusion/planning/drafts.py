"""Drafts, which are templates whose kernels are still source, and their place in the disk cache.

With the drafts on disk, a second process runs no pass. A draft is a function of its key alone, so a
process gives the same bits whether it finds one or makes it. The kernels have keys of their own,
and are compiled again from the draft's source if they have been dropped.
"""

import operator
import pickle
import sys
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import fields, replace
from typing import Any, NamedTuple

import numpy as np
import torch

from ruda_fusion.caching import store
from ruda_fusion.caching.package import source_digest
from ruda_fusion.symbolic.fitting import Pattern
from ruda_fusion.trace.call import scalar_range
from ruda_fusion.trace.ops import Op, OpSignature, StandIn
from ruda_fusion.trace.options import Options
from ruda_fusion.trace.plan import Code, KernelStep, LibraryStep, Step, Template
from ruda_fusion.trace.trace import Trace

_SHELF = "plans"
# The arguments whose `repr` says all about them, in any process.
_PLAIN = bool | int | float | complex | str | None | StandIn
_PLAIN_IN_TORCH = torch.dtype | torch.layout | torch.memory_format | torch.device


def _never_launched(*arguments: Any) -> None:
    raise RuntimeError("this kernel has not been built")


# The code of each kernel step in a draft.
UNBUILT = Code("unbuilt", "", _never_launched)


class Draft(NamedTuple):
    """A template, with the source of each of its kernel steps that is still `UNBUILT`."""

    template: Template
    sources: Sequence[Any] = ()

    def finished(self, codes: Sequence[Code]) -> Template:
        """The template with these kernels, which have been built from the sources."""
        if not codes:
            return self.template
        built = iter(codes)
        steps = [
            step._replace(code=next(built)) if isinstance(step, KernelStep) else step
            for step in self.template.steps
        ]
        return replace(self.template, steps=tuple(steps))


def are_kept() -> bool:
    """Whether this process can keep drafts on disk at all."""
    return source_digest() is not None and store.max_bytes() > 0


def key_for(trace: Trace, pattern: Pattern, backend: str) -> str | None:
    """The key of a trace's draft, or None if it cannot have one.

    `backend` must name all that the draft depends on, besides the trace, the package and PyTorch.
    Compiling adds guards to the pattern, so the key must be taken before that.
    """
    texts = {op: _text_of(op) for op in {entry.op for entry in trace.entries}}
    if source_digest() is None or None in texts.values():
        return None
    # A kernel takes its scalars as arguments. Only their ranges may have decided anything.
    entries = [
        (texts[op], *places, [(type(scalar), scalar_range(scalar)) for scalar in scalars])
        for op, *places, scalars in trace.entries
    ]
    guards = pattern.guards
    symbols = [(own.name, own.hint, own.least, at) for own, at in guards.positions.items()]
    sizes = pattern.numbers, pattern.inputs, symbols, list(guards.conditions), guards.is_general
    versions = source_digest(), sys.version, np.__version__, torch.__version__
    device = trace.signature.device.type, trace.signature.features
    states = list(map(int, trace.states))
    return store.key_of(
        versions, torch.version.git_version, backend, device, entries, states, sizes
    )


def read(key: str, trace: Trace) -> Draft | None:
    """The stored draft, with this trace's own signatures in its library steps."""
    if (data := store.read(_SHELF, key)) is None:
        return None
    template, sources = pickle.loads(zlib.decompress(data))
    steps = tuple(_attached(step, trace) for step in template.steps)
    return Draft(replace(template, steps=steps), sources)


def write(key: str, trace: Trace, draft: Draft) -> None:
    steps = tuple(_detached(step, trace) for step in draft.template.steps)
    if None not in steps:
        template = replace(draft.template, steps=steps)  # type: ignore[arg-type]
        store.write(_SHELF, key, zlib.compress(pickle.dumps((template, draft.sources)), 1))


def _text_of(op: Op) -> str | None:
    """A digest of all that lowering can see of an op, or None if an argument has no text."""
    signature = op.signature
    is_plain = all(isinstance(arg, _PLAIN | _PLAIN_IN_TORCH) for arg in _arguments(signature))
    if not (is_plain or op.opaque):
        return None
    # The arguments of an opaque op may be tensors or generators, which a plan only hands on.
    given = (signature.args, signature.kwargs) if is_plain else None
    # The other options wrap the compiler and change no draft, so a dry run serves them all.
    options = Options(signature.options.backend, signature.options.numerics)
    settings = signature.default_dtype, options, signature.switches
    # The engine runs the checks, before there is a trace.
    own = [getattr(op, f.name) for f in fields(op) if f.name not in ("signature", "checks", "id")]
    return store.key_of(str(signature.func), given, settings, own)


def _arguments(signature: OpSignature) -> Iterator[Any]:
    """The signature's arguments, with the items of a list in place of the list."""
    left = [signature.args, signature.kwargs]
    while left:
        if isinstance(arg := left.pop(), tuple | list):
            left += arg
        else:
            yield arg


class _ChangedCall(NamedTuple):
    """What a rule calls in place of the op that it lowers."""

    # As in "aten.mm.default".
    func: str
    args: tuple[Any, ...]
    kwargs: tuple[tuple[str, Any], ...]


def _detached(step: Step, trace: Trace) -> Step | None:
    """The step without its signature, which belongs to this process. None if it needs that."""
    if not isinstance(step, LibraryStep):
        return step
    signature, original = step.signature, trace.entries[step.source_op].op.signature
    stored: Any = None
    if signature is not original:
        func, args, kwargs = signature.func, signature.args, signature.kwargs
        # Every device of one type shares a draft, so none may be named in it.
        kinds = _PLAIN | torch.dtype | torch.memory_format
        is_plain = all(isinstance(arg, kinds) for arg in _arguments(signature))
        if not is_plain or signature != replace(original, func=func, args=args, kwargs=kwargs):
            return None
        stored = _ChangedCall(str(func), args, kwargs)
    return step._replace(signature=stored)


def _attached(step: Step, trace: Trace) -> Step:
    if not isinstance(step, LibraryStep):
        return step
    signature, stored = trace.entries[step.source_op].op.signature, step.signature
    if isinstance(stored, _ChangedCall):
        func = operator.attrgetter(stored.func)(torch.ops)
        signature = replace(signature, func=func, args=stored.args, kwargs=stored.kwargs)
    return step._replace(signature=signature)
