"""Turn an in-place write into part of a new tensor into a selection over the whole tensor.

    before:  a[i] = u[i] for i < 8;  b[i + 1] = f(i) for i < 6, in place of a
    after:   a[i] = u[i] for i < 8;  b[i] = f(i - 1) if 1 <= i < 7 else a[i] for i < 8

Once `a` is inlined, `out = u.clone(); out[1:-1] = f(u)` writes each element once.
"""

from ruda_fusion.ir.graph import Graph, Stage
from ruda_fusion.ir.node import Value, load
from ruda_fusion.ir.rewrite import Rewriter, choose
from ruda_fusion.ir.target import Target
from ruda_fusion.passes.analysis.cost import operations, stored_bytes
from ruda_fusion.passes.analysis.memory import locate
from ruda_fusion.symbolic import elements

# The partial writes that may be laid over one tensor. Every element tests each of them.
MAX_LAYERS = 8


def overlay_partial_writes(graph: Graph, target: Target) -> Graph:
    # For each value that a stage writes whole: that stage, and the writes it has absorbed.
    whole: dict[Value | None, tuple[Stage, int]] = {}
    stages = []
    for stage in graph.stages:
        layers = 0
        if stage.base in whole:
            below, layers = whole[stage.base]
            if layers < MAX_LAYERS and _is_worth_overlaying(stage, below, target):
                stage, layers = _overlay(stage, below), layers + 1
        if stage.base is None:
            whole[stage.value] = stage, layers
        stages.append(stage)
    return graph.with_stages(stages)


def _is_worth_overlaying(stage: Stage, below: Stage, target: Target) -> bool:
    """Whether computing the stage for the unwritten elements costs less than its own kernel."""
    wasted = (elements(below.axes) - elements(stage.axes)) * (4 + sum(map(operations, stage.nodes)))
    return wasted <= target.launch_cost + stored_bytes(stage) * target.byte_cost


def _overlay(stage: Stage, below: Stage) -> Stage:
    dtype = stage.expr.dtype
    located = locate(stage, below.at) if dtype is below.expr.dtype else None
    if located is None:
        return stage
    point, conditions = located
    written = Rewriter(axes=point).node(stage.expr)
    expr = choose(conditions, written, load(below.value, dtype, below.at))
    return Stage(stage.value, below.axes, below.at, expr, None, stage.source_ops)
