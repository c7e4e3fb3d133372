"""`autotune=True`: hill-climb from each hot kernel's schedule, and remember the path on disk.

A plan runs with the schedules that are known so far, until it has been seen to repeat.
"""

import json
import logging
from collections.abc import Sequence
from dataclasses import replace

from torch import UntypedStorage

from ruda_fusion.caching import store
from ruda_fusion.compiler import Compilation
from ruda_fusion.devices import device_for
from ruda_fusion.ir.graph import Kernel
from ruda_fusion.modes.autotune import throughput
from ruda_fusion.modes.autotune.scratch import Scratch
from ruda_fusion.passes.analysis.cost import moved_bytes
from ruda_fusion.passes.tiles.neighbours import neighbours
from ruda_fusion.planning.template import BuiltKernel
from ruda_fusion.symbolic import hint
from ruda_fusion.trace.plan import LibraryStep, Plan, Template
from ruda_fusion.trace.trace import Trace

# A plan is tuned at this run.
HOT_RUNS = 3
# A kernel's schedule moves to a neighbouring one this many times at most.
MAX_MOVES = 3
# A schedule must be faster by this factor to win, since timings vary by less from run to run.
MARGIN = 1.02
# A kernel is left alone if a plain copy of its bytes would take this share of its time.
NEAR_THE_FLOOR = 0.95
UNFUSED = "tuning found PyTorch faster"
_SHELF = "tuning"

_log = logging.getLogger(__name__)


def tuned(compilation: Compilation) -> Template:
    """The template with the best schedules known, and a hook to tune it if that is still to do."""
    return _Tuner(compilation).start()


class _Tuner:
    """The tuning of one trace.

    The disk cache has a path for each kernel, and an outcome for all.
    """

    def __init__(self, compilation: Compilation) -> None:
        self._compilation, self._runs = compilation, 0
        signature = compilation.trace.signature
        machine = throughput.key_of(signature.device)
        self._keys = [self._key_of(machine, kernel) for kernel in compilation.kernels]
        ops = [entry.op.name for entry in compilation.trace.entries]
        self._key = store.key_of(self._keys, ops, signature.options.backend)
        self._built: list[BuiltKernel] = []

    def _key_of(self, machine: str, kernel: Kernel) -> str:
        source = self._compilation.emit(kernel)
        numbers = [hint(number) for number in (*source.arguments.numbers, source.grid)]
        return store.key_of(machine, source.text, source.options, numbers)

    def start(self) -> Template:
        compilation, outcome = self._compilation, store.read(_SHELF, self._key)
        if outcome == UNFUSED.encode():
            return compilation.unfused(UNFUSED)
        self._built = compilation.build(list(map(self._recall, compilation.kernels, self._keys)))
        template = compilation.template(self._built)
        return template if outcome else replace(template, before_run=self._tune_if_hot)

    def _recall(self, kernel: Kernel, key: str) -> Kernel:
        """The kernel with the schedule at the end of its stored path."""
        for label in json.loads(store.read(_SHELF, key) or "[]"):
            kernel = next((near for near in self._near(kernel) if _label(near) == label), kernel)
        return kernel

    def _near(self, kernel: Kernel) -> list[Kernel]:
        return neighbours(kernel, self._compilation.target)

    def _tune_if_hot(
        self, plan: Plan, trace: Trace, storages: Sequence[UntypedStorage | None]
    ) -> Template | None:
        self._runs += 1
        if self._runs < HOT_RUNS or device_for(trace.signature.device).is_capturing():
            return None
        try:
            eager_wins = self._search(plan, trace, Scratch(plan, trace, storages))
        except Exception:
            # This is mostly for want of memory. What has been found so far still holds.
            _log.debug("tuning stopped", exc_info=True)
            eager_wins = False
        compilation = self._compilation
        return compilation.unfused(UNFUSED) if eager_wins else compilation.template(self._built)

    def _search(self, plan: Plan, trace: Trace, scratch: Scratch) -> bool:
        """Improve each kernel in turn. Returns whether PyTorch is faster all the same."""
        figures, total = throughput.remembered(trace.signature.device), 0.0
        kernel_numbers = iter(range(len(self._keys)))
        for position, step in enumerate(plan.template.steps):
            if isinstance(step, LibraryStep):
                scratch.run(plan, position)
                continue
            at = next(kernel_numbers)
            is_known = store.read(_SHELF, self._keys[at]) is not None
            if is_known:
                # A like kernel, of this plan or of another, may have been tuned since the start.
                kernel = self._recall(self._compilation.kernels[at], self._keys[at])
                (self._built[at],) = self._compilation.build([kernel])
            seconds = scratch.seconds(self._plan_with(at, self._built[at], trace), position)
            floor = figures.seconds_to_move(moved_bytes(self._built[at].kernel))
            if not is_known and floor < NEAR_THE_FLOOR * seconds:
                seconds = self._climb(at, position, seconds, trace, scratch)
            total += seconds
            scratch.run(self._plan_with(at, self._built[at], trace), position)
        # The total leaves out library calls, which fusing is there to speed up.
        may_unfuse = trace.signature.options.backend is None
        may_unfuse &= not any(entry.op.library for entry in trace.entries)
        eager_wins = may_unfuse and MARGIN * scratch.seconds_unfused() < total
        store.write(_SHELF, self._key, (UNFUSED if eager_wins else "fused").encode())
        return eager_wins

    def _climb(
        self, at: int, position: int, seconds: float, trace: Trace, scratch: Scratch
    ) -> float:
        """Move kernel `at`, the step at `position`, to faster neighbours while there are any."""
        path: list[str] = []
        seen = {_label(self._built[at].kernel)}
        while len(path) < MAX_MOVES:
            near = [k for k in self._near(self._built[at].kernel) if _label(k) not in seen]
            seen.update(map(_label, near))
            timed = [
                (scratch.seconds(self._plan_with(at, built, trace), position), built)
                for built in self._compilation.build(near)
            ]
            least, best = min(timed, key=lambda pair: pair[0], default=(seconds, self._built[at]))
            if MARGIN * least >= seconds:
                break
            _log.debug("%s: %.3g s by %s", best.code.name, least, _label(best.kernel))
            seconds, self._built[at] = least, best
            path.append(_label(best.kernel))
        store.write(_SHELF, self._keys[at], json.dumps(path).encode())
        return seconds

    def _plan_with(self, at: int, built: BuiltKernel, trace: Trace) -> Plan:
        """The plan with this kernel in place of kernel `at`."""
        kernels = [*self._built[:at], built, *self._built[at + 1 :]]
        return Plan.of(self._compilation.template(kernels), trace)


def _label(kernel: Kernel) -> str:
    """The name of a schedule in a stored path."""
    return f"{[dim.block for dim in kernel.tile]} / {kernel.elements_per_thread}"
