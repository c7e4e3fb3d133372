"""The pass `widen_intermediates` alone, on printed IR."""

from ruda_fusion.ir.dtypes import BFLOAT16, FLOAT32, INT16
from ruda_fusion.ir.node import load
from ruda_fusion.passes import widen_intermediates
from tests.passes.graphs import FAST_GPU, GPU, GraphBuilder, check, check_unchanged


def two_bfloat16_ops(first_is_output=False):
    g = GraphBuilder()
    x = g.input("x", [8], BFLOAT16)
    a = g.compute("a", [8], lambda i: (x[i].to(FLOAT32) + 1).to(BFLOAT16))
    b = g.compute("b", [8], lambda i: (a[i].to(FLOAT32) * 3).to(BFLOAT16))
    return g.stages(a, b) if first_is_output else g.stages(b)


def test_an_intermediate_is_not_rounded():
    check(
        widen_intermediates,
        two_bfloat16_ops(),
        FAST_GPU,
        """\
inputs x
for i0 < 8:
    t0: bfloat16 = x[i0]
    t1: float32 = cast(t0)
    t2: float32 = add(t1, 1.0)
    t3: bfloat16 = cast(t2)
    a[i0] = t3
for i0 < 8:
    t0: bfloat16 = a[i0]
    t1: float32 = cast(t0)
    t2: float32 = mul(t1, 3.0)
    t3: bfloat16 = cast(t2)
    b[i0] = t3
outputs b
--- after ---
inputs x
for i0 < 8:
    t0: bfloat16 = x[i0]
    t1: float32 = cast(t0)
    t2: float32 = add(t1, 1.0)
    a[i0] = t2
for i0 < 8:
    t0: float32 = a[i0]
    t1: float32 = mul(t0, 3.0)
    t2: bfloat16 = cast(t1)
    b[i0] = t2
outputs b
""",
    )


def test_an_output_keeps_its_type():
    check_unchanged(widen_intermediates, two_bfloat16_ops(first_is_output=True), FAST_GPU)


def test_by_default_each_op_is_rounded():
    check_unchanged(widen_intermediates, two_bfloat16_ops(), GPU)


def test_a_value_whose_bits_are_read_keeps_its_type():
    g = GraphBuilder()
    x = g.input("x", [8])
    a = g.compute("a", [8], lambda i: x[i].to(BFLOAT16))
    bits = g.compute("bits", [8], lambda i: load(a.value, INT16, i))
    check_unchanged(widen_intermediates, g.stages(bits), FAST_GPU)
