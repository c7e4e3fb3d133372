"""What the engine tells a context about its ops, in the order that things ran."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ruda_fusion.trace.lines import Line
from ruda_fusion.trace.plan import Template
from ruda_fusion.trace.trace import Trace

# A context keeps this many of its latest events: several forward passes of a large model.
MAX_EVENTS = 8192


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


class RanInPyTorch(NamedTuple):
    """An op ran as PyTorch's own kernel."""

    name: str
    # None for a library call, which is not expected to fuse.
    reason: str | None
    # Storages, numbered as for a flush.
    read: tuple[int, ...]
    written: tuple[int, ...]
    line: Line | None = None


class Discarded(NamedTuple):
    """A pending op was dropped, since nothing can read its results."""

    name: str


class Replayed(NamedTuple):
    """A call was replayed. All the replays of one compiled graph share one such event."""

    plans: Sequence[Flushed]


Event = Flushed | RanInPyTorch | Discarded | Replayed


class Counts(NamedTuple):
    """An increase of a context's stats."""

    kernels: int = 0
    compiled: int = 0
    fused_ops: int = 0
    discarded_ops: int = 0
    library_ops: int = 0
    # How often ops ran in PyTorch, by the op's name and the reason.
    eager_reasons: Mapping[tuple[str, str], int] = {}
    # How many calls were not replayed, by the reason.
    reasons: Mapping[str, int] = {}
