"""Tiling: choose each kernel's tile dimensions, their blocks, and its elements per thread.

    before:  kernel i < 16777216
    after:   kernel grid i < 16777216 by 512; 4 per thread

A tile is sized by what one of its lanes moves and computes. It moves at least 4 KB, and each thread
takes one 16-byte vector unless there is a reason for more or less. The rules are in `pointwise`,
`reductions`, `matrices`, `attention`, `sweeps` and `workgroups`. The autotuner starts from these
tiles, and searches with `neighbours`.

A time in these files, such as 1.30x, is a multiple of the memory floor on an H200: the time that it
takes to read the inputs once and write the outputs once.
"""

from dataclasses import replace

from ruda_fusion.ir.graph import Graph, Kernel
from ruda_fusion.ir.target import Target
from ruda_fusion.passes.tiles import attention, matrices, pointwise, reductions, sweeps, workgroups
from ruda_fusion.passes.tiles.lanes import LaneProfile


def choose_tiles(graph: Graph, target: Target) -> Graph:
    def tile(kernel: Kernel) -> Kernel:
        if kernel.attends:
            return attention.tiled(kernel)
        if kernel.scores:
            return sweeps.tiled(kernel)
        if kernel.has_persistent_dots:
            return matrices.persistent(kernel, target)
        if kernel.has_dots:
            return matrices.tiled(kernel) if target.matrix_units else kernel
        if target.moves_words:
            return workgroups.tiled(kernel, target)
        schedule = reductions.schedule if kernel.reductions else pointwise.schedule
        dims, per_thread = schedule(kernel, LaneProfile(kernel, target), target)
        used = tuple(dim for dim in dims if dim.axes)
        return replace(kernel, tile=used, elements_per_thread=per_thread)

    return graph.each_kernel(tile)
