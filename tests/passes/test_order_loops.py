"""The pass `order_loops` alone, on printed IR."""

from ruda_fusion.passes import order_loops
from tests.passes.graphs import GPU, GraphBuilder, check, check_unchanged


def test_loops_are_ordered_as_the_store_lies():
    g = GraphBuilder()
    x, out = g.input("x", [3, 5]), g.input("out", [5, 3])
    y = g.update("y", out, [3, 5], lambda i, j: x[i, j], at=lambda i, j: (j, i))
    check(
        order_loops,
        g.kernels(y),
        GPU,
        """\
inputs x, out
kernel i0 < 3, i1 < 5:
    t0: float32 = x[5*i0 + i1]
    y[i0 + 3*i1] = t0  (in place of out)
outputs y
--- after ---
inputs x, out
kernel i0 < 5, i1 < 3:
    t0: float32 = x[i0 + 5*i1]
    y[3*i0 + i1] = t0  (in place of out)
outputs y
""",
    )


def test_loops_over_contiguous_memory_are_collapsed():
    g = GraphBuilder()
    x = g.input("x", [2, 3, 5])
    check(
        order_loops,
        g.kernels(g.reduce("y", [2, 3], [5], lambda i, j, k: x[i, j, k])),
        GPU,
        """\
inputs x
kernel i0 < 2, i1 < 3, i2 < 5:
    t0: float32 = x[15*i0 + 5*i1 + i2]
    t1: float32 = reduce_add(t0 for i2 < 5)
    y[3*i0 + i1] = t1
outputs y
--- after ---
inputs x
kernel i0 < 6, i1 < 5:
    t0: float32 = x[5*i0 + i1]
    t1: float32 = reduce_add(t0 for i1 < 5)
    y[i0] = t1
outputs y
""",
    )


def test_a_scanned_loop_is_not_collapsed_with_another():
    """Every index here steps through both loops as one, but the scan restarts at each row."""
    g = GraphBuilder()
    x = g.input("x", [3, 5])
    check_unchanged(order_loops, g.kernels(g.scan("y", [3, 5], lambda i, j: x[i, j])), GPU)
