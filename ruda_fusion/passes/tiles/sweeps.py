"""Tiles for sweeps. As in flash attention, a tile holds a block of rows and loops along them."""

import math
from dataclasses import replace

from ruda_fusion.ir.graph import Dim, Kernel, Stage, extent
from ruda_fusion.ir.library import MAX_FEATURES
from ruda_fusion.ir.node import Node
from ruda_fusion.ir.target import WARP, Target
from ruda_fusion.passes.analysis import sweep_axes
from ruda_fusion.passes.tiles.attention import MIN_FEATURES, QUERIES, WARPS
from ruda_fusion.symbolic import elements, power_above

# The block of a step. It is half as long if a tile's rows hold more features than this in all, or
# else the registers would spill, which takes three times as long.
STEP, MAX_HELD_FEATURES = 32, 512


def suits(stage: Stage, target: Target) -> bool:
    """Whether all the stage's scores span one plane, and any reduction runs along a side of it."""
    axes = sweep_axes.of([stage])
    rows, steps = frozenset(axes.rows), frozenset(axes.steps)
    plane = rows.union(steps, axes.batch)
    if any(
        {*sweep_axes.sides_of(own)} != {rows, steps} or own.axes != plane for own in stage.scores
    ):
        return False
    for total in (own for own in stage.reductions if own not in stage.scores):
        is_weighed = total.args[0].op == "dot"
        if {*total.detail.axes} != steps or (
            is_weighed and not _are_shared(total.args[0].args[1], axes)
        ):
            return False
    wholes = (*axes.depths, *axes.features)
    widths = map(extent, wholes)
    tiles = elements(axes.batch) * math.ceil(elements(rows) / QUERIES)
    return (
        all((rows, steps, *wholes))
        and all(isinstance(own, int) and own <= MAX_FEATURES for own in widths)
        and {*stage.loops} == plane.union(*wholes)
        and tiles >= target.parallel_tiles // 4
    )


def _are_shared(value: Node, axes: sweep_axes.SweepAxes) -> bool:
    """Whether the values have a vector for each step, which all rows share."""
    return value.axes.issuperset(axes.steps) and value.axes.isdisjoint(axes.rows)


def tiled(kernel: Kernel) -> Kernel:
    """The dimensions are the batch, the rows, all the features and depths, and the steps."""
    axes = sweep_axes.of(kernel.stages, kernel.axes)
    wholes = {
        own: Dim(own, max(MIN_FEATURES, power_above(elements(own))), "whole")
        for own in (*axes.features, *axes.depths)
    }
    results = (stage.axes for stage in kernel.stages)
    held = sum(wholes[own].block for kept in results for own in axes.features if own[0] in kept)
    factors = sum(power_above(elements(own.detail.axes)) for own in kernel.scores)
    step = STEP if held + factors <= MAX_HELD_FEATURES else STEP // 2
    tile = Dim(axes.batch, 1), Dim(axes.rows, QUERIES), *wholes.values()
    kernel = replace(kernel, tile=(*tile, Dim(axes.steps, step, "loop")))
    warps = WARPS * (2 if held > MAX_FEATURES else 1)
    return replace(kernel, elements_per_thread=kernel.lanes // (warps * WARP))
