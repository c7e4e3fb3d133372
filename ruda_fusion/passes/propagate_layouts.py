"""Layout propagation: produce a value in the layout in which a library call reads it.

    before:  y[c, p] = f(c, p);  t[p, c] = y[c, p];  conv(t)
    after:   t[p, c] = f(c, p);  y[c, p] = t[p, c];  conv(t)

The value and its copy swap roles. Inlining then removes what has become the copy, so the value's
other readers take the library's layout too. A residual stream is thus written once, and stays
channels-last.
"""

from dataclasses import replace

from ruda_fusion.ir.graph import Graph, Stage, extent
from ruda_fusion.ir.node import load
from ruda_fusion.ir.target import Target
from ruda_fusion.passes.analysis.memory import load_of, recompute
from ruda_fusion.symbolic import equal


def propagate_layouts(graph: Graph, target: Target) -> Graph:
    # The values that calls read and nothing overwrites, and those whose layout must stay.
    given = {value for call in graph.calls for value in call.read}
    given -= graph.updated_by_calls | {stage.base for stage in graph.stages}
    fixed = graph.observed | {stage.base for stage in graph.stages}
    stages = {stage.value: [stage] for stage in graph.stages}
    for copy in graph.stages:
        if copy.value not in given or copy.base or copy.expr.op != "load":
            continue
        source = copy.expr.detail.value
        if stages.get(source) and source not in fixed and (both := _swap(stages[source][0], copy)):
            stages[source], stages[copy.value] = both, []
            fixed.add(source)
    return graph.with_stages(stage for own in stages.values() for stage in own)


def _swap(producer: Stage, copy: Stage) -> list[Stage] | None:
    """The two stages with their roles swapped, or None unless the copy is a permutation."""
    if producer.base or producer.reductions or copy.expr.detail.mask:
        return None
    dtype = producer.expr.dtype
    inverse = replace(copy, at=load_of(copy.expr).at, expr=load(copy.value, dtype, copy.at))
    # `recompute` inverts only a copy that reads no element twice. With equal sizes, it reads all.
    if not equal(producer.value.nbytes, extent(copy.axes) * dtype.itemsize):
        return None
    expr = recompute(producer, copy.expr)
    back = recompute(inverse, load(producer.value, dtype, producer.at))
    if expr is None or back is None or dtype is not copy.expr.dtype:
        return None
    first = replace(copy, expr=expr, source_ops=copy.source_ops | producer.source_ops)
    return [first, replace(producer, expr=back, source_ops=frozenset())]
