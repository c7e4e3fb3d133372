"""tests/replay/test_attention.py runs the kernels that come of this pass."""

from ruda_fusion.ir.dtypes import BFLOAT16, FLOAT32
from ruda_fusion.ir.node import apply
from ruda_fusion.passes.generate_attention import generate_attention
from tests.passes.graphs import CPU, GPU, GraphBuilder, check, check_unchanged


def attention(keeps_weights=False, queries=20, keys=30):
    g, scores = GraphBuilder(), (4, queries, keys)
    q, k = g.input("q", (4, queries, 16), BFLOAT16), g.input("k", (4, 16, keys), BFLOAT16)
    v, bias = g.input("v", (4, keys, 8), BFLOAT16), g.input("bias", scores[1:])
    s = g.call("s", scores, "aten.bmm.default", q, k)
    x = g.compute("x", scores, lambda b, m, n: s[b, m, n].to(FLOAT32) + bias[m, n])
    top = g.reduce("top", scores[:2], scores[2:], lambda *at: x[at], "max")

    def power(*at):
        return apply("quick_exp", x[at] - top[at[:2]])

    sums = g.reduce("sums", scores[:2], scores[2:], power)
    p = g.compute("p", scores, lambda *at: (power(*at) * (1 / sums[at[:2]])).to(BFLOAT16))
    y = g.call("y", (4, queries, 8), "aten.bmm.default", p, v)
    return g.stages(y, *[p] * keeps_weights)


def test_two_matmuls_around_a_softmax_become_one_stage():
    check(
        generate_attention,
        attention(),
        GPU,
        """\
inputs q, k, v, bias
for i0 < 4, i1 < 20, i2 < 30:
    t0: bfloat16 = s[600*i0 + 30*i1 + i2]
    t1: float32 = cast(t0)
    t2: float32 = bias[30*i1 + i2]
    t3: float32 = add(t1, t2)
    x[600*i0 + 30*i1 + i2] = t3
for i0 < 4, i1 < 20:
    t0: float32 = x[600*i0 + 30*i1 + i2]
    t1: float32 = reduce_max(t0 for i2 < 30)
    top[20*i0 + i1] = t1
for i0 < 4, i1 < 20:
    t0: float32 = x[600*i0 + 30*i1 + i2]
    t1: float32 = top[20*i0 + i1]
    t2: float32 = sub(t0, t1)
    t3: float32 = quick_exp(t2)
    t4: float32 = reduce_add(t3 for i2 < 30)
    sums[20*i0 + i1] = t4
for i0 < 4, i1 < 20, i2 < 30:
    t0: float32 = x[600*i0 + 30*i1 + i2]
    t1: float32 = top[20*i0 + i1]
    t2: float32 = sub(t0, t1)
    t3: float32 = quick_exp(t2)
    t4: float32 = sums[20*i0 + i1]
    t5: float32 = div(1.0, t4)
    t6: float32 = mul(t3, t5)
    t7: bfloat16 = cast(t6)
    p[600*i0 + 30*i1 + i2] = t7
s = aten.bmm.default(q[4, 20, 16] by [320, 16, 1], k[4, 16, 30] by [480, 30, 1])
y = aten.bmm.default(p[4, 20, 30] by [600, 30, 1], v[4, 30, 8] by [240, 8, 1])
outputs y
--- after ---
inputs q, k, v, bias
for i0 < 4, i1 < 20, i2 < 8:
    t0: bfloat16 = q[320*i0 + 16*i1 + i3]
    t1: bfloat16 = k[480*i0 + 30*i3 + i4]
    t2: float32 = dot(t0, t1)
    t3: float32 = reduce_add(t2 for i3 < 16)
    t4: bfloat16 = cast(t3)
    t5: float32 = cast(t4)
    t6: float32 = bias[30*i1 + i4]
    t7: float32 = add(t5, t6)
    t8: bfloat16 = v[240*i0 + i2 + 8*i4]
    t9: float32 = attend(t7, t8)
    t10: float32 = reduce_add(t9 for i4 < 30)
    t11: bfloat16 = cast(t10)
    y[160*i0 + 8*i1 + i2] = t11
outputs y
""",
    )


def test_weights_that_the_program_keeps_are_stored():
    check_unchanged(generate_attention, attention(keeps_weights=True), GPU)


def test_a_few_queries_of_many_keys_would_leave_the_gpu_idle():
    check_unchanged(generate_attention, attention(queries=2, keys=4096), GPU)


def test_it_needs_matrix_units():
    check_unchanged(generate_attention, attention(), CPU)
