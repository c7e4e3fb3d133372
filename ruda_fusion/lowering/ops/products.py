"""Matmul and convolution as a generated `dot`, for a target whose kernels outrun the library's.

Each function returns None where the library should do the work. The caller adds the bias.
"""

from collections.abc import Sequence

import torch

from ruda_fusion.ir.dtypes import FLOAT32
from ruda_fusion.ir.node import Node, const
from ruda_fusion.ir.rewrite import choose
from ruda_fusion.lowering.array import Array, Index, Operand, Shape, dense_strides, view
from ruda_fusion.lowering.call import LoweringCall
from ruda_fusion.lowering.ops.depthwise import WindowAxis
from ruda_fusion.lowering.ops.layout import may_be_channels_last
from ruda_fusion.lowering.ops.reductions import total
from ruda_fusion.symbolic import Int, decide, favours, floordiv, hint, product, within

# A thinner product leaves most of a tile empty.
MIN_ROWS, MIN_COLUMNS, MIN_DEPTH = 16, 48, 16
# The library may split a deeper product among its threads (split-K), and would then err much less.
MAX_DEPTH = 2**14
# A generated kernel divides only the results among its threads. With fewer, some would stand idle.
RESULTS_PER_THREAD = 2**12
# With more multiplications, a factor may be a formula that eager has no memory for. Its error
# should come at once, and not hours of work in its place.
MAX_PLAIN_PRODUCTS = 2**32


def matmul(call: LoweringCall, a: Operand, b: Operand) -> Array | None:
    (*batch, rows, depth), columns = a.shape, b.shape[-1]
    if not _outruns_library(call, (a, b), product(batch), rows, depth, columns):
        return None
    shape = (*batch, rows, columns, depth)
    left = Array.of(shape, lambda at: a[(*at[:-2], at[-1])])
    right = Array.of(shape, lambda at: b[(*at[:-3], at[-1], at[-2])])
    return call.contract(left, right)


def of_vectors(call: LoweringCall, a: Operand, b: Operand) -> Array | None:
    """An outer product, or a batch of matmuls with a vector for a factor, as plain sums on a GPU.

    Those are bound by memory. Their operands fuse, so attention that is written out for one query
    reads a cache where it is, and does not first repeat it for grouped heads.
    """
    (*batch, rows, depth), columns = a.shape, b.shape[-1]
    has_vectors = 1 in (rows, depth, columns) if batch else depth == 1
    if not (call.target and call.target.matrix_units and has_vectors):
        return None
    shape = (*batch, rows, columns, depth)
    if not favours(product(shape), MAX_PLAIN_PRODUCTS):
        return None

    def term(at: Index) -> Node:
        left, right = a[(*at[:-2], at[-1])], b[(*at[:-3], at[-1], at[-2])]
        return left.to(call.dtype.compute) * right.to(call.dtype.compute)

    last = [len(shape) - 1]
    return total(call, Array.of(shape, term), last).squeeze(last)


def pointwise_convolution(call: LoweringCall, x: Operand, weight: Operand) -> Array | None:
    """A 1x1 convolution of channels-first images, as a matmul.

    The library would repack such images twice, which pays only for wider filters.
    """
    (batch, channels, *plane), filters = x.shape, weight.shape[0]
    sizes = filters, channels, batch * product(plane)
    # The layout of a volume's result depends on its size, which a probe cannot tell.
    if x.rank != 4 or may_be_channels_last(x):
        return None
    if not _outruns_library(call, (x, weight), 1, *sizes):
        return None
    shape = (batch, filters, *plane, channels)
    left = Array.of(shape, lambda at: weight[at[1], at[-1], 0, 0])
    right = Array.of(shape, lambda at: x[(at[0], at[-1], *at[2:-1])])
    return call.contract(left, right)


def wide_convolution(
    call: LoweringCall, x: Operand, weight: Operand, axis: WindowAxis, shape: Shape
) -> Array | None:
    """A 16-bit convolution in one dimension, as a matmul on the matrix units.

    Each group's channels are made innermost. A window is then one run of memory, and so is a row of
    a matrix whose rows overlap.
    """
    (batch, filters, outputs), (_, channels, width) = shape, weight.shape
    groups, depth = floordiv(x.shape[1], channels), channels * width
    own = floordiv(filters, groups)
    if not (call.target and call.target.matrix_units and x.dtype.is_half and axis.dilation == 1):
        return None
    if not (
        isinstance(depth, int) and depth % MIN_DEPTH == 0 and decide(2, own) and decide(2, outputs)
    ):
        return None

    def pixel(at: Index) -> Node:
        place, channel = at[2] - axis.padding, at[1] * channels + at[3]
        return choose(within(place, x.shape[2]), x[at[0], channel, place], const(0, x.dtype))

    line = (batch, groups, x.shape[2] + 2 * axis.padding, channels)
    padded = call.stored(Array.of(line, pixel), dense_strides(line))
    packed = call.stored(weight.permute([0, 2, 1]), (depth, channels, 1))
    both = (batch, groups, own, outputs, depth)
    steps = (*padded.strides[:2], 0, axis.stride * channels, 1), (0, own * depth, depth, 0, 1)
    windows, taps = (
        view(place._replace(shape=both, strides=strides))
        for place, strides in zip((padded, packed), steps, strict=True)
    )
    return call.contract(windows, taps).reshape(shape)


def _outruns_library(
    call: LoweringCall, factors: Sequence[Operand], count: Int, rows: Int, depth: Int, columns: Int
) -> bool:
    """Whether to generate `count` fp32 matmuls of these sizes. No factor may be broadcast."""
    fewest = call.target.fewest_dense_products if call.target else None
    steps = (step for x in factors for n, step in zip(x.shape, x.strides, strict=True) if n != 1)
    return (
        fewest is not None
        and call.dtype is FLOAT32
        and all(map(hint, steps))
        and favours(fewest, count * rows * depth * columns)
        and favours(RESULTS_PER_THREAD * torch.get_num_threads(), count * rows * columns)
        and favours(MIN_ROWS, rows)
        and favours(MIN_COLUMNS, columns)
        and favours(MIN_DEPTH, depth)
        and decide(depth, MAX_DEPTH)
    )
