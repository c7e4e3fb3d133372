"""Writes each scalar primitive as a WGSL expression.

WGSL has only bool, i32, u32 and f32. So a narrower integer is held in an i32, a 16-bit float as its
bits in a u32, and an int64 in two words. No tensor has fp64, and a scalar that has is held in fp32.
"""

import math
import struct
from typing import Any

from ruda_fusion.ir.dtypes import BFLOAT16, BOOL, FLOAT16, FLOAT32, INT32, INT64, UINT8, DType
from ruda_fusion.ir.node import Node
from ruda_fusion.trace.call import MIN_NORMAL

_BITWISE = {"and": "{0} & {1}", "or": "{0} | {1}", "xor": "{0} ^ {1}"}
_INTEGERS = _BITWISE | {
    **{op: f"{op}({{0}}, {{1}})" for op in ("max", "min")},
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul": "{0} * {1}",
    "quot": "{0} / {1}",
    # Vulkan leaves `%` undefined for negative numbers, and NVIDIA's driver takes them as unsigned.
    "rem": "{0} - {0} / {1} * {1}",
    "neg": "0 - {0}",
    "abs": "abs({0})",
    "shl": "{0} << u32({1})",
    "shr": "{0} >> u32({1})",
    "lt": "{0} < {1}",
    "le": "{0} <= {1}",
    "eq": "{0} == {1}",
    "ne": "{0} != {1}",
}
_BOOLS = _INTEGERS | {"xor": "{0} != {1}", "lt": "!{0} & {1}", "le": "!{0} | {1}"}
_LONGS = _BITWISE | {
    **{op: f"long_{op}({{0}}, {{1}})" for op in ("add", "sub", "mul", "lt")},
    "max": "select({0}, {1}, long_lt({0}, {1}))",
    "min": "select({1}, {0}, long_lt({0}, {1}))",
    "quot": "long_divide({0}, {1}).xy",
    "rem": "long_divide({0}, {1}).zw",
    "neg": "long_sub(vec2u(), {0})",
    "abs": "long_abs({0})",
    "shl": "long_shl({0}, {1}.x)",
    "shr": "long_shr({0}, {1}.x, u32(i32({0}.y) >> 31u))",
    "le": "!long_lt({1}, {0})",
    "eq": "all({0} == {1})",
    "ne": "any({0} != {1})",
}
_FLOATS = {
    **{op: f"{op}({{0}})" for op in ("abs", "floor", "ceil", "trunc")},
    "add": "plus({0}, {1})",
    "sub": "minus({0}, {1})",
    "mul": "times({0}, {1})",
    "div": "divide({0}, {1})",
    "quick_div": "{0} / {1}",
    "quick_exp": "quick_exp({0})",
    **dict.fromkeys(("tanh", "quick_tanh"), "hyperbolic_tangent({0})"),
    "rem": "remainder({0}, {1})",
    "fma": "times_plus({0}, {1}, {2})",
    "neg": "-{0}",
    "rint": "round({0})",
    "max": "maximum({0}, {1})",
    "min": "minimum({0}, {1})",
    "copysign": "copy_sign({0}, {1})",
    "sqrt": "square_root({0})",
    "sin": "sine({0})",
    "cos": "cosine({0})",
    "lt": "is_less({0}, {1})",
    "le": "is_at_most({0}, {1})",
    "eq": "is_equal({0}, {1})",
    "ne": "!is_equal({0}, {1})",
}


def type_name(dtype: DType) -> str:
    if dtype.is_float:
        return "u32" if dtype.is_half else "f32"
    return {BOOL: "bool", INT64: "vec2u"}.get(dtype, "i32")


def function_name(op: str) -> str:
    """The name of the shader's own function for a primitive of `FUNCTIONS`."""
    return f"precise_{op}"


def constant(value: Any, dtype: DType) -> str:
    """A constant. The driver must not know a zero or a one.

    It would fold `x * 0` for any x, and make a plain sum of `fma(1, x, y)`, which it then reorders.
    """
    if dtype is BOOL:
        return str(value).lower()
    if dtype is INT64:
        return f"vec2u({value & 0xFFFFFFFF}u, {value >> 32 & 0xFFFFFFFF}u)"
    if not dtype.is_float:
        return f"i32({value})"
    if dtype is FLOAT16:
        return f"{int.from_bytes(struct.pack('<e', value), 'little')}u"
    value = FLOAT32.convert(value)
    bits = int.from_bytes(struct.pack("<f", value), "little")
    if dtype is BFLOAT16:
        return f"{bits >> 16}u"
    is_plain = MIN_NORMAL <= abs(value) < math.inf and abs(value) != 1
    return f"{value!r}f" if is_plain else f"bitcast<f32>({bits:#x}u ^ zero)"


def to_bits(value: str, dtype: DType) -> str:
    """A value of at most 4 bytes as a u32. A narrow one may have junk above its own bits."""
    return f"u32({value})" if dtype is BOOL else f"bitcast<u32>({value})"


def from_bits(bits: str, dtype: DType) -> str:
    """The value in the low bits of a u32."""
    spare = 32 - 8 * min(dtype.itemsize, 4)
    if dtype is BOOL:
        return f"((({bits}) & 255u) != 0u)"
    if dtype is UINT8 or dtype.is_half:
        return f"{type_name(dtype)}(({bits}) & {0xFFFFFFFF >> spare}u)"
    whole = f"bitcast<{type_name(dtype)}>({bits})"
    return f"(({whole} << {spare}u) >> {spare}u)" if spare else whole


def primitive(node: Node, args: list[str]) -> str:
    op, source = node.op, node.args[-1].dtype
    if op == "where":
        return f"select({args[2]}, {args[1]}, {args[0]})"
    if op == "cast" and node.dtype is BFLOAT16 and source is FLOAT32 and _is_bfloat16(node.args[0]):
        return f"bitcast<u32>({args[0]}) >> 16u"
    if op == "cast":
        return convert(args[0], source, node.dtype)
    if op == "bitcast":
        return from_bits(to_bits(args[0], source), node.dtype)
    if source.is_float and op not in _FLOATS:
        return f"{function_name(op)}({', '.join(args)})"
    table = _FLOATS if source.is_float else {BOOL: _BOOLS, INT64: _LONGS}.get(source, _INTEGERS)
    text = table[op].format(*args)
    return (
        _wrapped(text, node.dtype) if node.dtype.itemsize < 4 and node.dtype is not BOOL else text
    )


def _is_bfloat16(node: Node) -> bool:
    """Whether an fp32 needs no rounding to become a bf16."""
    if node.op in ("neg", "abs"):
        node = node.args[0]
    return node.op == "cast" and (node.args[0].dtype is BFLOAT16 or node.args[0].dtype.itemsize < 2)


def _wrapped(whole: str, dtype: DType) -> str:
    return whole if dtype is INT32 else from_bits(f"u32({whole})", dtype)


def convert(value: str, source: DType, dtype: DType) -> str:
    if source.is_half:
        wide = f"from_float16({value})" if source is FLOAT16 else f"bitcast<f32>({value} << 16u)"
        return convert(wide, FLOAT32, dtype)
    if dtype.is_half:
        return f"to_{dtype}({convert(value, source, FLOAT32)})"
    if dtype is BOOL:
        table = _FLOATS if source.is_float else _LONGS if source is INT64 else _INTEGERS
        return table["ne"].format(value, constant(0, source))
    if dtype.is_float:
        # A driver would turn a product with a bool into a selection, which drops a NaN.
        wide = f"long_to_float({value})" if source is INT64 else f"f32({value})"
        return wide if source.is_float else f"opaque({wide})"
    if dtype is INT64:
        return f"long_from_float({value})" if source.is_float else f"long_of(i32({value}))"
    return _wrapped(f"i32({value}.x)" if source is INT64 else f"i32({value})", dtype)
