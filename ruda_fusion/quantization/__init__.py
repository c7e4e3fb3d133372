"""Quantized tensors and layers. They are written in ordinary ops, which fuse inside a context."""

from typing import TypeVar, overload

from torch import Tensor, nn

from ruda_fusion.quantization.modules import swap_linears
from ruda_fusion.quantization.tensor import Quantized

__all__ = ["Quantized", "quantize"]

Model = TypeVar("Model", bound=nn.Module)


@overload
def quantize(target: Tensor, kind: str, block: int | None = None) -> Quantized: ...
@overload
def quantize(target: Model, kind: str, block: int | None = None) -> Model: ...
def quantize(target: Tensor | nn.Module, kind: str, block: int | None = None) -> object:
    """Return a tensor in fewer bits, with one scale in all or one per `block` of its last axis.

    Given a model, quantize the weights of its `nn.Linear` layers in place, and return the model.
    """
    if isinstance(target, nn.Module):
        return swap_linears(target, kind, block)
    return Quantized._of(target, kind, block)
