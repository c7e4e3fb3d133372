"""The pass `use_fast_math` alone, on printed IR."""

from ruda_fusion.ir.dtypes import FLOAT32, FLOAT64, INT32
from ruda_fusion.ir.node import apply
from ruda_fusion.passes import use_fast_math
from tests.passes.graphs import FAST_GPU, GPU, GraphBuilder, check, check_unchanged


def elementwise(formula, dtype=FLOAT32):
    g = GraphBuilder()
    a, b = g.input("a", [8], dtype), g.input("b", [8], dtype)
    return g.stages(g.compute("y", [8], lambda i: formula(a[i], b[i])))


def test_products_are_contracted_and_functions_approximated():
    check(
        use_fast_math,
        elementwise(lambda a, b: apply("exp", a * b + 1) / b),
        FAST_GPU,
        """\
inputs a, b
for i0 < 8:
    t0: float32 = a[i0]
    t1: float32 = b[i0]
    t2: float32 = mul(t0, t1)
    t3: float32 = add(t2, 1.0)
    t4: float32 = exp(t3)
    t5: float32 = div(t4, t1)
    y[i0] = t5
outputs y
--- after ---
inputs a, b
for i0 < 8:
    t0: float32 = a[i0]
    t1: float32 = b[i0]
    t2: float32 = fma(t0, t1, 1.0)
    t3: float32 = quick_exp(t2)
    t4: float32 = quick_div(t3, t1)
    y[i0] = t4
outputs y
""",
    )


def test_by_default_nothing_is_approximated():
    check_unchanged(use_fast_math, elementwise(lambda a, b: apply("exp", a * b + 1) / b), GPU)


def test_float64_is_not_approximated():
    check_unchanged(use_fast_math, elementwise(lambda a, b: a / b, FLOAT64), FAST_GPU)


def test_a_quotient_whose_fraction_is_dropped_stays_exact():
    check_unchanged(use_fast_math, elementwise(lambda a, b: apply("floor", a / b)), FAST_GPU)
    check_unchanged(use_fast_math, elementwise(lambda a, b: (a / b).to(INT32)), FAST_GPU)


def test_a_difference_is_not_contracted():
    check_unchanged(use_fast_math, elementwise(lambda a, b: a * 2 - b), FAST_GPU)
