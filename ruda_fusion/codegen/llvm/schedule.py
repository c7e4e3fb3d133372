"""Schedules a kernel for a CPU: chooses the box of loops that is a tile, and the sweeps over it.

A tile is swept once for each round of reductions, and then once for each group of stores.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from ruda_fusion.codegen.llvm.inner_products import TILE_ROWS, is_inner_product, rows_of
from ruda_fusion.codegen.llvm.matmul import tile_matmul
from ruda_fusion.codegen.llvm.reductions import in_memory_order, with_vector_reductions
from ruda_fusion.codegen.llvm.scatters import private_axes
from ruda_fusion.codegen.llvm.sweep import (
    Sweep,
    with_columns_held,
    with_exponentials_held,
    with_transposes_held,
)
from ruda_fusion.ir.graph import Kernel, Stage, extent
from ruda_fusion.ir.node import Node, Value
from ruda_fusion.ir.rewrite import walk
from ruda_fusion.ir.target import Target
from ruda_fusion.symbolic import Var, affine, hint, power_below, product

# How many columns are reduced side by side: enough to fill vectors, few enough to stay in cache.
MIN_COLUMNS, MAX_COLUMNS = 64, 1024
# A scatter's rows are cut into no more tiles than this, as each makes a pass over all the rows.
MAX_COLUMN_TILES = 4

# A tile takes a whole axis if the axis exceeds the block by at most the block divided by this.
SLIVER_DIVISOR = 4

# Maps a value to the value whose memory it is in.
BackingBuffer = Callable[[Value], Value]


class Schedule(NamedTuple):
    """The axes that are tiled, the size of a tile, and the sweeps that each tile runs in order."""

    axes: tuple[Var, ...]
    # A tile's length along each axis that is cut. Reduced axes are not cut.
    blocks: dict[Var, int]
    sweeps: list[Sweep]


def schedule(kernel: Kernel, target: Target, backing_buffer: BackingBuffer) -> Schedule:
    if kernel.has_dots:
        return _schedule_matmul(kernel, backing_buffer)
    blocks = _blocks(kernel, target)
    size = product(blocks.get(axis, axis.size) for axis in kernel.axes)
    kernel = with_vector_reductions(kernel)
    sweeps = _reduction_sweeps(kernel) + _store_sweeps(kernel, backing_buffer)
    if isinstance(size, int) and size <= target.longest_row:
        if kernel.reductions:
            sweeps = with_exponentials_held(sweeps)
        else:
            sweeps = with_transposes_held(sweeps, kernel, blocks)
    return Schedule(kernel.axes, blocks, with_columns_held(sweeps, blocks))


def _schedule_matmul(kernel: Kernel, backing_buffer: BackingBuffer) -> Schedule:
    # Vectors run along the last axis, so order the axes as the stores lie in memory.
    steps = affine(max(kernel.stages, key=lambda stage: len(stage.axes)).at)
    axes = sorted(kernel.axes, key=lambda axis: -abs(hint(steps.get(axis, 2**62))))
    kernel = replace(kernel, axes=tuple(axes))
    tiling = tile_matmul(kernel.axes, kernel.reductions)
    sweeps = [Sweep([], matmul=tiling), *_store_sweeps(kernel, backing_buffer)]
    sweeps = with_columns_held(sweeps, tiling.blocks)
    kept = tuple(axis for axis in kernel.axes if axis != tiling.depth)
    return Schedule(kept, tiling.blocks, [sweep._replace(is_compact=True) for sweep in sweeps])


def _blocks(kernel: Kernel, target: Target) -> dict[Var, int]:
    """Return a tile's length along each axis. With reductions, the passes' tile is not used."""
    groups = [(dim.axes, dim.block) for dim in kernel.tile]
    if kernel.reductions:
        order = in_memory_order(list(kernel.axes), kernel.loads)
        kept = tuple(axis for axis in order if not any(axis in part for part in kernel.reduced))
        length = hint(extent(set(order) - set(kept)))
        # Rows are swept several times, so they should stay in the first-level cache.
        wanted = max(1, target.square_tile // length)
        if kept and kept[-1] == order[-1]:
            wanted = min(
                max(MIN_COLUMNS, power_below(max(1, 4 * target.stream_tile // length))),
                MAX_COLUMNS,
            )
            wanted = min(wanted, target.stream_tile)
        groups = [(kept, wanted)]
        products = [node for node in kernel.reductions if is_inner_product(node)]
        # Tiles of two dimensions would reorder a scatter's writes.
        if products and not kernel.has_scatters:
            sides = rows_of(products[0], kept)
            groups = [(kept, 1), *((tuple(side), TILE_ROWS) for side in sides)]
    elif kernel.has_scatters:
        private = private_axes(kernel.axes, kernel.stages)
        wanted = max(1, target.stream_tile // hint(extent(set(kernel.axes) - set(private))))
        if private and private[-1] == kernel.axes[-1]:
            wanted = max(wanted, MIN_COLUMNS, hint(private[-1].size) // MAX_COLUMN_TILES)
        groups = [(tuple(private), power_below(wanted))]
    found = {}
    for axes, room in groups:
        for axis in reversed(axes):
            fits = isinstance(axis.size, int) and axis.size <= room + room // SLIVER_DIVISOR
            found[axis] = hint(axis.size) if fits else room
            room = max(1, room // hint(axis.size)) if isinstance(axis.size, int) else 1
    return found


def _reduction_sweeps(kernel: Kernel) -> list[Sweep]:
    """Return the sweeps that reduce. Independent reductions over the same axes share one."""
    after: dict[Node, int] = {}
    rounds: dict[tuple[int, frozenset[Var], bool], list[Node]] = {}
    for node in kernel.nodes:
        after[node] = max((after[source] for source in node.inputs), default=0)
        if node.op == "reduce":
            key = after[node], node.axes.union(node.detail.axes), is_inner_product(node)
            rounds.setdefault(key, []).append(node)
            after[node] += 1
    found = []
    for (_, axes, are_products), nodes in sorted(rounds.items(), key=lambda item: item[0][0]):
        order = in_memory_order([axis for axis in kernel.axes if axis in axes], walk(nodes))
        found.append(Sweep(order, reductions=nodes, has_inner_products=are_products))
    return found


def _store_sweeps(kernel: Kernel, backing_buffer: BackingBuffer) -> list[Sweep]:
    found = []
    stores: dict[frozenset[Var], list[Stage]] = {}
    # Stages with more axes come first: they may read what a per-row store overwrites.
    for stage in sorted(kernel.stages, key=lambda stage: -len(stage.axes)):
        stores.setdefault(frozenset(stage.axes), []).append(stage)
    for axes, stages in stores.items():
        order = [axis for axis in kernel.axes if axis in axes]
        groups = _independent_groups(stages, backing_buffer)
        found += [Sweep(order, stages=group) for group in groups]
    return found


def _independent_groups(stages: list[Stage], backing_buffer: BackingBuffer) -> list[list[Stage]]:
    """Split stages into groups that share no memory (loop fission).

    In one loop, the streams of all the groups would evict one another from the cache.
    """
    import networkx as nx

    written = {backing_buffer(stage.value) for stage in stages}
    sharing: nx.Graph[Stage | Value] = nx.Graph()
    for stage in stages:
        read = ((backing_buffer(load.detail.value), load.axes) for load in stage.loads)
        touched = [
            backing_buffer(stage.value),
            *(value for value, axes in read if axes or value in written),
        ]
        sharing.add_edges_from((stage, value) for value in touched)
    return [[s for s in stages if s in group] for group in nx.connected_components(sharing)]
