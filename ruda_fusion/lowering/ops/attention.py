"""Attention for decoding, which is generated, and over short windows, which gets a faster kernel.

cuDNN reads the unaligned rows of a window's bias element by element. With windows of 49 on an H200,
it takes 4 times as long as the memory-efficient kernel does on a padded bias. So the rule pads the
bias and calls that kernel. All other attention runs eagerly.
"""

import math
from typing import Any

import torch

from ruda_fusion.ir.dtypes import FLOAT32, INT64
from ruda_fusion.ir.library import View
from ruda_fusion.ir.node import Node, apply, const, where
from ruda_fusion.lowering.array import Array, Index, Operand, Scalar, each, require, same_shape
from ruda_fusion.lowering.call import LoweringCall
from ruda_fusion.lowering.ops.libraries import laid_out, padded
from ruda_fusion.lowering.table import lowers
from ruda_fusion.symbolic import floordiv, hint, is_zero, mod
from ruda_fusion.trace.features import DeviceFeatures

# The most queries, and the most keys, in a window.
MAX_WINDOW = 64
# The fewest attention scores, over all windows and heads, for which the op is deferred.
MIN_SCORES = 2**20
# The rows of each operand must start at multiples of this many elements.
ALIGNMENT = 8


def _is_short_and_ragged(named: dict[str, Any], features: DeviceFeatures) -> bool:
    """Whether this is plain attention over many short windows, with only its bias unaligned."""
    query, key, value, bias = (named[name] for name in ("query", "key", "value", "attn_bias"))
    unusual = ("compute_log_sumexp", "dropout_p", "is_causal", "return_debug_mask")
    if bias is None or any(named[name] for name in unusual) or len(query.shape) != 4:
        return False
    batch, heads, rows, _ = query.shape
    columns = key.shape[2]
    short = rows <= MAX_WINDOW and columns <= MAX_WINDOW and columns % ALIGNMENT != 0
    strides = (stride for x in (query, key, value) for stride in (*x.strides[:-1], x.shape[-1]))
    aligned = short and not any(stride % ALIGNMENT for stride in strides)
    unit_strides = all(x.strides[-1] == 1 for x in (query, key, value))
    return aligned and unit_strides and batch * heads * rows * columns >= MIN_SCORES


def _aligned(call: LoweringCall, x: Operand) -> View:
    """The operand's own view if its offset is aligned, and otherwise a dense copy."""
    if is_zero(mod(x.place.offset, ALIGNMENT)):
        return x.place
    return call.stored(x, laid_out(x.shape, range(x.rank)))


@lowers(
    "_scaled_dot_product_cudnn_attention",
    library=True,
    admits=_is_short_and_ragged,
    size_multiple=ALIGNMENT,
    integers=((4, 0, 2), (5, 1, 2)),
)
def attention(
    call: LoweringCall,
    query: Operand,
    key: Operand,
    value: Operand,
    bias: Operand,
    *_: Any,
    scale: Any,
) -> list[Array | None]:
    scores = (*query.shape[:3], key.shape[2])
    require(same_shape(key.shape[:2], scores[:2]) and same_shape(value.shape[:3], key.shape[:3]))
    require(bias.dtype is query.dtype and bias.rank == 4)
    # A bias that is broadcast over the batch or the heads is stored only once.
    outer = [size if hint(bias.strides[d]) else 1 for d, size in enumerate(bias.shape[:2])]
    once = Array.of((*outer, *scores[2:]), bias.expand(scores).__getitem__)
    pitch = floordiv(scores[3] + ALIGNMENT - 1, ALIGNMENT) * ALIGNMENT
    shape = (*once.shape[:3], pitch)
    place = call.stored(padded(once, shape), laid_out(shape, range(4)))
    strides = tuple(0 if n == 1 else step for n, step in zip(shape, place.strides, strict=True))
    place = place._replace(shape=scores, strides=strides)

    shape = (*scores[:3], value.shape[3])
    result = call.library(
        torch.ops.aten._scaled_dot_product_efficient_attention.default,
        [*(_aligned(call, x) for x in (query, key, value)), place, False, 0.0, False, scale],
        shape,
        laid_out(shape, (0, 2, 1, 3)),
    )
    # The random seed and offset, which are unused without dropout.
    unset = Array((), const(0, INT64))
    return [result, None, None, None, None, None, unset, unset, None]


@lowers("attend")
def attend(
    call: LoweringCall, query: Array, key: Array, value: Array, bias: Array | None, scale: Scalar
) -> Array:
    """A few queries for each head of a cache, as sums that read the cache where it is.

    The scores are few, so they are stored. Each feature of the result finds their maximum and sum
    for itself, which lets one kernel do the rest. `split_reductions` splits it for a long cache.
    """
    (*rows, depth), (*_, keys, features) = query.shape, value.shape

    def product(at: Index) -> Node:
        return query[(*at[:3], at[4])].to(FLOAT32) * key[(*at[:2], *at[3:])].to(FLOAT32)

    sums = call.reduce("add", Array.of((*rows, keys, depth), product), [4]).squeeze([4])
    scores = each(lambda own: own * scale.node(FLOAT32), sums)
    scores = call.materialized(each(Node.__add__, scores, bias.widened()) if bias else scores)
    shape = (*rows, features, keys)
    spread = scores.unsqueeze(3).expand(shape)
    top = call.reduce("max", spread, [4])

    def weight(score: Node, highest: Node) -> Node:
        return apply("quick_exp", score - where(highest.eq(-math.inf), 0, highest))

    weights = each(weight, spread, top)
    values = Array.of(shape, lambda at: value[(*at[:2], at[4], at[3])].to(FLOAT32))
    whole = call.reduce("add", weights, [4])
    weighted = call.reduce("add", each(Node.__mul__, weights, values), [4])
    # As in the libraries, a row that is all masked gives zeros.
    return each(lambda a, b: a / where(b.eq(0), 1, b), weighted, whole).squeeze([4])
