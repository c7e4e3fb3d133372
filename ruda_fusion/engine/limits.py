"""When pending work can wait no longer, and the other bounds of the engine.

The engine reads the constants by name when it starts. Every flush point depends on the ops alone,
and never on timing, so that a program gives the same kernels and the same bits on each run.
"""

import torch

from ruda_fusion.trace import events, ops
from ruda_fusion.trace.ops import Layout, Op

# So that the device works while the host records, pending work is flushed once it has this many
# ops and its first op comes round again. A loop is then cut at the same place each time.
FLUSH_WINDOW = 128
# At this many ops it is flushed in any case.
MAX_FLUSH_WINDOW = 256
# Ops with several outputs may run over by this many, so that an optimizer's step is not cut.
WINDOW_SLACK = 24
# Library calls keep a device busy for longer, so this many of them also cause a flush.
MAX_PENDING_LIBRARY_CALLS = 24

# A pending op keeps its inputs alive after the program has dropped them. Eager would have freed
# these "orphans", so they raise peak memory. Their size causes no flush below this total.
MIN_ORPHAN_BYTES = 2**25
# Above that total, this many orphans do if they exceed what laziness has saved (the results that
# have no memory yet) by twice the largest orphan.
MIN_ORPHANS = 3
# Above that total, this many orphans always do.
MAX_ORPHANS = 12
# So do as many of this size, whatever their total. A loop that replaces each layer's growing cache
# would otherwise be cut at another op as the lengths rise, and each new cut is compiled.
SIZABLE_ORPHAN_BYTES = 2**14
# Above this total, any orphans do.
MAX_ORPHAN_BYTES = 2**32

# A rematerialized op is "parked": neither it nor its operands count towards the limits above. This
# many ops may be parked at once.
MAX_PARKED_OPS = 1024
# An op is not parked if an operand has more than this many times the bytes of its result.
MAX_PARKED_RATIO = 4

# A result may take over the memory of a donatable input of this size. Less is not worth more plans.
MIN_DONATED_BYTES = 2**23
# An op that makes a result this large notes its line unasked. Memory may run out for it, and the
# time that the note takes is nothing beside the op's own.
LINE_NOTING_BYTES = 2**31
# A GPU's kernels take only storages whose address is a multiple of this.
KERNEL_ALIGNMENT = 16

# Under a named backend, a `cat` of more pieces than this is written by groups of this many, so
# that its kernels do not depend on their number. By default PyTorch's batched kernel does as well.
CAT_GROUP_PIECES = 9
# By default a random draw is split only from this many elements on. That takes the host longer than
# to launch PyTorch's kernel does.
MIN_DRAWN_ELEMENTS = 2**23

# Each of the engine's caches, of inferences and of plans, is emptied at this many keys.
MAX_CACHED_ANSWERS = 2**14
# The engine keeps this many templates for traces that differ only in their numbers.
MAX_TEMPLATES = 64
# Of calls that differ only in their sizes, one in this many also gets a shape program.
INFERENCES_PER_TAPE = 4

FRESH_BYTES = ops.FRESH_BYTES
# An append, as to a key-value cache, adds at most one part in so many to its larger piece.
APPENDED_PARTS = 16
# A block of this size is copied as fast as memory allows.
MIN_BLOCK_BYTES = 2**12
# The engine copies such blocks itself, into a result of up to this size. Beyond it, PyTorch's
# threads are quicker.
MAX_COPIED_BYTES = 2**19
# The engine checks up to so many indices itself. For more, PyTorch's threads are quicker.
MAX_SCANNED_INDICES = 2**15
MAX_EVENTS = events.MAX_EVENTS

# An operand of up to this size may always be copied, to keep it from changing under a pending op.
_SMALL_SNAPSHOT_BYTES = 2**20
# For a library call, only an operand this many times smaller than the result may.
_RESULT_TO_WEIGHT = 4
# A vector of at most this many integers may be lengths or split points.
_MAX_BOOKKEEPING_INTEGERS = 64
_GENERATOR_STATE_SHAPES = (16,), tuple(torch.Generator().get_state().shape)


def max_snapshot_bytes(op: Op) -> int:
    """The size up to which an operand that others can change is copied when the op is recorded.

    A larger operand makes the op run at once, which cuts the chain. That costs less behind a
    library call, since the chain there is short, and the call's result is in the cache.
    """
    if op.library:
        return max(result.span for result in op.results) // _RESULT_TO_WEIGHT
    return max([_SMALL_SNAPSHOT_BYTES, *(result.span for result in op.results)])


def flushes_immediately(op: Op) -> bool:
    """Whether the op must run as soon as it is recorded.

    PyTorch's C++ reads lengths, split points and generator states from memory, past any barrier.
    """
    if op.signature.device.type != "cpu":
        return False
    # DistributedDataParallel marks its used parameters in place, in a vector of int32.
    updated = (op.operands[at] for at in op.written)
    marks = any(own.dtype is torch.int32 and _is_short(own.shape or (1,)) for own in updated)
    return marks or any(is_bookkeeping(op.layouts[at]) for at in op.outputs)


def is_bookkeeping(layout: Layout) -> bool:
    """Whether a CPU tensor of this layout may be lengths, split points or a generator's state."""
    if layout.dtype is torch.uint8:
        return layout.shape in _GENERATOR_STATE_SHAPES
    return layout.dtype is torch.int64 and _is_short(layout.shape)


def _is_short(shape: tuple[int, ...]) -> bool:
    return len(shape) == 1 and shape[0] <= _MAX_BOOKKEEPING_INTEGERS
