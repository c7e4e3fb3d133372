"""The number formats, and how narrow ones are packed into words."""

from dataclasses import dataclass

import torch
from torch import Tensor

WORD_BITS = 32


@dataclass(frozen=True)
class Kind:
    bits: int
    largest: float
    # Of a stored value or, below 8 bits, of a word of them.
    stored: torch.dtype
    # Zero for an integer.
    exponent_bits: int = 0

    @property
    def per_word(self) -> int:
        return WORD_BITS // self.bits if self.bits < 8 else 1

    def encode(self, scaled: Tensor) -> Tensor:
        """The nearest values, ties to even, packed along the last axis."""
        scaled = scaled.clamp(-self.largest, self.largest)
        if self.per_word == 1:
            return (scaled if self.exponent_bits else scaled.round()).to(self.stored)
        return self.pack(_to_e2m1(scaled) if self.exponent_bits else scaled.round().int())

    def decode(self, values: Tensor, length: int) -> Tensor:
        """Numbers, in a type that holds them exactly."""
        if self.per_word > 1:
            values = self.unpack(values, length)
        if not self.exponent_bits:
            return values
        # Laid over the fields of an fp16, a small float lacks only the difference of their biases.
        codes = values if self.per_word > 1 else values.view(torch.int8)
        codes, mantissa_bits = codes.to(torch.int16), self.bits - 1 - self.exponent_bits
        size = (codes & 2 ** (self.bits - 1) - 1) << 10 - mantissa_bits
        half = (size | codes & -(2**15)).view(torch.float16)
        return half * 2.0 ** (16 - 2 ** (self.exponent_bits - 1))

    def pack(self, codes: Tensor) -> Tensor:
        """Low bits first. Zeros fill the last word of a row."""
        codes = torch.nn.functional.pad(codes, (0, -codes.shape[-1] % self.per_word))
        fields = codes.unflatten(-1, (codes.shape[-1] // self.per_word, self.per_word))
        return ((fields & 2**self.bits - 1) << self._shifts(codes)).sum(-1, dtype=torch.int32)

    def unpack(self, words: Tensor, length: int) -> Tensor:
        """With the sign extended."""
        codes = words[..., None] << self._shifts(words).flip(0) >> WORD_BITS - self.bits
        return codes.flatten(-2)[..., :length]

    def _shifts(self, like: Tensor) -> Tensor:
        """Made without a scalar, which would reach a kernel as an argument."""
        places = torch.arange(self.per_word, dtype=torch.int32, device=like.device)
        return places << self.bits.bit_length() - 1


def _to_e2m1(x: Tensor) -> Tensor:
    """The codes 0 to 7 stand for 0, 0.5, 1, 1.5, 2, 3, 4 and 6."""
    size = x.abs()
    code = torch.where(size < 2, size * 2, torch.where(size < 4, size, size / 2)).round().int()
    return code + 2 * (size >= 2).int() + 2 * (size >= 4).int() + 8 * x.signbit().int()


# A saved tensor names its kind by its position here.
KINDS = {
    "int8": Kind(8, 127, torch.int8),
    "int4": Kind(4, 7, torch.int32),
    "int2": Kind(2, 1, torch.int32),
    "fp8_e4m3": Kind(8, 448, torch.float8_e4m3fn, exponent_bits=4),
    "fp8_e5m2": Kind(8, 57344, torch.float8_e5m2, exponent_bits=5),
    "fp4_e2m1": Kind(4, 6, torch.int32, exponent_bits=2),
}
