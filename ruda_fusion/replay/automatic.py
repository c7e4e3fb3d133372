"""Automatic replay: what a context does at each call of a module or of a decorated function.

The first call of a kind runs lazily, while the engine counts its work. If `profit.py` has no
objection, the second is recorded, and the third replays. The calls within a call that runs lazily
come here in their turn, so it is the outermost call that qualifies which is replayed.

`offers.py` brings the calls here.
"""

import functools
import itertools
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from types import MethodType
from typing import Any, NamedTuple

from ruda_fusion.caching.lru import Lru
from ruda_fusion.devices.cuda import CudaDevice
from ruda_fusion.engine import binary, dispatcher
from ruda_fusion.modes import tiering
from ruda_fusion.replay import budget, internals, profit
from ruda_fusion.replay.background import BackgroundCompilation, StillCompiling
from ruda_fusion.replay.base import DRY, obstacle, outside_contexts
from ruda_fusion.replay.cuda_graphs.workspace import Workspace
from ruda_fusion.replay.execution.compiled import CompiledGraph, TracedGraph
from ruda_fusion.replay.guards.program import Found
from ruda_fusion.replay.recording.graph import RecordedGraph
from ruda_fusion.replay.site import (
    MAX_VARIANTS,
    WAITING,
    Arguments,
    CallSite,
    Function,
    Keywords,
)
from ruda_fusion.replay.sizes.binding import Binding, symbols_in
from ruda_fusion.replay.sizes.symbols import note_arguments
from ruda_fusion.replay.temporaries import Lifetime
from ruda_fusion.replay.variant import Variant
from ruda_fusion.trace.events import Callee
from ruda_fusion.trace.options import Options

# Within a module that may yet be replayed whole, a call is recorded only once it has been held
# back so often. It is then in a long loop, or that module is made anew each time.
MAX_HELD_BACK = 16
# After so many calls in a row that could not be recorded, a site rests: the engine lets as many
# again pass without asking, up to the maximum.
CALLS_BEFORE_REST, MAX_REST = 8, 256
# A site with variants has more to lose by a rest, so this many of its calls count as one.
PATIENCE = 8
# A recording takes about as long as this many replays save.
CALLS_TO_PAY = 128
# So many of the latest variants may be drafted ahead of their first replay.
MAX_DRAFTED_AHEAD = 64


class Decision(NamedTuple):
    """The call's result, or else the function that the engine is to call."""

    result: Any = None
    function: Function | None = None
    # It is called with the function's result, and then the fields of `profit.Work`.
    report: Callable[..., None] | None = None
    # Whether the calls within the function are held back from being recorded.
    holds_back: bool = False


class Call(NamedTuple):
    """A call that the engine offers."""

    # The module, or the decorated function.
    target: Any
    is_module: bool
    args: Arguments
    kwargs: Keywords
    # The engine's number for the context's options.
    options: int
    is_held_back: bool

    @property
    def function(self) -> Function:
        """What is left to run. A module's class may have begun the call in its own `__call__`."""
        return internals.plain_call_of(self.target) if self.is_module else self.target


class AutomaticSite(CallSite):
    """A call site that a context has found. It belongs to the process, and dies with its owner.

    `family` is shared by the sites whose CUDA graphs share their working memory.
    """

    _repayment = 1 / CALLS_TO_PAY
    _is_rehearsed = False

    def __init__(self, options: Options, family: int, is_forward: bool, callee: Callee) -> None:
        super().__init__(options)
        self.callee = callee
        self._asked, self._family, self._is_forward = options, family, is_forward
        self._assessments: Lru[int, profit.Assessment] = Lru(budget.MAX_KINDS)
        # By the ids of their graphs.
        self._compilations: Lru[int, BackgroundCompilation | None] = Lru(MAX_VARIANTS)
        self._held_back = 0
        # The calls in a row that could not be recorded, and the length of the latest rest.
        self._declined = self._rest = 0
        self._lifetime = Lifetime(callee.name)

    def note_death(self) -> None:
        if self._budget.total.debt:
            self._lifetime.end_in_debt()

    def decide(self, call: Call) -> Decision:
        if self._asked.autotune:
            return self._decline(call, "autotune is on, and the plans of a replay are not tuned")
        if self._is_too_young():
            return self._decline(call, "it is made anew too often for a replay to pay")
        if reason := obstacle(may_be_dry=self._is_rehearsed) or _outer_obstacle():
            return self._run_lazily(call, reason)
        # As the program called it, so that a warning's stack level finds the same frames.
        watched = MethodType(internals.MODULE_CALL, call.target) if call.is_module else call.target
        outcome = None
        if self._variants and (not self._declined or self._has_variant_for(call)):
            try:
                variant, outcome = self._replay(watched, call.args, call.kwargs)
            except StillCompiling as waiting:
                return self._run_lazily(call, str(waiting), holds_back=True)
            if variant:
                self._declined = self._rest = 0
                if self._options.verify:
                    outcome = self._run_as(variant, outcome, watched, call.args, call.kwargs)
                return Decision(outcome)
        return self._consider_recording(call, watched, missed=outcome)

    def _is_too_young(self) -> bool:
        """Whether it is likely to die before a recording has paid."""
        self._lifetime.is_likely_short &= self._declined < CALLS_TO_PAY
        return self._lifetime.is_likely_short and self._asked.backend is None

    def _has_variant_for(self, call: Call) -> bool:
        """Whether an alike call has made a variant. To try one computes all that is pending."""
        account = self._budget.account_for(budget.kind_of(call.args, call.kwargs))
        return any(variant.account is account for variant in self._variants)

    def _consider_recording(self, call: Call, watched: Function, missed: str | None) -> Decision:
        kind = budget.kind_of(call.args, call.kwargs)
        size = profit.bytes_of_arguments(call.args, call.kwargs)
        assessment, report = (
            self._assessments.get(kind),
            functools.partial(self._assess, kind, size, call.args),
        )
        if assessment and assessment.objection:
            return self._decline(call, assessment.objection, report)
        if not (assessment and assessment.covers(size)):
            note_arguments(self._history, call.args, call.kwargs)
            is_tiered = not (call.is_held_back or self._is_rehearsed)
            at_end = tiering.begin_first_call(report, _parts_of(call)) if is_tiered else report
            # A function is often a whole program, with the loop that is to be replayed within it.
            return self._run_lazily(call, WAITING, at_end, holds_back=self._is_forward)
        if call.is_held_back and self._held_back < MAX_HELD_BACK:
            self._held_back += 1
            return self._run_lazily(call, WAITING, report)
        account = self._budget.account_for(kind)
        if reason := self._budget.charge(account, calls=1 + self._rest):
            self._drop_unproven(account)
            # A rest might pass over a call of another kind, which a named backend must replay.
            return self._decline(call, reason, report, may_rest=self._options.backend is None)
        self._declined = self._rest = 0
        if not (call.is_held_back or self._variants or self._is_rehearsed):
            tiering.flush_as_a_first_call(_flush, _parts_of(call))
        return Decision(self._record(watched, call.args, call.kwargs, account, missed))

    def _decline(
        self, call: Call, reason: str, report: Any = None, may_rest: bool = True
    ) -> Decision:
        """Run the call lazily, for a reason that is likely to hold for the next calls too."""
        self._declined += 1 + self._rest
        streak = self._declined // (PATIENCE if self._variants else 1)
        self._rest = min(streak, MAX_REST) if may_rest and streak >= CALLS_BEFORE_REST else 0
        if self._rest:
            binary.module.rest(call.target, call.options, self._rest, (self.callee, reason))
        return self._run_lazily(call, reason, report)

    def _run_lazily(
        self, call: Call, reason: str, report: Any = None, holds_back: bool = False
    ) -> Decision:
        if not call.is_held_back:
            self._count_reason(reason)
        return Decision(None, call.function, report, holds_back)

    def _assess(self, kind: int, size: int, args: Arguments, result: Any, *counts: int) -> None:
        work = profit.Work(*counts)
        # An op on a list costs the host about as much for each tensor as a call of a module does.
        work = work._replace(calls=work.calls + profit.listed_tensors(args))
        self._assessments[kind] = profit.assess(
            work, args, size, result, self._asked, is_module=self._is_forward
        )

    def _add(self, variant: Variant) -> None:
        super()._add(variant)
        tiering.note_recording()
        # A plan is made for the sizes of its first replay, which only constants let one foresee.
        if not symbols_in(variant.recording.graph.symbolic):
            _latest_variants.append((weakref.ref(variant), self._options))

    def _graphs_after(self, graph: RecordedGraph, binding: Binding) -> Iterator[TracedGraph]:
        """What was recorded after this graph is in the same turn of a loop, as an optimizer is."""
        latest = [(own, options) for ref, options in list(_latest_variants) if (own := ref())]
        later = itertools.dropwhile(lambda pair: pair[0].recording.graph is not graph, latest)
        for variant, options in itertools.islice(later, 1, None):
            if not (variant.replayers or variant.is_drafted):
                variant.is_drafted = True
                yield TracedGraph(variant.recording.graph, options, variant.recording.binding)

    def _trusts(self, account: budget.Account) -> bool:
        """The guards are complete. But to compile for values that never come back is a waste."""
        return not account.has_failed

    def _compile(self, graph: RecordedGraph, binding: Binding) -> CompiledGraph:
        if not self._asked.background:
            tiering.note_first_replay()
            return super()._compile(graph, binding)
        if (compilation := self._compilations.get(id(graph))) is None:
            compilation = BackgroundCompilation(
                graph, functools.partial(super()._compile, binding=binding)
            )
            self._compilations[id(graph)] = compilation
        compiled = compilation.result()
        self._compilations[id(graph)] = None
        return compiled

    def _workspace_on(self, device: CudaDevice) -> Workspace:
        key = self._family, device
        return _workspaces.get(key) or _workspaces.setdefault(
            key, Workspace(device, is_frugal=True)
        )


class RehearsedSite(AutomaticSite):
    """A call site in a dry run that fills the disk cache. It compiles variants, and runs none."""

    _is_rehearsed = True

    def _run(self, variant: Variant, found: Found) -> Any:
        *_, binding = found
        self._compile_variant(variant, binding)
        raise StillCompiling(DRY)


def _parts_of(call: Call) -> int:
    """A guess at a call's length: the modules in its model, or the tensors in its lists."""
    if call.is_module:
        return internals.count_modules(call.target, most=tiering.MANY_PARTS)
    return profit.listed_tensors(call.args)


def _flush() -> None:
    """Compute what is pending, as a recording is about to."""
    with outside_contexts():
        pass


def _outer_obstacle() -> str | None:
    """Why the code around this call keeps it from being replayed unasked, if it does."""
    if internals.is_compiling():
        return "torch.compile or torch.fx is active"
    return "a backward pass calls it" if dispatcher.is_in_backward() else None


_latest_variants = deque[tuple[weakref.ref[Variant], Options]](maxlen=MAX_DRAFTED_AHEAD)
# A workspace takes about 100 MB, so the layers of one class share theirs.
_workspaces: weakref.WeakValueDictionary[tuple[int, CudaDevice], Workspace] = (
    weakref.WeakValueDictionary()
)


dispatcher.hide_from_torch_compile(AutomaticSite._assess)
