"""A quantized tensor: its values, its scales, and the axis along which they are grouped."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ruda_fusion.quantization.kinds import KINDS
from ruda_fusion.quantization.scales import choose_scales

# The version of the state dict's format, which docs/quantization.md describes.
FORMAT_VERSION = 1
# The names of the tensors in a state dict.
PARTS = "values", "scales", "format"
# A saved tensor names its type by its position here, so add new types only at the end.
DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


@dataclass(frozen=True, eq=False, repr=False)
class Quantized:
    """A tensor stored in fewer bits, as `quantize` returns it.

    `shape` and `dtype` are those of the dequantized tensor. Each `block` of elements shares a
    scale, and without a block all elements do. Blocks and packed words run along `axis`.
    """

    values: Tensor
    scales: Tensor
    shape: torch.Size
    dtype: torch.dtype
    kind: str
    block: int | None
    axis: int

    @staticmethod
    def _of(tensor: Tensor, kind: str, block: int | None) -> Quantized:
        """Quantize a tensor along its last axis."""
        _check_arguments(tensor, kind, block)
        x = tensor.detach().to(torch.promote_types(tensor.dtype, torch.float32))
        groups = x.unflatten(-1, (x.shape[-1] // block, block)) if block else x.reshape(-1)
        scales = choose_scales(groups, KINDS[kind], tensor.dtype)
        scaled = torch.where(scales[..., None].abs() > 0, groups / scales[..., None], 0)
        values = KINDS[kind].encode(scaled.reshape(x.shape)).contiguous()
        return Quantized(
            values, scales.contiguous(), x.shape, tensor.dtype, kind, block, x.ndim - 1
        )

    def dequantize(self) -> Tensor:
        """Return the tensor in its original type, with `axis` innermost in memory."""
        length = self.shape[self.axis]
        scales = self.scales.to(torch.promote_types(self.scales.dtype, self.dtype))
        x = KINDS[self.kind].decode(self.values.movedim(self.axis, -1), length).to(scales.dtype)
        if self.block:
            blocks = x.unflatten(-1, (length // self.block, self.block))
            x = (blocks * scales.movedim(self.axis, -1)[..., None]).flatten(-2)
        else:
            x = x * scales
        return x.to(self.dtype).movedim(-1, self.axis)

    @property
    def device(self) -> torch.device:
        return self.values.device

    def __repr__(self) -> str:
        return f"Quantized({self.kind}, {list(self.shape)}, block={self.block}, {self.device})"

    def _map(self, change: Callable[[Tensor], Tensor]) -> Quantized:
        """Apply a copy, move or view to the values and scales. Return self if neither changes."""
        values, scales = change(self.values), change(self.scales)
        same = values is self.values and scales is self.scales
        return self if same else replace(self, values=values, scales=scales)

    def to(self, device: torch.device | str | int) -> Quantized:
        if isinstance(device, torch.dtype):
            raise TypeError("a quantized tensor only moves to a device; dequantize() it to cast it")
        return self._map(lambda part: part.to(device))

    def permute(self, *dims: Any) -> Quantized:
        order = list(dims[0] if len(dims) == 1 and not isinstance(dims[0], int) else dims)
        moved = self._map(lambda part: part.permute(order) if part.ndim else part)
        axis = [dim % len(self.shape) for dim in order].index(self.axis)
        return replace(moved, shape=torch.Size(self.shape[dim] for dim in order), axis=axis)

    def transpose(self, first: int, second: int) -> Quantized:
        order = list(range(len(self.shape)))
        order[first], order[second] = order[second], order[first]
        return self.permute(order)

    def __getitem__(self, key: Any) -> Quantized:
        """Index by integers, slices and `...`. `axis` takes only a slice of whole blocks."""
        keys = list(key) if isinstance(key, tuple) else [key]
        if any(isinstance(k, bool) or not isinstance(k, int | slice | type(...)) for k in keys):
            raise TypeError("a quantized tensor takes only integers, slices and ... as indices")
        shape = torch.empty(self.shape, device="meta")[key].shape
        at = keys.index(...) if ... in keys else len(keys)
        keys[at : at + 1] = [slice(None)] * (len(self.shape) - len(keys) + (... in keys))
        along, keys[self.axis] = keys[self.axis], slice(None)
        if not isinstance(along, slice) or along.step not in (None, 1):
            raise IndexError(f"axis {self.axis} is the quantized one: it takes only a plain slice")
        start, stop, _ = along.indices(self.shape[self.axis])
        cut = self._narrowed(start, max(start, stop))
        axis = sum(isinstance(k, slice) for k in keys[: self.axis])
        cut = cut._map(lambda part: part[tuple(keys)] if part.ndim else part)
        return replace(cut, shape=shape, axis=axis)

    def _narrowed(self, start: int, stop: int) -> Quantized:
        """Slice the values and scales along `axis`, repacking if the slice splits a word."""
        kind, scales, length = KINDS[self.kind], self.scales, self.shape[self.axis]
        if self.block and (start % self.block or stop % self.block):
            raise IndexError(f"{start}:{stop} cuts through a block of {self.block}")
        if self.block:
            scales = scales.narrow(self.axis, start // self.block, (stop - start) // self.block)
        values = self.values.movedim(self.axis, -1)
        if start % kind.per_word or (stop % kind.per_word and stop != length):
            values = kind.pack(kind.unpack(values, length)[..., start:stop])
        else:
            values = values[..., start // kind.per_word : -(-stop // kind.per_word)]
        return replace(self, values=values.movedim(-1, self.axis), scales=scales)

    def state_dict(self) -> dict[str, Tensor]:
        """Return the values, scales and format as contiguous tensors, as safetensors needs."""
        kind, dtype = list(KINDS).index(self.kind), DTYPES.index(self.dtype)
        numbers = [FORMAT_VERSION, kind, dtype, self.block or 0, self.axis, *self.shape]
        parts = {"values": self.values.contiguous(), "scales": self.scales.contiguous()}
        return parts | {"format": torch.tensor(numbers, device="cpu")}

    @staticmethod
    def from_state_dict(state: Mapping[str, Tensor]) -> Quantized:
        """Rebuild a tensor from its `state_dict()`. Raise ValueError if that is not valid."""
        if missing := set(PARTS) - state.keys():
            raise ValueError(f"this quantized tensor lacks its {' and '.join(sorted(missing))}")
        version, *numbers = state["format"].flatten().tolist() or [None]
        if version != FORMAT_VERSION:
            raise ValueError(f"this quantized tensor has format {version}, not {FORMAT_VERSION}")
        try:
            kind, dtype, block, axis, *shape = map(operator.index, numbers)
            described = torch.Size(shape), DTYPES[dtype], list(KINDS)[kind], block or None, axis
            loaded = Quantized(state["values"], state["scales"], *described)
            fits = min(numbers) >= 0 and loaded._is_consistent()
        except (IndexError, TypeError, ValueError):
            fits = False
        if not fits:
            raise ValueError("this quantized tensor's values, scales and format do not agree")
        return loaded

    def _is_consistent(self) -> bool:
        """Whether the values and scales have the shapes and types that the other fields imply."""
        kind, length = KINDS[self.kind], self.shape[self.axis]
        values, scales = list(self.shape), list(self.shape)
        values[self.axis] = -(-length // kind.per_word)
        scales[self.axis], rest = divmod(length, self.block or 1)
        wanted = values, scales if self.block else [], kind.stored, 0
        found = list(self.values.shape), list(self.scales.shape), self.values.dtype, rest
        return found == wanted and self.scales.dtype in DTYPES


def check_options(kind: str, block: int | None) -> None:
    if not isinstance(kind, str) or kind not in KINDS:
        raise ValueError(f"unknown kind {kind!r}; use one of: {', '.join(KINDS)}")
    if block is not None and (isinstance(block, bool) or not isinstance(block, int) or block < 1):
        raise ValueError(f"block must be None or a whole number of 1 or more, not {block!r}")


def _check_arguments(tensor: Tensor, kind: str, block: int | None) -> None:
    check_options(kind, block)
    if not isinstance(tensor, Tensor) or tensor.layout != torch.strided:
        raise TypeError(f"quantize takes a dense tensor or a model, not {type(tensor).__name__}")
    if tensor.dtype not in DTYPES:
        raise TypeError(f"quantize takes fp16, bf16, fp32 or fp64, not {tensor.dtype}")
    if not tensor.ndim:
        raise ValueError("quantize takes a tensor with at least one axis")
    if block and tensor.shape[-1] % block:
        raise ValueError(f"block {block} does not divide the last axis, of {tensor.shape[-1]}")
