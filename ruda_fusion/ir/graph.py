"""Stages, the kernels that they are grouped into, and the graph that holds either."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache, partial, reduce
from typing import Literal

from ruda_fusion.ir.library import LibraryCall
from ruda_fusion.ir.node import PERSISTENT, SCORES, Node, Reduction, Value, apply
from ruda_fusion.ir.rewrite import Rewriter, walk
from ruda_fusion.symbolic import Int, Lookup, Var, atoms, favours, product

# In a loop nest with fewer iterations, vector loads save less time than a launch takes.
MIN_SPECIALISED = 2**20
_SCORES = "dot", SCORES


def make_axes(shape: Iterable[Int]) -> tuple[Var, ...]:
    """Loop variables `i0, i1, ...`. Equal shapes get equal ones, so expressions can be compared."""
    return _axes_of(tuple(shape))


@lru_cache(maxsize=1024)
def _axes_of(shape: tuple[Int, ...]) -> tuple[Var, ...]:
    return tuple(Var(f"i{at}", size) for at, size in enumerate(shape))


def renumbering(axes: Sequence[Var]) -> Rewriter:
    """A rewriter that renames the axes to `i0, i1, ...`, in order."""
    return collapsing(axes, ())


def splitting(axis: Var, outer: Int, inner: Int) -> tuple[Rewriter, Var, Var]:
    """A rewriter that strip-mines a loop as `axis = inner * high + low`, with `high` and `low`."""
    high, low = Var(f"{axis}h", outer), Var(f"{axis}l", inner)
    return Rewriter(axes={axis: high.expr * inner + low.expr}), high, low


def collapsing(axes: Sequence[Var], pairs: Iterable[tuple[Var, Var]]) -> Rewriter:
    """A rewriter that collapses each pair's outer loop into its inner one, and renumbers the rest.

    Every index must step through a pair as one loop. The outermost pair comes first.
    """
    sizes = {axis: axis.size for axis in axes}
    for outer, inner in pairs:
        sizes[inner] *= sizes.pop(outer)
    kept = {old: new.expr for old, new in zip(sizes, make_axes(sizes.values()), strict=True)}
    return Rewriter(axes={axis: kept.get(axis, 0) for axis in axes})


def extent(axes: Iterable[Var]) -> Int:
    """The number of iterations of a loop nest."""
    return product(axis.size for axis in axes)


def is_worth_specialising(size: Int, axes: Iterable[Var]) -> bool:
    """Whether a loop nest should use what happens to be true of a size, such as that it is even."""
    return isinstance(size, int) or favours(MIN_SPECIALISED, extent(axes))


class _Computation(ABC):
    """What a stage and a kernel have in common: their nodes."""

    @cached_property
    @abstractmethod
    def nodes(self) -> list[Node]:
        """Each node once, after its inputs."""

    @cached_property
    def loads(self) -> list[Node]:
        return [node for node in self.nodes if node.op == "load"]

    @cached_property
    def reductions(self) -> list[Node]:
        return [node for node in self.nodes if node.op in ("reduce", "scan")]

    @property
    def has_dots(self) -> bool:
        return any(node.args[0].op == "dot" for node in self.reductions)

    @property
    def has_persistent_dots(self) -> bool:
        return self.has_dots and any(node.args[0].detail == PERSISTENT for node in self.reductions)

    @property
    def scores(self) -> list[Node]:
        """The matmuls that it computes a tile at a time. If it has any, it is a *sweep*."""
        return [own for own in self.reductions if (own.args[0].op, own.args[0].detail) == _SCORES]

    @property
    def attends(self) -> bool:
        return any(node.args[0].op == "attend" for node in self.reductions)


@dataclass(frozen=True, eq=False)
class Stage(_Computation):
    """A loop nest with one store: `value[at] = expr` for every point of `axes`.

    With a `base`, the write is in place: `value` takes over the memory of `base`, and keeps the
    elements that are not written. Without one, `value` has memory of its own, which is filled
    before anything reads it.

    With `combine`, the stage accumulates, as in `value[at] += expr`. It then has a base, and any
    number of its points may go to one element.
    """

    value: Value
    axes: tuple[Var, ...]
    at: Int
    expr: Node
    base: Value | None = None
    # The positions in the trace of the ops that the stage computes.
    source_ops: frozenset[int] = frozenset()
    # Whether this is a matmul. Nothing is inlined into its prologue, as each tile would repeat it.
    is_matmul: bool = False
    # `add` or `mul`, or for integers also `max` or `min`. The elements have 4 or 8 bytes.
    combine: str | None = None
    # Whether it reduces over the few taps of a filter. Neighbouring outputs then share their loads.
    is_filter: bool = False

    @cached_property
    def lookups(self) -> tuple[Node, ...]:
        """The nodes whose results the store's index uses. Only a scatter has any."""
        return tuple(atom.source for atom in atoms(self.at) if isinstance(atom, Lookup))

    @property
    def is_scatter(self) -> bool:
        """Whether two of its points may write the same element."""
        return bool(self.lookups or self.combine)

    @cached_property
    def nodes(self) -> list[Node]:
        return walk([*self.lookups, self.expr])

    @cached_property
    def loops(self) -> tuple[Var, ...]:
        """The stage's own axes, then the axes that it reduces."""
        reduced = (axis for node in self.reductions for axis in node.detail.axes)
        return tuple(dict.fromkeys((*self.axes, *reduced)))

    @cached_property
    def indices(self) -> list[Int]:
        return list(dict.fromkeys((self.at, *(i for node in self.nodes for i in node.indices))))

    def rewrite(self, rewriter: Rewriter) -> Stage:
        if rewriter.is_identity:
            return self
        axes, at, expr = rewriter.axes(self.axes), rewriter.index(self.at), rewriter.node(self.expr)
        if (axes, at, expr) == (self.axes, self.at, self.expr):
            return self
        return replace(self, axes=axes, at=at, expr=expr)

    def unrolled(self, axis: Var) -> list[Stage]:
        """A copy of the stage for each position on the axis, or one stage if that is reduced."""
        assert isinstance(axis.size, int)
        points = [Rewriter(axes={axis: at}) for at in range(axis.size)]

        def written_out(node: Node) -> Node | None:
            if node.op != "reduce" or axis not in node.detail.axes:
                return None
            combine, rest = node.detail.combine, tuple(a for a in node.detail.axes if a != axis)
            total = reduce(partial(apply, combine), (at.node(node.args[0]) for at in points))
            return Node("reduce", node.dtype, (total,), Reduction(combine, rest)) if rest else total

        stage = self.rewrite(Rewriter(written_out)) if self.reductions else self
        return list(map(stage.rewrite, points)) if axis in self.axes else [stage]


@dataclass(frozen=True)
class Dim:
    """One dimension of a tile: some axes, flattened, and taken `block` positions at a time.

    The blocks of a `grid` dimension run in parallel, and those of a `loop` dimension run in turn
    within one tile. A `whole` dimension has a single block.
    """

    axes: tuple[Var, ...]
    block: int
    mode: Literal["grid", "loop", "whole"] = "grid"
    # Whether the code takes the size as an argument even if it is constant, to serve other sizes.
    any_size: bool = False

    @property
    def size(self) -> Int:
        return extent(self.axes)


@dataclass(frozen=True, eq=False)
class Kernel(_Computation):
    """Stages that share one loop nest. All loads see memory as it was before the kernel.

    A tile is the block of the nest that one GPU thread block, or one task, computes at a time. A
    lane is one point of a tile.
    """

    axes: tuple[Var, ...]
    stages: tuple[Stage, ...]
    source_ops: frozenset[int]
    # Why the kernel was not fused with the earlier one that it depends on, for reports.
    boundary: str = ""
    # Empty until `choose_tiles` has run.
    tile: tuple[Dim, ...] = ()
    # The lanes of the tile that one thread takes.
    elements_per_thread: int = 1
    # Independent kernels that share one launch. If there are any, `stages` lists all of theirs.
    parts: tuple[Kernel, ...] = ()
    # The library call that this entry stands for. If there is one, there are no stages.
    call: LibraryCall | None = None
    # Whether its reduction is that of a stage which `is_filter`.
    has_filters: bool = False
    # Whether one of the stages that it was made of `is_matmul`.
    has_matmuls: bool = False
    # Whether its narrow results pass through shared memory, to be stored as whole words.
    is_staged: bool = False
    # If it is persistent: the programs that it has, which take turns at its tiles.
    programs: int | None = None

    @staticmethod
    def of_parts(parts: Sequence[Kernel]) -> Kernel:
        """One launch that runs all the parts, in any order. A single part is returned as it is."""
        first, *others = parts
        stages = tuple(stage for part in parts for stage in part.stages)
        source_ops = first.source_ops.union(*(part.source_ops for part in others))
        return (
            Kernel((), stages, source_ops, first.boundary, parts=tuple(parts)) if others else first
        )

    @cached_property
    def nodes(self) -> list[Node]:
        return walk(root for stage in self.stages for root in (*stage.lookups, stage.expr))

    @cached_property
    def reduced(self) -> list[frozenset[Var]]:
        """The distinct sets of axes that the kernel reduces, in the order of first use."""
        return list(dict.fromkeys(frozenset(node.detail.axes) for node in self.reductions))

    @cached_property
    def indices(self) -> list[Int]:
        return list(dict.fromkeys(index for stage in self.stages for index in stage.indices))

    @property
    def lanes(self) -> int:
        return math.prod(dim.block for dim in self.tile)

    @property
    def has_scatters(self) -> bool:
        return any(stage.is_scatter for stage in self.stages)

    @property
    def can_unroll(self) -> bool:
        """False for a scan or a scatter, whose order matters, and a dot, which has its own tile."""
        scans = (node.op == "scan" for node in self.reductions)
        return not (any(scans) or self.has_dots or self.has_scatters)

    def unrolled(self, axis: Var) -> Kernel:
        stages = tuple(copy for stage in self.stages for copy in stage.unrolled(axis))
        return replace(self, axes=tuple(a for a in self.axes if a != axis), stages=stages)

    def rewrite(self, rewriter: Rewriter) -> Kernel:
        stages = tuple(stage.rewrite(rewriter) for stage in self.stages)
        return replace(self, axes=rewriter.axes(self.axes), stages=stages)


@dataclass(frozen=True)
class Graph:
    """A program: stages and library calls before grouping, and kernels after it.

    Run in order, each stage or kernel finds every value that it reads still in memory.
    """

    # Inputs and outputs are keyed by the trace's slots. An output must be in memory at the end.
    inputs: Mapping[int, Value]
    outputs: Mapping[int, Value]
    stages: Sequence[Stage] = ()
    # Grouping moves the stages here.
    kernels: Sequence[Kernel] = ()
    # Grouping also lists the calls among the kernels. Until then, only data flow orders them
    # relative to the stages.
    calls: Sequence[LibraryCall] = ()
    # The origins of the calls whose place stages have taken.
    replaced_calls: Sequence[int] = ()
    # For each value that is written in place, the first version of its storage.
    backing_buffers: Mapping[Value, Value] = field(default_factory=dict)

    def backing_buffer(self, value: Value) -> Value:
        """The value that owns this value's memory. Two values alias if they have the same one."""
        return self.backing_buffers.get(value, value)

    @property
    def observed(self) -> set[Value]:
        """The values that must be in memory as they are: the outputs, and what calls read."""
        return {*self.outputs.values(), *(value for call in self.calls for value in call.read)}

    @property
    def updated_by_calls(self) -> set[Value]:
        """The values that a library call overwrites in place."""
        return {old for call in self.calls for old in call.updates.values()}

    def with_stages(self, stages: Iterable[Stage]) -> Graph:
        """The graph with these stages, and with its backing buffers found anew."""
        ordered = tuple(stages)
        roots = {stage.value: stage.base for stage in ordered if stage.base is not None}
        roots.update(update for call in self.calls for update in call.updates.items())
        for value in roots:
            while roots[value] in roots:
                roots[value] = roots[roots[value]]
        return replace(self, stages=ordered, backing_buffers=roots)

    def with_stages_for(self, call: LibraryCall, new: Sequence[Stage]) -> Graph:
        """The graph with these stages in the place of a call."""
        stages = list(self.stages)
        at = sum(max(stage.source_ops) < call.origin for stage in stages)
        stages[at:at] = new
        calls = [other for other in self.calls if other is not call]
        replaced = *self.replaced_calls, call.origin
        return replace(self, calls=calls, replaced_calls=replaced).with_stages(stages)

    def with_calls_reading(self, same: Mapping[Value, Value]) -> Graph:
        return replace(self, calls=[call.redirect(same) for call in self.calls])

    def with_kernels(self, kernels: Iterable[Kernel]) -> Graph:
        return replace(self, stages=(), kernels=tuple(kernels))

    def each_kernel(self, change: Callable[[Kernel], Kernel]) -> Graph:
        """The graph with `change` applied to each generated kernel."""
        # `map` would take a stray StopIteration for the end of the list, and drop the rest.
        return self.with_kernels([k if k.call else change(k) for k in self.kernels])

    def rewrite(self, rewriter: Rewriter) -> Graph:
        stages = tuple(stage.rewrite(rewriter) for stage in self.stages)
        return replace(self, stages=stages, kernels=[k.rewrite(rewriter) for k in self.kernels])
