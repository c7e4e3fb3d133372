"""What the recorder tells the contexts that listen, in the order that things ran."""

from typing import NamedTuple

from ruda_fusion.program.plan import Template
from ruda_fusion.program.trace import Trace


class Flushed(NamedTuple):
    """Pending entries ran as generated kernels."""

    trace: Trace
    template: Template
    # What could wait no longer.
    cause: str
    new_kernels: int
    fused_ops: int
    discarded_ops: int
    # For each slot, a number that no other live storage has.
    storages: tuple[int, ...]


class RanInPyTorch(NamedTuple):
    name: str
    # None for a library call, which is not expected to fuse.
    reason: str | None
    # Storages, numbered as for a flush.
    read: tuple[int, ...]
    written: tuple[int, ...]


class Discarded(NamedTuple):
    """Pending entries were dropped, since nothing can read their results."""

    names: tuple[str, ...]


Event = Flushed | RanInPyTorch | Discarded
