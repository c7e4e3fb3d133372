"""Common subexpression elimination (CSE) of whole stages.

    before:  a[i] = x[i] * 2;  b[i] = x[i] * 2;  y[i] = a[i] + b[i]
    after:   a[i] = x[i] * 2;  y[i] = a[i] + a[i]

A value that is later overwritten in place is never shared. Within a stage no pass is needed, since
equal nodes are one object.
"""

from dataclasses import replace
from typing import Any

from ruda_fusion.ir.graph import Graph, Stage
from ruda_fusion.ir.node import Value
from ruda_fusion.ir.rewrite import redirect
from ruda_fusion.ir.target import Target


def cse(graph: Graph, target: Target) -> Graph:
    overwritten = {stage.base for stage in graph.stages} | graph.updated_by_calls
    outputs = set(graph.outputs.values())
    first: dict[Any, int] = {}
    same: dict[Value, Value] = {}
    kept: list[Stage] = []
    for stage in graph.stages:
        stage = stage.rewrite(redirect(same))
        if stage.base is None and stage.value not in overwritten:
            at = first.setdefault((stage.axes, stage.at, stage.expr), len(kept))
            if at < len(kept):
                same[stage.value] = kept[at].value
                # An output needs memory of its own, even if another value holds its numbers.
                if stage.value not in outputs:
                    kept[at] = replace(kept[at], source_ops=kept[at].source_ops | stage.source_ops)
                    continue
        kept.append(stage)
    return graph.with_calls_reading(same).with_stages(kept)
