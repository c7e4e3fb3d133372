"""The pass `fold_one_hot_sums` alone, on printed IR."""

from ruda_fusion.ir.dtypes import INT64
from ruda_fusion.ir.node import index, where
from ruda_fusion.passes import fold_one_hot_sums
from tests.passes.graphs import GPU, GraphBuilder, check, check_unchanged


def sum_of_selection(elsewhere=0, combine="add"):
    """`where(arange(10) == label[:, None], grad[:, None], elsewhere).sum(1)`."""
    g = GraphBuilder()
    grad, label = g.input("grad", [4]), g.input("label", [4], INT64)
    y = g.reduce(
        "y", [4], [10], lambda i, k: where(index(k).eq(label[i]), grad[i], elsewhere), combine
    )
    return g.stages(y)


def test_the_sum_of_a_one_hot_row_is_its_one_term():
    check(
        fold_one_hot_sums,
        sum_of_selection(),
        GPU,
        """\
inputs grad, label
for i0 < 4:
    t0: int64 = i1
    t1: int64 = label[i0]
    t2: bool = eq(t0, t1)
    t3: float32 = grad[i0]
    t4: float32 = where(t2, t3, 0.0)
    t5: float32 = reduce_add(t4 for i1 < 10)
    y[i0] = t5
outputs y
--- after ---
inputs grad, label
for i0 < 4:
    t0: int64 = label[i0]
    t1: bool = le(0, t0)
    t2: bool = lt(t0, 10)
    t3: bool = and(t1, t2)
    t4: float32 = grad[i0]
    t5: float32 = add(t4, 0.0)
    t6: float32 = where(t3, t5, 0.0)
    y[i0] = t6
outputs y
""",
    )


def test_a_row_whose_other_terms_are_not_zero_is_summed():
    check_unchanged(fold_one_hot_sums, sum_of_selection(elsewhere=1), GPU)


def test_a_maximum_is_not_its_one_term():
    check_unchanged(fold_one_hot_sums, sum_of_selection(combine="max"), GPU)


def test_a_label_that_varies_along_the_row_may_match_many_times():
    g = GraphBuilder()
    grad, label = g.input("grad", [4]), g.input("label", [4, 10], INT64)
    y = g.reduce("y", [4], [10], lambda i, k: where(index(k).eq(label[i, k]), grad[i], 0))
    check_unchanged(fold_one_hot_sums, g.stages(y), GPU)
