"""Loop interchange and collapsing: order a kernel's loops as its memory lies.

    before:  y[i + 3*j] = x[5*i + j] for i < 3, j < 5
    after:   y[3*i + j] = x[i + 5*j] for i < 5, j < 3

The leading access gets its smallest stride innermost, so that it coalesces. Adjacent loops that
every index steps through as one then become a single loop.
"""

from dataclasses import replace

from ruda_fusion.ir.graph import Graph, Kernel, collapsing, renumbering
from ruda_fusion.ir.target import Target
from ruda_fusion.passes.analysis.memory import UNKNOWN_STRIDE, accesses_of, collapsible, store_of


def order_loops(graph: Graph, target: Target) -> Graph:
    return graph.each_kernel(_order)


def _order(kernel: Kernel) -> Kernel:
    # A store that spans the kernel leads, since a scattered store costs more than a scattered load.
    spanning = len(kernel.axes)
    leader = max(
        accesses_of(kernel.stages),
        key=lambda access: (access.is_store and len(access.strides) == spanning, access.nbytes),
    )
    # A strided filter's gradient has loops that only its store steps through evenly.
    if kernel.has_filters and UNKNOWN_STRIDE in leader.strides.values():
        leader = store_of(kernel.stages[0])
    strides = leader.strides
    axes = sorted(kernel.axes, key=lambda axis: -strides.get(axis, 2**63))
    kernel = replace(kernel, axes=tuple(axes))
    while pairs := collapsible(kernel.stages, kernel.axes):
        kernel = kernel.rewrite(collapsing(kernel.axes, pairs))
    return kernel.rewrite(renumbering(kernel.axes))
