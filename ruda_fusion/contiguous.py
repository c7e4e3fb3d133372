"""Row-major copies. They are ordinary ops, so inside a context they fuse with their neighbours."""

import itertools
from typing import TypeVar

import torch
from torch import Tensor

from ruda_fusion.quantization import Quantized

# The bounds on the alignment of a padded row, in bytes.
MIN_ALIGNMENT, MAX_ALIGNMENT = 16, 512

Data = TypeVar("Data", Tensor, Quantized)


def into_contiguous(tensor: Data) -> Data:
    """Return the tensor itself if it is contiguous, and else a contiguous copy."""
    if isinstance(tensor, Quantized):
        return tensor._map(into_contiguous)
    return _require_dense(tensor).contiguous()


def into_contiguous_aligned(tensor: Data) -> Data:
    """Return the tensor itself if it is row-major, and else a row-major copy with padded rows.

    A row's alignment is the power of two at or above its size in bytes, clamped to between 16 and
    512. The row is padded to a multiple of that. Tensors of rank 0 or 1, and rows of one element,
    get no padding. A tensor whose rows are padded already counts as row-major.
    """
    if isinstance(tensor, Quantized):
        return tensor._map(into_contiguous_aligned)
    if _is_row_major(_require_dense(tensor)):
        return tensor
    if tensor.dim() < 2 or tensor.shape[-1] == 1:
        return tensor.contiguous()
    length, itemsize = tensor.shape[-1], tensor.element_size()
    alignment = 1 << (length * itemsize - 1).bit_length()
    step = min(max(alignment, MIN_ALIGNMENT), MAX_ALIGNMENT) // itemsize
    padded = torch.nn.functional.pad(tensor, (0, -length % step))
    return padded.contiguous()[..., :length]


def _require_dense(tensor: Tensor) -> Tensor:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"expected a tensor, not {type(tensor).__name__}")
    if tensor.layout != torch.strided or tensor.is_nested:
        raise TypeError("expected a dense tensor, not a sparse or nested one")
    return tensor


def _is_row_major(tensor: Tensor) -> bool:
    """Whether the tensor is contiguous, apart from equal padding after each row."""
    if tensor.is_contiguous():
        return True
    *rows, (length, step) = zip(tensor.shape, tensor.stride(), strict=True)
    rows = [(size, stride) for size, stride in rows if size > 1]
    if not rows or (length > 1 and step != 1) or rows[-1][1] < length:
        return False
    pairs = itertools.pairwise(rows)
    return all(outer == size * stride for (_, outer), (size, stride) in pairs)
