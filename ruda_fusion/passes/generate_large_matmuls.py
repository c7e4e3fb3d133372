"""Generate a large matmul, where that saves the kernel which would follow the library's.

    before:  h = mm(x, w)    (a library call);   y[m, n] = gelu(h[m, n])
    after:   sums[m, n] = sum(dot(x[m, k], w[k, n]) for k);  y[m, n] = gelu(bf16(sums[m, n]))

The elementwise work becomes the matmul's epilogue. So does the copy out of a padded result, which
rows of an odd length would need for the library. `fits_persistent_tiles` says for which sizes the
saved trip through memory outweighs the library's better matmul.
"""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

from ruda_fusion.ir.dtypes import FLOAT32
from ruda_fusion.ir.graph import Graph, Stage, extent, make_axes
from ruda_fusion.ir.library import LibraryCall, fits_persistent_tiles
from ruda_fusion.ir.node import PERSISTENT, Node, Reduction, Value, load
from ruda_fusion.ir.target import VECTOR_BYTES, Target
from ruda_fusion.passes.analysis.cost import loaded_bytes
from ruda_fusion.symbolic import hint, matches, product

# The stages of an epilogue, which are about as many as its ops.
MAX_STAGES = 12


def generate_large_matmuls(graph: Graph, target: Target) -> Graph:
    suitable = [
        call
        for call in graph.calls
        if call.is_matmul and fits_persistent_tiles(call.operands[-2], call.operands[-1], target)
    ]
    readers, observed = defaultdict[Value | None, list[Stage]](list), graph.observed
    for stage in graph.stages if suitable else ():
        for value in {stage.base, *(node.detail.value for node in stage.loads)}:
            readers[value].append(stage)
    for call in suitable:
        (result,) = call.results
        is_ragged = hint(result.shape[1]) * result.dtype.itemsize % VECTOR_BYTES != 0
        if is_ragged or _has_epilogue(call, readers, observed):
            graph = graph.with_stages_for(call, _as_stages(call))
    return graph


def _has_epilogue(
    call: LibraryCall, readers: Mapping[Value | None, list[Stage]], observed: set[Value]
) -> bool:
    """Whether only elementwise work reads the result, and one other value is all that it leaves.

    The work may not read another large tensor, since a tile would wait for that at its end.
    """
    (result,) = call.results
    values, stages, count = [result.value], list[Stage](), product(result.shape)
    for value in values:
        for stage in readers[value]:
            if stage not in stages:
                stages.append(stage)
                values.append(stage.value)
        if len(stages) > MAX_STAGES:
            return False

    def is_elementwise(stage: Stage) -> bool:
        own = [node for node in stage.loads if node.detail.value in values]
        others = loaded_bytes(node for node in stage.loads if node not in own)
        is_plain = not (stage.reductions or stage.is_scatter) and others * 8 < hint(count)
        in_step = all(node.detail.at == stage.at and not node.detail.mask for node in own)
        is_whole = stage.base in (None, *values) and matches(extent(stage.axes), count)
        return is_plain and in_step and is_whole

    kept = [value for value in values if value in observed]
    return len(kept) == 1 and kept[0] is not result.value and all(map(is_elementwise, stages))


def _as_stages(call: LibraryCall) -> list[Stage]:
    (*bias, a, b), (result,) = call.operands, call.results
    m, n, k = make_axes([*result.shape, a.shape[1]])
    sums = Value(f"{result.value}.sums", product(result.shape) * FLOAT32.itemsize)
    at, origin = m.expr * n.size + n.expr, frozenset([call.origin])
    dot = Node("dot", FLOAT32, (a.element(m.expr, k.expr), b.element(k.expr, n.expr)), PERSISTENT)
    terms = Node("reduce", FLOAT32, (dot,), Reduction("add", (k,)))
    total = sum((own.element(n.expr).to(FLOAT32) for own in bias), load(sums, FLOAT32, at))
    last = Stage(result.value, (m, n), at, total.to(result.dtype), None, origin)
    return [replace(last, value=sums, expr=terms, is_matmul=True), last]
