"""`autotune=True`: walk from each hot kernel's schedule to faster neighbours, and remember the way.

A plan runs with the schedules known so far until it has been seen to repeat.
"""

import json
import logging
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import UntypedStorage

from ruda_fusion.caching import store
from ruda_fusion.compiler import Compilation
from ruda_fusion.ir.graph import Kernel
from ruda_fusion.modes.autotune import throughput
from ruda_fusion.modes.autotune.scratch import Scratch
from ruda_fusion.passes.analysis.cost import moved_bytes
from ruda_fusion.passes.tiles.neighbours import neighbours
from ruda_fusion.planning.template import Built
from ruda_fusion.symbolic import hint
from ruda_fusion.trace.plan import KernelStep, Plan, Template
from ruda_fusion.trace.trace import Trace

HOT_RUNS = 3
MAX_STEPS = 3
# Timings differ by less than this from run to run.
MARGIN = 1.02
# A kernel is left alone if a copy of its bytes would take this share of its time.
NEAR_THE_FLOOR = 0.95
UNFUSED = "tuning found PyTorch faster"
_SHELF = "tuning"

_log = logging.getLogger(__name__)


def tuned(compilation: Compilation) -> Template:
    return _Tuner(compilation).start()


class _Tuner:
    def __init__(self, compilation: Compilation) -> None:
        self._compilation, self._runs = compilation, 0
        signature = compilation.trace.signature
        machine = throughput.key_of(signature.device)
        self._keys = [self._key_of(machine, kernel) for kernel in compilation.kernels]
        ops = [entry.op.name for entry in compilation.trace.entries]
        self._key = store.key_of(self._keys, ops, signature.options.backend)
        self._built: list[Built] = []

    def _key_of(self, machine: str, kernel: Kernel) -> str:
        source = self._compilation.emit(kernel)
        numbers = [hint(number) for number in (*source.arguments.numbers, source.grid)]
        return store.key_of(machine, source.text, source.options, numbers)

    def start(self) -> Template:
        compilation, verdict = self._compilation, store.read(_SHELF, self._key)
        if verdict == UNFUSED.encode():
            return compilation.unfused(UNFUSED)
        self._built = compilation.build(list(map(self._recall, compilation.kernels, self._keys)))
        return replace(
            compilation.template(self._built), before_run=None if verdict else self._tune
        )

    def _recall(self, kernel: Kernel, key: str) -> Kernel:
        for label in json.loads(store.read(_SHELF, key) or "[]"):
            kernel = next((near for near in self._near(kernel) if _label(near) == label), kernel)
        return kernel

    def _near(self, kernel: Kernel) -> list[Kernel]:
        return neighbours(kernel, self._compilation.target)

    def _tune(
        self, plan: Plan, trace: Trace, storages: Sequence[UntypedStorage | None]
    ) -> Template | None:
        self._runs += 1
        on_cuda = trace.signature.device.type == "cuda"
        if self._runs < HOT_RUNS or (on_cuda and torch.cuda.is_current_stream_capturing()):
            return None
        try:
            unfused = self._search(Scratch(plan, trace, storages), trace)
        except Exception:
            # Mostly for want of memory. What has been found so far still holds.
            _log.debug("tuning stopped", exc_info=True)
            unfused = False
        compilation = self._compilation
        return compilation.unfused(UNFUSED) if unfused else compilation.template(self._built)

    def _search(self, scratch: Scratch, trace: Trace) -> bool:
        """Improve each kernel in turn. Returns whether PyTorch is faster all the same."""
        figures, total = throughput.remembered(trace.signature.device), 0.0
        for at, key in enumerate(self._keys):
            scratch.run_calls(at)
            known = store.read(_SHELF, key) is not None
            if known:
                # A like kernel, of this plan or another, may have been tuned since.
                kernel = self._recall(self._compilation.kernels[at], key)
                (self._built[at],) = self._compilation.build([kernel])
            seconds = self._seconds(at, self._built[at], scratch, trace)
            floor = figures.seconds_to_move(moved_bytes(self._built[at].kernel))
            if not known and floor < NEAR_THE_FLOOR * seconds:
                seconds = self._descend(at, seconds, scratch, trace)
            total += seconds
            scratch.run(*self._launch(at, self._built[at], trace))
        # The total leaves out library calls, which fusing is there to speed up.
        free = trace.signature.options.backend is None and not any(
            e.op.library for e in trace.entries
        )
        unfused = free and MARGIN * scratch.seconds_unfused() < total
        store.write(_SHELF, self._key, (UNFUSED if unfused else "fused").encode())
        return unfused

    def _descend(self, at: int, seconds: float, scratch: Scratch, trace: Trace) -> float:
        way: list[str] = []
        seen = {_label(self._built[at].kernel)}
        while len(way) < MAX_STEPS:
            near = [k for k in self._near(self._built[at].kernel) if _label(k) not in seen]
            seen.update(map(_label, near))
            timed = [
                (self._seconds(at, b, scratch, trace), b) for b in self._compilation.build(near)
            ]
            least, best = min(timed, key=lambda pair: pair[0], default=(seconds, self._built[at]))
            if MARGIN * least >= seconds:
                break
            _log.debug("%s: %.3g s by %s", best.code.name, least, _label(best.kernel))
            seconds, self._built[at] = least, best
            way.append(_label(best.kernel))
        store.write(_SHELF, self._keys[at], json.dumps(way).encode())
        return seconds

    def _launch(self, at: int, built: Built, trace: Trace) -> tuple[KernelStep, Sequence[int]]:
        template = self._compilation.template([*self._built[:at], built, *self._built[at + 1 :]])
        numbers = template.evaluate(trace.numbers())
        if numbers is None:
            raise LookupError("the schedule does not serve the sizes at hand")
        return template.launches[at], numbers

    def _seconds(self, at: int, built: Built, scratch: Scratch, trace: Trace) -> float:
        return scratch.seconds(*self._launch(at, built, trace))


def _label(kernel: Kernel) -> str:
    return f"{[dim.block for dim in kernel.tile]} / {kernel.elements_per_thread}"
