"""Matmul and convolution as a generated `dot`, for a target whose kernels outrun the library's.

Each function returns None where the library should do the work. The caller adds the bias.
"""

from collections.abc import Sequence

import torch

from ruda_fusion.ir.dtypes import FLOAT32
from ruda_fusion.lowering.array import Array, Operand
from ruda_fusion.lowering.call import LoweringCall
from ruda_fusion.lowering.ops.layout import may_be_channels_last
from ruda_fusion.symbolic import Int, decide, favours, hint, product

# A thinner product leaves most of a tile empty.
MIN_ROWS, MIN_COLUMNS, MIN_DEPTH = 16, 48, 16
# The library may split a deeper product among its threads (split-K), and would then err much less.
MAX_DEPTH = 2**14
# A generated kernel divides only the results among its threads. With fewer, some would stand idle.
RESULTS_PER_THREAD = 2**12


def matmul(call: LoweringCall, a: Operand, b: Operand) -> Array | None:
    (*batch, rows, depth), columns = a.shape, b.shape[-1]
    if not _outruns_library(call, (a, b), product(batch), rows, depth, columns):
        return None
    shape = (*batch, rows, columns, depth)
    left = Array.of(shape, lambda at: a[(*at[:-2], at[-1])])
    right = Array.of(shape, lambda at: b[(*at[:-3], at[-1], at[-2])])
    return call.contract(left, right)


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
