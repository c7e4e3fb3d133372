"""Tiles for flash attention.

A tile holds a block of queries and their running results, and loops over the keys. The heads'
features are whole. Queries that share their keys, as grouped heads do, can share a tile.
"""

import math
from dataclasses import replace
from typing import NamedTuple

from ruda_fusion.ir.graph import Dim, Kernel, Stage, extent
from ruda_fusion.ir.library import MAX_FEATURES
from ruda_fusion.ir.rewrite import walk
from ruda_fusion.ir.target import WARP, Target
from ruda_fusion.symbolic import Var, decide, elements, favours, power_above

# The matrix units take no fewer features.
MIN_FEATURES = 16
# The queries and the warps of a tile. Twice as many of both leave no room for a second tile.
QUERIES, WARPS = 64, 4
# The keys in one step of the loop. Wider heads, or scores of more nodes, take half as many.
KEYS, MAX_NARROW_FEATURES, MAX_PLAIN_NODES = 64, 64, 32
# Up to so many keys, even a lone tile is done sooner than the library's several launches are.
FEW_KEYS = 512


class AttentionAxes(NamedTuple):
    """The axes of an attention by their roles. Any other is a batch's."""

    queries: frozenset[Var]
    keys: frozenset[Var]
    # The features of a query and a key, and those of a value.
    depth: frozenset[Var]
    features: frozenset[Var]


def axes_of(work: Stage | Kernel) -> AttentionAxes:
    first, second = work.reductions
    (query, key), (score, value) = first.args[0].args, second.args[0].args
    keys, depth = frozenset(second.detail.axes), frozenset(first.detail.axes)
    return AttentionAxes(query.axes - key.axes - value.axes, keys, depth, value.axes - score.axes)


def suits(stage: Stage, target: Target) -> bool:
    """Whether the stage has all four roles, heads that fit, and tiles enough for its keys."""
    axes, (first, second) = axes_of(stage), stage.reductions
    (query, key), (_, value) = first.args[0].args, second.args[0].args
    widths = extent(axes.depth), extent(axes.features)
    if not (
        all(axes) and axes.depth <= query.axes & key.axes and axes.keys <= key.axes & value.axes
    ):
        return False
    if not all(isinstance(own, int) and 0 < own <= MAX_FEATURES for own in widths):
        return False
    batch = elements(set(stage.axes) - axes.queries - axes.features)
    tiles = batch * math.ceil(elements(axes.queries) / QUERIES)
    is_busy = tiles >= target.parallel_tiles // 4
    return (
        decide(2, extent(axes.keys))
        and 0 not in (axis.size for axis in stage.axes)
        and (is_busy or favours(extent(axes.keys), FEW_KEYS))
    )


def tiled(kernel: Kernel) -> Kernel:
    """The dimensions are the batch, the queries, the values' features, the depth and the keys."""
    axes = axes_of(kernel)

    def among(own: frozenset[Var]) -> tuple[Var, ...]:
        return tuple(axis for axis in kernel.axes if axis in own)

    def whole(own: frozenset[Var]) -> Dim:
        return Dim(among(own), max(MIN_FEATURES, power_above(elements(own))), "whole")

    batch = among(frozenset(kernel.axes).difference(*axes))
    features, depth = whole(axes.features), whole(axes.depth)
    is_light = max(features.block, depth.block) <= MAX_NARROW_FEATURES
    is_light &= len(walk(kernel.reductions)) <= MAX_PLAIN_NODES
    queries = Dim(among(axes.queries), QUERIES)
    keys = Dim(among(axes.keys), KEYS if is_light else KEYS // 2, "loop")
    kernel = replace(kernel, tile=(Dim(batch, 1), queries, features, depth, keys))
    return replace(kernel, elements_per_thread=kernel.lanes // (WARPS * WARP))
