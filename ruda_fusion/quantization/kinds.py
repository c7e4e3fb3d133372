"""The number formats that `kind` can name, and how narrow ones are packed into 32-bit words."""

from dataclasses import dataclass

import torch
from torch import Tensor

WORD_BITS = 32


@dataclass(frozen=True)
class NumberFormat:
    """An integer or float format of `bits` bits, whose values reach up to `largest`."""

    bits: int
    largest: float
    # The type of a stored value or, below 8 bits, of a word of packed values.
    stored: torch.dtype
    # This is zero for an integer format.
    exponent_bits: int = 0
    # The search for a block's scale tries the scales that take its peak, the element of the largest
    # magnitude, to each of these numbers. One beyond the format's range clips the peak a little.
    peak_targets: tuple[float, ...] = ()

    @property
    def per_word(self) -> int:
        return WORD_BITS // self.bits if self.bits < 8 else 1

    @property
    def lowest(self) -> float:
        """The least value. Packed integers use the one that two's complement has to spare."""
        return -self.largest - (self.bits < 8 and not self.exponent_bits)

    def nearest(self, scaled: Tensor) -> Tensor:
        """Return the nearest values of a packed format, as floats."""
        scaled = scaled.clamp(self.lowest, self.largest)
        if not self.exponent_bits:
            return scaled.round()
        size = scaled.abs()
        step = torch.where(size < 2, 0.5, torch.where(size < 4, 1.0, 2.0))
        return (scaled / step).round() * step

    def encode(self, scaled: Tensor) -> Tensor:
        """Round to the format's nearest values, ties to even, and pack along the last axis."""
        scaled = scaled.clamp(self.lowest, self.largest)
        if self.per_word == 1:
            return (scaled if self.exponent_bits else scaled.round()).to(self.stored)
        return self.pack(_to_e2m1(scaled) if self.exponent_bits else scaled.round().int())

    def decode(self, values: Tensor, length: int) -> Tensor:
        """Return the numbers that stored values stand for, in a type that holds them exactly."""
        if self.per_word > 1:
            values = self.unpack(values, length)
        if not self.exponent_bits:
            return values
        # Move the small float's fields into those of an fp16, then correct the exponent's bias.
        codes = values if self.per_word > 1 else values.view(torch.int8)
        codes, mantissa_bits = codes.to(torch.int16), self.bits - 1 - self.exponent_bits
        size = (codes & 2 ** (self.bits - 1) - 1) << 10 - mantissa_bits
        half = (size | codes & -(2**15)).view(torch.float16)
        return half * 2.0 ** (16 - 2 ** (self.exponent_bits - 1))

    def pack(self, codes: Tensor) -> Tensor:
        """Pack codes into words, low bits first. Zeros fill the last word of a row."""
        codes = torch.nn.functional.pad(codes, (0, -codes.shape[-1] % self.per_word))
        fields = codes.unflatten(-1, (codes.shape[-1] // self.per_word, self.per_word))
        return ((fields & 2**self.bits - 1) << self._shifts(codes)).sum(-1, dtype=torch.int32)

    def unpack(self, words: Tensor, length: int) -> Tensor:
        """Return the first `length` codes of each row of words, sign-extended."""
        codes = words[..., None] << self._shifts(words).flip(0) >> WORD_BITS - self.bits
        return codes.flatten(-2)[..., :length]

    def _shifts(self, like: Tensor) -> Tensor:
        """Return the bit offset of each code in a word.

        This shifts and does not multiply, since a scalar factor would reach a kernel as an
        argument.
        """
        places = torch.arange(self.per_word, dtype=torch.int32, device=like.device)
        return places << self.bits.bit_length() - 1


def _to_e2m1(x: Tensor) -> Tensor:
    """Return fp4 codes. Codes 0 to 7 stand for 0, 0.5, 1, 1.5, 2, 3, 4 and 6. Bit 3 is the sign."""
    size = x.abs()
    code = torch.where(size < 2, size * 2, torch.where(size < 4, size, size / 2)).round().int()
    return code + 2 * (size >= 2).int() + 2 * (size >= 4).int() + 8 * x.signbit().int()


_INT4_TARGETS = 6.6, 7.4, -6.8, -7, -7.2, -7.4, -7.6, -7.8, -8, -8.2, -8.4, -8.6, -8.8, -9, -9.2
_INT2_TARGETS = 1.25, 1.5, -1.5, -1.75, -2, -2.25, -2.5, -2.75, -3
_FP4_TARGETS = 3.8, 4, 4.2, 4.5, 5, 5.4, 5.7, 6.3, 6.6, 7

# A saved tensor names its kind by its position here, so add new kinds only at the end.
KINDS = {
    "int8": NumberFormat(8, 127, torch.int8),
    "int4": NumberFormat(4, 7, torch.int32, peak_targets=_INT4_TARGETS),
    "int2": NumberFormat(2, 1, torch.int32, peak_targets=_INT2_TARGETS),
    "fp8_e4m3": NumberFormat(8, 448, torch.float8_e4m3fn, exponent_bits=4),
    "fp8_e5m2": NumberFormat(8, 57344, torch.float8_e5m2, exponent_bits=5),
    "fp4_e2m1": NumberFormat(4, 6, torch.int32, exponent_bits=2, peak_targets=_FP4_TARGETS),
}
