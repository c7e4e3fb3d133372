"""Unroll and jam: let one lane of a filter compute several outputs, which share their loads.

    before:  y[i, j] = sum(w[0, k]*x[i, j + k] + w[1, k]*x[i + 1, j + k] for k)
    after:   y[2*i, j] and y[2*i + 1, j] in one loop over k, with three loads of x in place of four

A filter is bound by its loads, even though they hit the cache. With four rows to a lane, one of
11 x 11 makes 25 loads for 44 products, and not 88.
"""

from collections.abc import Iterator

from ruda_fusion.ir.graph import Graph, Kernel, splitting
from ruda_fusion.ir.rewrite import walk
from ruda_fusion.ir.target import Target
from ruda_fusion.passes.analysis.memory import store_of
from ruda_fusion.symbolic import Var, substitute

# The numbers of outputs that a lane may take. The first that divides an axis is used.
FACTORS = (4, 7, 5, 3, 2)
# The nodes that a kernel may have afterwards.
MAX_NODES = 600
# At most this share of the loads may be left.
MAX_LOADS_LEFT = 0.75


def unroll_and_jam(graph: Graph, target: Target) -> Graph:
    return graph.each_kernel(lambda k: _jammed(k) if k.has_filters and k.can_unroll else k)


def _jammed(kernel: Kernel) -> Kernel:
    shares = {choice: _loads_left(kernel, *choice) for choice in _choices(kernel)}
    if min(shares.values(), default=1) > MAX_LOADS_LEFT:
        return kernel
    axis, factor = min(shares, key=shares.__getitem__)
    if axis.size != factor:
        rewriter, _, low = splitting(axis, axis.size // factor, factor)  # type: ignore[operator]
        kernel, axis = kernel.rewrite(rewriter), low
    return kernel.unrolled(axis)


def _choices(kernel: Kernel) -> Iterator[tuple[Var, int]]:
    """Each axis with its factor. To unroll the inner axis of a store would scatter that."""
    fixed = {store_of(stage).inner for stage in kernel.stages}.union(*kernel.reduced)
    for axis in kernel.axes:
        if axis not in fixed and isinstance(size := axis.size, int):
            fitting = (n for n in FACTORS if size % n == 0 and n * len(kernel.nodes) <= MAX_NODES)
            if factor := next(fitting, None):
                yield axis, factor


def _loads_left(kernel: Kernel, axis: Var, factor: int) -> float:
    """The distinct loads in the loop of so many neighbours, as a share of all their loads."""
    loads = [node.detail for node in walk(kernel.reductions) if node.op == "load"]
    distinct = {
        (load.value, substitute(load.at, {axis: axis.expr * factor + step}))
        for load in loads
        for step in range(factor)
    }
    return len(distinct) / max(1, factor * len(loads))
