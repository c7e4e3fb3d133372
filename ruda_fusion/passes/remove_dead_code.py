"""Dead code and dead store elimination (DCE, DSE).

    before:  a[i] = x[i] + 1;  y[i] = -x[i]    (only y is an output)
    after:   y[i] = -x[i]

A stage is removed if nothing reads its value. If a later stage writes in place of that value, it
must overwrite every element that the removed stage wrote.
"""

from dataclasses import replace

from ruda_fusion.ir.graph import Graph, Stage
from ruda_fusion.ir.node import Value
from ruda_fusion.ir.target import Target
from ruda_fusion.passes.analysis.memory import covers


def remove_dead_code(graph: Graph, target: Target) -> Graph:
    read = graph.observed
    kept: list[Stage] = []
    # For each value that a kept stage overwrites, where in `kept` that stage is.
    overwriters: dict[Value | None, int] = {}
    for stage in reversed(graph.stages):
        later = overwriters.get(stage.value)
        if stage.value in read or (later is not None and not covers(kept[later], stage)):
            read.update(load.detail.value for load in stage.loads)
            overwriters[stage.base] = len(kept)
            kept.append(stage)
        elif later is not None:
            kept[later] = replace(kept[later], base=stage.base)
            overwriters[stage.base] = later
    return graph.with_stages(reversed(kept))
