"""The pass `remove_dead_code` alone, on printed IR."""

from ruda_fusion.passes import remove_dead_code
from tests.passes.graphs import GPU, GraphBuilder, check, check_unchanged


def test_a_chain_that_nothing_reads_is_removed():
    g = GraphBuilder()
    x = g.input("x", [8])
    unused = g.compute("unused", [8], lambda i: x[i] + 1)
    g.compute("also_unused", [8], lambda i: unused[i] * 2)
    y = g.compute("y", [8], lambda i: -x[i])
    check(
        remove_dead_code,
        g.stages(y),
        GPU,
        """\
inputs x
for i0 < 8:
    t0: float32 = x[i0]
    t1: float32 = add(t0, 1.0)
    unused[i0] = t1
for i0 < 8:
    t0: float32 = unused[i0]
    t1: float32 = mul(t0, 2.0)
    also_unused[i0] = t1
for i0 < 8:
    t0: float32 = x[i0]
    t1: float32 = neg(t0)
    y[i0] = t1
outputs y
--- after ---
inputs x
for i0 < 8:
    t0: float32 = x[i0]
    t1: float32 = neg(t0)
    y[i0] = t1
outputs y
""",
    )


def test_a_store_that_is_overwritten_unread_is_removed():
    g = GraphBuilder()
    x = g.input("x", [8])
    first = g.compute("first", [8], lambda i: x[i] + 1)
    second = g.update("second", first, [8], lambda i: -x[i])
    check(
        remove_dead_code,
        g.stages(second),
        GPU,
        """\
inputs x
for i0 < 8:
    t0: float32 = x[i0]
    t1: float32 = add(t0, 1.0)
    first[i0] = t1
for i0 < 8:
    t0: float32 = x[i0]
    t1: float32 = neg(t0)
    second[i0] = t1  (in place of first)
outputs second
--- after ---
inputs x
for i0 < 8:
    t0: float32 = x[i0]
    t1: float32 = neg(t0)
    second[i0] = t1
outputs second
""",
    )


def test_a_store_that_is_overwritten_only_in_part_stays():
    g = GraphBuilder()
    x = g.input("x", [8])
    first = g.compute("first", [8], lambda i: x[i] + 1)
    second = g.update("second", first, [4], lambda i: -x[i])
    check_unchanged(remove_dead_code, g.stages(second), GPU)


def test_an_operand_of_a_library_call_stays():
    g = GraphBuilder()
    x = g.input("x", [8])
    y = g.compute("y", [8], lambda i: -x[i])
    check_unchanged(remove_dead_code, g.stages(g.call("z", [8], "sort", y)), GPU)
