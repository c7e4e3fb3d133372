"""The pass `split_cat` alone, on printed IR."""

from ruda_fusion.ir.node import inside, where
from ruda_fusion.passes import split_cat
from tests.passes.graphs import GPU, MANY, GraphBuilder, check, check_unchanged


def cat_of_four_rows(length):
    g = GraphBuilder()
    rows = [g.input(name, [length]) for name in "abcd"]

    def element(i, j):
        a, b, c, d = (row[j] for row in rows)
        return where(inside([-i]), a, where(inside([1 - i]), b, where(inside([2 - i]), c, d)))

    return g.kernels(g.compute("y", [4, length], element))


def test_each_piece_of_a_large_cat_is_a_part_with_no_selection():
    check(
        split_cat,
        cat_of_four_rows(MANY),
        GPU,
        """\
inputs a, b, c, d
kernel i0 < 4, i1 < 1000000:
    t0: bool = -i0 >= 0
    t1: float32 = a[i1]
    t2: bool = -i0 + 1 >= 0
    t3: float32 = b[i1]
    t4: bool = -i0 + 2 >= 0
    t5: float32 = c[i1]
    t6: float32 = d[i1]
    t7: float32 = where(t4, t5, t6)
    t8: float32 = where(t2, t3, t7)
    t9: float32 = where(t0, t1, t8)
    y[1000000*i0 + i1] = t9
outputs y
--- after ---
inputs a, b, c, d
in one launch:
  kernel i0 < 1, i1 < 1000000:
      t0: float32 = a[i1]
      y[1000000*i0 + i1] = t0
  kernel i0 < 1, i1 < 1000000:
      t0: float32 = b[i1]
      y[1000000*i0 + i1 + 1000000] = t0
  kernel i0 < 1, i1 < 1000000:
      t0: float32 = c[i1]
      y[1000000*i0 + i1 + 2000000] = t0
  kernel i0 < 1, i1 < 1000000:
      t0: float32 = d[i1]
      y[1000000*i0 + i1 + 3000000] = t0
outputs y
""",
    )


def test_a_small_cat_is_left_alone():
    check_unchanged(split_cat, cat_of_four_rows(100), GPU)


def test_a_reduction_across_the_pieces_is_not_cut():
    g = GraphBuilder()
    a, b = g.input("a", [10 * MANY]), g.input("b", [10 * MANY])

    def term(i, j):
        return where(inside([-i]), a[j], where(inside([i - 2, 2 - i]), b[j], 0))

    check_unchanged(split_cat, g.kernels(g.reduce("y", [], [4, 10 * MANY], term)), GPU)
