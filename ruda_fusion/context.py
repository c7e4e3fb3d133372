"""`fuse()`: the engine, the compiler, the modes and the reports, wired together."""

import functools
import os
import sys
from collections.abc import Sequence
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, TypeVar

import torch

from ruda_fusion import compiler
from ruda_fusion.codegen import BACKENDS
from ruda_fusion.decorate import decorate
from ruda_fusion.draws.lazy import split_draw
from ruda_fusion.engine import binary, dispatcher
from ruda_fusion.engine.barriers import MemoryUse
from ruda_fusion.engine.build import EngineUnavailable
from ruda_fusion.engine.callbacks import Compiler
from ruda_fusion.engine.lifecycle import Engine, ScopeSettings, leave
from ruda_fusion.environment import is_disabled
from ruda_fusion.modes import dry_run as dry_runs
from ruda_fusion.modes import tiering
from ruda_fusion.modes.autotune import throughput
from ruda_fusion.modes.autotune.tuner import tuned
from ruda_fusion.modes.background import in_background
from ruda_fusion.modes.verify import verified
from ruda_fusion.report.journal import Journal, Stats
from ruda_fusion.settings import options_from, switch
from ruda_fusion.trace import events
from ruda_fusion.trace import options as options_module
from ruda_fusion.trace.options import EAGER, Options
from ruda_fusion.trace.plan import Compiled
from ruda_fusion.trace.trace import Trace

if TYPE_CHECKING:
    import networkx

    from ruda_fusion.report.document import Document

Decorated = TypeVar("Decorated")

# A decorated module that version 0.1.0 pickled names `Options` by the module that it had then.
sys.modules["ruda_fusion.program.trace"] = options_module


def _compile(trace: Trace, samples: Sequence[Sequence[int]]) -> Compiled:
    """Compile a trace, with the modes that its options ask for wrapped around the compiler."""
    options = trace.signature.options
    if waiting := tiering.postponed(trace, samples):
        return waiting
    now = functools.partial(compiler.compile_trace, tuned=tuned)
    compiled = in_background(now, trace, samples) if options.background else now(trace, samples)
    return compiled._replace(template=verified(compiled.template)) if options.verify else compiled


def _hook_calls(module: Any) -> None:
    """Let contexts replay calls. Replay is built on contexts, so it is imported only now."""
    from ruda_fusion.replay import offers

    offers.install(module)


engine = Engine(
    Compiler(
        roles_of=compiler.roles_of,
        infer_op=compiler.infer_op,
        min_op_bytes=compiler.min_op_bytes,
        why_not_fused=compiler.why_not_fused,
        compile=_compile,
        eager_template=compiler.eager_template,
        split_draw=split_draw,
    ),
    on_start=_hook_calls,
)


class Context:
    """What `fuse()` returns. It nests, can be entered again, and decorates.

    Without options it is a region of plain PyTorch.
    """

    def __init__(self, options: Options | None) -> None:
        self._options = options
        self._journal = Journal()

    @property
    def stats(self) -> Stats:
        """Counts since the context was made. An op that is still pending is in none of them."""
        self._journal.has_handed_out_stats = True
        self._update_stats()
        return self._journal.stats

    def dump(self, path: str | os.PathLike[str], profile: Any = None) -> None:
        """Write what ran, and why it did or did not fuse: `.html .svg .txt .json` or `.dot`.

        A `torch.profiler.profile` of this context adds each step's time against the floor.
        """
        from ruda_fusion.report.dump import dump

        dump(self._describe(profile), path)

    def to_networkx(self, fused: bool = True) -> "networkx.DiGraph[int]":
        """The steps that ran, or with `fused=False` the ops as the program called them."""
        from ruda_fusion.report.export import to_networkx

        return to_networkx(self._describe(), fused)

    def _repr_html_(self) -> str | None:
        from ruda_fusion.report.viewer.page import framed

        document = self._describe()
        return framed(document) if document["steps"] else None

    def _update_stats(self) -> None:
        journal = self._journal
        if journal.log is None:
            return
        if journal.run_pending:
            journal.run_pending()
        journal.count(events.Counts(**binary.module.take_counts(journal)))
        if journal.history.take_events is None:
            # Not the journal itself, since a cycle would keep the events until the next collection.
            holder = SimpleNamespace(log=journal.log)
            journal.history.take_events = functools.partial(
                binary.module.take_events, holder, events
            )

    def _describe(self, profile: Any = None) -> "Document":
        from ruda_fusion.report.document import describe

        self._update_stats()
        return describe(self._journal, profile, _peak_rates)

    def __enter__(self) -> "Context":
        if (scope := self._scope()) is None:
            return self
        try:
            binary.module.enter(self._journal, *scope)
            return self
        except BaseException:  # Ctrl-C may come just after the scope has opened
            binary.module.leave(self)
            raise

    __exit__ = leave

    def _scope(self) -> ScopeSettings | None:
        """The scope to open, or None if the engine has no part in this context."""
        options = self._options
        if is_disabled() or (binary.module is None and not _starts_engine(options)):
            return None
        if dispatcher.count_modes() and is_in_a_recorded_call(options):
            options = None
        if options and (options.verify or options.background) and dry_runs.current():
            options = dry_runs.compiling_now(options)
        return engine.scope_for(options)

    def __call__(self, target: Decorated) -> Decorated:
        return decorate(self, target)

    def __reduce__(self) -> tuple[Any, ...]:
        """A decorated module is copied and pickled with the options, and without the history."""
        return type(self), (self._options,)


class _DryContext(Context):
    """A context that begins a dry run, unless it is inside one already."""

    def _scope(self) -> ScopeSettings:
        """Even where fusion is off, the program's tensors must not change."""
        try:
            engine.require()
        except EngineUnavailable as problem:
            raise RuntimeError(f"a dry run is not possible here, because {problem}") from None
        options = None if is_disabled() or is_in_a_recorded_call(None) else self._options
        return engine.scope_for(options and dry_runs.compiling_now(options), dry_runs.DryRun())


def _starts_engine(options: Options | None) -> bool:
    """Whether the engine is there for a first context. A region of plain PyTorch needs none."""
    return options is not None and engine.is_available(wait=not options.background)


def is_in_a_recorded_call(options: Options | None) -> bool:
    """Whether a replay is being recorded, which is then told of a context with these options."""
    modes = dispatcher.tracing_modes()
    for mode in modes:
        mode.at_context(options)
    return bool(modes)


def _peak_rates(device: str) -> throughput.Throughput:
    with Context(None):
        return throughput.remembered(device)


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
    replay: bool | None = None,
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
    Calls of modules and of decorated functions that repeat run without their Python, where that is
    known to change nothing. `replay=False` runs all Python.

    An option that is not given comes from its `RUDA_FUSION_*` variable, if that is set.
    """
    options = options_from(backend, numerics, autotune, verify, background, lines, replay)
    backend, kind = options.backend, _DryContext if switch("dry_run", dry_run) else Context
    if not switch("enabled", enabled):
        return kind(None)
    if backend in BACKENDS and not is_disabled() and (why := BACKENDS[backend].unavailable()):
        working = ", ".join(name for name, problem in backends().items() if problem is None)
        raise ValueError(f"backend {backend!r} does not work here ({why}); use one of: {working}")
    return kind(options)


def enable(**options: Any) -> Context:
    """Fuse in every thread and notebook cell, until `disable()`. Returns a context, for its stats.

    It takes the options of `fuse()`. The first call ever waits for the engine's build.
    """
    if switch("dry_run", options.get("dry_run")) or dry_runs.current():
        raise ValueError("a dry run covers one `with` block of one thread, so it cannot enable()")
    context = fuse(enabled=True, **options)
    if not is_disabled() and engine.is_available():
        disable()
        engine.enable(context._journal, context._options)
    return context


def disable() -> None:
    """Undo `enable()`, and compute what is pending."""
    if binary.module is not None:
        binary.module.disable()


def backends() -> dict[str, str | None]:
    """Each backend's name, with None if it works here and else the reason."""
    obstacles = {name: backend.unavailable() for name, backend in BACKENDS.items()}
    return {name: own.cause if own else None for name, own in obstacles.items()} | {EAGER: None}


def sync(*tensors: Any) -> None:
    """Compute these tensors now, or with no arguments everything. It does not wait for a GPU.

    Lists, tuples and dicts of tensors are searched.
    """
    leaves = torch.utils._pytree.tree_leaves(tensors)
    found = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
    if leaves and not found:
        raise TypeError(f"sync() takes tensors, not {type(leaves[0]).__name__}")
    if binary.module is None:
        return
    if tensors:
        binary.module.flush_for("sync", found, MemoryUse.WRITE)
    else:
        binary.module.flush_all("sync")
