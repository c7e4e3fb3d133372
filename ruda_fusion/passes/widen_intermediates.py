"""For `numerics="fast"`: keep in fp32 the 16-bit values that only other stages read.

    before:  a[i] = bf16(fp32(x[i]) + 1);  b[i] = bf16(fp32(a[i]) * 3)
    after:   a[i] = fp32(x[i]) + 1;        b[i] = bf16(a[i] * 3)

A chain of ops is then rounded once. A value is widened for all of its readers or for none, so that
they all see the same numbers. So one that a `dot` reads is not: the matrix units take 16 bits.
"""

from collections import defaultdict
from dataclasses import replace

from ruda_fusion.ir.dtypes import FLOAT32, DType
from ruda_fusion.ir.graph import Graph
from ruda_fusion.ir.node import Node, Value, load
from ruda_fusion.ir.rewrite import Rewriter, walk
from ruda_fusion.ir.target import Target


def widen_intermediates(graph: Graph, target: Target) -> Graph:
    if target.rounds_as_eager:
        return graph
    fixed = {*graph.observed, *(stage.base for stage in graph.stages)}
    nodes = [node for stage in graph.stages for node in stage.nodes]
    dots = [n.args[1] if n.op == "attend" else n for n in nodes if n.op in ("dot", "attend")]
    fixed.update(node.detail.value for node in walk(dots) if node.op == "load")
    read_as: defaultdict[Value, set[DType]] = defaultdict(set)
    for node in (node for stage in graph.stages for node in stage.loads):
        read_as[node.detail.value].add(node.dtype)
    wide: dict[Value, Value] = {}

    def rule(node: Node) -> Node | None:
        if node.op == "load" and node.detail.value in wide:
            value, at, mask = node.detail
            return load(wide[value], FLOAT32, at, mask).to(node.dtype)
        return unrounded(node.args[0]) if node.op == "cast" and node.dtype is FLOAT32 else None

    def unrounded(narrow: Node) -> Node | None:
        source = narrow.args[0] if narrow.op == "cast" and narrow.dtype.is_half else narrow
        return source if source.op == "load" and source.detail.value in wide.values() else None

    stages = []
    for stage in graph.stages:
        stage, value, dtype = stage.rewrite(Rewriter(rule)), stage.value, stage.expr.dtype
        private = value not in fixed and stage.base is None and read_as[value] <= {dtype}
        if private and dtype.is_half and stage.expr.op == "cast":
            wide[value] = Value(value.name, 2 * value.nbytes)
            stage = replace(stage, value=wide[value], expr=stage.expr.args[0])
        stages.append(stage)
    return graph.with_stages(stages)
