"""When work can wait no longer. Both recorders go by these."""

import itertools
import math
from collections.abc import Sequence

import torch

from ruda_fusion.trace.trace import FRESH_BYTES as FRESH_BYTES
from ruda_fusion.trace.trace import HUGE_PAGED_BYTES as HUGE_PAGED_BYTES
from ruda_fusion.trace.trace import Layout, Op

# So that the device works while the host records, pending work is flushed once it is this long and
# its first op comes round again. A loop is then cut at the same place each time.
WINDOW = 128
LONGEST_WINDOW = 256
# Ops with several outputs may run over by this many, so that an optimizer's step is not cut.
SLACK = 24
# Library calls keep a device busy for longer, so it is also flushed once it has this many.
MAX_CALLS = 24
# It is also flushed for the storages that it alone keeps alive, once they have this many bytes: if
# they are few but far outweigh the results that have no memory yet, if they are many, or if huge.
ORPHAN_BYTES, ORPHANS, MAX_ORPHANS, MAX_ORPHAN_BYTES = 2**25, 3, 12, 2**32
# An op that a flush has used, and left to be computed again, is kept out of those counts. So is
# what it reads, unless that has more than this many times the bytes of its result.
MAX_KEPT, KEPT_RATIO = 1024, 4
# A result may take over the memory of a dying input of this size. Less is not worth more plans.
MIN_REUSED_BYTES = 2**23
# An op that makes a result this large notes its line unasked: memory may run out for it, and the
# time that this takes is nothing beside its own.
LINED_BYTES = 2**31
# Remembered answers about calls.
MAX_ANSWERS = 2**15
KERNEL_ALIGNMENT = 16
# Of calls that differ only in their sizes, one in this many is judged for other sizes too.
ASKS_PER_TAPE = 4
TOO_SMALL = "too small to gain"

_SMALL_SNAPSHOT_BYTES = 2**20
_RESULT_TO_WEIGHT = 4
_BOOKKEEPING_INTEGERS = 64
_GENERATOR_STATE_SHAPES = (16,), tuple(torch.Generator().get_state().shape)


def snapshot_bytes(op: Op) -> int:
    """An operand that others can change is copied, if that costs less than cutting the chain.

    The chain behind a library call is short, and its result is in the cache.
    """
    if op.library:
        return max(result.span for result in op.results) // _RESULT_TO_WEIGHT
    return max([_SMALL_SNAPSHOT_BYTES, *(result.span for result in op.results)])


def broadcast_bytes(operands: Sequence[torch.Tensor]) -> int:
    """The size of a call, as far as it shows before the call is judged."""
    sizes = itertools.zip_longest(*(reversed(tensor.shape) for tensor in operands), fillvalue=1)
    return math.prod(map(max, sizes)) * max((tensor.itemsize for tensor in operands), default=0)


def is_too_small(op: Op, least_bytes: int) -> bool:
    """A lookup touches little of its table, and only fresh pages cost more than its check."""
    operands = [op.operands[at] for at, _ in op.checks] or op.operands
    moved = max(layout.span for layout in (*operands, *op.results))
    return moved < (FRESH_BYTES if op.checks else least_bytes)


def notes_its_line(op: Op) -> bool:
    return op.signature.options.lines or any(result.span >= LINED_BYTES for result in op.results)


def is_urgent(op: Op) -> bool:
    """C++ reads lengths, split points and generator states from memory, past any barrier."""
    if op.signature.device.type != "cpu":
        return False
    # DistributedDataParallel marks its used parameters in place, in a vector of int32.
    updated = (op.operands[at] for at in op.written)
    marks = any(own.dtype is torch.int32 and _is_short(own.shape or (1,)) for own in updated)
    return marks or any(is_bookkeeping(op.layouts[at]) for at in op.outputs)


def is_bookkeeping(layout: Layout) -> bool:
    if layout.dtype is torch.uint8:
        return layout.shape in _GENERATOR_STATE_SHAPES
    return layout.dtype is torch.int64 and _is_short(layout.shape)


def _is_short(shape: tuple[int, ...]) -> bool:
    return len(shape) == 1 and shape[0] <= _BOOKKEEPING_INTEGERS
