"""How a kernel runs on a CPU: the box of loops that is a tile, and its sweeps over that box."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import networkx as nx

from ruda_fusion.codegen.llvm.matmul import plan_product
from ruda_fusion.codegen.llvm.reductions import in_memory_order, with_vector_reductions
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

# Columns that are reduced side by side: enough for vectors, and few enough for the cache.
MIN_COLUMNS, MAX_COLUMNS = 64, 1024

# A tile takes a whole axis, sooner than leave less than this part of a block for another.
SLIVER = 4

# The memory that a value is in.
Home = Callable[[Value], Value]


class Schedule(NamedTuple):
    axes: tuple[Var, ...]
    # For each axis that is cut into tiles. Reduced axes are not, nor a plain scatter's.
    blocks: dict[Var, int]
    sweeps: list[Sweep]


def schedule(kernel: Kernel, target: Target, home: Home) -> Schedule:
    if kernel.has_dots:
        return _with_product(kernel, home)
    blocks = _blocks(kernel, target)
    size = product(blocks.get(axis, axis.size) for axis in kernel.axes)
    kernel = with_vector_reductions(kernel)
    sweeps = _rounds(kernel) + _stores(kernel, home)
    if isinstance(size, int) and size <= target.longest_row:
        if kernel.reductions:
            sweeps = with_exponentials_held(sweeps)
        else:
            sweeps = with_transposes_held(sweeps, kernel, blocks)
    return Schedule(kernel.axes, blocks, with_columns_held(sweeps, blocks))


def _with_product(kernel: Kernel, home: Home) -> Schedule:
    # Vectors run along the last axis, which should be that of the stores.
    steps = affine(max(kernel.stages, key=lambda stage: len(stage.axes)).at)
    axes = sorted(kernel.axes, key=lambda axis: -abs(hint(steps.get(axis, 2**62))))
    kernel = replace(kernel, axes=tuple(axes))
    plan = plan_product(kernel.axes, kernel.reductions)
    sweeps = with_columns_held([Sweep([], product=plan), *_stores(kernel, home)], plan.blocks)
    kept = tuple(axis for axis in kernel.axes if axis != plan.depth)
    return Schedule(kept, plan.blocks, [sweep._replace(is_compact=True) for sweep in sweeps])


def _blocks(kernel: Kernel, target: Target) -> dict[Var, int]:
    if any(stage.lookups for stage in kernel.stages) and not kernel.reductions:
        return {}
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
    found = {}
    for axes, room in groups:
        for axis in reversed(axes):
            fits = isinstance(axis.size, int) and axis.size <= room + room // SLIVER
            found[axis] = hint(axis.size) if fits else room
            room = max(1, room // hint(axis.size)) if isinstance(axis.size, int) else 1
    return found


def _rounds(kernel: Kernel) -> list[Sweep]:
    """One for reductions that need nothing of each other, in turn."""
    after: dict[Node, int] = {}
    rounds: dict[tuple[int, frozenset[Var]], list[Node]] = {}
    for node in kernel.nodes:
        after[node] = max((after[source] for source in node.inputs), default=0)
        if node.op == "reduce":
            rounds.setdefault((after[node], node.axes.union(node.detail.axes)), []).append(node)
            after[node] += 1
    found = []
    for (_, axes), nodes in sorted(rounds.items(), key=lambda item: item[0][0]):
        order = in_memory_order([axis for axis in kernel.axes if axis in axes], walk(nodes))
        found.append(Sweep(order, reductions=nodes))
    return found


def _stores(kernel: Kernel, home: Home) -> list[Sweep]:
    found = []
    stores: dict[frozenset[Var], list[Stage]] = {}
    # What spans more comes first: it may read what a store for each row overwrites.
    for stage in sorted(kernel.stages, key=lambda stage: -len(stage.axes)):
        stores.setdefault(frozenset(stage.axes), []).append(stage)
    for axes, stages in stores.items():
        order = [axis for axis in kernel.axes if axis in axes]
        found += [Sweep(order, stages=group) for group in _apart(stages, home)]
    return found


def _apart(stages: list[Stage], home: Home) -> list[list[Stage]]:
    """Groups that share no memory. In one loop, their streams would evict one another."""
    written = {home(stage.value) for stage in stages}
    sharing: nx.Graph[Stage | Value] = nx.Graph()
    for stage in stages:
        read = ((home(load.detail.value), load.axes) for load in stage.loads)
        touched = [home(stage.value), *(value for value, axes in read if axes or value in written)]
        sharing.add_edges_from((stage, value) for value in touched)
    return [[s for s in stages if s in group] for group in nx.connected_components(sharing)]
