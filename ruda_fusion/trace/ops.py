"""An op that can be deferred: its signature, and the layouts of its operands and results."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import torch

from ruda_fusion.trace.features import DeviceFeatures
from ruda_fusion.trace.options import Options

Number = bool | int | float
# The namespace of the few ops that this package defines, such as those of `draws`.
OWN_NAMESPACE = "ruda_fusion"
# From this size on, the C library maps new pages for each allocation, and every one of them faults.
FRESH_BYTES = 2**25
# These ops write all of their first operand, and read none of it.
OVERWRITING = ("copy_", "fill_", "zero_", "normal_", "uniform_", "random_")
# These ops read no more of an operand than they write.
_LOOKUPS = ("embedding", "gather", "index", "index_select", "take")
_ids = itertools.count()


class OperandCheck(NamedTuple):
    """An operand whose values can make an op raise, with a test that they will not."""

    position: int
    is_valid: Callable[[torch.Tensor], bool]
    # The test passes if all elements lie in this range. The engine can see that without Python.
    safe: range


class Layout(NamedTuple):
    """How a tensor lies in memory, apart from its offset. Strides count elements."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype

    @property
    def span(self) -> int:
        """The bytes from the start of its first element to the end of its last."""
        if 0 in self.shape:
            return 0
        last = sum(map(operator.mul, self.shape, self.strides)) - sum(self.strides)
        return (last + 1) * self.dtype.itemsize

    @property
    def may_overlap_itself(self) -> bool:
        """Whether two of its elements might share an address."""
        reach = 0
        for stride, size in sorted(zip(self.strides, self.shape, strict=True)):
            if size > 1 and stride <= reach:
                return True
            reach += max(size - 1, 0) * stride
        return False

    def __str__(self) -> str:
        return f"{str(self.dtype).removeprefix('torch.')}{list(self.shape)}"


def traffic_of(name: str, operands: Sequence[Layout], outputs: Sequence[Layout]) -> int:
    """About how many bytes an op reads and writes when it runs alone."""

    def size(x: Layout) -> int:
        return min(x.span, math.prod(x.shape) * x.dtype.itemsize)

    written, read = sum(map(size, outputs)), map(size, operands[name in OVERWRITING :])
    return written + sum(min(own, written) if name in _LOOKUPS else own for own in read)


@dataclass(frozen=True)
class TensorArg:
    """A stand-in for one of the op's operands."""

    position: int


@dataclass(frozen=True)
class ScalarArg:
    """A stand-in for a number that may change from call to call without a new kernel."""

    position: int
    kind: type
    # Set if the number came as a 0-dim tensor on the host, which is how it then promotes.
    dtype: torch.dtype | None = None
    # Its value, if that is compiled into the kernel.
    literal: Number | None = None


@dataclass(frozen=True)
class SizeArg:
    """A stand-in for an integer argument that is a size."""

    position: int


StandIn = TensorArg | ScalarArg | SizeArg


class Switches(NamedTuple):
    """PyTorch's global settings that an inference may depend on.

    The engine's keys have them too.
    """

    # False if the program has switched the vendor's libraries off, which changes result layouts.
    libraries_enabled: bool = True
    # Whether `torch.use_deterministic_algorithms` is on.
    deterministic: bool = False
    # Whether the device counts denormals as zero, as `torch.set_flush_denormal` asks.
    flushes_denormals: bool = False
    # Whether the library may round the fp32 operands of a convolution to TF32, and chooses its
    # kernels by its own rules alone.
    convolves_in_tf32: bool = False


@dataclass(frozen=True)
class OpSignature:
    """An op without its sizes and scalars. `x * 2` is `mul` of `(TensorArg(0), ScalarArg(0))`."""

    func: Any
    args: tuple[Any, ...]
    kwargs: tuple[tuple[str, Any], ...]
    device: torch.device
    features: DeviceFeatures
    default_dtype: torch.dtype
    options: Options
    switches: Switches

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        return hash((self.func, self.args, self.kwargs, self.device, self.options))

    def bind(self, fill: Callable[[Any], Any]) -> tuple[list[Any], dict[str, Any]]:
        """The arguments, with each stand-in replaced by what `fill` makes of it."""
        return _filled(self.args, fill), {name: _filled(arg, fill) for name, arg in self.kwargs}


def _filled(arg: Any, fill: Callable[[Any], Any]) -> Any:
    # This is no closure, since one that calls itself is a cycle, and would keep `fill` alive.
    if isinstance(arg, tuple):
        return [_filled(item, fill) for item in arg]
    return fill(arg) if isinstance(arg, StandIn) else arg


@dataclass(frozen=True, eq=False)
class Op:
    """A signature with its sizes and layouts. It is inferred once, and serves all equal calls."""

    signature: OpSignature
    sizes: tuple[int, ...]
    operands: tuple[Layout, ...]
    # The new tensors that it makes. With none, it returns the operands that it writes, or nothing.
    results: tuple[Layout, ...] = ()
    # The positions of the operands that it writes.
    written: tuple[int, ...] = ()
    # Whether an element of the result depends only on the same element of each operand.
    elementwise: bool = False
    checks: tuple[OperandCheck, ...] = ()
    # Where among its returned values there is no tensor, as for a gradient that is not wanted.
    undefined: tuple[int, ...] = ()
    # For an op that returns nothing: whether its kernel advances the versions of what it writes.
    counts_writes: bool = False
    # Whether a library does its work, as for a matmul.
    library: bool = False
    # If set, it is deferred only if that operand is pending too, and made of far fewer bytes.
    unpacked: int | None = None
    # Whether it has no lowering. A plan then calls it, with its arguments as they are.
    opaque: bool = False
    # The integers that it returns: each one's position, and the operand and axis of that size.
    integers: tuple[tuple[int, int, int], ...] = ()
    # No other op ever gets this number.
    id: int = field(default_factory=_ids.__next__, init=False)

    @cached_property
    def name(self) -> str:
        return self.signature.func.overloadpacket.__name__

    @cached_property
    def layouts(self) -> tuple[Layout, ...]:
        return self.operands + self.results

    @cached_property
    def outputs(self) -> tuple[int, ...]:
        """The positions among its layouts of the tensors that it writes or makes."""
        return self.written + tuple(range(len(self.operands), len(self.layouts)))

    @cached_property
    def traffic(self) -> int:
        """About how many bytes it reads and writes when it runs alone."""
        return traffic_of(self.name, self.operands, [self.layouts[at] for at in self.outputs])

    @cached_property
    def numbers(self) -> tuple[int, ...]:
        """Its sizes, and then the shape and the strides of each layout."""
        return (*self.sizes, *(n for shape, strides, _ in self.layouts for n in shape + strides))

    def with_numbers(self, numbers: Iterable[int]) -> Op:
        """The same op at other sizes."""
        source = iter(numbers)

        def take(like: tuple[int, ...]) -> tuple[int, ...]:
            return tuple(itertools.islice(source, len(like)))

        sizes, split = take(self.sizes), len(self.operands)
        layouts = tuple(Layout(take(a), take(b), dtype) for a, b, dtype in self.layouts)
        return replace(self, sizes=sizes, operands=layouts[:split], results=layouts[split:])

    @cached_property
    def shape_free_key(self) -> tuple[Any, ...]:
        """A key that is equal for ops that differ only in their numbers."""
        # A lowering rule sees at a glance whether an axis is empty, so that leaves no guard.
        kinds = ((len(shape), 0 in shape, dtype) for shape, _, dtype in self.layouts)
        return self.signature, *kinds
