"""Compute the norm of a single row in each tile of the matmuls that read it.

    before:  s = sum(x[k] ** 2 for k);  h[k] = x[k] * rsqrt(s);  y[n] = sum(w[n, k] * h[k] for k)
    after:   y[n] = sum(w[n, k] * x[k] * rsqrt(sum(x[k] ** 2 for k)) for k)

A kernel for so few elements takes as long as its launch, and a decoder has two in each layer. The
tile has to load the row anyway.
"""

from dataclasses import replace

from ruda_fusion.ir.graph import Graph, Stage
from ruda_fusion.ir.node import Node, Value
from ruda_fusion.ir.rewrite import Rewriter
from ruda_fusion.ir.target import Target
from ruda_fusion.passes.analysis.dataflow import DataFlow
from ruda_fusion.passes.analysis.memory import recompute
from ruda_fusion.passes.fold_constants import fold
from ruda_fusion.symbolic import Var, elements, favours, is_same, product

# A tile must hold several rows of the weight whole, so they may be only so long.
MAX_DEPTH = 4096
# With more rows in its weight, to repeat the norm takes a matmul longer than a launch does.
MAX_WEIGHT_ROWS = 2**14
MAX_NODES = 100


def fold_norms_into_matmuls(graph: Graph, target: Target) -> Graph:
    depths = {own.value: depth for own in graph.stages if (depth := _depth_of(own))}
    if not (target.is_gpu and target.matrix_units and depths):
        return graph
    flow, norms = DataFlow(graph), dict[Value, Stage]()
    # A stage is a part of a norm if only such parts and the matmuls read it.
    for stage in reversed(graph.stages):
        readers = [own.value for own in flow.readers[stage.value]]
        is_private = stage.value not in flow.outputs and not flow.callers[stage.value]
        if readers and is_private and _is_small(stage):
            is_last = all(own in depths or own in norms for own in readers)
            norms |= {stage.value: stage} if is_last else {}
    return graph.with_stages(
        _folded(own, depths[own.value], norms, flow) if own.value in depths else own
        for own in graph.stages
    )


def _depth_of(stage: Stage) -> Var | None:
    """The one reduced axis, if the stage multiplies a single row by a weight that is not packed."""
    if not stage.is_matmul or stage.has_dots or len(stage.axes) != 1 or len(stage.loads) != 2:
        return None
    (depth, *others), rows = stage.expr.detail.axes, product(own.size for own in stage.axes)
    fits = not others and isinstance(depth.size, int) and depth.size <= MAX_DEPTH
    return depth if fits and favours(rows, MAX_WEIGHT_ROWS) else None


def _is_small(stage: Stage) -> bool:
    """Whether it is elementwise on one row, or reduces one row to a number."""
    is_plain = not (stage.base or stage.is_matmul) and len(stage.loops) <= 1
    is_total = all(own.op == "reduce" for own in stage.reductions)
    return is_plain and is_total and elements(stage.loops) <= MAX_DEPTH


def _folded(matmul: Stage, depth: Var, norms: dict[Value, Stage], flow: DataFlow) -> Stage:
    source_ops = set(matmul.source_ops)

    def rule(node: Node) -> Node | None:
        stage = norms.get(node.detail.value) if node.op == "load" else None
        if stage is None or node.detail.mask or not node.axes <= {depth}:
            return fold(node)
        if stage.reductions and is_same(stage.loops[0].size, depth.size):
            stage = stage.rewrite(Rewriter(axes={stage.loops[0]: depth.expr}))
        elif stage.reductions:
            return None
        if (formula := recompute(stage, node)) is None:
            return None
        source_ops.update(stage.source_ops)
        return rewriter.node(formula)

    rewriter = Rewriter(rule)
    new = matmul.rewrite(rewriter)
    is_intact = flow.overwritten.isdisjoint(own.detail.value for own in new.loads)
    gains = len(new.reductions) > 1 and len(new.nodes) <= MAX_NODES
    return replace(new, source_ops=frozenset(source_ops)) if gains and is_intact else matmul
