"""Make a load's mask only as tight as is needed to keep the load inside its storage.

    before:  t = x[i + 1] masked by i < 63;  y[i] = t if i < 63 else 0    (x has 65 elements)
    after:   t = x[i + 1];                   y[i] = t if i < 63 else 0

The selection discards the junk anyway, and an exact mask on the inner axis prevents vector loads.
"""

import functools

from ruda_fusion.ir.graph import Graph, Kernel
from ruda_fusion.ir.node import Node, load
from ruda_fusion.ir.rewrite import Rewriter
from ruda_fusion.ir.target import VECTOR_BYTES, Target
from ruda_fusion.passes.analysis.memory import load_of, restrict_to_mask
from ruda_fusion.symbolic import Int, at_most, bounds, hint, interval, substitute, variables

# The fraction of a loosened load that must be used, since reading junk costs bandwidth.
MIN_USED = 0.75


def loosen_masks(graph: Graph, target: Target) -> Graph:
    return graph.each_kernel(lambda k: k.rewrite(Rewriter(functools.partial(_loosen, k))))


def _loosen(kernel: Kernel, node: Node) -> Node | None:
    if node.op != "load" or not node.detail.mask or node.inputs:
        return None
    value, at, mask = node.detail
    # If the kernel also makes this load without a mask, it is in bounds everywhere.
    if (bare := load(value, node.dtype, at)) in kernel.loads:
        return bare
    inner = load_of(node).inner
    if inner is None:
        return None
    start, stop = interval(inner, mask)

    def splits_a_vector(edge: Int) -> bool:
        return edge != inner.size and hint(edge) * node.dtype.itemsize % VECTOR_BYTES != 0

    mostly_used = hint(stop - start) >= MIN_USED * hint(inner.size)
    if not (mostly_used and (splits_a_vector(start) or splits_a_vector(stop))):
        return None
    kept = tuple(condition for condition in mask if variables(condition) != {inner})
    low, high = bounds(substitute(at, dict(restrict_to_mask(at, kept)[0].items())))
    fits = at_most(0, low) and at_most((high + 1) * node.dtype.itemsize, value.nbytes)
    return load(value, node.dtype, at, kept) if fits else None
