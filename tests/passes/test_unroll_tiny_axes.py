"""The pass `unroll_tiny_axes` alone, on printed IR."""

from ruda_fusion.ir.rewrite import choose, masked
from ruda_fusion.passes import unroll_tiny_axes
from tests.passes.graphs import GPU, MANY, GraphBuilder, check, check_unchanged


def cat_of_halves(rows):
    """`torch.cat([a, b], 1)`."""
    g = GraphBuilder()
    a, b = g.input("a", [rows, 32]), g.input("b", [rows, 32])

    def element(i, j):
        return choose([31 - j], a[i, j], masked([j - 32], b[i, j - 32]))

    return g.kernels(g.compute("y", [rows, 64], element))


def test_the_halves_of_a_cat_are_unrolled_and_no_selection_is_left():
    check(
        unroll_tiny_axes,
        cat_of_halves(MANY),
        GPU,
        """\
inputs a, b
kernel i0 < 1000000, i1 < 64:
    t0: bool = -i1 + 31 >= 0
    t1: float32 = a[32*i0 + i1] if -i1 + 31 >= 0
    t2: float32 = b[32*i0 + i1 - 32] if i1 - 32 >= 0
    t3: float32 = where(t0, t1, t2)
    y[64*i0 + i1] = t3
outputs y
--- after ---
inputs a, b
kernel i0 < 1000000, i1l < 32:
    t0: float32 = a[32*i0 + i1l]
    y[64*i0 + i1l] = t0
    t2: float32 = b[32*i0 + i1l]
    y[64*i0 + i1l + 32] = t2
outputs y
""",
    )


def test_a_row_of_96_is_reduced_as_three_of_32():
    g = GraphBuilder()
    x = g.input("x", [MANY, 96])
    check(
        unroll_tiny_axes,
        g.kernels(g.reduce("y", [MANY], [96], lambda i, k: x[i, k])),
        GPU,
        """\
inputs x
kernel i0 < 1000000, i1 < 96:
    t0: float32 = x[96*i0 + i1]
    t1: float32 = reduce_add(t0 for i1 < 96)
    y[i0] = t1
outputs y
--- after ---
inputs x
kernel i0 < 1000000, i1l < 32:
    t0: float32 = x[96*i0 + i1l]
    t1: float32 = x[96*i0 + i1l + 32]
    t2: float32 = add(t0, t1)
    t3: float32 = x[96*i0 + i1l + 64]
    t4: float32 = add(t2, t3)
    t5: float32 = reduce_add(t4 for i1l < 32)
    y[i0] = t5
outputs y
""",
    )


def test_a_scan_is_not_unrolled():
    g = GraphBuilder()
    x = g.input("x", [MANY, 96])
    check_unchanged(unroll_tiny_axes, g.kernels(g.scan("y", [MANY, 96], lambda i, k: x[i, k])), GPU)


def test_the_inner_axis_of_a_store_is_not_unrolled():
    g = GraphBuilder()
    x = g.input("x", [MANY, 3])
    check_unchanged(
        unroll_tiny_axes, g.kernels(g.compute("y", [MANY, 3], lambda i, c: -x[i, c])), GPU
    )


def test_a_short_loop_is_left_alone():
    check_unchanged(unroll_tiny_axes, cat_of_halves(4), GPU)
