"""Element types, named as PyTorch and numpy name them."""

import math
import struct
from dataclasses import dataclass
from enum import IntEnum

Number = bool | int | float


class Kind(IntEnum):
    """The category of a type, in the order of type promotion."""

    BOOL = 0
    INT = 1
    FLOAT = 2
    COMPLEX = 3


@dataclass(frozen=True, eq=False)
class DType:
    """An element type, with its size in bytes and its range. Each has a single instance."""

    name: str
    kind: Kind
    itemsize: int
    lowest: Number = -math.inf
    highest: Number = math.inf

    def __repr__(self) -> str:
        return self.name

    @property
    def is_float(self) -> bool:
        return self.kind is Kind.FLOAT

    @property
    def is_integral(self) -> bool:
        """Whether it is an integer type or bool, so that its sums are exact in any order."""
        return self.kind <= Kind.INT

    @property
    def is_complex(self) -> bool:
        return self.kind is Kind.COMPLEX

    @property
    def part(self) -> "DType":
        """The type of the real part."""
        return {COMPLEX64: FLOAT32, COMPLEX128: FLOAT64}.get(self, self)

    @property
    def is_half(self) -> bool:
        return self.is_float and self.itemsize == 2

    @property
    def compute(self) -> "DType":
        """The type in which PyTorch does arithmetic on elements of this type."""
        return FLOAT32 if self.is_half else self

    def holds(self, other: "DType") -> bool:
        """Whether every value of `other` converts to this type exactly."""
        if self is other or other is BOOL:
            return True
        if self.is_complex or other.is_complex:
            return self.is_complex and self.part.holds(other.part)
        if self.is_float:
            return self.itemsize > other.itemsize
        return self.lowest <= other.lowest and other.highest <= self.highest

    def convert(self, value: Number) -> Number:
        """The value as a C cast to this type leaves it."""
        if self is BOOL:
            return bool(value)
        if self.kind is Kind.INT:
            return (int(value) - self.lowest) % 2 ** (8 * self.itemsize) + self.lowest
        if self.is_complex or self is FLOAT64 or not math.isfinite(value):
            return float(value)
        value = _round("f", value)
        if self is BFLOAT16:
            (bits,) = struct.unpack("I", struct.pack("f", value))
            # Round to nearest, ties to even.
            bits = (bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000
            return struct.unpack("f", struct.pack("I", bits))[0]
        return _round("e", value) if self is FLOAT16 else value


def _round(code: str, value: Number) -> float:
    """The value rounded to the float that `struct` calls `code`, or infinity on overflow."""
    try:
        return struct.unpack(f"<{code}", struct.pack(f"<{code}", float(value)))[0]
    except OverflowError:
        return math.copysign(math.inf, value)


def _signed(bits: int) -> DType:
    return DType(f"int{bits}", Kind.INT, bits // 8, -(2 ** (bits - 1)), 2 ** (bits - 1) - 1)


BOOL = DType("bool", Kind.BOOL, 1, False, True)
UINT8 = DType("uint8", Kind.INT, 1, 0, 255)
INT8, INT16, INT32, INT64 = map(_signed, (8, 16, 32, 64))
FLOAT16 = DType("float16", Kind.FLOAT, 2)
BFLOAT16 = DType("bfloat16", Kind.FLOAT, 2)
FLOAT32 = DType("float32", Kind.FLOAT, 4)
FLOAT64 = DType("float64", Kind.FLOAT, 8)
# Only lowering computes with these. It splits them into their parts before the passes run.
COMPLEX64 = DType("complex64", Kind.COMPLEX, 8)
COMPLEX128 = DType("complex128", Kind.COMPLEX, 16)

DTYPES = (BOOL, UINT8, INT8, INT16, INT32, INT64, FLOAT16, BFLOAT16, FLOAT32, FLOAT64)


def complex_of(part: DType) -> DType:
    return COMPLEX128 if part is FLOAT64 else COMPLEX64


def promote(a: DType, b: DType) -> DType:
    """The narrowest type of the higher kind that holds every operand of that kind."""
    if a.is_complex or b.is_complex:
        return complex_of(promote(a.part, b.part))
    if a.kind != b.kind:
        return a if a.kind > b.kind else b
    return next(t for t in DTYPES if t.kind == a.kind and t.holds(a) and t.holds(b))
