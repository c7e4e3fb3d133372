"""The pass `lay_out_column_sums` alone, on printed IR."""

from ruda_fusion.passes import lay_out_column_sums
from tests.passes.graphs import CPU, GPU, GraphBuilder, check, check_unchanged


def in_chunks(channels=64, chunks=24, keeps_chunks=False):
    g = GraphBuilder()
    x = g.input("x", [2, chunks, 16, channels])
    t = g.reduce("t", [2, channels, chunks], [16], lambda n, c, at, k: x[n, at, k, c])
    y = g.reduce("y", [2, channels], [chunks], lambda n, c, at: t[n, c, at])
    return g.stages(y, *[t] * keeps_chunks)


def test_the_sums_of_chunks_follow_the_channels():
    check(
        lay_out_column_sums,
        in_chunks(),
        GPU,
        """\
inputs x
for i0 < 2, i1 < 64, i2 < 24:
    t0: float32 = x[24576*i0 + i1 + 1024*i2 + 64*i3]
    t1: float32 = reduce_add(t0 for i3 < 16)
    t[1536*i0 + 24*i1 + i2] = t1
for i0 < 2, i1 < 64:
    t0: float32 = t[1536*i0 + 24*i1 + i2]
    t1: float32 = reduce_add(t0 for i2 < 24)
    y[64*i0 + i1] = t1
outputs y
--- after ---
inputs x
for i0 < 64, i1 < 48:
    t0: float32 = x[i0 + 1024*i1 + 64*i2]
    t1: float32 = reduce_add(t0 for i2 < 16)
    t[i0 + 64*i1] = t1
for i0 < 2, i1 < 64:
    t0: float32 = t[1536*i0 + i1 + 64*i2]
    t1: float32 = reduce_add(t0 for i2 < 24)
    y[64*i0 + i1] = t1
outputs y
""",
    )


def test_what_the_program_holds_keeps_its_layout():
    check_unchanged(lay_out_column_sums, in_chunks(keeps_chunks=True), GPU)


def test_a_few_sums_stay():
    check_unchanged(lay_out_column_sums, in_chunks(chunks=2), GPU)


def test_only_a_gpu_minds():
    check_unchanged(lay_out_column_sums, in_chunks(), CPU)
