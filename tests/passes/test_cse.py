"""The pass `cse` alone, on printed IR."""

from ruda_fusion.passes import cse
from tests.passes.graphs import GPU, GraphBuilder, check, check_unchanged


def test_equal_stages_are_computed_once():
    g = GraphBuilder()
    x = g.input("x", [8])
    a = g.compute("a", [8], lambda i: x[i] * 2)
    b = g.compute("b", [8], lambda i: x[i] * 2)
    y = g.compute("y", [8], lambda i: a[i] + b[i])
    check(
        cse,
        g.stages(y),
        GPU,
        """\
inputs x
for i0 < 8:
    t0: float32 = x[i0]
    t1: float32 = mul(t0, 2.0)
    a[i0] = t1
for i0 < 8:
    t0: float32 = x[i0]
    t1: float32 = mul(t0, 2.0)
    b[i0] = t1
for i0 < 8:
    t0: float32 = a[i0]
    t1: float32 = b[i0]
    t2: float32 = add(t0, t1)
    y[i0] = t2
outputs y
--- after ---
inputs x
for i0 < 8:
    t0: float32 = x[i0]
    t1: float32 = mul(t0, 2.0)
    a[i0] = t1
for i0 < 8:
    t0: float32 = a[i0]
    t1: float32 = add(t0, t0)
    y[i0] = t1
outputs y
""",
    )


def test_equal_outputs_each_keep_their_memory():
    g = GraphBuilder()
    x = g.input("x", [8])
    a = g.compute("a", [8], lambda i: x[i] * 2)
    b = g.compute("b", [8], lambda i: x[i] * 2)
    check_unchanged(cse, g.stages(a, b), GPU)


def test_a_value_that_is_later_overwritten_is_not_shared():
    g = GraphBuilder()
    x = g.input("x", [8])
    a = g.compute("a", [8], lambda i: x[i] * 2)
    b = g.compute("b", [8], lambda i: x[i] * 2)
    new_a = g.update("new_a", a, [8], lambda i: -a[i])
    y = g.compute("y", [8], lambda i: new_a[i] + b[i])
    check_unchanged(cse, g.stages(y), GPU)
