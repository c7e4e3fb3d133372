"""Order a kernel's loops as its memory lies, and merge those that it steps through as one."""

import itertools
from dataclasses import replace

from ruda_fusion.ir.graph import Graph, Kernel, merging, renumbering
from ruda_fusion.ir.target import Target
from ruda_fusion.passes.analysis.memory import accesses_of, can_collapse


def order_loops(graph: Graph, target: Target) -> Graph:
    return graph.each_kernel(_order)


def _order(kernel: Kernel) -> Kernel:
    # Stores lead, where they span the kernel: a scattered store costs more than a scattered load.
    spanning = len(kernel.axes)
    leader = max(
        accesses_of(kernel.stages),
        key=lambda access: (access.is_store and len(access.strides) == spanning, access.nbytes),
    )
    strides = leader.strides
    axes = sorted(kernel.axes, key=lambda axis: -strides.get(axis, 2**63))
    kernel = replace(kernel, axes=tuple(axes))
    while pair := next(
        (p for p in itertools.pairwise(kernel.axes) if can_collapse(kernel.stages, *p)), None
    ):
        kernel = kernel.rewrite(merging(*pair))
    return kernel.rewrite(renumbering(kernel.axes))
