"""The pass `narrow_arithmetic` alone, on printed IR."""

from ruda_fusion.ir.dtypes import BFLOAT16, FLOAT16, FLOAT32
from ruda_fusion.ir.node import apply
from ruda_fusion.passes import narrow_arithmetic
from tests.passes.graphs import CPU, GPU, GraphBuilder, check, check_unchanged


def in_float32(formula, dtype=BFLOAT16):
    """A 16-bit op as it is lowered: widen, compute, and round."""
    g = GraphBuilder()
    a, b = g.input("a", [8], dtype), g.input("b", [8], dtype)
    y = g.compute("y", [8], lambda i: formula(a[i].to(FLOAT32), b[i].to(FLOAT32)).to(dtype))
    return g.kernels(y)


def test_a_product_is_computed_in_16_bits():
    check(
        narrow_arithmetic,
        in_float32(lambda a, b: a * b),
        GPU,
        """\
inputs a, b
kernel i0 < 8:
    t0: bfloat16 = a[i0]
    t1: float32 = cast(t0)
    t2: bfloat16 = b[i0]
    t3: float32 = cast(t2)
    t4: float32 = mul(t1, t3)
    t5: bfloat16 = cast(t4)
    y[i0] = t5
outputs y
--- after ---
inputs a, b
kernel i0 < 8:
    t0: bfloat16 = a[i0]
    t1: bfloat16 = b[i0]
    t2: bfloat16 = mul(t0, t1)
    y[i0] = t2
outputs y
""",
    )


def test_bfloat16_takes_the_quick_tanh():
    check(
        narrow_arithmetic,
        in_float32(lambda a, b: apply("tanh", a)),
        GPU,
        """\
inputs a, b
kernel i0 < 8:
    t0: bfloat16 = a[i0]
    t1: float32 = cast(t0)
    t2: float32 = tanh(t1)
    t3: bfloat16 = cast(t2)
    y[i0] = t3
outputs y
--- after ---
inputs a, b
kernel i0 < 8:
    t0: bfloat16 = a[i0]
    t1: float32 = cast(t0)
    t2: float32 = quick_tanh(t1)
    t3: bfloat16 = cast(t2)
    y[i0] = t3
outputs y
""",
    )


def test_a_factor_is_rounded_to_bfloat16_in_one_instruction():
    g = GraphBuilder()
    x = g.input("x", [8])
    y = g.compute("y", [8], lambda i: apply("fma", x[i].to(BFLOAT16).to(FLOAT32), 2, 1))
    check(
        narrow_arithmetic,
        g.kernels(y),
        GPU,
        """\
inputs x
kernel i0 < 8:
    t0: float32 = x[i0]
    t1: bfloat16 = cast(t0)
    t2: float32 = cast(t1)
    t3: float32 = fma(t2, 2.0, 1.0)
    y[i0] = t3
outputs y
--- after ---
inputs x
kernel i0 < 8:
    t0: float32 = x[i0]
    t1: float32 = round_bfloat16(t0)
    t2: float32 = fma(t1, 2.0, 1.0)
    y[i0] = t2
outputs y
""",
    )


def test_float16_keeps_the_exact_tanh():
    check_unchanged(narrow_arithmetic, in_float32(lambda a, b: apply("tanh", a), FLOAT16), GPU)


def test_a_constant_that_16_bits_cannot_hold_keeps_the_op_wide():
    check_unchanged(narrow_arithmetic, in_float32(lambda a, b: a * 0.1), GPU)


def test_two_ops_with_one_rounding_stay_wide():
    check_unchanged(narrow_arithmetic, in_float32(lambda a, b: a * b + a), GPU)


def test_a_target_without_half_arithmetic_is_left_alone():
    check_unchanged(narrow_arithmetic, in_float32(lambda a, b: a * b), CPU)
