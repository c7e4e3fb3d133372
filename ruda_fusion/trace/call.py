"""A call before inference, with all that the answer may depend on, and that answer."""

import bisect
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from ruda_fusion.trace.features import DeviceFeatures
from ruda_fusion.trace.ops import Number, Op, Switches
from ruda_fusion.trace.options import Options

# The values of a scalar that a lowering rule may single out, as `pow` does.
SPECIAL_SCALARS = (-math.inf, -2, -1, -0.5, 0, 0.5, 1, 2, 3, math.inf)
_INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
_FLOATS = (torch.float16, torch.bfloat16, torch.float32)
_LIMITS: list[Any] = [*map(torch.iinfo, _INTEGERS), *map(torch.finfo, _FLOATS)]
# The ends of fp32's range of positive numbers.
MIN_NORMAL, MAX_FLOAT = torch.finfo(torch.float32).tiny, torch.finfo(torch.float32).max
# Between two of these, every type and every rule accepts or refuses all values alike.
SCALAR_EDGES = sorted(
    {*SPECIAL_SCALARS, MIN_NORMAL, *(e for t in _LIMITS for e in (t.min, t.max, -t.max))}
)


def scalar_range(value: Number | complex) -> int:
    """The number of the range between edges that a value lies in. An edge is a range of its own."""
    if isinstance(value, complex):
        return scalar_range(value.real) + scalar_range(value.imag) * 4 * len(SCALAR_EDGES)
    if value != value:
        return -1
    return bisect.bisect_left(SCALAR_EDGES, value) + bisect.bisect_right(SCALAR_EDGES, value)


class TensorKey(NamedTuple):
    """All that inference may know of a tensor."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device


class ScalarKey(NamedTuple):
    """All that inference may know of a scalar."""

    kind: type
    range: Any
    # Set if the number came as a `HostScalar`.
    dtype: torch.dtype | None = None


@dataclass(frozen=True, slots=True)
class HostScalar:
    """A 0-dim tensor on the host, which an op on another device reads as a number."""

    value: Number
    dtype: torch.dtype


class OpCall(NamedTuple):
    """A call with keys in place of its tensors and scalars, and tuples in place of lists."""

    func: Any
    args: tuple[Any, ...]
    kwargs: tuple[tuple[str, Any], ...]
    device: torch.device
    features: DeviceFeatures
    default_dtype: torch.dtype
    options: Options
    switches: Switches


class ArgumentRoles(NamedTuple):
    """What the numbers among an operator's arguments are. Any other number is a constant."""

    # The positions and names of the arguments at which a number is a scalar.
    scalars: frozenset[int | str]
    # Whether the exact values of those scalars decide the shape of the result, as for `arange`.
    shaped_by_scalars: bool
    # The positions and names of the arguments at which an integer is a size.
    sizes: frozenset[int | str]


class OpInference(NamedTuple):
    """The answer about a call: the op to record, or else why the call runs in PyTorch."""

    op: Op | None = None
    eager_reason: str | None = None
