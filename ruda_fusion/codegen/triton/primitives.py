"""Writes each scalar primitive as a Triton expression.

Triton's own fp32 `/`, `sqrt` and `exp` are approximate, so exact forms are used in their place. A
primitive that no table lists is a call to libdevice.
"""

import math
import struct
from typing import Any

from ruda_fusion.ir.dtypes import BFLOAT16, BOOL, FLOAT32, FLOAT64, INT32, INT64, DType
from ruda_fusion.ir.node import Node

_OPERATORS = {
    "add": "+",
    "sub": "-",
    "mul": "*",
    "quot": "//",
    "rem": "%",
    "and": "&",
    "or": "|",
    "xor": "^",
    "shl": "<<",
    "shr": ">>",
    "lt": "<",
    "le": "<=",
    "eq": "==",
    "ne": "!=",
}
# Format strings by primitive. The later tables override this one for some operand types.
_ANY_TYPE = {
    **{op: f"{{0}} {symbol} {{1}}" for op, symbol in _OPERATORS.items()},
    "neg": "-{0}",
    "abs": "tl.abs({0})",
    "max": "tl.maximum({0}, {1})",
    "min": "tl.minimum({0}, {1})",
    **{
        op: f"{op}({{0}}, {{1}}, {{2}})"
        for op in ("field", "fma_bfloat16_pair", "fma_float16_pair")
    },
    "twice": "twice({0})",
    "philox": "philox({0}, {1}, {2}, {3}, {4}, {5})",
    "where": "tl.where({0}, {1}, {2})",
}
_FLOATS = _ANY_TYPE | {
    # Triton's negation subtracts from zero, which loses the sign of zero.
    "neg": "{0} * -1.0",
    "max": "maximum({0}, {1})",
    "min": "minimum({0}, {1})",
    "div": "{0} / {1}",
    "quick_div": "{0} / {1}",
    "quick_exp": "libdevice.exp({0})",
    "rem": "libdevice.fmod({0}, {1})",
    "fma": "tl.fma({0}, {1}, {2})",
}
_FLOAT32 = _FLOATS | {
    "sqrt": "tl.sqrt_rn({0})",
    "quick_div": "quick_div({0}, {1})",
    "round_bfloat16": "round_bfloat16({0})",
    **{
        name: f"{name}({{0}})"
        for name in ("quick_exp", "quick_log", "quick_tanh", "quick_sin", "quick_cos")
    },
}
_BOOLS = _ANY_TYPE | {
    "lt": "{0}.to(tl.int8) < {1}.to(tl.int8)",
    "le": "{0}.to(tl.int8) <= {1}.to(tl.int8)",
}

# The helper function that combines two values, for each kind of reduction.
COMBINERS = {
    "add": "add",
    "mul": "multiply",
    "max": "maximum",
    "min": "minimum",
    "logaddexp": "logaddexp",
}


def type_name(dtype: DType) -> str:
    return "tl.int1" if dtype is BOOL else f"tl.{dtype}"


def signature_name(dtype: DType) -> str:
    """Return a type's name in a kernel signature, such as `fp32`. A bool is stored as a byte."""
    name = "int8" if dtype is BOOL else dtype.name
    for long, short in (("uint", "u"), ("int", "i"), ("bfloat", "bf"), ("float", "fp")):
        name = name.replace(long, short)
    return name


def constant(value: Any, dtype: DType) -> str:
    """Return a constant of this type. Infinities, NaN and -0.0 are written as their bits."""
    if dtype.is_half:
        return f"{constant(value, FLOAT32)}.to({type_name(dtype)})"
    negative_zero = value == 0 and math.copysign(1, value) < 0
    if math.isfinite(value) and not negative_zero:
        return f"tl.full([], {value!r}, {type_name(dtype)})"
    letters, integer = ("dq", INT64) if dtype is FLOAT64 else ("fi", INT32)
    (bits,) = struct.unpack(letters[1], struct.pack(letters[0], value))
    return f"{constant(bits, integer)}.to({type_name(dtype)}, bitcast=True)"


def primitive(node: Node, args: list[str], lanes: int = 1, threads: int = 1) -> str:
    """Return the expression for a node, whose result has `lanes` lanes shared by `threads`."""
    operand = node.args[-1].dtype
    if node.op == "cast" and lanes > 1 and operand is BFLOAT16:
        return f"from_bfloat16({args[0]})"
    if node.op == "cast" and lanes > 1 and operand is FLOAT32 and node.dtype.is_half:
        return f"to_{node.dtype}({args[0]})"
    if node.op == "cast":
        return f"{args[0]}.to({type_name(node.dtype)})"
    if node.op == "bitcast":
        source = f"{args[0]}.to(tl.int8)" if operand is BOOL else args[0]
        if node.dtype is BOOL:
            return f"{source} != 0"
        return f"{source}.to({type_name(node.dtype)}, bitcast=True)"
    if node.op == "div" and operand is FLOAT32:
        return f"divide{min(4, max(1, lanes // threads))}({args[0]}, {args[1]})"
    table = _FLOATS if operand.is_float else _BOOLS if operand is BOOL else _ANY_TYPE
    template = (_FLOAT32 if operand is FLOAT32 else table).get(node.op)
    return template.format(*args) if template else f"libdevice.{node.op}({', '.join(args)})"
