"""What the recorder saw: ops, and the storages that they read and write."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from enum import IntFlag
from functools import cached_property
from typing import Any, NamedTuple

import torch

from ruda_fusion.trace.features import DeviceFeatures
from ruda_fusion.trace.lines import Line

Number = bool | int | float
# From this size on, the C library maps new pages for each allocation, and every one of them faults.
FRESH_BYTES = 2**25
# It also hands smaller blocks back to the system, so results ask for huge pages once they hold one.
HUGE_PAGED_BYTES = 2**22
# The backend that records, and replays through PyTorch.
EAGER = "torch"
# These write all of their first operand, and read none of it.
OVERWRITING = ("copy_", "fill_", "zero_", "normal_", "uniform_", "random_")
# These touch no more of an operand than they write.
_LOOKUPS = ("embedding", "gather", "index", "index_select", "take")
_ids = itertools.count()


class Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype

    @property
    def span(self) -> int:
        """Bytes from its first element to the end of its last."""
        if 0 in self.shape:
            return 0
        last = sum(
            (size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True)
        )
        return (last + 1) * self.dtype.itemsize

    def __str__(self) -> str:
        return f"{str(self.dtype).removeprefix('torch.')}{list(self.shape)}"


@dataclass(frozen=True)
class TensorArg:
    """Stands for one of the op's operands."""

    position: int


@dataclass(frozen=True)
class ScalarArg:
    """Stands for a number that may change from call to call without a new kernel.

    A `dtype` marks a 0-dim CPU tensor, which an op on another device reads as a number.
    """

    position: int
    kind: type
    dtype: torch.dtype | None = None
    # Its value, if that is compiled in.
    literal: Number | None = None


@dataclass(frozen=True)
class SizeArg:
    """Stands for an integer argument that is a size."""

    position: int


class Options(NamedTuple):
    """What a context asks of the compiler."""

    backend: str | None = None
    numerics: str = "eager"
    autotune: bool = False
    verify: bool = False
    background: bool = False
    lines: bool = False


@dataclass(frozen=True)
class OpSignature:
    """An op without its sizes and scalars."""

    func: Any
    args: tuple[Any, ...]
    kwargs: tuple[tuple[str, Any], ...]
    device: torch.device
    features: DeviceFeatures
    default_dtype: torch.dtype
    options: Options

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        return hash((self.func, self.args, self.kwargs, self.device, self.options))

    def bind(self, fill: Callable[[Any], Any]) -> tuple[list[Any], dict[str, Any]]:
        """The arguments, with each stand-in replaced by what `fill` makes of it."""
        return _filled(self.args, fill), {name: _filled(arg, fill) for name, arg in self.kwargs}


def _filled(arg: Any, fill: Callable[[Any], Any]) -> Any:
    """Not a closure: one that calls itself is a cycle, and would keep `fill`'s memory alive."""
    if isinstance(arg, tuple):
        return [_filled(item, fill) for item in arg]
    return fill(arg) if isinstance(arg, TensorArg | ScalarArg | SizeArg) else arg


@dataclass(frozen=True, eq=False)
class Op:
    """An op with its arguments and layouts. It is made once, and its id is never used again."""

    signature: OpSignature
    sizes: tuple[int, ...]
    operands: tuple[Layout, ...]
    # The new tensors that it makes. With none, it returns the operands that it writes, or nothing.
    results: tuple[Layout, ...] = ()
    written: tuple[int, ...] = ()
    # Whether an element of the result depends only on the same element of each operand.
    elementwise: bool = False
    # Operands whose values can make it raise, each with a test that they will not.
    checks: tuple[tuple[int, Callable[[torch.Tensor], bool]], ...] = ()
    # Where among its returned values there is no tensor, as for a gradient that is not wanted.
    undefined: tuple[int, ...] = ()
    # For an op that returns nothing: whether its kernel advances the versions of what it writes.
    counts_writes: bool = False
    # Whether it is a library's, such as a matmul.
    library: bool = False
    # If set, it stays pending only if that operand is pending too, and made of far fewer bytes.
    unpacked: int | None = None
    # Whether it has no lowering. A plan then calls it, with all but its tensors as constants.
    opaque: bool = False
    # Those of `undefined` where it returns an integer, each with the operand and axis of that size.
    integers: tuple[tuple[int, int, int], ...] = ()
    id: int = field(default_factory=_ids.__next__, init=False)

    @cached_property
    def name(self) -> str:
        return self.signature.func.overloadpacket.__name__

    @cached_property
    def layouts(self) -> tuple[Layout, ...]:
        return self.operands + self.results

    @cached_property
    def outputs(self) -> tuple[int, ...]:
        """Which of its layouts it writes."""
        return self.written + tuple(range(len(self.operands), len(self.layouts)))

    @cached_property
    def traffic(self) -> int:
        """About how many bytes it reads and writes when it runs alone."""
        sizes = [min(x.span, math.prod(x.shape) * x.dtype.itemsize) for x in self.layouts]
        written = sum(sizes[at] for at in self.outputs)
        read = sizes[self.name in OVERWRITING : len(self.operands)]
        return written + sum(min(size, written) if self.name in _LOOKUPS else size for size in read)

    @cached_property
    def numbers(self) -> tuple[int, ...]:
        return (*self.sizes, *(n for shape, strides, _ in self.layouts for n in shape + strides))

    def with_numbers(self, numbers: Iterable[int]) -> Op:
        """Another op of its family."""
        source = iter(numbers)

        def take(like: tuple[int, ...]) -> tuple[int, ...]:
            return tuple(itertools.islice(source, len(like)))

        sizes, split = take(self.sizes), len(self.operands)
        layouts = tuple(Layout(take(a), take(b), dtype) for a, b, dtype in self.layouts)
        return replace(self, sizes=sizes, operands=layouts[:split], results=layouts[split:])

    @cached_property
    def shape_free_key(self) -> tuple[Any, ...]:
        """Equal for ops that differ only in their numbers."""
        # A lowering sees at a glance whether an axis is empty, so that leaves no guard.
        kinds = ((len(shape), 0 in shape, dtype) for shape, _, dtype in self.layouts)
        return self.signature, *kinds


class Entry(NamedTuple):
    """One call. It has a slot for each of the op's layouts, and an offset for each operand."""

    op: Op
    slots: tuple[int, ...]
    offsets: tuple[int, ...]
    scalars: tuple[Number, ...]


class SlotState(IntFlag):
    """What a flush knows of a slot."""

    # It has memory already.
    REAL = 1
    # The program, or an op that stays pending, can still read it. A real slot without this is
    # dying: its first view in the trace spans it, and the plan may use its memory for anything.
    ALIVE = 2
    # It is about to be read.
    DEMANDED = 4


class Trace(NamedTuple):
    """The entries that one flush needs, all on one device, with slots numbered from 0."""

    entries: tuple[Entry, ...]
    states: tuple[int, ...]
    # Where each entry was recorded, if the context asks.
    lines: tuple[Line | None, ...] = ()

    @property
    def signature(self) -> OpSignature:
        return self.entries[0].op.signature

    def line(self, position: int) -> Line | None:
        return self.lines[position] if self.lines else None

    def donatable(self) -> list[int]:
        return [slot for slot, state in enumerate(self.states) if state == SlotState.REAL]

    def numbers(self) -> list[int]:
        return [n for entry in self.entries for n in (*entry.op.numbers, *entry.offsets)]

    def scalars(self) -> list[Number]:
        return [scalar for entry in self.entries for scalar in entry.scalars]
