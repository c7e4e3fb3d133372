"""tests/replay/test_attention_gradients.py runs the kernels that come of this pass."""

import pytest

from ruda_fusion.ir.dtypes import BFLOAT16, FLOAT32
from ruda_fusion.passes.sweep_scores import sweep_scores
from tests.passes.graphs import CPU, GPU, GraphBuilder, check, check_unchanged


@pytest.fixture(autouse=True)
def _from_a_fixed_length(monkeypatch):
    monkeypatch.setattr("ruda_fusion.ir.library.MIN_SWEPT_LENGTH", 2048)


def weighed(length=2048, heads=4, keeps=()):
    g, scores = GraphBuilder(), (heads, length, length)
    q, k = g.input("q", (heads, length, 16), BFLOAT16), g.input("k", (heads, 16, length), BFLOAT16)
    v = g.input("v", (heads, length, 8), BFLOAT16)
    s = g.call("s", scores, "aten.bmm.default", q, k)
    t = g.reduce("t", scores[:2], scores[2:], lambda *at: s[at].to(FLOAT32))
    x = g.compute("x", scores, lambda *at: (s[at].to(FLOAT32) - t[at[:2]]).to(BFLOAT16))
    y = g.call("y", (heads, length, 8), "aten.bmm.default", x, v)
    return g.stages(y, *({"s": s, "x": x}[name] for name in keeps))


def test_each_reader_computes_the_scores_for_itself():
    check(
        sweep_scores,
        weighed(),
        GPU,
        """\
inputs q, k, v
for i0 < 4, i1 < 2048:
    t0: bfloat16 = s[4194304*i0 + 2048*i1 + i2]
    t1: float32 = cast(t0)
    t2: float32 = reduce_add(t1 for i2 < 2048)
    t[2048*i0 + i1] = t2
for i0 < 4, i1 < 2048, i2 < 2048:
    t0: bfloat16 = s[4194304*i0 + 2048*i1 + i2]
    t1: float32 = cast(t0)
    t2: float32 = t[2048*i0 + i1]
    t3: float32 = sub(t1, t2)
    t4: bfloat16 = cast(t3)
    x[4194304*i0 + 2048*i1 + i2] = t4
s = aten.bmm.default(q[4, 2048, 16] by [32768, 16, 1], k[4, 16, 2048] by [32768, 2048, 1])
y = aten.bmm.default(x[4, 2048, 2048] by [4194304, 2048, 1], v[4, 2048, 8] by [16384, 8, 1])
outputs y
--- after ---
inputs q, k, v
for i0 < 4, i1 < 2048:
    t0: bfloat16 = q[32768*i0 + 16*i1 + i2]
    t1: bfloat16 = k[32768*i0 + 2048*i2 + i3]
    t2: float32 = dot(t0, t1)
    t3: float32 = reduce_add(t2 for i2 < 16)
    t4: bfloat16 = cast(t3)
    t5: float32 = cast(t4)
    t6: float32 = reduce_add(t5 for i3 < 2048)
    t[2048*i0 + i1] = t6
for i0 < 4, i1 < 2048, i2 < 8:
    t0: bfloat16 = q[32768*i0 + 16*i1 + i3]
    t1: bfloat16 = k[32768*i0 + 2048*i3 + i4]
    t2: float32 = dot(t0, t1)
    t3: float32 = reduce_add(t2 for i3 < 16)
    t4: bfloat16 = cast(t3)
    t5: float32 = cast(t4)
    t6: float32 = t[2048*i0 + i1]
    t7: float32 = sub(t5, t6)
    t8: bfloat16 = cast(t7)
    t9: bfloat16 = v[16384*i0 + i2 + 8*i4]
    t10: float32 = dot(t8, t9)
    t11: float32 = reduce_add(t10 for i4 < 2048)
    t12: bfloat16 = cast(t11)
    y[16384*i0 + 8*i1 + i2] = t12
outputs y
""",
    )


def test_a_plane_that_the_program_keeps_is_stored_by_a_sweep():
    graph = sweep_scores(weighed(keeps="x"), GPU)
    assert [call.results[0].value.name for call in graph.calls] == ["y"]
    assert [(own.value.name, len(own.scores)) for own in graph.stages] == [("t", 1), ("x", 1)]


def test_scores_that_the_program_keeps_stay_with_the_library():
    check_unchanged(sweep_scores, weighed(keeps="s"), GPU)


def test_short_scores_are_stored():
    check_unchanged(sweep_scores, weighed(length=512, heads=64), GPU)


def test_a_few_tiles_would_leave_the_gpu_idle():
    check_unchanged(sweep_scores, weighed(heads=1), GPU)


def test_it_needs_matrix_units():
    check_unchanged(sweep_scores, weighed(), CPU)
