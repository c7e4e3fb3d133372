"""What the engine and replay tell a context about its ops and calls, in the order that they ran.

An event's `range` is the sequence number of its range in a profile, or 0 if no profiler was on.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from ruda_fusion.trace.lines import Line
from ruda_fusion.trace.plan import Template
from ruda_fusion.trace.trace import Trace

# A context keeps this many of its latest events: several forward passes of a large model.
MAX_EVENTS = 8192

# The names of the ranges. This one is empty, and lies within PyTorch's own range for an op, just
# before the op's kernel. So the op keeps its time in the profiler's tables.
OP_RANGE = "ruda_fusion::op"
# This one covers the steps of a flush or of a replay, which each have a range within it.
PLAN_RANGE = "ruda_fusion::plan"
# This one covers a call that is being recorded.
RECORDING_RANGE = "ruda_fusion::recording"


class Callee(NamedTuple):
    """A module or a function whose calls may be replayed."""

    name: str
    # Where it was first called, if the context asks.
    line: Line | None = None


class Reason(str):
    """Why a call was not replayed or a plan was cut, with the line to blame and what to change."""

    line: Line | None
    advice: str

    def __new__(cls, text: str, line: Line | None = None, advice: str = "") -> "Reason":
        reason = super().__new__(cls, text)
        reason.line, reason.advice = line, advice
        return reason


# A call that was not replayed, and why. The text is a `Reason` if more is known.
Miss = tuple[Callee, str]


class Flushed(NamedTuple):
    """Pending ops ran as generated kernels."""

    trace: Trace
    template: Template
    # What could wait no longer, such as the name of an op that runs in PyTorch.
    cause: str
    # For each slot, a number that no other live storage has.
    storages: tuple[int, ...]
    # Where the program was, if the context asks.
    line: Line | None = None
    range: int = 0
    # In a replay, why each entry that was expected to fuse runs in PyTorch, by its position.
    eager_reasons: Mapping[int, str] = {}
    # The lazy device that ran it. Such a trace is compiled as if it were the host's.
    device: str | None = None


class RanInPyTorch(NamedTuple):
    """An op ran as PyTorch's own kernel."""

    name: str
    # None for a library call, which is not expected to fuse.
    reason: str | None
    # Storages, numbered as for a flush.
    read: tuple[int, ...]
    written: tuple[int, ...]
    line: Line | None = None
    range: int = 0
    # False for a scalar read or a random draw. Those are told only with lines or a profiler.
    is_counted: bool = True
    # So are its device, and the fields of a `Layout` for each of its tensors.
    device: str | None = None
    operands: Sequence[tuple[Any, ...]] = ()
    results: Sequence[tuple[Any, ...]] = ()


class Discarded(NamedTuple):
    """A pending op was dropped, since nothing can read its results."""

    name: str


class Replayed(NamedTuple):
    """A call was replayed. All the replays of one compiled graph share its `plans`."""

    callee: Callee
    # They have the sizes that the graph was compiled at.
    plans: Sequence[Flushed]
    # Whether the graph serves other sizes too.
    has_symbols: bool = False
    # With lines, if it does: a function that gives the numbers of each plan's trace in this call.
    numbers: Callable[[], Sequence[Sequence[int]]] | None = None
    range: int = 0


class Recorded(NamedTuple):
    """A call ran in PyTorch while it was recorded for replay, so its ops have no events."""

    callee: Callee
    line: Line | None = None
    range: int = 0


Event = Flushed | RanInPyTorch | Discarded | Replayed | Recorded


class Counts(NamedTuple):
    """An increase of a context's stats."""

    kernels: int = 0
    compiled: int = 0
    fused_ops: int = 0
    discarded_ops: int = 0
    library_ops: int = 0
    # How often ops ran in PyTorch, by the op's name and the reason.
    eager_reasons: Mapping[tuple[str, str], int] = {}
    misses: Mapping[Miss, int] = {}
