"""The pass `unpack_in_pairs` alone, on printed IR."""

from ruda_fusion.ir.dtypes import BFLOAT16, INT32
from ruda_fusion.ir.node import apply
from ruda_fusion.passes import unpack_in_pairs
from tests.passes.graphs import CPU, GPU, GraphBuilder, check, check_unchanged


def field(word, start, width):
    """The signed integer in `width` bits of a word, from bit `start`."""
    return apply("shr", apply("shl", word, 32 - start - width), 32 - width)


def two_fields(width):
    """Converts the lowest field of each half of a word to bfloat16, and scales both."""
    g = GraphBuilder()
    words, scale = g.input("words", [8], INT32), g.input("scale", [8], BFLOAT16)
    low = g.compute("low", [8], lambda i: field(words[i], 0, width).to(BFLOAT16) * scale[i])
    high = g.compute("high", [8], lambda i: field(words[i], 16, width).to(BFLOAT16) * scale[i])
    return g.one_kernel(low, high)


def test_the_two_halves_of_a_word_are_unpacked_and_scaled_together():
    """0x000f000f masks the fields. 0x43084308 flips their signs and makes each 136 + field."""
    check(
        unpack_in_pairs,
        two_fields(width=4),
        GPU,
        """\
inputs words, scale
kernel i0 < 8:
    t0: int32 = words[i0]
    t1: int32 = shl(t0, 28)
    t2: int32 = shr(t1, 28)
    t3: bfloat16 = cast(t2)
    t4: bfloat16 = scale[i0]
    t5: bfloat16 = mul(t3, t4)
    low[i0] = t5
    t7: int32 = shl(t0, 12)
    t8: int32 = shr(t7, 28)
    t9: bfloat16 = cast(t8)
    t10: bfloat16 = mul(t9, t4)
    high[i0] = t10
outputs low, high
--- after ---
inputs words, scale
kernel i0 < 8:
    t0: int32 = words[i0]
    t1: int32 = field(t0, 983055, 1124614920)
    t2: int32 = fma_bfloat16_pair(t1, 1065369472, -1022835960)
    t3: bfloat16 = scale[i0]
    t4: int16 = bitcast(t3)
    t5: int32 = cast(t4)
    t6: int32 = twice(t5)
    t7: int32 = fma_bfloat16_pair(t2, t6, -2147450880)
    t8: int16 = cast(t7)
    t9: bfloat16 = bitcast(t8)
    low[i0] = t9
    t11: int32 = shr(t7, 16)
    t12: int16 = cast(t11)
    t13: bfloat16 = bitcast(t12)
    high[i0] = t13
outputs low, high
""",
    )


def test_a_field_wider_than_the_mantissa_is_converted_as_usual():
    check_unchanged(unpack_in_pairs, two_fields(width=8), GPU)


def test_a_field_that_straddles_the_halves_is_converted_as_usual():
    g = GraphBuilder()
    words = g.input("words", [8], INT32)
    check_unchanged(
        unpack_in_pairs,
        g.kernels(g.compute("y", [8], lambda i: field(words[i], 14, 4).to(BFLOAT16))),
        GPU,
    )


def test_a_target_without_half_arithmetic_is_left_alone():
    check_unchanged(unpack_in_pairs, two_fields(width=4), CPU)
