"""Functions that a kernel calls: PyTorch's own vector ones, if it exports them, and else C's."""

import ctypes
import functools

import torch

from ruda_fusion.ir.dtypes import FLOAT32, FLOAT64, DType

# Sleef's error bounds, in tenths of an ulp. Its others are right only on a part of their range.
_BOUNDS = {
    **dict.fromkeys(("sin", "cos", "tan", "asin", "acos", "atan", "atan2"), 35),
    **dict.fromkeys(("exp", "exp2", "expm1", "log", "log2", "log10", "pow"), 10),
    **dict.fromkeys(("tanh", "atanh", "erf"), 10),
}
_VECTOR_BYTES = 16, 32
_PURE = "memory(none) nounwind willreturn"


@functools.cache
def symbols() -> dict[str, int]:
    """Those that this build of PyTorch exports, with their addresses."""
    library = ctypes.CDLL(torch._C.__file__)
    names = (s for name in _BOUNDS for t in (FLOAT32, FLOAT64) for s in _forms(name, t).values())
    found = (name for name in names if hasattr(library, name))
    return {name: ctypes.cast(library[name], ctypes.c_void_p).value or 0 for name in found}


def vector_forms(name: str, dtype: DType) -> dict[int, str]:
    """A function's symbols, by their lanes."""
    forms = _forms(name, dtype) if name in _BOUNDS else {}
    return {lanes: symbol for lanes, symbol in forms.items() if symbol in symbols()}


def _forms(name: str, dtype: DType) -> dict[int, str]:
    letter = "f" if dtype is FLOAT32 else "d"
    counts = (size // dtype.itemsize for size in _VECTOR_BYTES)
    return {lanes: f"Sleef_{name}{letter}{lanes}_u{_BOUNDS[name]}" for lanes in counts}


def definition(name: str, kind: str, arity: int, forms: dict[int, str]) -> str:
    """A scalar function that LLVM may replace by these. It calls one too, and so gives its bits."""
    fewest = min(forms)
    vector, names = f"<{fewest} x {kind}>", "xy"[:arity]
    variants = (f"_ZGV_LLVM_N{n}{'v' * arity}_{name}({symbol})" for n, symbol in forms.items())
    lines = [
        f"define {kind} @{name}({', '.join(f'{kind} %{x}' for x in names)}) noinline {_PURE}",
        f'    "vector-function-abi-variant"="{",".join(variants)}" {{',
        *(
            f"  %{x}s = insertelement {vector} splat ({kind} 0.5), {kind} %{x}, i64 0"
            for x in names
        ),
        f"  %all = call {vector} @{forms[fewest]}({', '.join(f'{vector} %{x}s' for x in names)})",
        f"  %first = extractelement {vector} %all, i64 0",
        f"  ret {kind} %first",
        "}",
    ]
    for lanes, symbol in forms.items():
        vector = f"<{lanes} x {kind}>"
        lines.append(f"declare {vector} @{symbol}({', '.join([vector] * arity)}) {_PURE}")
        # Or it would be dropped as unused before the loops become vectors.
        lines.append(f"@{symbol}.kept = global ptr @{symbol}")
    return "\n".join(lines)
