"""The pass `pack_narrow_accesses` alone, on printed IR."""

from ruda_fusion.ir.dtypes import INT8, INT16, INT32
from ruda_fusion.passes import pack_narrow_accesses
from tests.passes.graphs import GPU, MANY, GraphBuilder, check, check_unchanged


def test_neighbours_are_loaded_as_words_and_the_loop_is_unrolled_to_fill_words():
    g = GraphBuilder()
    x = g.input("x", [MANY, 4], INT16)
    check(
        pack_narrow_accesses,
        g.kernels(g.compute("y", [MANY], lambda i: x[i, 0] + x[i, 1])),
        GPU,
        """\
inputs x
kernel i0 < 1000000:
    t0: int16 = x[4*i0]
    t1: int16 = x[4*i0 + 1]
    t2: int16 = add(t0, t1)
    y[i0] = t2
outputs y
--- after ---
inputs x
kernel i0 < 500000:
    t0: int32 = x[4*i0]
    t1: int16 = cast(t0)
    t2: int32 = shr(t0, 16)
    t3: int16 = cast(t2)
    t4: int16 = add(t1, t3)
    t5: int32 = cast(t4)
    t6: int32 = and(t5, 65535)
    t7: int32 = x[4*i0 + 2]
    t8: int16 = cast(t7)
    t9: int32 = shr(t7, 16)
    t10: int16 = cast(t9)
    t11: int16 = add(t8, t10)
    t12: int32 = cast(t11)
    t13: int32 = and(t12, 65535)
    t14: int32 = shl(t13, 16)
    t15: int32 = or(t6, t14)
    y[i0] = t15
outputs y
""",
    )


def test_neighbours_are_stored_as_one_word():
    g = GraphBuilder()
    x, out = g.input("x", [MANY], INT32), g.input("out", [MANY, 8], INT16)
    first = g.update("first", out, [MANY], lambda i: x[i].to(INT16), at=lambda i: (i, 0))
    second = g.update("second", first, [MANY], lambda i: (-x[i]).to(INT16), at=lambda i: (i, 1))
    check(
        pack_narrow_accesses,
        g.one_kernel(second),
        GPU,
        """\
inputs x, out
kernel i0 < 1000000:
    t0: int32 = x[i0]
    t1: int16 = cast(t0)
    first[8*i0] = t1  (in place of out)
    t3: int32 = neg(t0)
    t4: int16 = cast(t3)
    second[8*i0 + 1] = t4  (in place of first)
outputs second
--- after ---
inputs x, out
kernel i0 < 1000000:
    t0: int32 = x[i0]
    t1: int16 = cast(t0)
    t2: int32 = cast(t1)
    t3: int32 = and(t2, 65535)
    t4: int32 = neg(t0)
    t5: int16 = cast(t4)
    t6: int32 = cast(t5)
    t7: int32 = and(t6, 65535)
    t8: int32 = shl(t7, 16)
    t9: int32 = or(t3, t8)
    second[4*i0] = t9  (in place of first)
outputs second
""",
    )


def test_stores_that_fill_only_part_of_a_word_stay_narrow():
    """A word would overwrite the two bytes that the program leaves alone."""
    g = GraphBuilder()
    x, out = g.input("x", [MANY], INT32), g.input("out", [MANY, 16], INT8)
    first = g.update("first", out, [MANY], lambda i: x[i].to(INT8), at=lambda i: (i, 0))
    second = g.update("second", first, [MANY], lambda i: x[i].to(INT8), at=lambda i: (i, 1))
    check_unchanged(pack_narrow_accesses, g.one_kernel(second), GPU)


def test_a_plain_stream_is_left_alone():
    g = GraphBuilder()
    x = g.input("x", [MANY], INT16)
    check_unchanged(pack_narrow_accesses, g.kernels(g.compute("y", [MANY], lambda i: -x[i])), GPU)
