"""Whether two loop nests can run as one."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from ruda_fusion.ir.graph import Graph, Stage, extent
from ruda_fusion.ir.node import Node, Value, sides
from ruda_fusion.ir.rewrite import Rewriter
from ruda_fusion.ir.target import Target
from ruda_fusion.passes.analysis.alignment import LoopAlignment
from ruda_fusion.passes.analysis.cost import elements
from ruda_fusion.passes.analysis.memory import MemoryAccess, accesses_of
from ruda_fusion.symbolic import Var, decide, linear

# Compile time, registers and the space for a kernel's arguments.
MAX_NODES = 800
MAX_VALUES = 48
MAX_DOTS = 2


class CannotFuse(Exception):
    """Why two nests stay apart."""


@dataclass(frozen=True, eq=False)
class LoopNest:
    """Stages over common axes, by their positions in the graph."""

    members: dict[int, Stage]

    @cached_property
    def stages(self) -> list[Stage]:
        return [self.members[position] for position in sorted(self.members)]

    @cached_property
    def axes(self) -> tuple[Var, ...]:
        return tuple(dict.fromkeys(axis for stage in self.stages for axis in stage.loops))

    @cached_property
    def reductions(self) -> list[Node]:
        return [node for stage in self.stages for node in stage.reductions]

    @cached_property
    def reduced(self) -> set[frozenset[Var]]:
        return {frozenset(node.detail.axes) for node in self.reductions}

    @cached_property
    def accesses(self) -> list[MemoryAccess]:
        return accesses_of(self.stages)

    @cached_property
    def iteration_counts(self) -> tuple[int, ...]:
        return elements(self.axes), *sorted(map(elements, self.reduced))

    def rewrite(self, rewriter: Rewriter) -> "LoopNest":
        return LoopNest({at: stage.rewrite(rewriter) for at, stage in self.members.items()})


def merge(first: LoopNest, second: LoopNest, graph: Graph, target: Target) -> LoopNest:
    """Raises `Apart` if they cannot be one."""
    small, large = sorted((elements(first.axes), elements(second.axes)))
    if small != large and not (first.reduced or second.reduced):
        raise CannotFuse("their shapes differ")
    scans = (node for node in first.reductions + second.reductions if node.op == "scan")
    alignment = LoopAlignment(
        first.axes, second.axes, (a for node in scans for a in node.detail.axes)
    )
    pairs = [
        (a, b)
        for a, b in _aliasing_pairs(first, second, graph)
        if linear(a.at)[1] == linear(b.at)[1]
    ]
    for a, b in sorted(pairs, key=lambda pair: (not _is_dependence(*pair), -pair[0].nbytes)):
        alignment.match(a.at, b.at)
    alignment.finish()
    first = first.rewrite(Rewriter(axes=alignment.first))
    second = second.rewrite(Rewriter(axes=alignment.second))

    merged = LoopNest(first.members | second.members)
    _check_loops(merged, target)
    for a, b in _aliasing_pairs(first, second, graph):
        if _is_dependence(a, b) and not a.coincides(b) and not a.avoids(b):
            raise CannotFuse("it needs elements that other threads of that kernel read or write")
    nodes = {node for stage in merged.stages for node in stage.nodes}
    inputs = {t.value for t in merged.accesses} - {stage.value for stage in merged.stages}
    if len(nodes) > MAX_NODES or len(inputs) + len(merged.stages) // 2 > MAX_VALUES:
        raise CannotFuse("one kernel would be too large")
    return merged


def _aliasing_pairs(
    first: LoopNest, second: LoopNest, graph: Graph
) -> list[tuple[MemoryAccess, MemoryAccess]]:
    """The pairs of accesses to one memory."""
    theirs: dict[Value, list[MemoryAccess]] = {}
    for access in second.accesses:
        theirs.setdefault(graph.backing_buffer(access.value), []).append(access)
    return [(a, b) for a in first.accesses for b in theirs.get(graph.backing_buffer(a.value), ())]


def _is_dependence(a: MemoryAccess, b: MemoryAccess) -> bool:
    return a.is_store or b.is_store


def _check_loops(nest: LoopNest, target: Target) -> None:
    """Each stage spans the whole nest, or is computed once for each row that is reduced."""
    if any(stage.has_dots for stage in nest.stages):
        _check_dots(nest)
    rows = nest.reduced
    if len(rows) > 1:
        rows = {_rows_beside_columns(nest, target)}
    everything = frozenset(nest.axes)
    for stage in nest.stages:
        missing = everything - set(stage.loops)
        if missing and (stage.reductions or missing not in rows):
            raise CannotFuse("their shapes differ")


def _check_dots(nest: LoopNest) -> None:
    """They share one tile, which holds nothing else that spans their depth."""
    (depth, *others), dots = nest.reduced, nest.reductions
    plain = (stage for stage in nest.stages if not stage.has_dots)
    if others or len(dots) > MAX_DOTS or any(depth.intersection(s.loops) for s in plain):
        raise CannotFuse("a matmul's tile has no room for it")
    if len({(dot.axes, sides(dot.args[0])[1]) for dot in dots}) > 1:
        raise CannotFuse("the matmuls share no operand")


def _rows_beside_columns(nest: LoopNest, target: Target) -> frozenset[Var]:
    """A tile can hold whole rows, and add up columns as it steps from row to row."""
    read = {access.value for access in nest.accesses if not access.is_store}
    used = {
        frozenset(node.detail.axes)
        for stage in nest.stages
        for node in stage.reductions
        if stage.value in read
    }
    if len(nest.reduced) == 2 and len(used) == 1 and all(n.op != "scan" for n in nest.reductions):
        (rows,) = used
        (columns,) = nest.reduced - used
        batch: Sequence[Var] = [axis for axis in nest.axes if axis not in rows | columns]
        busy = not target.loops or elements(batch) >= target.parallel_tiles // 2
        # Without threads, a tile keeps the results of all its rows at once.
        fits = target.is_gpu or decide(extent(columns), 2 * target.longest_row)
        if not rows & columns and busy and fits and decide(extent(rows), target.longest_row // 2):
            return rows
    raise CannotFuse("they reduce over different axes")
