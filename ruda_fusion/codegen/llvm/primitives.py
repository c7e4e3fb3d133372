"""Writes each scalar primitive as LLVM instructions. A 16-bit float is held as its bits.

Masked lanes compute on junk, so no instruction here may trap or produce LLVM's `poison`.
"""

import struct
from typing import Any

from ruda_fusion.codegen.llvm import library
from ruda_fusion.codegen.llvm.function import FunctionBuilder
from ruda_fusion.codegen.mathematics import FUNCTIONS
from ruda_fusion.ir.dtypes import BFLOAT16, BOOL, FLOAT16, FLOAT32, FLOAT64, INT16, INT32, DType
from ruda_fusion.ir.node import COMPARISONS, PRIMITIVES, Node, apply, where

_FLOAT_INSTRUCTIONS = {
    **{op: f"f{op}" for op in ("add", "sub", "mul", "div", "neg")},
    **{"quick_div": "fdiv", "lt": "fcmp olt", "le": "fcmp ole", "eq": "fcmp oeq", "ne": "fcmp une"},
}
_INTRINSICS = {
    **{op: op for op in ("floor", "ceil", "trunc", "rint", "fma", "sqrt", "copysign")},
    "abs": "fabs",
}
# The float primitives that never become a call.
_INLINE = {*_FLOAT_INSTRUCTIONS, *_INTRINSICS, "max", "min", "rsqrt", "where", "cast", "bitcast"}


def type_name(dtype: DType, lanes: int = 1) -> str:
    name = {FLOAT32: "float", FLOAT64: "double", BOOL: "i1"}.get(dtype, f"i{8 * dtype.itemsize}")
    return _vector_of(name, lanes)


def _vector_of(kind: str, lanes: int) -> str:
    return kind if lanes == 1 else f"<{lanes} x {kind}>"


def storage_type_name(dtype: DType) -> str:
    """Return the LLVM type of an element in memory, where a bool is a byte."""
    return "i8" if dtype is BOOL else type_name(dtype)


def constant(value: Any, dtype: DType) -> str:
    if dtype.is_half:
        packed = struct.pack("<e", value) if dtype is FLOAT16 else struct.pack("<f", value)[2:]
        return str(int.from_bytes(packed, "little", signed=True))
    return f"0x{struct.pack('>d', value).hex()}" if dtype.is_float else str(int(value))


def is_scalar_call(node: Node) -> bool:
    """Whether the node becomes a call to the C library, which cannot be vectorized."""
    if node.op not in PRIMITIVES or node.op in _INLINE or not node.dtype.is_float:
        return False
    ours = node.op in FUNCTIONS and node.dtype is FLOAT32
    return not ours and not library.vector_forms(_library_name(node), node.dtype)


def _library_name(node: Node) -> str:
    return "fmod" if node.op == "rem" else node.op.removeprefix("quick_")


def expansion(node: Node) -> Node | None:
    """Return the node in simpler primitives if LLVM lacks its primitive, and else None."""
    op, dtype, (a, *rest) = node.op, node.dtype, node.args
    if op in FUNCTIONS and dtype is FLOAT32:
        return FUNCTIONS[op](a)
    if op == "rsqrt":
        return 1 / apply("sqrt", a)
    if op in ("max", "min"):
        keeps = a > rest[0] if op == "max" else a < rest[0]
        return where(keeps | a.ne(a) if dtype.is_float else keeps, a, rest[0])
    if op in ("neg", "abs") and not dtype.is_float:
        return 0 - a if op == "neg" else where(a < 0, 0 - a, a)
    if op == "cast" and a.dtype is BFLOAT16:
        return apply("shl", a.bitcast(INT16).to(INT32), 16).bitcast(FLOAT32)
    if op == "cast" and dtype is BFLOAT16:
        bits = a.bitcast(INT32)
        rounded = apply("shr", bits + 0x7FFF + (apply("shr", bits, 16) & 1), 16)
        return where(a.ne(a), 0x7FC0, rounded).to(INT16).bitcast(BFLOAT16)
    return None


def primitive(code: FunctionBuilder, node: Node, args: list[str], lanes: int = 1) -> str:
    """With `lanes` the operands are vectors, which no library call or integer division takes."""
    op, operand = node.op, node.args[-1].dtype
    kind, listed = type_name(operand, lanes), ", ".join(args)
    if op == "where":
        test = f"{type_name(BOOL, lanes)} {args[0]}"
        return code.assign(f"select {test}, {kind} {args[1]}, {kind} {args[2]}")
    if op == "cast" or (op == "bitcast" and BOOL in (operand, node.dtype)):
        return convert(code, args[0], operand, node.dtype, lanes)
    if op == "bitcast":
        return code.assign(f"bitcast {kind} {args[0]} to {type_name(node.dtype, lanes)}")
    if not operand.is_float:
        return _integer_primitive(code, op, operand, lanes, *args)
    if op in _FLOAT_INSTRUCTIONS:
        return code.assign(f"{_FLOAT_INSTRUCTIONS[op]} {kind} {listed}")
    if op in _INTRINSICS:
        suffix = f"v{lanes}" * (lanes > 1) + f"f{8 * operand.itemsize}"
        return code.call(f"llvm.{_INTRINSICS[op]}.{suffix}", kind, *args)
    name = _library_name(node)
    if forms := library.vector_forms(name, operand):
        own = f"{name}.{kind}"
        return code.call(own, kind, *args, text=library.definition(own, kind, len(args), forms))
    return code.call(name + "f" * (operand is FLOAT32), kind, *args)


def _integer_primitive(
    code: FunctionBuilder, op: str, dtype: DType, lanes: int, a: str, b: str
) -> str:
    kind, sign = type_name(dtype, lanes), "s" if dtype.lowest else "u"
    if op in COMPARISONS:
        predicate = sign + op if op in ("lt", "le") else op
        return code.assign(f"icmp {predicate} {kind} {a}, {b}")
    if op in ("shl", "shr"):
        most = 8 * dtype.itemsize - 1
        mask = most if lanes == 1 else f"splat ({type_name(dtype)} {most})"
        count = code.assign(f"and {kind} {b}, {mask}")
        shift = "shl" if op == "shl" else "ashr" if dtype.lowest else "lshr"
        return code.assign(f"{shift} {kind} {a}, {count}")
    if op not in ("quot", "rem"):
        return code.assign(f"{op} {kind} {a}, {b}")
    # Dividing by 0 traps, and so does dividing the lowest number by -1. For those two divisors
    # the quotient is taken to be `a * b`, and the remainder 0.
    above = code.assign(f"add {kind} {b}, {int(sign == 's')}")
    special = code.assign(f"icmp ule {kind} {above}, {int(sign == 's')}")
    safe = code.assign(f"select i1 {special}, {kind} 1, {kind} {b}")
    if op == "rem":
        return code.assign(f"{sign}rem {kind} {a}, {safe}")
    quotient, product = (
        code.assign(f"{o} {kind} {a}, {x}") for o, x in ((f"{sign}div", safe), ("mul", b))
    )
    return code.assign(f"select i1 {special}, {kind} {product}, {kind} {quotient}")


def convert(code: FunctionBuilder, value: str, source: DType, dtype: DType, lanes: int = 1) -> str:
    old, new, half = type_name(source, lanes), type_name(dtype, lanes), _vector_of("half", lanes)
    if source is FLOAT16:
        return code.assign(
            f"fpext {half} {code.assign(f'bitcast {old} {value} to {half}')} to {new}"
        )
    if dtype is FLOAT16:
        rounded = code.assign(f"fptrunc {old} {value} to {half}")
        return code.assign(f"bitcast {half} {rounded} to {new}")
    if dtype is BOOL:
        test = "fcmp une" if source.is_float else "icmp ne"
        return code.assign(f"{test} {old} {value}, zeroinitializer")
    if source.is_float and not dtype.is_float:
        # Convert through at least 32 bits, as a C compiler does.
        wide = dtype if dtype.itemsize >= 4 else INT32
        whole = code.assign(f"fptosi {old} {value} to {type_name(wide, lanes)}")
        frozen = code.assign(f"freeze {type_name(wide, lanes)} {whole}")
        return convert(code, frozen, wide, dtype, lanes)
    if old == new:
        return value
    grows = source is BOOL or dtype.itemsize > source.itemsize
    if source.is_float:
        instruction = "fpext" if grows else "fptrunc"
    elif dtype.is_float:
        instruction = "sitofp" if source.lowest else "uitofp"
    else:
        instruction = "trunc" if not grows else "sext" if source.lowest else "zext"
    return code.assign(f"{instruction} {old} {value} to {new}")
