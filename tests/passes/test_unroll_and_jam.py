from ruda_fusion.passes.unroll_and_jam import unroll_and_jam
from tests.passes.graphs import GPU, GraphBuilder, check, check_unchanged


def filtered(rows, **fields):
    g = GraphBuilder()
    x, w = g.input("x", (rows + 1, 66)), g.input("w", (2, 3))
    y = g.reduce(
        "y", (rows, 64), (3,), lambda i, j, k: w[0, k] * x[i, j + k] + w[1, k] * x[i + 1, j + k]
    )
    return g.one_kernel(y, **fields)


def test_neighbouring_rows_share_their_loads():
    check(
        unroll_and_jam,
        filtered(22, has_filters=True),
        GPU,
        """\
inputs x, w
kernel i0 < 22, i1 < 64, i2 < 3:
    t0: float32 = w[i2]
    t1: float32 = x[66*i0 + i1 + i2]
    t2: float32 = mul(t0, t1)
    t3: float32 = w[i2 + 3]
    t4: float32 = x[66*i0 + i1 + i2 + 66]
    t5: float32 = mul(t3, t4)
    t6: float32 = add(t2, t5)
    t7: float32 = reduce_add(t6 for i2 < 3)
    y[64*i0 + i1] = t7
outputs y
--- after ---
inputs x, w
kernel i0h < 11, i1 < 64, i2 < 3:
    t0: float32 = w[i2]
    t1: float32 = x[132*i0h + i1 + i2]
    t2: float32 = mul(t0, t1)
    t3: float32 = w[i2 + 3]
    t4: float32 = x[132*i0h + i1 + i2 + 66]
    t5: float32 = mul(t3, t4)
    t6: float32 = add(t2, t5)
    t7: float32 = reduce_add(t6 for i2 < 3)
    y[128*i0h + i1] = t7
    t9: float32 = mul(t0, t4)
    t10: float32 = x[132*i0h + i1 + i2 + 132]
    t11: float32 = mul(t3, t10)
    t12: float32 = add(t9, t11)
    t13: float32 = reduce_add(t12 for i2 < 3)
    y[128*i0h + i1 + 64] = t13
outputs y
""",
    )


def test_rows_that_no_factor_divides_stay_apart():
    check_unchanged(unroll_and_jam, filtered(23, has_filters=True), GPU)


def test_only_a_filter_is_jammed():
    check_unchanged(unroll_and_jam, filtered(22), GPU)
