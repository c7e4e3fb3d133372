"""Store the many results of a reduction of columns in the order of those columns.

    before:  t[c, chunk] = sum(x[chunk, k, c] for k);  y[c] = sum(t[c, chunk] for chunk)
    after:   t[chunk, c] = sum(x[chunk, k, c] for k);  y[c] = sum(t[chunk, c] for chunk)

A norm's rule lays out its chunks' statistics before it is known that its input will be
channels-last. A tile would then write each of its results to another sector.
"""

from dataclasses import replace
from typing import NamedTuple

from ruda_fusion.ir.graph import Graph, Stage, extent
from ruda_fusion.ir.node import Node, Value, load
from ruda_fusion.ir.rewrite import Rewriter
from ruda_fusion.ir.target import WARP, Target
from ruda_fusion.passes.analysis.dataflow import DataFlow
from ruda_fusion.passes.analysis.memory import largest_load
from ruda_fusion.passes.simplify_indices import simplify_indices
from ruda_fusion.symbolic import Int, affine, floordiv, mod

# Fewer stores take no longer than their launch, wherever they go.
MIN_RESULTS = 2**10


class _Transposition(NamedTuple):
    """Transposes each matrix of this shape in a flat array."""

    rows: int
    columns: int

    def of(self, at: Int) -> Int:
        size = self.rows * self.columns
        row, column = mod(floordiv(at, self.columns), self.rows), mod(at, self.columns)
        return floordiv(at, size) * size + column * self.rows + row


def lay_out_column_sums(graph: Graph, target: Target) -> Graph:
    if not (target.is_gpu and (moves := _transpositions(graph))):
        return graph

    def rule(node: Node) -> Node | None:
        if node.op != "load" or (move := moves.get(node.detail.value)) is None:
            return None
        return load(node.detail.value, node.dtype, move.of(node.detail.at), node.detail.mask)

    stages = (
        replace(own, at=moves[own.value].of(own.at)) if own.value in moves else own
        for own in graph.rewrite(Rewriter(rule)).stages
    )
    return simplify_indices(graph.with_stages(stages), target)


def _transpositions(graph: Graph) -> dict[Value, _Transposition]:
    wanted = [(own, move) for own in graph.stages if (move := _transposition_for(own))]
    if not wanted:
        return {}
    flow = DataFlow(graph)
    fixed = graph.observed | flow.overwritten
    return {
        own.value: move
        for own, move in wanted
        if own.value not in fixed and _is_read_as_written(own, flow)
    }


def _transposition_for(stage: Stage) -> _Transposition | None:
    if stage.base or stage.is_scatter or stage.has_dots or not stage.reductions:
        return None
    largest, results = largest_load(stage), extent(stage.axes)
    if largest is None or (axis := largest.inner) is None or axis not in stage.axes:
        return None
    rows, columns = axis.size, affine(stage.at).get(axis)
    if not (isinstance(results, int) and isinstance(rows, int) and isinstance(columns, int)):
        return None
    is_dense = stage.value.nbytes == results * stage.expr.dtype.itemsize
    is_scattered = results >= MIN_RESULTS and rows >= WARP and columns > 1
    is_whole = is_scattered and is_dense and results % (rows * columns) == 0
    return _Transposition(rows, columns) if is_whole else None


def _is_read_as_written(stage: Stage, flow: DataFlow) -> bool:
    """Whether no reader views the value as another type, and each reader is a reduction too."""
    readers = flow.readers[stage.value]
    loads = (node for own in readers for node in own.loads if node.detail.value is stage.value)
    return all(own.reductions for own in readers) and all(
        node.dtype is stage.expr.dtype for node in loads
    )
