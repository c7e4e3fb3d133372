"""The pass `choose_tiles` alone, on printed IR."""

from ruda_fusion.ir.dtypes import BFLOAT16, FLOAT32
from ruda_fusion.ir.node import Node
from ruda_fusion.passes import choose_tiles
from tests.passes.graphs import CPU, GPU, MANY, GraphBuilder, check


def stream():
    g = GraphBuilder()
    x = g.input("x", [2**24])
    return g.kernels(g.compute("y", [2**24], lambda i: -x[i]))


def row_sums(rows, length):
    g = GraphBuilder()
    x = g.input("x", [rows, length])
    return g.kernels(g.reduce("y", [rows], [length], lambda i, k: x[i, k]))


def test_a_stream_is_flat_and_each_thread_takes_one_vector():
    check(
        choose_tiles,
        stream(),
        GPU,
        """\
inputs x
kernel i0 < 16777216:
    t0: float32 = x[i0]
    t1: float32 = neg(t0)
    y[i0] = t1
outputs y
--- after ---
inputs x
kernel grid i0 < 16777216 by 512; 4 per thread:
    t0: float32 = x[i0]
    t1: float32 = neg(t0)
    y[i0] = t1
outputs y
""",
    )


def test_without_threads_a_stream_takes_the_targets_own_tile():
    check(
        choose_tiles,
        stream(),
        CPU,
        """\
inputs x
kernel i0 < 16777216:
    t0: float32 = x[i0]
    t1: float32 = neg(t0)
    y[i0] = t1
outputs y
--- after ---
inputs x
kernel grid i0 < 16777216 by 16384; 1 per thread:
    t0: float32 = x[i0]
    t1: float32 = neg(t0)
    y[i0] = t1
outputs y
""",
    )


def test_a_stencil_takes_four_rows():
    g = GraphBuilder()
    x = g.input("x", [4097, 4096])
    check(
        choose_tiles,
        g.kernels(g.compute("y", [4096, 4096], lambda i, j: x[i, j] + x[i + 1, j])),
        GPU,
        """\
inputs x
kernel i0 < 4096, i1 < 4096:
    t0: float32 = x[4096*i0 + i1]
    t1: float32 = x[4096*i0 + i1 + 4096]
    t2: float32 = add(t0, t1)
    y[4096*i0 + i1] = t2
outputs y
--- after ---
inputs x
kernel grid i0 < 4096 by 4; grid i1 < 4096 by 512; 8 per thread:
    t0: float32 = x[4096*i0 + i1]
    t1: float32 = x[4096*i0 + i1 + 4096]
    t2: float32 = add(t0, t1)
    y[4096*i0 + i1] = t2
outputs y
""",
    )


def test_a_transpose_takes_a_square_of_16_kb():
    g = GraphBuilder()
    x = g.input("x", [4096, 4096])
    check(
        choose_tiles,
        g.kernels(g.compute("y", [4096, 4096], lambda i, j: x[j, i])),
        GPU,
        """\
inputs x
kernel i0 < 4096, i1 < 4096:
    t0: float32 = x[i0 + 4096*i1]
    y[4096*i0 + i1] = t0
outputs y
--- after ---
inputs x
kernel grid i0 < 4096 by 64; grid i1 < 4096 by 64; 16 per thread:
    t0: float32 = x[i0 + 4096*i1]
    y[4096*i0 + i1] = t0
outputs y
""",
    )


def test_a_row_that_fits_is_whole_and_takes_at_most_one_warp():
    check(
        choose_tiles,
        row_sums(2**16, 1000),
        GPU,
        """\
inputs x
kernel i0 < 65536, i1 < 1000:
    t0: float32 = x[1000*i0 + i1]
    t1: float32 = reduce_add(t0 for i1 < 1000)
    y[i0] = t1
outputs y
--- after ---
inputs x
kernel grid i0 < 65536 by 1; whole i1 < 1000 by 1024; 64 per thread:
    t0: float32 = x[1000*i0 + i1]
    t1: float32 = reduce_add(t0 for i1 < 1000)
    y[i0] = t1
outputs y
""",
    )


def test_a_long_row_is_a_loop():
    check(
        choose_tiles,
        row_sums(4096, 2**16),
        GPU,
        """\
inputs x
kernel i0 < 4096, i1 < 65536:
    t0: float32 = x[65536*i0 + i1]
    t1: float32 = reduce_add(t0 for i1 < 65536)
    y[i0] = t1
outputs y
--- after ---
inputs x
kernel grid i0 < 4096 by 1; loop i1 < 65536 by 1024; 4 per thread:
    t0: float32 = x[65536*i0 + i1]
    t1: float32 = reduce_add(t0 for i1 < 65536)
    y[i0] = t1
outputs y
""",
    )


def test_a_lone_short_row_assumes_nothing_of_its_length():
    g = GraphBuilder()
    x = g.input("x", [77])
    check(
        choose_tiles,
        g.kernels(g.reduce("y", [], [77], lambda k: x[k])),
        GPU,
        """\
inputs x
kernel i0 < 77:
    t0: float32 = x[i0]
    t1: float32 = reduce_add(t0 for i0 < 77)
    y[0] = t1
outputs y
--- after ---
inputs x
kernel whole i0 < 77 by 1024 (any size); 8 per thread:
    t0: float32 = x[i0]
    t1: float32 = reduce_add(t0 for i0 < 77)
    y[0] = t1
outputs y
""",
    )


def test_columns_are_128_bytes_wide():
    g = GraphBuilder()
    x = g.input("x", [4096, 2**14])
    check(
        choose_tiles,
        g.kernels(g.reduce("y", [2**14], [4096], lambda j, k: x[k, j])),
        GPU,
        """\
inputs x
kernel i0 < 16384, i1 < 4096:
    t0: float32 = x[i0 + 16384*i1]
    t1: float32 = reduce_add(t0 for i1 < 4096)
    y[i0] = t1
outputs y
--- after ---
inputs x
kernel grid i0 < 16384 by 32; loop i1 < 4096 by 128; 8 per thread:
    t0: float32 = x[i0 + 16384*i1]
    t1: float32 = reduce_add(t0 for i1 < 4096)
    y[i0] = t1
outputs y
""",
    )


def test_each_thread_steps_through_its_own_windows():
    g = GraphBuilder()
    x = g.input("x", [MANY + 48])
    check(
        choose_tiles,
        g.kernels(g.reduce("y", [MANY], [49], lambda i, k: x[i + k])),
        GPU,
        """\
inputs x
kernel i0 < 1000000, i1 < 49:
    t0: float32 = x[i0 + i1]
    t1: float32 = reduce_add(t0 for i1 < 49)
    y[i0] = t1
outputs y
--- after ---
inputs x
kernel grid i0 < 1000000 by 256; loop i1 < 49 by 1; 2 per thread:
    t0: float32 = x[i0 + i1]
    t1: float32 = reduce_add(t0 for i1 < 49)
    y[i0] = t1
outputs y
""",
    )


def test_a_dot_takes_64_rows_of_the_weight():
    """A lane of this tile is one product, so each of its 128 threads has 1,024."""
    g = GraphBuilder()
    x, w = g.input("x", [16, 512], BFLOAT16), g.input("w", [4096, 512], BFLOAT16)
    y = g.reduce("y", [16, 4096], [512], lambda m, n, k: Node("dot", FLOAT32, (w[n, k], x[m, k])))
    check(
        choose_tiles,
        g.kernels(y),
        GPU,
        """\
inputs x, w
kernel i0 < 16, i1 < 4096, i2 < 512:
    t0: bfloat16 = w[512*i1 + i2]
    t1: bfloat16 = x[512*i0 + i2]
    t2: float32 = dot(t0, t1)
    t3: float32 = reduce_add(t2 for i2 < 512)
    y[4096*i0 + i1] = t3
outputs y
--- after ---
inputs x, w
kernel grid one element by 1; grid i1 < 4096 by 64; grid i0 < 16 by 16; loop i2h < 4 by 1; whole i2l < 128 by 128; 1024 per thread:
    t0: bfloat16 = w[512*i1 + 128*i2h + i2l]
    t1: bfloat16 = x[512*i0 + 128*i2h + i2l]
    t2: float32 = dot(t0, t1)
    t3: float32 = reduce_add(t2 for i2h < 4, i2l < 128)
    y[4096*i0 + i1] = t3
outputs y
""",  # noqa: E501
    )
