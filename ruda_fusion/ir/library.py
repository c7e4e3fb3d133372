"""A call into PyTorch as a node of the graph. The passes see only what it reads and writes."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from ruda_fusion.ir.dtypes import DType
from ruda_fusion.ir.node import Node, Value, load
from ruda_fusion.ir.target import PERSISTENT_SIDE, VECTOR_BYTES, Target
from ruda_fusion.symbolic import Int, at_most, divisor, favours, floordiv, hint, product

# On an H200 a generated matmul takes 13% longer than cuBLAS's. Up to this depth, that is less than
# it takes to write the result and read it again. At twice the depth the two are level.
MAX_PERSISTENT_DEPTH = 1024
# A shallower one has too few steps to fill its pipeline.
MIN_PERSISTENT_DEPTH = 64
# The features of an attention's head. More would not fit a tile's registers.
MAX_FEATURES = 256
# Scores are computed again, and not stored, if both their lengths are at least this. Shorter ones
# are stored, since that is faster, and they are not yet most of a model's memory.
MIN_SWEPT_LENGTH = 4096


class View(NamedTuple):
    """A tensor's place in a value. Strides and offset count elements of its own type."""

    value: Value
    shape: tuple[Int, ...]
    strides: tuple[Int, ...]
    offset: Int
    dtype: DType

    @property
    def end(self) -> Int:
        """The byte offset just past the view's last element, or 0 if the view is empty."""
        if 0 in self.shape:
            return 0
        steps = ((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        return (sum(steps, self.offset) + 1) * self.dtype.itemsize

    def element(self, *index: Int) -> Node:
        """The load of one element. Entries of the index past the view's rank are ignored."""
        steps = (at * stride for at, stride in zip(index, self.strides, strict=False))
        return load(self.value, self.dtype, sum(steps, self.offset))

    @property
    def nbytes(self) -> Int:
        return product(self.shape) * self.dtype.itemsize


@dataclass(frozen=True, eq=False)
class LibraryCall:
    """An op that PyTorch runs. Calls keep the program's order, and allocate their own results."""

    # The op and its other arguments, for the runtime.
    signature: Any
    operands: tuple[View, ...]
    results: tuple[View, ...]
    # The op's position in the trace.
    origin: int = 0
    # For each operand that is written in place, a map from its new version to its old one.
    updates: Mapping[Value, Value] = field(default_factory=dict)
    # Whether the call is `operands[-2] @ operands[-1]`. A third operand comes first, as the bias.
    is_matmul: bool = False
    # The values of the signature's size arguments, and where its scalars begin among the trace's.
    sizes: tuple[Int, ...] = ()
    first_scalar: int = 0

    @property
    def is_batched_matmul(self) -> bool:
        return str(self.signature.func) == "aten.bmm.default"

    @property
    def read(self) -> list[Value]:
        return [operand.value for operand in self.operands]

    @property
    def written(self) -> list[Value]:
        return [*(result.value for result in self.results), *self.updates]

    def redirect(self, same: Mapping[Value, Value]) -> LibraryCall:
        """The call with each operand that is a key of `same` replaced by the value it maps to."""
        operands = tuple(x._replace(value=same.get(x.value, x.value)) for x in self.operands)
        updates = {new: same.get(old, old) for new, old in self.updates.items()}
        return replace(self, operands=operands, updates=updates)


def fits_persistent_tiles(a: View, b: View, target: Target) -> bool:
    """Whether `a @ b` is better generated, if that saves a trip through memory for its result."""
    if not (target.persistent_tiles and a.dtype.is_half and len(a.shape) == len(b.shape) == 2):
        return False
    (rows, depth), columns = a.shape, b.shape[1]
    if not (isinstance(depth, int) and MIN_PERSISTENT_DEPTH <= depth <= MAX_PERSISTENT_DEPTH):
        return False
    # Each program gets two tiles or more, and the tiles along an edge waste little.
    tiles = product(floordiv(n + PERSISTENT_SIDE - 1, PERSISTENT_SIDE) for n in (rows, columns))
    is_filled = 6 * hint(rows * columns) >= 5 * PERSISTENT_SIDE**2 * hint(tiles)
    is_large = is_filled and favours(2 * target.persistent_tiles, tiles)
    return is_large and _has_aligned_rows(a) and _has_aligned_rows(b)


def has_large_scores(rows: Int, depth: Int, columns: Int, target: Target) -> bool:
    """Whether a 16-bit matmul's result is better computed again by each kernel that needs it."""
    if not (target.matrix_units and isinstance(depth, int) and 1 < depth <= MAX_FEATURES):
        return False
    return favours(MIN_SWEPT_LENGTH, rows) and favours(MIN_SWEPT_LENGTH, columns)


def _has_aligned_rows(matrix: View) -> bool:
    """Whether its rows or its columns are runs of memory that start on whole vectors."""
    step, pitch = sorted(matrix.strides, key=hint)
    starts = (divisor(own) * matrix.dtype.itemsize for own in (pitch, matrix.offset))
    is_aligned = step == 1 and hint(pitch) > 1 and not any(own % VECTOR_BYTES for own in starts)
    return is_aligned and all(at_most(own, 2**31 - 1) for own in (*matrix.shape, pitch))
