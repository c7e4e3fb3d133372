"""For `numerics="fast"` on a GPU: contract to FMA, and use approximate fp32 functions.

before:  y[i] = exp(a[i] * b[i] + 1) / b[i]
after:   y[i] = quick_div(quick_exp(fma(a[i], b[i], 1)), b[i])
"""

from ruda_fusion.ir.dtypes import FLOAT32
from ruda_fusion.ir.graph import Graph
from ruda_fusion.ir.node import Node, apply
from ruda_fusion.ir.rewrite import Rewriter
from ruda_fusion.ir.target import Target


def use_fast_math(graph: Graph, target: Target) -> Graph:
    exact = target.rounds_as_eager or not target.is_gpu
    return graph if exact else graph.rewrite(Rewriter(_fast_form))


def _fast_form(node: Node) -> Node | None:
    # Divide exactly before truncating: a quotient just short of a whole number would be off by 1.
    if _drops_the_fraction(node) and node.args[0].op == "quick_div":
        return Node(node.op, node.dtype, (apply("div", *node.args[0].args),))
    if node.dtype is not FLOAT32:
        return None
    if node.op in ("div", "exp", "log", "tanh"):
        return apply(f"quick_{node.op}", *node.args)
    # A difference is not contracted: softmax needs a product minus its rounded maximum to be zero.
    for product, other in (node.args, node.args[::-1]) if node.op == "add" else ():
        if product.op == "mul":
            return apply("fma", *product.args, other)
    return None


def _drops_the_fraction(node: Node) -> bool:
    return node.op in ("floor", "ceil", "trunc") or (node.op == "cast" and not node.dtype.is_float)
