"""Flash attention: a matmul, a softmax and a second matmul as one stage, with no stored scores.

    before:  s = bmm(q, k);  x = f(s);  p = softmax(x);  y = bmm(p, v)    (two library calls)
    after:   y[m, e] = sum(attend(f(sum(dot(q[m, d], k[d, n]) for d)), v[n, e]) for n)

`f` is whatever elementwise work lies between: scales, masks, soft caps and biases, gathered ones
too. It is rounded as before. The weights are rounded to 16 bits before they are divided by their
sum and not after, which errs as much. Nothing else may need the scores or the weights.

PyTorch's own fallback for attention widens 16-bit operands, and multiplies in fp32. If the result
is narrowed again, the widening is undone. The first products are exact on the matrix units too, and
each weight is then the sum of two 16-bit numbers, which is far finer than the result.
"""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import reduce
from typing import NamedTuple

from ruda_fusion.ir.dtypes import FLOAT32, INT16, INT32
from ruda_fusion.ir.graph import Graph, Stage, extent, renumbering
from ruda_fusion.ir.library import LibraryCall
from ruda_fusion.ir.node import Node, Reduction, Value, Weighing, const, load, where
from ruda_fusion.ir.rewrite import Rewriter, walk
from ruda_fusion.ir.target import Target
from ruda_fusion.passes.analysis.dataflow import DataFlow
from ruda_fusion.passes.analysis.memory import load_of, locate, recompute
from ruda_fusion.passes.fold_constants import fold
from ruda_fusion.passes.simplify_indices import without_divisions
from ruda_fusion.passes.tiles import attention
from ruda_fusion.symbolic import Int, Var, at_most, elements, equal, flatten, hint, product

# The nodes in the formula of one score.
MAX_NODES = 160
# A plane is worth a stage of its own if each of its elements is used this often.
MIN_REUSE = 2


class Softmax(NamedTuple):
    """A softmax, by its formula for one score."""

    score: Node
    # As in `Weighing`.
    is_safe: bool


def generate_attention(graph: Graph, target: Target) -> Graph:
    if not target.matrix_units:
        return graph
    flow, stages, calls = DataFlow(graph), list(graph.stages), list(graph.calls)
    for second in graph.calls:
        if second.is_batched_matmul and (found := _Candidate(flow, second, target).fused()):
            new, first, dead = found
            if first in calls and second in calls:
                calls = [call for call in calls if call not in (first, second)]
                stages = [own for own in stages if own.value not in dead]
                at = sum(max(own.source_ops) < second.origin for own in stages)
                stages[at:at] = new
    return replace(graph, calls=calls).with_stages(stages)


class _Candidate:
    """An attempt to read a matmul as the second one of an attention."""

    def __init__(self, flow: DataFlow, second: LibraryCall, target: Target) -> None:
        self._flow, self._second, self._target = flow, second, target
        self._weights, self._values = second.operands
        batch, rows, length = self._weights.shape
        self._axes = Var("b", batch), Var("m", rows), Var("e", self._values.shape[2])
        self._position = Var("n", length)
        self._source_ops = {second.origin}

    def fused(self) -> tuple[list[Stage], LibraryCall, set[Value]] | None:
        """The new stages, the first matmul, and the values that are then no longer computed."""
        flow, (result,) = self._flow, self._second.results
        b, m, e, n = map(_index, (*self._axes, self._position))
        weight = self._inlined(self._weights.element(b, m, n), self._is_for_each_score)
        if (softmax := self._softmax_of(weight)) is None:
            return None
        matmuls = (flow.matmuls.get(node.detail.value) for node in _loads(softmax.score))
        products = {call.results[0].element(b, m, n): call for call in matmuls if call}
        if (raw := next((own for own in _loads(softmax.score) if own in products), None)) is None:
            return None
        first = products[raw]
        if not all(map(equal, first.results[0].shape, self._weights.shape)):
            return None

        depth = Var("d", first.operands[0].shape[2])
        query, query_scales = self._factor(first.operands[0].element(b, m, depth.expr))
        key, key_scales = self._factor(first.operands[1].element(b, depth.expr, n))
        value, value_scales = self._factor(self._values.element(b, n, e))
        is_narrow = result.dtype.is_half or flow.is_only_narrowed(result.value)
        if not (is_narrow and value.dtype.is_half and query.dtype is key.dtype is value.dtype):
            return None
        dot = _sum(Node("dot", FLOAT32, (query, key)), depth)
        scaled = reduce(Node.__mul__, [*query_scales, *key_scales], dot).to(raw.dtype)
        score = Rewriter({raw: scaled}.get).node(softmax.score)
        weighing = Weighing(softmax.is_safe, is_split=not result.dtype.is_half)
        total = _sum(Node("attend", FLOAT32, (score, value), weighing), self._position)
        at, kept = result.element(b, m, e).detail.at, [a for a in self._axes if a.size != 1]
        expr = reduce(Node.__mul__, value_scales, total).to(result.dtype)

        dead = flow.computed_from(raw.detail.value)
        origins = (at for own in dead if own in flow.stages for at in flow.stages[own].source_ops)
        source_ops = frozenset([first.origin, *self._source_ops, *origins])
        stage = Stage(result.value, tuple(kept), at, expr, None, source_ops, is_matmul=True)
        read = {node.detail.value for node in stage.loads}
        if (
            dead & (read | flow.outputs)
            or read & flow.overwritten
            or any(call is not self._second for own in dead for call in flow.callers[own])
            or len(stage.nodes) > MAX_NODES
            or not attention.suits(stage, self._target)
        ):
            return None
        return with_shared_planes(without_divisions(stage)), first, dead

    def _inlined(self, root: Node, is_wanted: Callable[[Node, Node], bool]) -> Node:
        """The node with a formula in place of each load for which `is_wanted(load, formula)`."""
        budget = iter(range(MAX_NODES))

        def rule(node: Node) -> Node | None:
            stage = self._flow.stages.get(node.detail.value) if node.op == "load" else None
            if stage is None or stage.reductions or next(budget, None) is None:
                return fold(node)
            if (formula := recompute(stage, node)) is None or not is_wanted(node, formula):
                return None
            self._source_ops |= stage.source_ops
            return Rewriter(rule).node(formula)

        return Rewriter(rule).node(root)

    def _is_for_each_score(self, node: Node, formula: Node) -> bool:
        """Whether the value is as large as the scores, or is a mask made of rows and columns."""
        if (
            hint(node.detail.value.nbytes)
            >= hint(product(self._weights.shape)) * node.dtype.itemsize
        ):
            return True
        spans = {self._axes[1], self._position} <= node.axes
        return spans and all(own.axes != node.axes and not own.inputs for own in _loads(formula))

    def _factor(self, element: Node) -> tuple[Node, list[Node]]:
        """An operand's element as a load, past copies and widenings, and its scalar factors."""

        def is_plain(node: Node, formula: Node) -> bool:
            source, _ = _unscaled(formula)
            is_load = source.op == "load" and not (source.detail.mask or source.inputs)
            return is_load and source.detail.value not in self._flow.overwritten

        return _unscaled(self._inlined(element, is_plain))

    def _softmax_of(self, weight: Node) -> Softmax | None:
        """Match `exp(x - max(x)) * (1 / sum(exp(x - max(x))))`, as softmax's rules write it."""
        while weight.op == "cast" and weight.dtype.is_float:
            (weight,) = weight.args
        share = weight.args[2] if weight.op == "where" else weight
        if share.op != "mul" or [own.op for own in share.args] != ["quick_exp", "div"]:
            return None
        power, (one, sums) = share.args[0], share.args[1].args
        if power.args[0].op != "sub" or one is not const(1, FLOAT32):
            return None
        score, top = power.args[0].args
        is_safe = weight is where(top.eq(float("-inf")), 0, share)
        matches = self._reduced(top, "max") is score and self._reduced(sums, "add") is power
        return Softmax(score, is_safe) if matches and (is_safe or weight is share) else None

    def _reduced(self, total: Node, combine: str) -> Node | None:
        """What a loaded total has combined along the row of the scores."""
        stage = self._flow.stages.get(total.detail.value) if total.op == "load" else None
        if stage is None or stage.expr.op != "reduce" or stage.expr.detail.combine != combine:
            return None
        (axis, *others), located = stage.expr.detail.axes, locate(stage, total.detail.at)
        if others or located is None or not equal(axis.size, self._position.size):
            return None
        term = Rewriter(axes={**located[0], axis: self._position.expr}).node(stage.expr.args[0])
        return self._inlined(term, self._is_for_each_score)


def with_shared_planes(stage: Stage) -> list[Stage]:
    """The stage, after stages for what several heads would each do to the same plane of scores.

    A strided bias is made dense, and the positions of a gather are checked once and narrowed.
    """
    products, planes = stage.reductions[0], list[Stage]()
    query, key = products.args[0].args
    queries, keys, scores = query.axes - key.axes, key.axes - query.axes, elements(products.axes)
    if stage.attends:
        queries, keys, *_ = attention.axes_of(stage)

    def stored(node: Node) -> Node:
        own = sorted((axis for axis in stage.loops if axis in node.axes), key=keys.__contains__)
        at = flatten([axis.expr for axis in own], [axis.size for axis in own])
        value = Value(f"{stage.value}.plane{len(planes)}", extent(own) * node.dtype.itemsize)
        planes.append(Stage(value, tuple(own), at, node, None, stage.source_ops))
        return load(value, node.dtype, at)

    def rule(node: Node) -> Node | None:
        is_plane = node.axes & queries and node.axes & keys
        if not is_plane or MIN_REUSE * elements(node.axes) > scores:
            return None
        if node.op == "check":
            fitting = (own for own in (INT16, INT32) if at_most(node.detail.size, int(own.highest)))
            return stored(node.to(next(fitting, node.dtype))).to(node.dtype)
        is_strided = node.op == "load" and load_of(node).inner not in keys
        return stored(node) if is_strided and not node.detail.mask else None

    stage = stage.rewrite(Rewriter(rule))
    return [own.rewrite(renumbering(own.loops)) for own in (*planes, stage)]


def _index(axis: Var) -> Int:
    return 0 if axis.size == 1 else axis.expr


def _loads(root: Node) -> Iterable[Node]:
    return [node for node in walk([root]) if node.op == "load"]


def _sum(term: Node, axis: Var) -> Node:
    return Node("reduce", term.dtype, (term,), Reduction("add", (axis,)))


def _unscaled(node: Node) -> tuple[Node, list[Node]]:
    """An fp32 node without its widening and its scalar factors, and those factors."""
    scales = []
    while node.dtype is FLOAT32:
        if node.op == "mul" and not node.args[1].axes:
            scales.append(node.args[1])
        elif node.op != "cast" or not node.args[0].dtype.is_half:
            break
        node = node.args[0]
    return node, scales
