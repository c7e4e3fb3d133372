"""Remove in-place copies of elements onto themselves, which `x[a:b] += y` ends with.

    before:  x1[i] = x0[i] + y[i];  x2[i] = x1[i];  z[i] = -x2[i]    (x0, x1, x2 share memory)
    after:   x1[i] = x0[i] + y[i];  z[i] = -x1[i]

Other copies that nobody can observe vanish when they are inlined into their readers.
"""

from dataclasses import replace

from ruda_fusion.ir.graph import Graph
from ruda_fusion.ir.node import Value
from ruda_fusion.ir.rewrite import redirect
from ruda_fusion.ir.target import Target
from ruda_fusion.passes.analysis.memory import load_of, store_of


def remove_self_copies(graph: Graph, target: Target) -> Graph:
    same: dict[Value, Value] = {}
    kept = []
    for stage in graph.stages:
        stage = stage.rewrite(redirect(same))
        if stage.base in same:
            stage = replace(stage, base=same[stage.base])
        source = load_of(stage.expr) if stage.expr.op == "load" else None
        if source and source.value is stage.base and store_of(stage).coincides(source):
            same[stage.value] = source.value
        else:
            kept.append(stage)
    outputs = {slot: same.get(value, value) for slot, value in graph.outputs.items()}
    return replace(graph, outputs=outputs).with_calls_reading(same).with_stages(kept)
