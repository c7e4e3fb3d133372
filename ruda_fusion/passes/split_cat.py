"""Index set splitting: give each piece of a large `cat` its own part of the launch.

    before:  kernel i < 4, j:  y[i, j] = a[j] if i < 1 else b[j] if i < 2 else ...
    after:   in one launch:  kernel j: y[0, j] = a[j];  kernel j: y[1, j] = b[j];  ...

This applies on a GPU, to many pieces along an outer axis, and leaves no selection. Otherwise every
element tests every piece, and eight pieces take 1.75 times as long as their memory traffic alone.
"""

import itertools
from dataclasses import replace

from ruda_fusion.ir.graph import Graph, Kernel
from ruda_fusion.ir.rewrite import Rewriter
from ruda_fusion.ir.target import Target
from ruda_fusion.passes.analysis.cost import moved_bytes
from ruda_fusion.passes.analysis.memory import seams
from ruda_fusion.symbolic import Var

# A `cat` of fewer pieces stays whole.
MIN_PIECES = 4
# The limit on the number of pieces times the kernel's nodes.
MAX_NODES = 400


def split_cat(graph: Graph, target: Target) -> Graph:
    def cut(kernel: Kernel) -> Kernel:
        large = moved_bytes(kernel) * target.byte_cost > target.launch_cost
        if not large or kernel.reductions or not kernel.can_unroll:
            return kernel
        for axis, places in seams(kernel).items():
            if axis == kernel.axes[-1] or not isinstance(axis.size, int):
                continue
            ends = sorted({0, axis.size, *(at for at in places if 0 < at < axis.size)})
            if MIN_PIECES < len(ends) <= MAX_NODES // len(kernel.nodes) + 1:
                return Kernel.of_parts([_piece(kernel, axis, *e) for e in itertools.pairwise(ends)])
        return kernel

    return graph.each_kernel(cut) if target.is_gpu else graph


def _piece(kernel: Kernel, axis: Var, start: int, stop: int) -> Kernel:
    """The kernel, and its tile, for the positions from `start` to `stop` on the axis."""
    rewriter = Rewriter(axes={axis: Var(axis.name, stop - start).expr + start})
    dims = (replace(dim, axes=rewriter.axes(dim.axes)) for dim in kernel.tile)
    return replace(kernel.rewrite(rewriter), tile=tuple(dim for dim in dims if dim.axes))
