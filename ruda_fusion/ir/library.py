"""A call into PyTorch as a node of the graph. All that the passes know of it is its memory."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from ruda_fusion.ir.dtypes import DType
from ruda_fusion.ir.node import Value
from ruda_fusion.symbolic import Int, product


class View(NamedTuple):
    """A tensor's place in a value. Strides and offset count elements of its own type."""

    value: Value
    shape: tuple[Int, ...]
    strides: tuple[Int, ...]
    offset: Int
    dtype: DType

    @property
    def end(self) -> Int:
        """In bytes."""
        if 0 in self.shape:
            return 0
        steps = ((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        return (sum(steps, self.offset) + 1) * self.dtype.itemsize

    @property
    def nbytes(self) -> Int:
        return product(self.shape) * self.dtype.itemsize


@dataclass(frozen=True, eq=False)
class LibraryCall:
    """Calls run in their own order, and each allocates its results itself."""

    # The op and its other arguments, for the runtime.
    signature: Any
    operands: tuple[View, ...]
    results: tuple[View, ...]
    # Its position in the trace.
    origin: int = 0
    # For each operand that it writes: the new version, and the one whose memory that takes over.
    updates: Mapping[Value, Value] = field(default_factory=dict)
    # Whether it is `operands[-2] @ operands[-1]`, plus the operand before those if there is one.
    is_matmul: bool = False

    @property
    def read(self) -> list[Value]:
        return [operand.value for operand in self.operands]

    @property
    def written(self) -> list[Value]:
        return [*(result.value for result in self.results), *self.updates]

    def redirect(self, same: Mapping[Value, Value]) -> LibraryCall:
        operands = tuple(x._replace(value=same.get(x.value, x.value)) for x in self.operands)
        updates = {new: same.get(old, old) for new, old in self.updates.items()}
        return replace(self, operands=operands, updates=updates)
