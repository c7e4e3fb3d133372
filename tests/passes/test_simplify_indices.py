"""The pass `simplify_indices` alone, on printed IR."""

from ruda_fusion.passes import simplify_indices
from ruda_fusion.symbolic import floordiv, mod
from tests.passes.graphs import GPU, GraphBuilder, check, check_unchanged


def test_a_loop_is_split_so_that_no_division_is_left():
    """`x.t().flatten()`."""
    g = GraphBuilder()
    x = g.input("x", [3, 5])
    check(
        simplify_indices,
        g.stages(g.compute("y", [15], lambda i: x[mod(i, 3), floordiv(i, 3)])),
        GPU,
        """\
inputs x
for i0 < 15:
    t0: float32 = x[5*(i0 % 3) + (i0 // 3)]
    y[i0] = t0
outputs y
--- after ---
inputs x
for i0 < 5, i1 < 3:
    t0: float32 = x[i0 + 5*i1]
    y[3*i0 + i1] = t0
outputs y
""",
    )


def test_loops_over_contiguous_memory_are_collapsed():
    g = GraphBuilder()
    x = g.input("x", [3, 5])
    check(
        simplify_indices,
        g.stages(g.compute("y", [3, 5], lambda i, j: -x[i, j])),
        GPU,
        """\
inputs x
for i0 < 3, i1 < 5:
    t0: float32 = x[5*i0 + i1]
    t1: float32 = neg(t0)
    y[5*i0 + i1] = t1
outputs y
--- after ---
inputs x
for i0 < 15:
    t0: float32 = x[i0]
    t1: float32 = neg(t0)
    y[i0] = t1
outputs y
""",
    )


def test_loops_that_a_broadcast_tells_apart_are_not_collapsed():
    g = GraphBuilder()
    x = g.input("x", [5])
    check_unchanged(simplify_indices, g.stages(g.compute("y", [3, 5], lambda i, j: x[j])), GPU)


def test_a_loop_that_the_divisor_does_not_divide_is_not_split():
    g = GraphBuilder()
    x = g.input("x", [3])
    check_unchanged(simplify_indices, g.stages(g.compute("y", [16], lambda i: x[mod(i, 3)])), GPU)


def test_a_scanned_loop_is_not_split():
    g = GraphBuilder()
    x = g.input("x", [3])
    check_unchanged(simplify_indices, g.stages(g.scan("y", [15], lambda i: x[mod(i, 3)])), GPU)
