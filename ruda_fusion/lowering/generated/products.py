"""Matmuls, and `cat` for a target that binds few buffers."""

import operator
from collections.abc import Sequence
from typing import Any

from ruda_fusion.ir.node import Node, const
from ruda_fusion.ir.rewrite import choose
from ruda_fusion.lowering.array import (
    Array,
    Index,
    Shape,
    dense_strides,
    each,
    literal,
    require,
    same_shape,
    view,
)
from ruda_fusion.lowering.call import LoweringCall
from ruda_fusion.lowering.ops import layout
from ruda_fusion.lowering.ops.reductions import total
from ruda_fusion.lowering.table import generates
from ruda_fusion.symbolic import Int, decide, floordiv, product

# With fewer rows or columns, most of a tile would be empty. The product is then an ordinary sum,
# which also takes in the ops that compute its operands, as when a weight is dequantized.
MIN_TILED_SIDE = 8
# A deeper product is cut into chunks of this depth (split-K), for parallelism and for accuracy.
MAX_DEPTH, CHUNK = 4096, 1024
# But not if the chunks' results would have more elements than this.
MAX_PARTIAL_RESULTS = 2**24


def summed_products(
    call: LoweringCall, left: Array, right: Array, rows: Int, columns: Int
) -> Array:
    """The dot products along the last axis of two arrays of one shape.

    `rows` of them share each element of `right`, and `columns` each element of `left`.
    """
    require(0 not in left.shape and not left.dtype.is_complex, "unusual factors")
    left, right, last = left.widened(), right.widened(), left.rank - 1
    is_tiled = all(decide(MIN_TILED_SIDE, size) for size in (rows, columns, left.shape[-1]))
    if not (is_tiled and left.dtype.is_float):
        return total(call, each(operator.mul, left, right), [last]).squeeze([last])
    *results, depth = left.shape
    if decide(depth, MAX_DEPTH) or not decide(
        product(results) * depth, MAX_PARTIAL_RESULTS * CHUNK
    ):
        return call.contract(left, right)

    def in_chunks(x: Array) -> Array:
        def element(at: Index) -> Node:
            position = at[0] * CHUNK + at[-1]
            return choose([depth - 1 - position], x[(*at[1:-1], position)], const(0, x.dtype))

        return Array.of((floordiv(depth + CHUNK - 1, CHUNK), *results, CHUNK), element)

    return total(call, call.contract(in_chunks(left), in_chunks(right)), [0]).squeeze([0])


@generates("mm.default", "mm.out", "bmm.default", "bmm.out", "_int_mm", replaces_call=True)
def matmul(call: LoweringCall, a: Array, b: Array) -> Array:
    (*batch, rows, depth), columns = a.shape, b.shape[-1]
    require(same_shape(b.shape, (*batch, depth, columns)) and a.dtype is b.dtype)
    a, b = (own.to(call.dtype) for own in (a, b))
    shape: Shape = (*batch, rows, columns, depth)
    left = Array.of(shape, lambda at: a[(*at[:-2], at[-1])])
    right = Array.of(shape, lambda at: b[(*at[:-3], at[-1], at[-2])])
    return summed_products(call, left, right, rows, columns)


@generates("mv", replaces_call=True)
def matrix_times_vector(call: LoweringCall, a: Array, b: Array) -> Array:
    return matmul(call, a, b.unsqueeze(1)).squeeze([1])


@generates("dot", "vdot")
def dot(call: LoweringCall, a: Array, b: Array) -> Array:
    return matrix_times_vector(call, a.unsqueeze(0), b).squeeze([0])


def _register_with_bias(name: str, multiply: Any) -> None:
    @generates(f"{name}.default", f"{name}.out", literal=("beta", "alpha"), replaces_call=True)
    def rule(
        call: LoweringCall, bias: Array, a: Array, b: Array, *, beta: Any, alpha: Any
    ) -> Array:
        require(bias.dtype is a.dtype)
        result = multiply(call, a, b)
        if literal(alpha) != 1:
            result = call.map(operator.mul, result.dtype, result, alpha)
        if literal(beta) == 0:  # the bias is then ignored, even if it has NaNs
            return result
        return call.map(lambda x, y, scale: x + y * scale, result.dtype, result, bias, beta)


_register_with_bias("addmm", matmul)
_register_with_bias("baddbmm", matmul)
_register_with_bias("addmv", matrix_times_vector)


@generates("cat")
def cat(call: LoweringCall, tensors: Sequence[Array], dim: int) -> Array:
    """More pieces than one kernel can bind are first joined in groups."""
    assert call.target is not None
    most = min(call.target.max_buffers - 1, layout.MAX_FAST_PIECES)
    pieces = [x.to(call.dtype) for x in tensors if 0 not in x.shape]
    while len(pieces) > most:
        groups = (
            layout.cat(call, pieces[at : at + most], dim) for at in range(0, len(pieces), most)
        )
        pieces = [view(call.stored(own, dense_strides(own.shape))) for own in groups]
    return layout.cat(call, pieces, dim)


@generates("stack")
def stack(call: LoweringCall, tensors: Sequence[Array], dim: int) -> Array:
    dim %= tensors[0].rank + 1
    return cat(call, [x.unsqueeze(dim) for x in tensors], dim)
