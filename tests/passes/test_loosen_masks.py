"""The pass `loosen_masks` alone, on printed IR."""

from ruda_fusion.ir.dtypes import FLOAT32
from ruda_fusion.ir.node import const
from ruda_fusion.ir.rewrite import choose
from ruda_fusion.passes import loosen_masks
from tests.passes.graphs import GPU, GraphBuilder, check, check_unchanged


def shifted_left(length, stored):
    """`y[i] = x[i + 1]` for `i < length`, and zero from there on. `x` has `stored` elements."""
    g = GraphBuilder()
    x = g.input("x", [stored])
    y = g.compute("y", [64], lambda i: choose([length - 1 - i], x[i + 1], const(0, FLOAT32)))
    return g.kernels(y)


def test_a_load_that_stays_inside_its_storage_loses_its_mask():
    check(
        loosen_masks,
        shifted_left(length=63, stored=65),
        GPU,
        """\
inputs x
kernel i0 < 64:
    t0: bool = -i0 + 62 >= 0
    t1: float32 = x[i0 + 1] if -i0 + 62 >= 0
    t2: float32 = where(t0, t1, 0.0)
    y[i0] = t2
outputs y
--- after ---
inputs x
kernel i0 < 64:
    t0: bool = -i0 + 62 >= 0
    t1: float32 = x[i0 + 1]
    t2: float32 = where(t0, t1, 0.0)
    y[i0] = t2
outputs y
""",
    )


def test_a_masked_load_reuses_an_unmasked_one():
    g = GraphBuilder()
    x = g.input("x", [64])
    y = g.compute("y", [64], lambda i: choose([7 - i], -x[i], x[i]))
    check(
        loosen_masks,
        g.kernels(y),
        GPU,
        """\
inputs x
kernel i0 < 64:
    t0: bool = -i0 + 7 >= 0
    t1: float32 = x[i0] if -i0 + 7 >= 0
    t2: float32 = neg(t1)
    t3: float32 = x[i0]
    t4: float32 = where(t0, t2, t3)
    y[i0] = t4
outputs y
--- after ---
inputs x
kernel i0 < 64:
    t0: bool = -i0 + 7 >= 0
    t1: float32 = x[i0]
    t2: float32 = neg(t1)
    t3: float32 = where(t0, t2, t1)
    y[i0] = t3
outputs y
""",
    )


def test_a_load_that_would_pass_the_end_of_its_storage_keeps_its_mask():
    check_unchanged(loosen_masks, shifted_left(length=63, stored=64), GPU)


def test_a_load_that_would_start_before_its_storage_keeps_its_mask():
    g = GraphBuilder()
    x = g.input("x", [64])
    y = g.compute("y", [64], lambda i: choose([i - 1], x[i - 1], const(0, FLOAT32)))
    check_unchanged(loosen_masks, g.kernels(y), GPU)


def test_a_load_that_would_be_mostly_junk_keeps_its_mask():
    check_unchanged(loosen_masks, shifted_left(length=7, stored=65), GPU)
