"""Compute a large plane of scores again in each stage that needs it, and never store it.

    before:  s = bmm(q, k);  x = f(s);  t[m] = sum(x[m, n] for n);  y = bmm(x, v)
    after:   t[m] = sum(f(sum(dot(q[m, d], k[d, n]) for d)) for n)
             y[m, e] = sum(dot(f(sum(dot(q[m, d], k[d, n]) for d)), v[n, e]) for n)

Such a stage is a *sweep*. Sweeps along the same side of a plane later share a kernel. So the
backward pass of an attention becomes two kernels, as in flash attention: one for the rows'
statistics and the queries' gradient, and one for the gradients of the keys and the values. The pass
knows nothing of softmax, and so also serves a forward pass with dropout.

Every value is rounded as it was before. One plane may still be stored if something else needs it,
as the gradient of a bias does.
"""

from collections.abc import Collection
from dataclasses import replace

from ruda_fusion.ir.dtypes import FLOAT32
from ruda_fusion.ir.graph import Graph, Stage, make_axes
from ruda_fusion.ir.library import LibraryCall, has_large_scores
from ruda_fusion.ir.node import SCORES, Node, Reduction, Value
from ruda_fusion.ir.rewrite import Rewriter
from ruda_fusion.ir.target import Target
from ruda_fusion.passes.analysis.dataflow import DataFlow
from ruda_fusion.passes.analysis.memory import recompute
from ruda_fusion.passes.fold_constants import fold
from ruda_fusion.passes.generate_attention import with_shared_planes
from ruda_fusion.passes.simplify_indices import without_divisions
from ruda_fusion.passes.tiles import sweeps
from ruda_fusion.symbolic import Var, elements

# The nodes of one sweep, and the stages that may go into one.
MAX_NODES, MAX_PLANES = 200, 48

Reader = Stage | LibraryCall


def sweep_scores(graph: Graph, target: Target) -> Graph:
    matmuls = [own for own in graph.calls if _makes_large_scores(own, target)]
    if not matmuls:
        return graph
    import networkx as nx

    flow = DataFlow(graph)
    # Matmuls whose scores meet in one formula are swept together.
    links: nx.Graph[LibraryCall | Value] = nx.Graph()
    for call in matmuls:
        links.add_edges_from((call, own) for own in _planes_of([_as_stage(call)], flow))
    for members in nx.connected_components(links):
        graph = _Group(members, graph, target).swept() or graph
    return graph


def _makes_large_scores(call: LibraryCall, target: Target) -> bool:
    if not (call.is_batched_matmul and call.operands[0].dtype.is_half):
        return False
    (_, rows, depth), columns = call.operands[0].shape, call.operands[1].shape[2]
    return has_large_scores(rows, depth, columns, target)


def _as_stage(call: LibraryCall, weight: int | None = None) -> Stage:
    """A matmul that makes scores, or else one whose operand at `weight` is computed from them."""
    (a, b), (result,) = call.operands, call.results
    axes, inner = make_axes(result.shape), Var("d" if weight is None else "n", a.shape[2])
    batch, row, column = (0 if axis.size == 1 else axis.expr for axis in axes)
    factors = a.element(batch, row, inner.expr), b.element(batch, inner.expr, column)
    dot = Node(
        "dot", FLOAT32, factors[::-1] if weight else factors, SCORES if weight is None else None
    )
    total = Node("reduce", FLOAT32, (dot,), Reduction("add", (inner,))).to(result.dtype)
    kept, at = tuple(own for own in axes if own.size != 1), result.element(batch, row, column)
    return Stage(result.value, kept, at.detail.at, total, None, frozenset([call.origin]))


def _planes_of(
    sources: Collection[Stage], flow: DataFlow, stored: Collection[Value] = ()
) -> dict[Value, Stage]:
    """The sources, and the elementwise stages that follow from them and are not stored."""
    planes, waiting = {own.value: own for own in sources}, list(sources)
    while waiting:
        source = waiting.pop()
        for own in flow.readers[source.value]:
            is_elementwise = not (own.reductions or own.is_scatter)
            is_new = own.value not in planes and own.value not in stored
            if is_new and is_elementwise and elements(own.axes) == elements(source.axes):
                planes[own.value] = own
                waiting.append(own)
    return planes


class _Group:
    """An attempt to sweep the scores of some matmuls, in the graph that earlier groups left."""

    def __init__(self, members: Collection[object], graph: Graph, target: Target) -> None:
        self._graph, self._flow, self._target = graph, DataFlow(graph), target
        self._matmuls = [own for own in graph.calls if own in members]
        self._sources = [*map(_as_stage, self._matmuls)]
        self._planes = _planes_of(self._sources, self._flow)

    def swept(self) -> Graph | None:
        if len(self._planes) > MAX_PLANES:
            return None
        found, stored = self._sweeps()
        if len(stored) == 1 and stored.isdisjoint(own.value for own in self._sources):
            self._planes = _planes_of(self._sources, self._flow, stored)
            found, stored = self._sweeps()
        # If all that is left is to store a plane, the library does that faster.
        if stored or all(own.reductions == own.scores for own in found.values()):
            return None

        stages: list[Stage] = []
        for stage in self._graph.stages:
            if stage in found:
                stages += with_shared_planes(found[stage])
            elif stage.value not in self._planes:
                stages.append(stage)
        graph = self._graph.with_stages(stages)
        for call in (own for own in graph.calls if own in found or own in self._matmuls):
            new = with_shared_planes(found[call]) if call in found else []
            graph = graph.with_stages_for(call, new)
        return graph

    def _sweeps(self) -> tuple[dict[Reader, Stage], set[Value]]:
        """The sweep for each reader that can become one, and the planes that the others need."""
        flow, found = self._flow, dict[Reader, Stage | None]()
        stored = flow.outputs & self._planes.keys()
        for value in self._planes:
            readers: list[Reader] = [*flow.callers[value]]
            readers += (own for own in flow.readers[value] if own.value not in self._planes)
            for reader in readers:
                if reader not in found:
                    found[reader] = self._sweep_for(reader)
                if found[reader] is None:
                    stored.add(value)
        return {reader: own for reader, own in found.items() if own}, stored

    def _sweep_for(self, reader: Reader) -> Stage | None:
        if isinstance(reader, LibraryCall):
            weights = [at for at, own in enumerate(reader.read) if own in self._planes]
            is_half = reader.operands[0].dtype.is_half
            if not (reader.is_batched_matmul and is_half and len(weights) == 1):
                return None
            return self._inlined(_as_stage(reader, *weights))
        is_plain = not (reader.base or reader.is_scatter or reader.is_filter or reader.is_matmul)
        expr = reader.expr
        is_total = expr.op == "reduce" and expr.dtype is FLOAT32 and reader.reductions == [expr]
        return self._inlined(reader) if is_plain and (is_total or not reader.reductions) else None

    def _inlined(self, stage: Stage) -> Stage | None:
        """The stage with a formula in place of each load of a plane, if a tile can compute that."""
        source_ops = set(stage.source_ops)

        def rule(node: Node) -> Node | None:
            plane = self._planes.get(node.detail.value) if node.op == "load" else None
            if plane is None or node.detail.mask or (formula := recompute(plane, node)) is None:
                return fold(node)
            source_ops.update(plane.source_ops)
            return rewriter.node(formula)

        rewriter = Rewriter(rule)
        stage = without_divisions(stage.rewrite(rewriter))
        read = {node.detail.value for node in stage.loads}
        if not read.isdisjoint([*self._planes, *self._flow.overwritten]):
            return None
        stage = replace(stage, source_ops=frozenset(source_ops), is_matmul=True)
        is_small = len(stage.nodes) <= MAX_NODES
        return stage if is_small and stage.scores and sweeps.suits(stage, self._target) else None
