"""Check the calls of a trace at the numbers of one run. A call that has passed is remembered."""

import itertools
import warnings
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from ruda_fusion.caching.lru import Lru
from ruda_fusion.remote import ops
from ruda_fusion.remote.codec import Words
from ruda_fusion.remote.memory import SlotFailure
from ruda_fusion.replay.recording.graph import EMPTY
from ruda_fusion.replay.saved.errors import InvalidFile
from ruda_fusion.replay.saved.extents import MAX_ELEMENTS
from ruda_fusion.tensors.traces import TraceForm, TraceRun, is_shaped_by_floats

# So many of the latest calls that have passed are not tried again.
MAX_PASSED = 2**13

# The bytes that each tensor of a call spans, or why the call must not run.
CheckResult = tuple[int, ...] | SlotFailure


class CallChecker:
    """Checks calls for one session, in which no tensor may have more than `max_bytes`."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._passed: Lru[Hashable, tuple[int, ...]] = Lru(MAX_PASSED)

    def check(self, run: TraceRun, call: int, float_start: int) -> CheckResult:
        form, starts = run.form.calls[call], run.form.call_starts
        integers = run.integers[starts[call] : starts[call + 1]]
        floats = run.floats[float_start : float_start + form.float_count]
        is_shaped = floats and is_shaped_by_floats(form.blank.func)
        key = form.key, run.form.settings, *integers, repr(floats) if is_shaped else None
        if (spans := self._passed.get(key)) is None:
            step = form.filled(integers, floats)
            try:
                with warnings.catch_warnings():
                    warnings.simplefilter("ignore")
                    ops.check(step, self._max_bytes)
            except InvalidFile as error:
                return SlotFailure.of(RuntimeError(f"the server refuses it, as {error}"), step.name)
            except Exception as error:
                return SlotFailure.of(error, step.name)
            # No storage is that large, and sums of such spans fit 64 bits.
            refs = (*step.operands, *step.made)
            spans = self._passed[key] = tuple(min(own.layout.span, MAX_ELEMENTS) for own in refs)
        return spans


class CheckedCall(NamedTuple):
    """A call that stands for some steps: its position, and where the first one's floats start."""

    call: int
    float_start: int


class RunNeeds(NamedTuple):
    """The bytes that each input of a run must have, those that it keeps, and its largest result."""

    input_bytes: list[int]
    kept_bytes: int
    largest_bytes: int


class TraceChecks:
    """The checks of one trace. Steps that have the same call share one."""

    def __init__(self, form: TraceForm, checker: CallChecker) -> None:
        self._checker, self._offset_start = checker, form.call_starts[-1]
        self._calls: list[CheckedCall] = []
        # For each step, the position of its check.
        self.positions: list[int] = []
        known: dict[tuple[int, int], tuple[int, int]] = {}
        # For each operand and each result: its slot, and its position among all the checks' spans.
        operands, results = list[tuple[int, int, int]](), list[tuple[int, int]]()
        float_start = span_count = 0
        for at, *slots in form.steps:
            call = form.calls[at]
            key = at, float_start if is_shaped_by_floats(call.blank.func) else 0
            if key not in known:
                known[key] = len(self._calls), span_count
                self._calls.append(CheckedCall(at, float_start))
                span_count += len(slots)
            position, first_span = known[key]
            self.positions.append(position)
            places = [*zip(slots, itertools.count(first_span))]
            sizes = (ref.layout.dtype.itemsize for ref in call.blank.operands)
            operands += ((*place, size) for place, size in zip(places, sizes, strict=False))
            results += places[len(call.blank.operands) :]
            float_start += call.float_count
        self._operands = np.array(operands, np.int64).reshape(-1, 3).T
        self._results = np.array(results, np.int64).reshape(-1, 2).T
        self._slot_count = form.slot_count
        self._inputs, self._kept = (np.array(own, np.int64) for own in (form.inputs, form.kept))

    def results(self, run: TraceRun) -> list[CheckResult]:
        return [self._checker.check(run, *own) for own in self._calls]

    def needs(self, results: list[CheckResult], words: Words) -> RunNeeds | None:
        """What a run asks of the slots, or None if one of its steps is bound to fail."""
        if any(type(own) is SlotFailure for own in results):
            return None
        spans = np.fromiter(itertools.chain.from_iterable(results), np.int64)
        slots, places, itemsizes = self._operands
        offsets = words[self._offset_start : self._offset_start + len(slots)]
        if not ((offsets >= 0) & (offsets < MAX_ELEMENTS)).all():
            return None
        # How far each slot is read, and how large it is made.
        reached, sizes = np.zeros((2, self._slot_count), np.int64)
        np.maximum.at(reached, slots, offsets * itemsizes + spans[places])
        np.maximum.at(sizes, self._results[0], spans[self._results[1]])
        largest, sizes[self._inputs] = int(sizes.max()), reached[self._inputs]
        if sizes[EMPTY] or (reached > sizes).any():
            return None
        return RunNeeds(reached[self._inputs].tolist(), int(sizes[self._kept].sum()), largest)
