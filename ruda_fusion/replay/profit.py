"""Whether a call is worth recording, judged by an alike call that has just run lazily.

A replay saves the host a few microseconds for each op. It has a fixed cost, and it ends fusion at
the call's arguments. Only counts decide, and never a time, so that each run gives the same bits.
"""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from torch import Tensor

from ruda_fusion.devices import device_for
from ruda_fusion.engine import binary, dispatcher
from ruda_fusion.replay.sizes.arguments import is_tensor
from ruda_fusion.trace.options import Options


class Savings(NamedTuple):
    """What a replay saves on one type of device. The times are typical ones, in microseconds."""

    # For each op, each matmul or the like, and each call of a module.
    op: float
    library_op: float
    call: float
    # To check the guards and to start the plan takes this long.
    overhead: float
    # With more bytes than this for each op, a call's time is the device's, and not the host's.
    bytes_per_op: int

    def with_backward(self) -> "Savings":
        """A backward pass has more ops than its forward pass, and its nodes take time to make.

        All that the lazy call would compute again must be stored, so large tensors weigh more.
        """
        op, library_op = 2.5 * self.op, 2.5 * self.library_op + 8
        return Savings(op, library_op, self.call, 6 * self.overhead, self.bytes_per_op // 8)

    def of(self, work: "Work") -> float:
        ops = self.op * (work.ops - work.library_ops) + self.library_op * work.library_ops
        return ops + self.call * work.calls - self.overhead


# A plan calls a library no faster than Python does, but a CUDA graph saves most of each launch.
ON_A_CPU = Savings(op=1.2, library_op=0, call=2, overhead=32, bytes_per_op=2**17)
ON_A_GPU = Savings(op=6, library_op=6, call=2, overhead=64, bytes_per_op=2**24)
# A lazy device records each op in Python.
ON_A_LAZY_DEVICE = Savings(op=25, library_op=25, call=2, overhead=160, bytes_per_op=2**24)

# A call with more ops is a loop, whose body is better replayed. To watch it all would take seconds.
MAX_OPS = 20_000
# So is a function within which more than this many calls are replayed already.
MAX_INNER_REPLAYS = 2
# A recorded call runs in PyTorch, which stores the results that fusion does without. Up to this
# size such a result is never an objection.
HARMLESS_BYTES = 2**26
# A call says nothing of one whose arguments are this many times larger, unless those are small.
MAX_GROWTH, SMALL_BYTES = 4, 2**20
# The search for tensors looks at so many items of a container, down to this depth.
MAX_ITEMS, MAX_DEPTH = 16, 3


class Work(NamedTuple):
    """What the engine has counted during one call. The ops include those of replays."""

    ops: int
    library_ops: int
    # Of the modules and the decorated functions within it.
    calls: int
    replays: int
    backward_passes: int
    largest_deferred_bytes: int


class Assessment(NamedTuple):
    """What one call has shown."""

    # Why alike calls should not be recorded, or None.
    objection: str | None
    argument_bytes: int

    def covers(self, argument_bytes: int) -> bool:
        """Whether it holds for an alike call with arguments of this size."""
        return argument_bytes <= max(SMALL_BYTES, MAX_GROWTH * self.argument_bytes)


def assess(
    work: Work, args: Any, argument_bytes: int, result: Any, options: Options, *, is_module: bool
) -> Assessment:
    """With a named backend it is no objection that a replay would be slow."""
    with dispatcher.without_torch_function():
        results = list(_tensors_in(result, MAX_DEPTH))
        has_history = any(tensor.grad_fn is not None for tensor in results)
        devices = {own.device for own in results or _tensors_in(args, MAX_DEPTH) if not own.is_cpu}
    is_lazy = any(device_for(device).is_lazy for device in devices)
    savings = ON_A_LAZY_DEVICE if is_lazy else ON_A_GPU if devices else ON_A_CPU
    if is_trained := has_history and not work.backward_passes:
        savings = savings.with_backward()
    max_bytes = work.ops * savings.bytes_per_op
    objection = None
    if is_trained and options.background:
        objection = "a result requires grad, and a backward pass cannot compile in the background"
    elif work.ops > MAX_OPS:
        objection = f"it runs more than {MAX_OPS:,} ops"
    elif work.largest_deferred_bytes > max(HARMLESS_BYTES, max_bytes):
        objection = _TOO_LARGE
    elif options.backend is not None:
        pass
    elif savings.of(work) <= 0:
        objection = "it has too few ops for a replay to pay"
    elif argument_bytes > max_bytes:
        objection = _TOO_LARGE
    elif work.replays > MAX_INNER_REPLAYS and not is_module:
        objection = "the calls within it are replayed"
    return Assessment(objection, argument_bytes)


def bytes_of_arguments(args: tuple[Any, ...], kwargs: dict[str, Any]) -> int:
    """The bytes of the tensors that a call is given directly, which may have been pending."""
    tensors = (own for own in (*args, *kwargs.values()) if issubclass(type(own), Tensor))
    with dispatcher.without_torch_function():
        return sum(tensor.numel() * tensor.itemsize for tensor in tensors)


def listed_tensors(args: tuple[Any, ...]) -> int:
    """How many tensors a call is given in lists, as an optimizer's update is."""
    return sum(len(own) for own in args if type(own) is list and own and is_tensor(own[0]))


def _tensors_in(value: Any, depth: int) -> Iterator[Tensor]:
    """Some of the tensors in a result. The search runs none of the program's code."""
    kind = type(value)
    items: Iterable[Any] = ()
    if issubclass(kind, Tensor):
        yield value
    elif issubclass(kind, dict):
        items = dict.values(value)
    elif issubclass(kind, tuple | list):
        items = (tuple if issubclass(kind, tuple) else list).__iter__(value)
    elif kind.__dictoffset__:
        items = binary.module.instance_dict(value).values()
    for item in [*itertools.islice(items, MAX_ITEMS if depth else 0)]:
        yield from _tensors_in(item, depth - 1)


_TOO_LARGE = "its tensors are too large for a replay to pay"
