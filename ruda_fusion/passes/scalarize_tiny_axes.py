"""Scalarization: give each position on a tiny axis, such as a pixel's channel, its own stage.

    before:  y[i, c] = a[i] if c == 0 else b[i];  z[i] = -y[i, 1]
    after:   y0[i] = a[i];  y1[i] = b[i];  y[i, 0] = y0[i];  y[i, 1] = y1[i];  z[i] = -y1[i]

`y0` and `y1` are the components of `y`. A `stack` of three formulas, and the ops that take it apart
again, then all loop over pixels alone. So they fuse, each formula is computed once, and no
selection is left. A reduction over a tiny axis is unrolled. Components that are neighbours in
memory still move as one run, which the code generator finds, and `pack_narrow_accesses` moves
narrow ones as 32-bit words.
"""

import itertools
from dataclasses import replace

from ruda_fusion.ir.graph import Graph, Stage, extent
from ruda_fusion.ir.node import Node, Value, inside, load, where
from ruda_fusion.ir.rewrite import Rewriter
from ruda_fusion.ir.target import Target
from ruda_fusion.passes.analysis.cost import MAX_TINY_AXIS, is_negligible
from ruda_fusion.passes.analysis.memory import can_collapse, dominant_accesses, recompute, store_of
from ruda_fusion.passes.simplify_indices import without_divisions
from ruda_fusion.symbolic import Int, Var, elements, flatten, variables

# The components that one stage may be split into.
MAX_COMPONENTS = 12


def scalarize_tiny_axes(graph: Graph, target: Target) -> Graph:
    # For each value that has been split, a stage that selects among its components.
    selections: dict[Value, Stage] = {}
    stages: list[Stage] = []
    computed = {stage.value for stage in graph.stages}
    for stage in graph.stages:
        if stage.is_matmul:
            stages.append(stage)
            continue
        stage = _read_components(stage, selections)
        # Without threads, each component is one more pass over a tile, however short.
        short = not target.is_gpu and elements(stage.loops) < target.stream_tile
        whole = stage.is_scatter or stage.is_filter or short or is_negligible(stage.loops, target)
        axes = [] if whole else _axes_to_split(stage, computed)
        for axis in (axis for axis in axes if axis not in stage.axes):
            (stage,) = stage.unrolled(axis)
        if own := [axis for axis in axes if axis in stage.axes]:
            new, selections[stage.value] = _split(stage, own)
            stages += new
        else:
            stages.append(stage)
    return graph.with_stages(stages)


def _is_tiny(axis: Var) -> bool:
    return isinstance(axis.size, int) and axis.size <= MAX_TINY_AXIS


def _selection_axes(stage: Stage) -> list[frozenset[Var]]:
    """The axes of each condition by which the stage selects."""
    return [variables(c) for node in stage.nodes if node.op == "inside" for c in node.detail]


def _read_components(stage: Stage, selections: dict[Value, Stage]) -> Stage:
    """The stage, loading components in place of the values that were split.

    The stage is unchanged unless constants, or its own tiny axes, say which component each load
    wants.
    """

    def rule(node: Node) -> Node | None:
        selection = selections.get(node.detail.value) if node.op == "load" else None
        return None if selection is None else recompute(selection, node)

    def undecided(stage: Stage) -> int:
        return sum(not all(map(_is_tiny, axes)) for axes in _selection_axes(stage))

    if not any(node.detail.value in selections for node in stage.loads):
        return stage
    new = without_divisions(stage.rewrite(Rewriter(rule)))
    return new if undecided(new) <= undecided(stage) else stage


def _axes_to_split(stage: Stage, computed: set[Value]) -> list[Var]:
    """The tiny axes that selections go by, or that are inner axes which a tile handles badly."""
    wanted = [a for axes in _selection_axes(stage) if all(map(_is_tiny, axes)) for a in axes]
    wanted.sort(key=stage.loops.index)
    for access in dominant_accesses([stage]):
        inner, outer, *_ = [*sorted(access.strides, key=access.strides.__getitem__), None, None]
        if inner and outer and _is_tiny(inner) and not can_collapse([stage], outer, inner):
            # An axis of 2, 4 or 8 can stay, as a dimension of the tile, unless an access is
            # transposed or each lane along the axis would compute the same value.
            size, own = elements([inner]), inner in stage.axes
            per_row = {n.detail.value for n in stage.loads if {outer, inner} & n.axes == {outer}}
            repeated = not per_row.isdisjoint({access.value, *computed})
            if size & (size - 1) or (own and (repeated or inner != store_of(stage).inner)):
                wanted.append(inner)
    scanned = [axis for node in stage.reductions if node.op == "scan" for axis in node.detail.axes]
    axes: list[Var] = []
    for axis in dict.fromkeys(wanted):
        if axis not in scanned and elements([*axes, axis]) <= MAX_COMPONENTS:
            axes.append(axis)
    return axes


def _split(stage: Stage, tiny: list[Var]) -> tuple[list[Stage], Stage]:
    """The stages that replace `stage`, and a stage that selects among its components, for readers.

    The replacements compute the components, and then write the value itself. Those writes are dead
    code if every reader takes the components.
    """
    copies = [stage]
    for axis in tiny:
        copies = [copy for whole in copies for copy in whole.unrolled(axis)]
    strides, dtype = store_of(stage).strides, stage.expr.dtype
    rest = sorted(copies[0].axes, key=lambda axis: -strides.get(axis, 0))
    at = _flat(rest)

    components, writes, base = [], [], stage.base
    for number, copy in enumerate(copies):
        part = Value(f"{stage.value}.c{number}", extent(rest) * dtype.itemsize)
        components.append(replace(copy, value=part, at=at, base=None))
        last = copy is copies[-1]
        version = stage.value if last else Value(f"{stage.value}.{number}", stage.value.nbytes)
        writes.append(replace(copy, value=version, expr=load(part, dtype, at), base=base))
        base = version

    selected = writes[-1].expr
    for number, write in zip(itertools.count(len(writes) - 2, -1), reversed(writes[:-1])):
        selected = where(inside([number - _flat(tiny)]), write.expr, selected)
    return components + writes, replace(stage, expr=selected)


def _flat(axes: list[Var]) -> Int:
    return flatten([axis.expr for axis in axes], [axis.size for axis in axes])
