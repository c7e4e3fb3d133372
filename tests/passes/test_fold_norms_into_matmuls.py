"""tests/replay/test_thin_matmuls.py runs the kernels that come of this pass."""

from ruda_fusion.passes.fold_norms_into_matmuls import fold_norms_into_matmuls
from ruda_fusion.passes.generate_matmuls import generate_matmuls
from tests.passes.graphs import GPU, GraphBuilder, check, check_unchanged


def normed_matmul(columns=96, keeps_norm=False):
    g = GraphBuilder()
    x, w = g.input("x", (64,)), g.input("w", (64, columns))
    s = g.reduce("s", (), (64,), lambda k: x[k] * x[k])
    h = g.compute("h", (64,), lambda k: x[k] / s[()])
    y = g.call("y", (1, columns), "mm", h.view(1, 64), w)
    return generate_matmuls(g.stages(y, *[h] * keeps_norm), GPU)


def test_the_matmul_computes_the_norm_for_itself():
    check(
        fold_norms_into_matmuls,
        normed_matmul(),
        GPU,
        """\
inputs x, w
for one element:
    t0: float32 = x[i0]
    t1: float32 = mul(t0, t0)
    t2: float32 = reduce_add(t1 for i0 < 64)
    s[0] = t2
for i0 < 64:
    t0: float32 = x[i0]
    t1: float32 = s[0]
    t2: float32 = div(t0, t1)
    h[i0] = t2
for i0 < 96:
    t0: float32 = w[i0 + 96*i1]
    t1: float32 = h[i1]
    t2: float32 = fma(t0, t1, 0.0)
    t3: float32 = reduce_add(t2 for i1 < 64)
    y.sums[i0] = t3
for i0 < 96:
    t0: float32 = y.sums[i0]
    y[i0] = t0
outputs y
--- after ---
inputs x, w
for one element:
    t0: float32 = x[i0]
    t1: float32 = mul(t0, t0)
    t2: float32 = reduce_add(t1 for i0 < 64)
    s[0] = t2
for i0 < 64:
    t0: float32 = x[i0]
    t1: float32 = s[0]
    t2: float32 = div(t0, t1)
    h[i0] = t2
for i0 < 96:
    t0: float32 = w[i0 + 96*i1]
    t1: float32 = x[i1]
    t2: float32 = mul(t1, t1)
    t3: float32 = reduce_add(t2 for i1 < 64)
    t4: float32 = div(t1, t3)
    t5: float32 = fma(t0, t4, 0.0)
    t6: float32 = reduce_add(t5 for i1 < 64)
    y.sums[i0] = t6
for i0 < 96:
    t0: float32 = y.sums[i0]
    y[i0] = t0
outputs y
""",
    )


def test_a_norm_that_is_stored_anyway_is_not_repeated():
    check_unchanged(fold_norms_into_matmuls, normed_matmul(keeps_norm=True), GPU)


def test_a_huge_weight_would_repeat_it_too_often():
    check_unchanged(fold_norms_into_matmuls, normed_matmul(columns=2**16), GPU)
