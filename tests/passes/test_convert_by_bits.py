"""The pass `convert_by_bits` alone, on printed IR."""

from ruda_fusion.ir.dtypes import FLOAT32, INT8, INT32, UINT8
from ruda_fusion.ir.node import apply
from ruda_fusion.passes import convert_by_bits
from tests.passes.graphs import CPU, GPU, GraphBuilder, check, check_unchanged


def to_float(dtype):
    g = GraphBuilder()
    x = g.input("x", [8], dtype)
    return g.kernels(g.compute("y", [8], lambda i: x[i].to(FLOAT32)))


def test_a_byte_is_added_to_the_bits_of_a_magic_number():
    """1262485504 is the bits of the float 12582912.0, whose last bit counts one."""
    check(
        convert_by_bits,
        to_float(UINT8),
        GPU,
        """\
inputs x
kernel i0 < 8:
    t0: uint8 = x[i0]
    t1: float32 = cast(t0)
    y[i0] = t1
outputs y
--- after ---
inputs x
kernel i0 < 8:
    t0: uint8 = x[i0]
    t1: int32 = cast(t0)
    t2: int32 = add(t1, 1262485504)
    t3: float32 = bitcast(t2)
    t4: float32 = sub(t3, 12582912.0)
    y[i0] = t4
outputs y
""",
    )


def test_a_byte_of_a_word_is_converted_where_it_lies():
    """65280 masks the second byte, whose lowest bit counts one in a float of 2**15."""
    g = GraphBuilder()
    words = g.input("words", [8], INT32)
    y = g.compute("y", [8], lambda i: apply("shr", words[i], 8).to(INT8).to(FLOAT32))
    check(
        convert_by_bits,
        g.kernels(y),
        GPU,
        """\
inputs words
kernel i0 < 8:
    t0: int32 = words[i0]
    t1: int32 = shr(t0, 8)
    t2: int8 = cast(t1)
    t3: float32 = cast(t2)
    y[i0] = t3
outputs y
--- after ---
inputs words
kernel i0 < 8:
    t0: int32 = words[i0]
    t1: int32 = field(t0, 65280, 1191215104)
    t2: float32 = bitcast(t1)
    t3: float32 = sub(t2, 32896.0)
    y[i0] = t3
outputs y
""",
    )


def test_an_integer_wider_than_the_mantissa_is_converted_as_usual():
    check_unchanged(convert_by_bits, to_float(INT32), GPU)


def test_a_target_without_half_arithmetic_is_left_alone():
    check_unchanged(convert_by_bits, to_float(UINT8), CPU)
