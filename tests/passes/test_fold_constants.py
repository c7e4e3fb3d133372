"""The pass `fold_constants` alone, on printed IR."""

from ruda_fusion.ir.dtypes import BOOL, FLOAT16, FLOAT32, INT8, INT32
from ruda_fusion.ir.node import const, where
from ruda_fusion.passes import fold_constants
from tests.passes.graphs import GPU, GraphBuilder, check, check_unchanged


def test_constants_are_evaluated_and_a_neutral_operand_is_dropped():
    g = GraphBuilder()
    x = g.input("x", [8])
    y = g.compute("y", [8], lambda i: x[i] * (const(3, FLOAT32) - 2) + const(2, INT32).to(FLOAT32))
    check(
        fold_constants,
        g.stages(y),
        GPU,
        """\
inputs x
for i0 < 8:
    t0: float32 = x[i0]
    t1: float32 = sub(3.0, 2.0)
    t2: float32 = mul(t0, t1)
    t3: float32 = cast(2)
    t4: float32 = add(t2, t3)
    y[i0] = t4
outputs y
--- after ---
inputs x
for i0 < 8:
    t0: float32 = x[i0]
    t1: float32 = add(t0, 2.0)
    y[i0] = t1
outputs y
""",
    )


def test_a_selection_among_widened_values_is_made_in_the_narrow_type():
    g = GraphBuilder()
    x, keep = g.input("x", [8], FLOAT16), g.input("keep", [8], BOOL)
    y = g.compute("y", [8], lambda i: where(keep[i], x[i].to(FLOAT32), 0).to(FLOAT16))
    check(
        fold_constants,
        g.stages(y),
        GPU,
        """\
inputs x, keep
for i0 < 8:
    t0: bool = keep[i0]
    t1: float16 = x[i0]
    t2: float32 = cast(t1)
    t3: float32 = where(t0, t2, 0.0)
    t4: float16 = cast(t3)
    y[i0] = t4
outputs y
--- after ---
inputs x, keep
for i0 < 8:
    t0: bool = keep[i0]
    t1: float16 = x[i0]
    t2: float16 = where(t0, t1, 0.0)
    y[i0] = t2
outputs y
""",
    )


def test_a_float_plus_zero_and_times_zero_stay():
    """`-0.0 + 0` is not `-0.0`, and `inf * 0` is not zero."""
    g = GraphBuilder()
    x = g.input("x", [8])
    check_unchanged(fold_constants, g.stages(g.compute("y", [8], lambda i: (x[i] + 0) * 0)), GPU)


def test_a_round_trip_through_a_narrower_type_stays():
    g = GraphBuilder()
    x = g.input("x", [8])
    check_unchanged(
        fold_constants, g.stages(g.compute("y", [8], lambda i: x[i].to(FLOAT16).to(FLOAT32))), GPU
    )


def test_a_cast_that_overflows_is_left_to_the_machine():
    g = GraphBuilder()
    check_unchanged(
        fold_constants, g.stages(g.compute("y", [8], lambda i: const(300, FLOAT32).to(INT8))), GPU
    )
