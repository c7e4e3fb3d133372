"""The pass `generate_matmuls` alone, on printed IR."""

from dataclasses import replace

from ruda_fusion.ir.dtypes import BFLOAT16, FLOAT32, INT8
from ruda_fusion.passes import generate_matmuls
from tests.passes.graphs import CPU, GPU, GraphBuilder, check, check_unchanged


def quantized_matmul(rows, dtype=BFLOAT16, weight_is_output=False):
    """`x @ w`, where `w` is converted from int8."""
    g = GraphBuilder()
    x, codes = g.input("x", [rows, 128], dtype), g.input("codes", [128, 512], INT8)
    w = g.compute("w", [128, 512], lambda k, n: codes[k, n].to(dtype))
    y = g.call("y", [rows, 512], "mm", x, w)
    return g.stages(y, w) if weight_is_output else g.stages(y)


def test_several_rows_become_a_dot_that_unpacks_the_weight():
    """The stage of `w` is left for `remove_dead_code`."""
    check(
        generate_matmuls,
        quantized_matmul(rows=16),
        GPU,
        """\
inputs x, codes
for i0 < 128, i1 < 512:
    t0: int8 = codes[512*i0 + i1]
    t1: bfloat16 = cast(t0)
    w[512*i0 + i1] = t1
y = mm(x[16, 128] by [128, 1], w[128, 512] by [512, 1])
outputs y
--- after ---
inputs x, codes
for i0 < 128, i1 < 512:
    t0: int8 = codes[512*i0 + i1]
    t1: bfloat16 = cast(t0)
    w[512*i0 + i1] = t1
for i0 < 16, i1 < 512:
    t0: int8 = codes[i1 + 512*i2]
    t1: bfloat16 = cast(t0)
    t2: bfloat16 = x[128*i0 + i2]
    t3: float32 = dot(t1, t2)
    t4: float32 = reduce_add(t3 for i2 < 128)
    y.sums[512*i0 + i1] = t4
for i0 < 16, i1 < 512:
    t0: float32 = y.sums[512*i0 + i1]
    t1: bfloat16 = cast(t0)
    y[512*i0 + i1] = t1
outputs y
""",
    )


def test_one_row_becomes_a_plain_reduction():
    check(
        generate_matmuls,
        quantized_matmul(rows=1, dtype=FLOAT32),
        CPU,
        """\
inputs x, codes
for i0 < 128, i1 < 512:
    t0: int8 = codes[512*i0 + i1]
    t1: float32 = cast(t0)
    w[512*i0 + i1] = t1
y = mm(x[1, 128] by [128, 1], w[128, 512] by [512, 1])
outputs y
--- after ---
inputs x, codes
for i0 < 128, i1 < 512:
    t0: int8 = codes[512*i0 + i1]
    t1: float32 = cast(t0)
    w[512*i0 + i1] = t1
for i0 < 512:
    t0: int8 = codes[i0 + 512*i1]
    t1: float32 = cast(t0)
    t2: float32 = x[i1]
    t3: float32 = fma(t1, t2, 0.0)
    t4: float32 = reduce_add(t3 for i1 < 128)
    y.sums[i0] = t4
for i0 < 512:
    t0: float32 = y.sums[i0]
    y[i0] = t0
outputs y
""",
    )


def test_more_rows_are_generated_only_if_vectors_run_along_the_depth():
    def matmul(rows, depth):
        g = GraphBuilder()
        x, codes = g.input("x", [rows, depth], FLOAT32), g.input("codes", [512, depth], INT8)
        w = g.compute("w", [depth, 512], lambda k, n: codes[n, k].to(FLOAT32))
        return g.stages(g.call("y", [rows, 512], "mm", x, w))

    target = replace(CPU, vector_lanes=16)
    assert not generate_matmuls(matmul(32, 128), target).calls
    check_unchanged(generate_matmuls, matmul(32, 128), CPU)
    check_unchanged(generate_matmuls, matmul(33, 128), target)
    check_unchanged(generate_matmuls, matmul(32, 120), target)
    check_unchanged(generate_matmuls, quantized_matmul(32, FLOAT32), target)


def test_many_rows_stay_with_the_library():
    check_unchanged(generate_matmuls, quantized_matmul(rows=300), GPU)


def test_a_weight_that_is_stored_anyway_stays_with_the_library():
    check_unchanged(generate_matmuls, quantized_matmul(rows=32, weight_is_output=True), GPU)


def test_codes_that_are_overwritten_before_the_matmul_are_not_read_by_it():
    g = GraphBuilder()
    x, codes = g.input("x", [32, 128], BFLOAT16), g.input("codes", [128, 512], INT8)
    w = g.compute("w", [128, 512], lambda k, n: codes[k, n].to(BFLOAT16))
    negated = g.update("negated", codes, [128, 512], lambda k, n: -codes[k, n])
    y = g.call("y", [32, 512], "mm", x, w)
    check_unchanged(generate_matmuls, g.stages(y, negated), GPU)


def test_a_matrix_too_large_to_be_a_weight_stays_with_the_library():
    g = GraphBuilder()
    x, line = g.input("x", [1, 2**20], FLOAT32), g.input("line", [2**20], FLOAT32)
    table = g.compute("table", [2**20, 2**20], lambda k, n: line[k] * line[n])
    check_unchanged(generate_matmuls, g.stages(g.call("y", [1, 2**20], "mm", x, table)), GPU)
