"""The pass `inline_producers` alone, on printed IR."""

from ruda_fusion.ir.node import apply
from ruda_fusion.passes import inline_producers
from tests.passes.graphs import GPU, MANY, GraphBuilder, check, check_unchanged


def test_a_producer_is_computed_in_its_reader_at_the_readers_index():
    g = GraphBuilder()
    x = g.input("x", [3, 5])
    a = g.compute("a", [3, 5], lambda i, j: x[i, j] * 2)
    y = g.compute("y", [5, 3], lambda i, j: a[j, i] + 1)
    check(
        inline_producers,
        g.stages(y),
        GPU,
        """\
inputs x
for i0 < 3, i1 < 5:
    t0: float32 = x[5*i0 + i1]
    t1: float32 = mul(t0, 2.0)
    a[5*i0 + i1] = t1
for i0 < 5, i1 < 3:
    t0: float32 = a[i0 + 5*i1]
    t1: float32 = add(t0, 1.0)
    y[3*i0 + i1] = t1
outputs y
--- after ---
inputs x
for i0 < 5, i1 < 3:
    t0: float32 = x[i0 + 5*i1]
    t1: float32 = mul(t0, 2.0)
    t2: float32 = add(t1, 1.0)
    y[3*i0 + i1] = t2
outputs y
""",
    )


def test_a_producer_becomes_the_prologue_of_a_reduction():
    g = GraphBuilder()
    x = g.input("x", [8])
    squares = g.compute("squares", [8], lambda i: x[i] * x[i])
    check(
        inline_producers,
        g.stages(g.reduce("y", [], [8], lambda i: squares[i])),
        GPU,
        """\
inputs x
for i0 < 8:
    t0: float32 = x[i0]
    t1: float32 = mul(t0, t0)
    squares[i0] = t1
for one element:
    t0: float32 = squares[i0]
    t1: float32 = reduce_add(t0 for i0 < 8)
    y[0] = t1
outputs y
--- after ---
inputs x
for one element:
    t0: float32 = x[i0]
    t1: float32 = mul(t0, t0)
    t2: float32 = reduce_add(t1 for i0 < 8)
    y[0] = t2
outputs y
""",
    )


def test_a_load_does_not_move_past_a_write_to_its_memory():
    g = GraphBuilder()
    x = g.input("x", [8])
    a = g.compute("a", [8], lambda i: x[i] * 2)
    new_x = g.update("new_x", x, [8], lambda i: -x[i])
    y = g.compute("y", [8], lambda i: a[i] + 1)
    check_unchanged(inline_producers, g.stages(y, new_x), GPU)


def test_a_reader_does_not_come_to_load_what_its_other_iterations_overwrite():
    g = GraphBuilder()
    x = g.input("x", [8])
    flipped = g.compute("flipped", [8], lambda i: x[7 - i])
    check_unchanged(
        inline_producers, g.stages(g.update("new_x", x, [8], lambda i: flipped[i])), GPU
    )


def test_a_reduction_is_not_inlined():
    g = GraphBuilder()
    x = g.input("x", [4, 8])
    sums = g.reduce("sums", [4], [8], lambda i, j: x[i, j])
    check_unchanged(inline_producers, g.stages(g.compute("y", [4], lambda i: -sums[i])), GPU)


def test_a_costly_producer_is_not_repeated_along_a_broadcast():
    g = GraphBuilder()
    x = g.input("x", [MANY])
    a = g.compute("a", [MANY], lambda i: apply("sin", x[i]))
    check_unchanged(
        inline_producers, g.stages(g.compute("y", [1024, MANY], lambda i, j: a[j])), GPU
    )
