"""The vector math functions that kernels call: Sleef's, where PyTorch exports them.

Where it does not, a kernel calls the scalar function of the C library.
"""

import ctypes
import functools

import torch

from ruda_fusion.ir.dtypes import FLOAT32, FLOAT64, DType

# The Sleef functions that we use, with their error bounds in tenths of an ulp. Sleef's other
# functions are accurate only on a part of their range.
_ERROR_BOUNDS = {
    **dict.fromkeys(("sin", "cos", "tan", "asin", "acos", "atan", "atan2"), 35),
    **dict.fromkeys(("exp", "exp2", "expm1", "log", "log2", "log10", "pow"), 10),
    **dict.fromkeys(("tanh", "atanh", "erf"), 10),
}
_VECTOR_BYTES = 16, 32
_PURE = "memory(none) nounwind willreturn"


@functools.cache
def symbols() -> dict[str, int]:
    """Return the address of each Sleef function that this build of PyTorch exports."""
    library = ctypes.CDLL(torch._C.__file__)
    names = (
        s
        for name in _ERROR_BOUNDS
        for t in (FLOAT32, FLOAT64)
        for s in _sleef_names(name, t).values()
    )
    found = (name for name in names if hasattr(library, name))
    return {name: ctypes.cast(library[name], ctypes.c_void_p).value or 0 for name in found}


def vector_forms(name: str, dtype: DType) -> dict[int, str]:
    """Return the exported symbols of a function, by their number of lanes."""
    forms = _sleef_names(name, dtype) if name in _ERROR_BOUNDS else {}
    return {lanes: symbol for lanes, symbol in forms.items() if symbol in symbols()}


def _sleef_names(name: str, dtype: DType) -> dict[int, str]:
    letter = "f" if dtype is FLOAT32 else "d"
    counts = (size // dtype.itemsize for size in _VECTOR_BYTES)
    return {lanes: f"Sleef_{name}{letter}{lanes}_u{_ERROR_BOUNDS[name]}" for lanes in counts}


def definition(name: str, kind: str, arity: int, forms: dict[int, str]) -> str:
    """Return a scalar function that LLVM's vectorizer may replace by the vector `forms`.

    The scalar function calls a vector form too, so that a loop's tail gives the same bits.
    """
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
        # Without a use, the declaration would be dropped before the vectorizer runs.
        lines.append(f"@{symbol}.kept = global ptr @{symbol}")
    return "\n".join(lines)
