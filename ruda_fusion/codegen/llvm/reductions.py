"""Rewrites floating-point reductions into forms that LLVM may reorder, and so vectorize.

A sum accumulates in fp64, where its order hardly matters. The work before it stays in fp32, on
whole vectors. A maximum or minimum is taken over integers that are ordered as the floats are.
"""

import functools
from dataclasses import replace

from ruda_fusion.codegen.llvm.inner_products import is_inner_product
from ruda_fusion.ir.dtypes import FLOAT32, FLOAT64, INT32, INT64
from ruda_fusion.ir.graph import Kernel, splitting
from ruda_fusion.ir.node import Node, Reduction, apply
from ruda_fusion.ir.rewrite import Rewriter, walk
from ruda_fusion.symbolic import Var, affine, hint

# Column totals live in memory, so this many rows are first combined in registers (unroll and jam).
ROWS_AT_ONCE = 4
# With more nodes than this for each element, updating the totals is no longer the bottleneck.
MAX_UNROLLED_NODES = 8


def with_vector_reductions(kernel: Kernel) -> Kernel:
    """Return the kernel with each of its floating-point reductions rewritten."""
    axes = dict.fromkeys(kernel.axes)

    def rule(node: Node) -> Node | None:
        if node.op != "reduce" or not node.dtype.is_float or is_inner_product(node):
            return None
        parts, reduction = _rows_at_once(node, kernel)
        axes.update(dict.fromkeys(reduction.axes))
        combine = functools.partial(apply, reduction.combine)
        if reduction.combine in ("add", "mul"):
            wide = FLOAT64 if reduction.combine == "add" else node.dtype
            element = functools.reduce(combine, parts).to(wide)
            return Node("reduce", wide, (element,), reduction).to(node.dtype)
        key_type, nans = (INT32, 2**23 - 1) if node.dtype is FLOAT32 else (INT64, 2**52 - 1)
        # NaN must win, but as integers the NaNs lie at both ends of the order. Adding their count
        # makes those at the losing end wrap around to the winning end.
        rotation = nans if reduction.combine == "min" else -nans
        ranks = (_ordered(x.bitcast(key_type)) + rotation for x in parts)
        best = Node("reduce", key_type, (functools.reduce(combine, ranks),), reduction)
        return _ordered(best - rotation).bitcast(node.dtype)

    stages = kernel.rewrite(Rewriter(rule)).stages
    return replace(kernel, axes=tuple(axes), stages=stages)


def in_memory_order(axes: list[Var], nodes: list[Node]) -> list[Var]:
    """Sort axes by falling stride in the load that spans the most of them."""
    loads = [node for node in nodes if node.op == "load"]
    if not loads:
        return axes
    steps = affine(max(loads, key=lambda load: len(load.axes.intersection(axes))).detail.at)
    return sorted(axes, key=lambda axis: -abs(hint(steps.get(axis, 2**62))))


def _ordered(bits: Node) -> Node:
    """Map a float's bits to an integer that sorts as the float does. It is its own inverse."""
    return bits ^ (apply("shr", bits, 8 * bits.dtype.itemsize - 1) & bits.dtype.highest)


def _rows_at_once(node: Node, kernel: Kernel) -> tuple[list[Node], Reduction]:
    """Return the elements that one iteration combines, and the reduction over the iterations."""
    (element,), (combine, reduced) = node.args, node.detail
    order = in_memory_order([a for a in kernel.axes if a in element.axes], walk([element]))
    rows = [axis for axis in order if axis in reduced]
    if not rows or order[-1] in reduced:
        return [element], node.detail
    row = rows[-1]
    own = [part for part in walk([element], lambda part: row not in part.axes) if row in part.axes]
    light = len(own) <= MAX_UNROLLED_NODES and all(part.op != "quick_exp" for part in own)
    # A reduction within may loop over the same axis, as softmax's does, and must keep all of it.
    is_nested = any(part.op in ("reduce", "scan") for part in walk([element]))
    count = row.size // ROWS_AT_ONCE if isinstance(row.size, int) else 0
    if is_nested or not light or count < 2 or count * ROWS_AT_ONCE != row.size:
        return [element], node.detail
    rewriter, step, within = splitting(row, count, ROWS_AT_ONCE)
    element = rewriter.node(element)
    parts = [Rewriter(axes={within: at}).node(element) for at in range(ROWS_AT_ONCE)]
    return parts, Reduction(combine, tuple(step if axis == row else axis for axis in reduced))
