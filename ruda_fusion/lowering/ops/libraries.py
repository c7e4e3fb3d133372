"""Matmuls, which usually run eagerly in PyTorch's libraries.

One is deferred only if the library then gets better operands, if its weight is being unpacked, or
if a generated matmul (`products.py`) takes the library's place.

A rule asks for a layout by copying the operands into it, and the result out of it. The passes fuse
those copies into the neighbouring kernels.
"""

from collections.abc import Sequence
from typing import Any

import torch

from ruda_fusion.ir.library import View, fits_persistent_tiles
from ruda_fusion.ir.node import Node, const
from ruda_fusion.ir.rewrite import choose
from ruda_fusion.ir.target import MAX_PACKED_ROWS, VECTOR_BYTES
from ruda_fusion.lowering.array import (
    Array,
    Index,
    Operand,
    Shape,
    Slabs,
    dense_strides,
    require,
    same_shape,
)
from ruda_fusion.lowering.call import LoweringCall
from ruda_fusion.lowering.ops import products
from ruda_fusion.lowering.table import lowers
from ruda_fusion.symbolic import (
    Int,
    decide,
    divisor,
    equal,
    favours,
    floordiv,
    hint,
    is_zero,
    mod,
    product,
)

aten = torch.ops.aten

# On an H200, a 16-bit matmul takes 8 times as long if its rows have an odd length. Padding them
# pays if the matmul does this many operations for each byte that is copied.
MIN_ODD_INTENSITY = 100
# The same for even rows that fill no whole vectors, on which it takes 3 times as long.
MIN_EVEN_INTENSITY = 300
# A matmul of fewer operations in all is never padded.
MIN_OPERATIONS = 2 * 10**9
# Rows of this many elements or more are padded to whole cache lines, which gains another 4%.
MIN_LONG_ROW = 1024
# The size of a cache line.
LINE_BYTES = 128
# A padded result of this many bytes, if it must be copied out, is computed in so many parts.
MIN_SLABBED_BYTES, SLABS = 2**27, 32


def laid_out(shape: Shape, order: Sequence[int]) -> Shape:
    """Dense strides for the axes in this order, the outermost first."""
    strides = dense_strides(tuple(shape[d] for d in order))
    return tuple(strides[order.index(d)] for d in range(len(shape)))


@lowers("mm.default", "bmm.default", library=True)
def mm(call: LoweringCall, a: Operand, b: Operand) -> Array | Slabs:
    return _matmul(call, a, b, None)


@lowers("addmm.default", library=True)
def addmm(
    call: LoweringCall, bias: Operand, a: Operand, b: Operand, beta: Any, alpha: Any
) -> Array | Slabs:
    require(beta == alpha == 1 and bias.rank == 1)
    return _matmul(call, a, b, bias)


@lowers("mv.default", library=True)
def mv(call: LoweringCall, a: Operand, b: Operand) -> Array:
    require(a.dtype.is_float and 0 not in a.shape)
    call.only_if_unpacked(a)
    return call.library(aten.mv.default, [a.place, b.place], a.shape[:1], is_matmul=True)


def _matmul(call: LoweringCall, a: Operand, b: Operand, bias: Operand | None) -> Array | Slabs:
    """A generated matmul, a library call on padded operands, or one on an unpacked weight."""
    (*batch, rows, depth), columns = a.shape, b.shape[-1]
    require(same_shape(b.shape, (*batch, depth, columns)) and 0 not in a.shape + b.shape)
    require(a.dtype.is_float and (bias is None or equal(bias.shape[0], columns)))
    if own := products.matmul(call, a, b) or products.of_vectors(call, a, b):
        return call.map(Node.__add__, a.dtype, own, bias) if bias else own
    func = aten.bmm.default if batch else aten.addmm.default if bias else aten.mm.default
    if sizes := _padded_sizes(call, a, b):
        m, k, n = sizes
        is_copied = (m, n) != (rows, columns) and not call.is_private()
        if n != columns and is_copied and _is_generated_instead(call, a, b):
            places = [x.place for x in (bias, a, b) if x]
            return call.library(func, places, (rows, columns), is_matmul=True)
        operands = [_padded_operand(call, bias, (n,))] if bias else []
        operands += [
            _padded_operand(call, a, (*batch, m, k)),
            _padded_operand(call, b, (*batch, k, n)),
        ]
        if is_copied and not batch and favours(MIN_SLABBED_BYTES, m * n * a.dtype.itemsize):
            return _in_slabs(call, func, operands, rows, columns)
        result = call.library(func, operands, (*batch, m, n))
        return Array.of((*batch, rows, columns), result.__getitem__)
    if call.is_inferring:
        weight, others = (b, rows) if decide(rows, columns) else (a, columns)
        # A replay has every matmul in its trace, where a large one may be given an epilogue.
        may_be_large = a.dtype.is_half and call.target and call.target.persistent_tiles
        require(not batch and (may_be_large or decide(others, MAX_PACKED_ROWS)), "nothing to gain")
        call.only_if_unpacked(weight)
    operands = [x.place for x in (bias, a, b) if x]
    return call.library(func, operands, (*batch, rows, columns), is_matmul=not batch)


def _is_generated_instead(call: LoweringCall, a: Operand, b: Operand) -> bool:
    """Whether `generate_large_matmuls` will take the call, and write its odd rows directly."""
    return call.target is not None and fits_persistent_tiles(a.place, b.place, call.target)


def _in_slabs(
    call: LoweringCall, func: Any, operands: list[View], rows: Int, columns: Int
) -> Slabs:
    """A padded matmul by groups of rows. At once, its result and the copy would both be held."""
    *bias, a, b = operands
    # Every slab of a transposed operand starts on a whole vector too.
    height = floordiv(rows, SLABS * VECTOR_BYTES) * VECTOR_BYTES
    count, parts = SLABS if decide(1, height) else 1, []
    for at in range(count):
        start, is_last = at * height, at == count - 1
        own = a.shape[0] - start if is_last else height
        slab = a._replace(shape=(own, a.shape[1]), offset=a.offset + start * a.strides[0])
        result = call.library(func, [*bias, slab, b], (own, b.shape[1]))
        parts.append(Array.of((rows - start if is_last else own, columns), result.__getitem__))
    return Slabs(parts)


def is_aligned(length: Int, x: Array) -> bool:
    """Whether `length` elements of `x` fill whole vectors."""
    return is_zero(mod(length * x.dtype.itemsize, VECTOR_BYTES))


def _is_transposed(x: Operand) -> bool:
    return x.rank > 1 and 0 < hint(x.strides[-2]) < hint(x.strides[-1])


def _padded_sizes(call: LoweringCall, a: Operand, b: Operand) -> list[Int] | None:
    """The padded rows, depth and columns (M, K and N), or None if padding would not pay."""
    if not call.features.matmul_prefers_aligned_rows or not a.dtype.is_half:
        return None
    sizes, itemsize = [*a.shape[-2:], b.shape[-1]], a.dtype.itemsize
    # Which of the three sizes are contiguous in `a`, in `b` and in the result.
    along = {0 if _is_transposed(a) else 1, 1 if _is_transposed(b) else 2, 2}
    # This comes first since it leaves no guard.
    if all(divisor(sizes[d]) * itemsize % VECTOR_BYTES == 0 for d in along):
        return None
    if not favours(MIN_OPERATIONS, 2 * product(a.shape) * sizes[2]):
        return None
    ragged = {d for d in along if not is_aligned(sizes[d], a)}
    if not ragged:
        return None
    copied = sum(sizes[i] * sizes[j] for i, j in ((0, 1), (1, 2), (0, 2)) if ragged & {i, j})
    intensity = (
        MIN_EVEN_INTENSITY if all(is_zero(mod(sizes[d], 2)) for d in ragged) else MIN_ODD_INTENSITY
    )
    if not favours(intensity * itemsize * copied, 2 * product(sizes)):
        return None
    for d in ragged:
        unit = (LINE_BYTES if decide(MIN_LONG_ROW, sizes[d]) else VECTOR_BYTES) // itemsize
        sizes[d] = floordiv(sizes[d] + unit - 1, unit) * unit
    return sizes


def padded(x: Array, shape: Shape) -> Array:
    """The array extended to `shape`, with zeros at the ends of its axes."""

    def element(at: Index) -> Node:
        inside = [size - 1 - i for i, size in zip(at, x.shape, strict=True)]
        return choose(inside, x[at], const(0, x.dtype))

    return Array.of(shape, element)


def _padded_operand(call: LoweringCall, x: Operand, shape: Shape) -> View:
    """A view of a matmul's operand padded to `shape`. A transposed operand stays transposed."""
    if shape == x.shape:
        return x.place
    order = list(range(x.rank))
    if _is_transposed(x):
        order[-2], order[-1] = order[-1], order[-2]
    if x.rank < 3 or not is_zero(x.strides[0]):
        return call.stored(padded(x, shape), laid_out(shape, order))
    # A matrix that is broadcast over the batch is stored only once.
    one = (1, *shape[1:])
    place = call.stored(padded(x, one), laid_out(one, order))
    return place._replace(shape=shape, strides=(0, *place.strides[1:]))
