"""The pass `split_reductions` alone, on printed IR."""

from dataclasses import replace

from ruda_fusion.passes import split_reductions
from tests.passes.graphs import CPU, GPU, GraphBuilder, check, check_unchanged


def row_sums(rows, length):
    g = GraphBuilder()
    x = g.input("x", [rows, length])
    return g.stages(g.reduce("y", [rows], [length], lambda i, k: x[i, k]))


def test_a_few_long_rows_are_summed_in_chunks():
    check(
        split_reductions,
        row_sums(2, 2**20),
        GPU,
        """\
inputs x
for i0 < 2:
    t0: float32 = x[1048576*i0 + i1]
    t1: float32 = reduce_add(t0 for i1 < 1048576)
    y[i0] = t1
outputs y
--- after ---
inputs x
for i0 < 2, i1 < 256:
    t0: float32 = x[1048576*i0 + 4096*i1 + i2]
    t1: float32 = reduce_add(t0 for i2 < 4096)
    y.part[256*i0 + i1] = t1
for i0 < 2:
    t0: float32 = y.part[256*i0 + i1]
    t1: float32 = reduce_add(t0 for i1 < 256)
    y[i0] = t1
outputs y
""",
    )


def test_the_last_chunk_of_an_odd_length_is_padded_with_the_identity():
    g = GraphBuilder()
    x = g.input("x", [1_000_003])
    check(
        split_reductions,
        g.stages(g.reduce("y", [], [1_000_003], lambda k: x[k], "max")),
        GPU,
        """\
inputs x
for one element:
    t0: float32 = x[i0]
    t1: float32 = reduce_max(t0 for i0 < 1000003)
    y[0] = t1
outputs y
--- after ---
inputs x
for i0 < 245:
    t0: bool = -4096*i0 - i1 + 1000002 >= 0
    t1: float32 = x[4096*i0 + i1] if -4096*i0 - i1 + 1000002 >= 0
    t2: float32 = where(t0, t1, -inf)
    t3: float32 = reduce_max(t2 for i1 < 4096)
    y.part[i0] = t3
for one element:
    t0: float32 = y.part[i0]
    t1: float32 = reduce_max(t0 for i0 < 245)
    y[0] = t1
outputs y
""",
    )


def test_partial_sums_of_columns_lie_as_rows():
    g = GraphBuilder()
    x = g.input("x", [2**16, 64])
    check(
        split_reductions,
        g.stages(g.reduce("y", [64], [2**16], lambda j, k: x[k, j])),
        GPU,
        """\
inputs x
for i0 < 64:
    t0: float32 = x[i0 + 64*i1]
    t1: float32 = reduce_add(t0 for i1 < 65536)
    y[i0] = t1
outputs y
--- after ---
inputs x
for i0 < 64, i1 < 1024:
    t0: float32 = x[i0 + 4096*i1 + 64*i2]
    t1: float32 = reduce_add(t0 for i2 < 64)
    y.part[i0 + 64*i1] = t1
for i0 < 64:
    t0: float32 = y.part[i0 + 64*i1]
    t1: float32 = reduce_add(t0 for i1 < 1024)
    y[i0] = t1
outputs y
""",
    )


def test_enough_rows_fill_the_machine_without_a_split():
    check_unchanged(split_reductions, row_sums(1024, 2**20), GPU)


def test_a_small_sum_is_not_worth_a_second_launch():
    check_unchanged(split_reductions, row_sums(1, 2**16), GPU)


def test_a_scan_is_not_split():
    """A target without loops splits every reduction that overflows a tile."""
    without_loops = replace(CPU, loops=False)
    g = GraphBuilder()
    x = g.input("x", [2**20])
    check_unchanged(split_reductions, g.stages(g.scan("y", [2**20], lambda i: x[i])), without_loops)
