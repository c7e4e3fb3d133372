"""A trace on the wire. Its form travels once, as JSON. Each run then sends only what has changed.

A run's numbers are one vector of 64-bit words: its integers, the bits of its floats, and its slots.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from ruda_fusion.remote import ops
from ruda_fusion.replay.recording.graph import EMPTY, RecordedOp, TensorRef
from ruda_fusion.replay.saved import known_ops
from ruda_fusion.replay.saved.calls import (
    MAX_AXES,
    CallDecoder,
    decode_default_dtype,
    decode_dtype,
)
from ruda_fusion.replay.saved.encoding import Encoder, encode_symbol, encode_value
from ruda_fusion.replay.saved.errors import expect, expect_integer, require
from ruda_fusion.replay.sizes.binding import hint_of
from ruda_fusion.tensors.traces import MAX_STEPS, CallForm, OpSettings, TraceForm, TraceRun, split
from ruda_fusion.trace.ops import Layout

Words = np.ndarray[Any, np.dtype[np.int64]]
# A run has at most so many numbers.
MAX_WORDS = 2**21
_PRECISIONS = "none", "ieee", "tf32"


def _encode_constant(value: Any) -> Any:
    if type(value) is str and value not in ops.WORDS:
        raise ValueError(f"{value!r} is no known word")
    if type(value) is int and not -(2**63) <= value < 2**63:
        raise ValueError(f"{value} needs more than 64 bits")
    return encode_value(hint_of(value))


_ENCODER = Encoder(_encode_constant)


def can_encode(step: RecordedOp) -> bool:
    try:
        _ENCODER.step(step)
    except ValueError:
        return False
    return all(len(ref.layout.shape) <= MAX_AXES for ref in (*step.operands, *step.made))


def encode_form(form: TraceForm) -> dict[str, Any]:
    dtype, *others = form.settings
    return {
        "settings": [encode_symbol(dtype), *others],
        "calls": [_ENCODER.step(call.blank) for call in form.calls],
        "steps": form.steps,
        "kept": form.kept,
    }


class _FormDecoder(CallDecoder):
    """Decodes the calls of a trace. Their numbers mean nothing, since each run brings its own."""

    _words = ops.WORDS

    def _op(self, name: str) -> Any:
        func = known_ops.lookup(name)
        require(func and ops.is_listed(func), f"the op {name!r:.80} is not one that a server runs")
        return func

    def _operand(self, data: Any) -> TensorRef:
        _, dtype, shape, _, _ = expect(data, list, 5)
        require(len(expect(shape, list)) <= MAX_AXES, "a tensor has too many axes")
        return TensorRef(EMPTY, Layout((0,) * len(shape), (0,) * len(shape), decode_dtype(dtype)))

    _result = _operand


def decode_form(data: Any, device: torch.device) -> TraceForm:
    """A form in which each slot is an input, or else is made once, before it is read."""
    dtype, *precisions, is_deterministic = expect(expect(data, dict).get("settings"), list, 4)
    require(all(own in _PRECISIONS for own in precisions), "a precision is not known")
    settings = OpSettings(
        decode_default_dtype(dtype),
        *precisions,
        expect(is_deterministic, bool),  # type: ignore[call-arg]
    )
    listed, rows = expect(data.get("calls"), list), expect(data.get("steps"), list)
    require(0 < len(listed) <= len(rows) <= MAX_STEPS, f"a trace must have 1 to {MAX_STEPS} ops")
    calls = tuple(split(step)[0] for step in map(_FormDecoder(device).call, listed))
    inputs, made = _check_slots(calls, rows)
    kept = tuple(decode_integers(data.get("kept")))
    require(
        len({*kept}) == len(kept) and made.issuperset(kept), "a trace keeps what it never makes"
    )
    return TraceForm(settings, calls, tuple(map(tuple, rows)), tuple(inputs), kept)


def _check_slots(calls: Sequence[CallForm], rows: list[Any]) -> tuple[list[int], set[int]]:
    """Returns the inputs, and the slots that the steps make."""
    inputs, made = list[int](), set[int]()
    for row in map(decode_integers, rows):
        call = calls[expect_integer(row[0] if row else None, 0, len(calls))].blank
        require(len(row) == 1 + len(call.operands) + len(call.made), "a step has the wrong length")
        for at, slot in enumerate(row[1:]):
            is_result, new = at >= len(call.operands), len(inputs) + len(made) + 1
            if slot == new:
                made.add(slot) if is_result else inputs.append(slot)
            else:
                require(
                    slot == EMPTY or (0 < slot < new and not is_result), "a slot is out of order"
                )
    return inputs, made


def decode_integers(data: Any) -> list[int]:
    require({*map(type, expect(data, list))} <= {int}, "a list of integers has something else")
    require(
        -(2**63) <= min(data, default=0) <= max(data, default=0) < 2**63, "a number is too large"
    )
    return data


def encode_ascending(numbers: Sequence[int]) -> list[int]:
    """The gaps between the numbers, which repeat, and so compress well."""
    return [b - a for a, b in zip([0, *numbers], numbers, strict=False)]


def decode_ascending(data: Any) -> list[int]:
    return [*itertools.accumulate(decode_integers(data))]


def words_of(run: TraceRun) -> Words:
    floats = np.array(run.floats, np.float64).view(np.int64)
    return np.concatenate([np.array(run.integers, np.int64), floats, np.array(run.slots, np.int64)])


def encode_changes(words: Words, before: Words | int) -> list[list[int]]:
    """The positions at which the words differ from the last run's, and by how much."""
    differences = words - before
    positions = np.flatnonzero(differences)
    return [encode_ascending(positions.tolist()), differences[positions].tolist()]


class RunDecoder:
    """The words of a trace's latest run."""

    def __init__(self, form: TraceForm) -> None:
        calls = [form.calls[row[0]] for row in form.steps]
        # Where the floats start, and where the slots do.
        self.float_start = form.call_starts[-1] + sum(len(own.blank.operands) for own in calls)
        self._slot_start = self.float_start + sum(own.float_count for own in calls)
        count = self._slot_start + len(form.inputs) + len(form.kept)
        require(count <= MAX_WORDS, f"a trace has more than {MAX_WORDS} numbers")
        self._form, self._words = form, np.zeros(count, np.int64)

    def advance(self, changes: Any) -> None:
        gaps, differences = expect(changes, list, 2)
        positions = decode_ascending(gaps)
        is_within = not positions or 0 <= min(positions) <= max(positions) < len(self._words)
        fits = is_within and len(decode_integers(differences)) == len(positions)
        require(fits, "a run is garbled")
        self._words[positions] += np.array(differences, np.int64)

    @property
    def numbers(self) -> Words:
        """A copy of the integers and the floats."""
        return self._words[: self._slot_start].copy()

    @property
    def slots(self) -> list[int]:
        return self._words[self._slot_start :].tolist()

    @property
    def run(self) -> TraceRun:
        integers, floats = np.split(self.numbers, [self.float_start])
        return TraceRun(self._form, integers.tolist(), floats.view(np.float64).tolist(), self.slots)
