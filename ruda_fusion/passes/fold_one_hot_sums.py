"""Replace the sum of a one-hot row by its one term, as in the gradient of cross entropy.

before:  y[i] = sum(g[i] if k == label[i] else 0 for k < 10)
after:   y[i] = g[i] + 0 if 0 <= label[i] < 10 else 0
"""

from ruda_fusion.ir.graph import Graph
from ruda_fusion.ir.node import Node, const, index, where
from ruda_fusion.ir.rewrite import Rewriter, walk
from ruda_fusion.ir.target import Target
from ruda_fusion.passes.fold_constants import fold


def fold_one_hot_sums(graph: Graph, target: Target) -> Graph:
    rewriter = Rewriter(_only_term)
    return graph.with_stages(s.rewrite(rewriter) if s.reductions else s for s in graph.stages)


def _only_term(node: Node) -> Node | None:
    if node.op != "reduce" or node.detail.combine != "add" or len(node.detail.axes) != 1:
        return None
    (axis,), (term,) = node.detail.axes, node.args
    position = index(axis.expr)
    for test in (part for part in walk([term]) if part.op == "eq" and position in part.args):
        wanted = test.args[1] if test.args[0] is position else test.args[0]
        hit, miss = (_given(term, test, answer) for answer in (True, False))
        if miss is const(0, node.dtype) and axis not in hit.axes | wanted.axes:
            # Adding zero turns -0.0 into 0.0, as the sum would.
            return where((wanted >= 0) & (wanted < index(axis.size)), hit + 0, 0)
    return None


def _given(node: Node, test: Node, answer: bool) -> Node:
    """The node, simplified under the assumption that `test` gives this answer."""
    known = Rewriter(lambda part: const(answer, test.dtype) if part is test else None).node(node)
    return Rewriter(fold).node(known)
