"""The pass `scalarize_tiny_axes` alone, on printed IR."""

from ruda_fusion.ir.node import inside, where
from ruda_fusion.passes import scalarize_tiny_axes
from tests.passes.graphs import GPU, MANY, GraphBuilder, check, check_unchanged


def stack_of_two(length):
    """`torch.stack([a, b], 1)`."""
    g = GraphBuilder()
    a, b = g.input("a", [length]), g.input("b", [length])
    return g.stages(g.compute("y", [length, 2], lambda i, c: where(inside([-c]), a[i], b[i])))


def test_each_position_of_a_stack_gets_a_stage_and_no_selection_is_left():
    check(
        scalarize_tiny_axes,
        stack_of_two(MANY),
        GPU,
        """\
inputs a, b
for i0 < 1000000, i1 < 2:
    t0: bool = -i1 >= 0
    t1: float32 = a[i0]
    t2: float32 = b[i0]
    t3: float32 = where(t0, t1, t2)
    y[2*i0 + i1] = t3
outputs y
--- after ---
inputs a, b
for i0 < 1000000:
    t0: float32 = a[i0]
    y.c0[i0] = t0
for i0 < 1000000:
    t0: float32 = b[i0]
    y.c1[i0] = t0
for i0 < 1000000:
    t0: float32 = y.c0[i0]
    y.0[2*i0] = t0
for i0 < 1000000:
    t0: float32 = y.c1[i0]
    y[2*i0 + 1] = t0  (in place of y.0)
outputs y
""",
    )


def test_a_reader_takes_the_component_that_it_wants():
    g = GraphBuilder()
    a, b = g.input("a", [MANY]), g.input("b", [MANY])
    y = g.compute("y", [MANY, 2], lambda i, c: where(inside([-c]), a[i], b[i]))
    z = g.compute("z", [MANY], lambda i: -y[i, 1])
    check(
        scalarize_tiny_axes,
        g.stages(z),
        GPU,
        """\
inputs a, b
for i0 < 1000000, i1 < 2:
    t0: bool = -i1 >= 0
    t1: float32 = a[i0]
    t2: float32 = b[i0]
    t3: float32 = where(t0, t1, t2)
    y[2*i0 + i1] = t3
for i0 < 1000000:
    t0: float32 = y[2*i0 + 1]
    t1: float32 = neg(t0)
    z[i0] = t1
outputs z
--- after ---
inputs a, b
for i0 < 1000000:
    t0: float32 = a[i0]
    y.c0[i0] = t0
for i0 < 1000000:
    t0: float32 = b[i0]
    y.c1[i0] = t0
for i0 < 1000000:
    t0: float32 = y.c0[i0]
    y.0[2*i0] = t0
for i0 < 1000000:
    t0: float32 = y.c1[i0]
    y[2*i0 + 1] = t0  (in place of y.0)
for i0 < 1000000:
    t0: float32 = y.c1[i0]
    t1: float32 = neg(t0)
    z[i0] = t1
outputs z
""",
    )


def test_a_reduction_over_three_channels_is_unrolled():
    g = GraphBuilder()
    x = g.input("x", [MANY, 3])
    check(
        scalarize_tiny_axes,
        g.stages(g.reduce("y", [MANY], [3], lambda i, c: x[i, c])),
        GPU,
        """\
inputs x
for i0 < 1000000:
    t0: float32 = x[3*i0 + i1]
    t1: float32 = reduce_add(t0 for i1 < 3)
    y[i0] = t1
outputs y
--- after ---
inputs x
for i0 < 1000000:
    t0: float32 = x[3*i0]
    t1: float32 = x[3*i0 + 1]
    t2: float32 = add(t0, t1)
    t3: float32 = x[3*i0 + 2]
    t4: float32 = add(t2, t3)
    y[i0] = t4
outputs y
""",
    )


def test_a_scanned_axis_stays_whole():
    g = GraphBuilder()
    x = g.input("x", [MANY, 3])
    check_unchanged(
        scalarize_tiny_axes, g.stages(g.scan("y", [MANY, 3], lambda i, c: x[i, c])), GPU
    )


def test_a_short_loop_is_left_alone():
    check_unchanged(scalarize_tiny_axes, stack_of_two(100), GPU)
