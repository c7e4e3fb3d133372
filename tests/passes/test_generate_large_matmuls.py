"""The pass `generate_large_matmuls` alone, on printed IR."""

from dataclasses import replace

import pytest

from ruda_fusion.ir.dtypes import BFLOAT16
from ruda_fusion.passes import generate_large_matmuls
from tests.passes.graphs import GPU, GraphBuilder, check, check_unchanged

HOPPER = replace(GPU, persistent_tiles=264)


def layer(rows=8192, depth=768):
    g = GraphBuilder()
    x, w = g.input("x", [rows, depth], BFLOAT16), g.input("w", [depth, 3072], BFLOAT16)
    h = g.call("h", [rows, 3072], "mm", x, w)
    return g.stages(g.compute("y", [rows, 3072], lambda m, n: abs(h[m, n])))


def test_a_matmul_with_elementwise_work_after_it_becomes_a_dot():
    check(
        generate_large_matmuls,
        layer(),
        HOPPER,
        """\
inputs x, w
for i0 < 8192, i1 < 3072:
    t0: bfloat16 = h[3072*i0 + i1]
    t1: bfloat16 = abs(t0)
    y[3072*i0 + i1] = t1
h = mm(x[8192, 768] by [768, 1], w[768, 3072] by [3072, 1])
outputs y
--- after ---
inputs x, w
for i0 < 8192, i1 < 3072:
    t0: bfloat16 = x[768*i0 + i2]
    t1: bfloat16 = w[i1 + 3072*i2]
    t2: float32 = dot(t0, t1)
    t3: float32 = reduce_add(t2 for i2 < 768)
    h.sums[3072*i0 + i1] = t3
for i0 < 8192, i1 < 3072:
    t0: float32 = h.sums[3072*i0 + i1]
    t1: bfloat16 = cast(t0)
    h[3072*i0 + i1] = t1
for i0 < 8192, i1 < 3072:
    t0: bfloat16 = h[3072*i0 + i1]
    t1: bfloat16 = abs(t0)
    y[3072*i0 + i1] = t1
outputs y
""",
    )


@pytest.mark.parametrize("sizes", [{"rows": 512}, {"depth": 2048}])
def test_one_of_few_tiles_or_of_great_depth_does_not(sizes):
    check_unchanged(generate_large_matmuls, layer(**sizes), HOPPER)


def test_nor_does_one_on_a_card_without_a_copy_engine():
    check_unchanged(generate_large_matmuls, layer(), GPU)
