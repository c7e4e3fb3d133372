"""Choose each kernel's tile: its dimensions, their blocks, and the lanes that a thread takes.

The figures in these files are multiples of the memory floor on an H200.
"""

from dataclasses import replace

from ruda_fusion.ir.graph import Graph, Kernel
from ruda_fusion.ir.target import Target
from ruda_fusion.passes.tiles import matrices, pointwise, reductions
from ruda_fusion.passes.tiles.lanes import LaneProfile


def choose_tiles(graph: Graph, target: Target) -> Graph:
    def tile(kernel: Kernel) -> Kernel:
        if kernel.has_dots:
            return matrices.tiled(kernel) if target.matrix_units else kernel
        schedule = reductions.schedule if kernel.reductions else pointwise.schedule
        dims, per_thread = schedule(kernel, LaneProfile(kernel, target), target)
        return replace(
            kernel, tile=tuple(dim for dim in dims if dim.axes), elements_per_thread=per_thread
        )

    return graph.each_kernel(tile)
