"""`fuse()`: the recorder, the compiler and the reports, wired together."""

import atexit
import functools
import os
from collections.abc import Sequence
from typing import Any, TypeVar

import networkx
import torch

from ruda_fusion import compiler
from ruda_fusion.codegen import BACKENDS
from ruda_fusion.decorate import decorate
from ruda_fusion.engine.dispatcher import modes_beneath
from ruda_fusion.engine.engine import Exposure, Oracle
from ruda_fusion.engine.environment import is_on, raw_disable
from ruda_fusion.engine.native import collect
from ruda_fusion.engine.plans import PlanCache
from ruda_fusion.engine.scopes import Scopes
from ruda_fusion.modes import dry
from ruda_fusion.modes.autotune import throughput
from ruda_fusion.modes.autotune.tuner import tuned
from ruda_fusion.modes.background import in_background
from ruda_fusion.modes.verify import verified
from ruda_fusion.report.document import Document, describe
from ruda_fusion.report.dump import dump
from ruda_fusion.report.export import to_networkx
from ruda_fusion.report.journal import Journal, Stats
from ruda_fusion.report.timing import add_times
from ruda_fusion.report.viewer.page import framed
from ruda_fusion.settings import options_from
from ruda_fusion.trace.plan import Compiled
from ruda_fusion.trace.trace import Options, Trace

Target = TypeVar("Target")


def _compile(trace: Trace, samples: Sequence[Sequence[int]]) -> Compiled:
    options, now = trace.signature.options, functools.partial(compiler.compile_trace, tuned=tuned)
    compiled = in_background(now, trace, samples) if options.background else now(trace, samples)
    return compiled._replace(template=verified(compiled.template)) if options.verify else compiled


_plans = PlanCache(_compile)
_scopes = Scopes(Oracle(compiler.roles_of, compiler.infer_op, compiler.least_bytes, _plans))
atexit.register(_scopes.disable)


class Context:
    """What `fuse()` returns. It nests, can be entered again, and decorates."""

    def __init__(self, options: Options | None) -> None:
        self._journal = Journal()
        self._scope = self._journal, options

    @property
    def stats(self) -> Stats:
        """Counts since the context was made. An op that is still pending is in none of them."""
        collect(self._journal, events=False)
        return self._journal.stats

    def dump(self, path: str | os.PathLike[str], profile: Any = None) -> None:
        """Write what ran, and why it did or did not fuse: `.html .svg .txt .json` or `.dot`.

        A `torch.profiler.profile` of this context adds each kernel's time against the floor.
        """
        document = self._describe()
        if profile is not None:
            add_times(document, profile, _floor)
        dump(document, path)

    def to_networkx(self, fused: bool = True) -> "networkx.DiGraph[int]":
        """The steps that ran, or with `fused=False` the ops as the program called them."""
        return to_networkx(self._describe(), fused)

    def _repr_html_(self) -> str | None:
        document = self._describe()
        return framed(document) if document["steps"] else None

    def _describe(self) -> Document:
        collect(self._journal, events=True)
        return describe(self._journal)

    def __enter__(self) -> "Context":
        if not is_on(raw_disable()):
            ((modes_beneath() and dry.current()) or _scopes).enter(self._scope)
        return self

    def __exit__(self, *exception: object) -> None:
        ((modes_beneath() and dry.current()) or _scopes).leave(self._scope)
        if "stats" in vars(self._journal):  # whoever holds them sees the final counts
            collect(self._journal, events=False)

    def __call__(self, target: Target) -> Target:
        return decorate(self, target)

    def __reduce__(self) -> tuple[Any, ...]:
        """A decorated module is copied and pickled with the options, and without the history."""
        return type(self), self._scope[1:]


class _DryContext(Context):
    def __enter__(self) -> Context:
        """Even where fusion is off, the program's tensors must not change."""
        if _is_disabled():
            self._scope = self._journal, None
        if run := dry.current():
            run.enter(self._scope)
        else:
            dry.DryRun(_scopes, self._scope)
        return self


def _floor(device: str, moved_bytes: int) -> float:
    with Context(None):
        return throughput.remembered(device).seconds_to_move(moved_bytes)


def _is_disabled() -> bool:
    return is_on(raw_disable())


def fuse(
    *,
    enabled: bool = True,
    backend: str | None = None,
    numerics: str | None = None,
    autotune: bool | None = None,
    verify: bool | None = None,
    dry_run: bool = False,
    background: bool | None = None,
    lines: bool | None = None,
) -> Context:
    """Record tensor ops lazily, and run them as fused kernels.

    With no `backend`, each device gets the best there is, and ops run in PyTorch where fusing
    would not pay. A named backend generates a kernel for every op that it can.
    `numerics="exact"` fuses only what matches eager bit for bit, and `"fast"` trades rounding
    for speed. With `autotune`, kernels that repeat are timed in several forms, and the best kept.
    `verify` checks every kernel against PyTorch, and raises at the first difference. With
    `background`, ops run in PyTorch until another thread has compiled their kernels.
    A `dry_run` compiles without running or changing anything, and its results raise afterwards.
    With `lines`, dumps and errors name the source line of each op, which slows recording.

    An option that is not given comes from its `RUDA_FUSION_*` variable, if that is set.
    """
    options = options_from(backend, numerics, autotune, verify, background, lines)
    backend, kind = options.backend, _DryContext if dry_run else Context
    if not enabled:
        return kind(None)
    if backend in BACKENDS and not _is_disabled() and (why := BACKENDS[backend].unavailable()):
        working = ", ".join(name for name, problem in backends().items() if problem is None)
        raise ValueError(f"backend {backend!r} does not work here ({why}); use one of: {working}")
    return kind(options)


def enable(**options: Any) -> Context:
    """Fuse in every thread and notebook cell, until `disable()`. Returns a context, for its stats.

    It takes the options of `fuse()`. Only the native recorder sees other threads, so the first
    call ever waits for its build.
    """
    if options.get("dry_run") or dry.current():
        raise ValueError("a dry run covers one `with` block of one thread, so it cannot enable()")
    context = fuse(enabled=True, **options)
    if not _is_disabled():
        _scopes.enable(context._scope)
    return context


def disable() -> None:
    """Undo `enable()`, and compute what is pending."""
    _scopes.disable()


def backends() -> dict[str, str | None]:
    """Each backend's name, with None if it works here and else the reason."""
    return {name: backend.unavailable() for name, backend in BACKENDS.items()} | {
        compiler.EAGER: None
    }


def sync(*tensors: Any) -> None:
    """Compute these tensors now, or with no arguments everything. It does not wait for a GPU.

    Lists, tuples and dicts of tensors are searched.
    """
    recorder = dry.current() or _scopes.recorder
    if not tensors:
        recorder.everything("sync")
        return
    leaves = torch.utils._pytree.tree_leaves(tensors)
    if not any(isinstance(leaf, torch.Tensor) for leaf in leaves) and leaves:
        raise TypeError(f"sync() takes tensors, not {type(leaves[0]).__name__}")
    found = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
    recorder.compute("sync", found, True, Exposure.NONE)
