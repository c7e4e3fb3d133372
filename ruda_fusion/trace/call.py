"""The question that the recorder asks about a call, and all that the answer may depend on."""

import bisect
import math
from typing import Any, NamedTuple

import torch

from ruda_fusion.trace.features import DeviceFeatures
from ruda_fusion.trace.trace import Number, Options

# Values that a lowering may single out.
SPECIAL_SCALARS = (-math.inf, -2, -1, -0.5, 0, 0.5, 1, 2, 3, math.inf)
_INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
_FLOATS = (torch.float16, torch.bfloat16, torch.float32)
_LIMITS: list[Any] = [*map(torch.iinfo, _INTEGERS), *map(torch.finfo, _FLOATS)]
SCALAR_EDGES = sorted({*SPECIAL_SCALARS, *(e for t in _LIMITS for e in (t.min, t.max, -t.max))})


def scalar_range(value: Number) -> int:
    """Equal for values that every type takes or refuses alike. Each edge is a range of its own."""
    if value != value:
        return -1
    return bisect.bisect_left(SCALAR_EDGES, value) + bisect.bisect_right(SCALAR_EDGES, value)


class TensorKey(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device


class ScalarKey(NamedTuple):
    kind: type
    range: Any
    # Set for a 0-dim CPU tensor that is read as a number.
    dtype: torch.dtype | None = None


class OpCall(NamedTuple):
    """A call with keys in place of its tensors and scalars, and tuples in place of lists."""

    func: Any
    args: tuple[Any, ...]
    kwargs: tuple[tuple[str, Any], ...]
    # Where it computes. None if its tensors and arguments name several devices.
    device: torch.device | None
    features: DeviceFeatures
    default_dtype: torch.dtype
    options: Options
    # False if the program has switched the vendor's libraries off, which changes result layouts.
    libraries_enabled: bool = True

    def leaves(self) -> list[Any]:
        values = [*self.args, *(value for _, value in self.kwargs)]
        return [leaf for value in values for leaf in (value if type(value) is tuple else [value])]


class ArgumentRoles(NamedTuple):
    """How to read the calls of an op that can be fused."""

    # The positions and names of the arguments at which a number is a scalar.
    scalars: frozenset[int | str]
    # Whether their exact values decide the shape of the result.
    shaped_by_scalars: bool
    # Likewise those at which an integer is a size instead.
    sizes: frozenset[int | str]
