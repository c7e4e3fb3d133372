"""The legality of loop fusion: whether two loop nests can run as one."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from ruda_fusion.ir.graph import Graph, Stage, extent
from ruda_fusion.ir.node import Node, Value, sides
from ruda_fusion.ir.rewrite import Rewriter
from ruda_fusion.ir.target import Target
from ruda_fusion.passes.analysis import sweep_axes
from ruda_fusion.passes.analysis.alignment import LoopAlignment
from ruda_fusion.passes.analysis.memory import MemoryAccess, accesses_of
from ruda_fusion.symbolic import Var, decide, elements, linear

# The nodes in one kernel. Compile time and register use grow with them.
MAX_NODES = 800
# The tensors of one kernel, with a store counted as half. Each takes space among its arguments.
MAX_VALUES = 48
# The matmuls in one kernel.
MAX_DOTS = 2


class CannotFuse(Exception):
    """Two nests must stay apart. The message says why, and appears in reports."""


@dataclass(frozen=True, eq=False)
class LoopNest:
    """Stages over common axes: a kernel in the making. `members` is keyed by graph position."""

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
        """The iterations of the whole nest, then those of each set of reduced axes."""
        return elements(self.axes), *sorted(map(elements, self.reduced))

    def rewrite(self, rewriter: Rewriter) -> "LoopNest":
        if rewriter.is_identity:
            return self
        return LoopNest({at: stage.rewrite(rewriter) for at, stage in self.members.items()})


def merge(first: LoopNest, second: LoopNest, graph: Graph, target: Target) -> LoopNest:
    """The two nests as one, over common axes. Raises `CannotFuse` if that is not possible."""
    if is_sweep := any(stage.scores for stage in first.stages + second.stages):
        second = second.rewrite(_onto_sweep(first, second))
    else:
        first, second = _aligned(first, second, graph)
    merged = LoopNest(first.members | second.members)
    if not is_sweep:
        _check_loops(merged, target)
    for a, b in _aliasing_pairs(first, second, graph):
        if _is_dependence(a, b) and not a.coincides(b) and not a.avoids(b):
            raise CannotFuse("it needs elements that other threads of that kernel read or write")
    nodes = {node for stage in merged.stages for node in stage.nodes}
    inputs = {t.value for t in merged.accesses} - {stage.value for stage in merged.stages}
    if len(nodes) > MAX_NODES or len(inputs) + len(merged.stages) // 2 > MAX_VALUES:
        raise CannotFuse("one kernel would be too large")
    if len({graph.backing_buffer(t.value) for t in merged.accesses}) > target.max_buffers:
        raise CannotFuse("one kernel cannot be given that many tensors")
    return merged


def _aligned(first: LoopNest, second: LoopNest, graph: Graph) -> tuple[LoopNest, LoopNest]:
    """The two nests, with the loops that step through the same memory made the same."""
    small, large = sorted((elements(first.axes), elements(second.axes)))
    if small != large and not (first.reduced or second.reduced):
        raise CannotFuse("their shapes differ")
    # Accesses with equal offsets guide the alignment: dependences first, then the largest.
    pairs = _aliasing_pairs(first, second, graph)
    pairs = [(a, b) for a, b in pairs if linear(a.at)[1] == linear(b.at)[1]]
    if first.axes == second.axes and all(a.at == b.at for a, b in pairs):
        return first, second
    scans = (node for node in first.reductions + second.reductions if node.op == "scan")
    scanned = (axis for node in scans for axis in node.detail.axes)
    alignment = LoopAlignment(first.axes, second.axes, scanned)
    for a, b in sorted(pairs, key=lambda pair: (not _is_dependence(*pair), -pair[0].nbytes)):
        alignment.match(a.at, b.at)
    alignment.finish()
    own = Rewriter(axes=alignment.first), Rewriter(axes=alignment.second)
    return first.rewrite(own[0]), second.rewrite(own[1])


def _onto_sweep(first: LoopNest, second: LoopNest) -> Rewriter:
    """What renames the second sweep's axes to the first's, if they then compute the same scores."""
    if all(nest.stages[0].scores for nest in (first, second)):
        renaming = sweep_axes.matched(*(sweep_axes.of(own.stages) for own in (first, second)))
        rewriter = Rewriter(axes=renaming)
        theirs = {rewriter.node(own) for stage in second.stages for own in stage.scores}
        if renaming and not theirs.isdisjoint(first.reductions):
            return rewriter
    raise CannotFuse("a sweep shares its tile only with another over the same scores")


def _aliasing_pairs(
    first: LoopNest, second: LoopNest, graph: Graph
) -> list[tuple[MemoryAccess, MemoryAccess]]:
    """The pairs of accesses, one from each nest, to the same backing buffer."""
    theirs: dict[Value, list[MemoryAccess]] = {}
    for access in second.accesses:
        theirs.setdefault(graph.backing_buffer(access.value), []).append(access)
    return [(a, b) for a in first.accesses for b in theirs.get(graph.backing_buffer(a.value), ())]


def _is_dependence(a: MemoryAccess, b: MemoryAccess) -> bool:
    return a.is_store or b.is_store


def _check_loops(nest: LoopNest, target: Target) -> None:
    """Require that each stage spans the whole nest, or runs once for each reduced row."""
    if attending := [stage for stage in nest.stages if stage.attends]:
        first = attending[0]
        if any(set(own.loops) != set(first.axes) for own in nest.stages if own is not first):
            raise CannotFuse("an attention's tile has no room for it")
        if len(nest.reductions) > len(first.reductions):
            raise CannotFuse("they reduce over different axes")
        return
    if any(stage.has_dots for stage in nest.stages):
        _check_dots(nest)
    rows = nest.reduced
    if len(rows) > 1 and any(stage.is_filter for stage in nest.stages):
        raise CannotFuse("they reduce over different axes")
    if len(rows) > 1:
        rows = {_rows_beside_columns(nest, target)}
    everything = frozenset(nest.axes)
    for stage in nest.stages:
        missing = everything - set(stage.loops)
        if missing and (stage.reductions or missing not in rows):
            raise CannotFuse("their shapes differ")


def _check_dots(nest: LoopNest) -> None:
    """Require that the matmuls can share a tile, and that no other stage spans their depth."""
    (depth, *others), dots = nest.reduced, nest.reductions
    plain = (stage for stage in nest.stages if not stage.has_dots)
    most = 1 if any(stage.has_persistent_dots for stage in nest.stages) else MAX_DOTS
    if others or len(dots) > most or any(depth.intersection(s.loops) for s in plain):
        raise CannotFuse("a matmul's tile has no room for it")
    if len({(dot.axes, sides(dot.args[0])[1]) for dot in dots}) > 1:
        raise CannotFuse("the matmuls share no operand")


def _rows_beside_columns(nest: LoopNest, target: Target) -> frozenset[Var]:
    """The row axes of a nest that reduces both rows and columns. Raises `CannotFuse` if none fit.

    A tile can hold whole rows, and accumulate columns as it steps from row to row. So only the
    rows' results may be used within the nest.
    """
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
        fits &= target.mixes_reductions
        if not rows & columns and busy and fits and decide(extent(rows), target.longest_row // 2):
            return rows
    raise CannotFuse("they reduce over different axes")
