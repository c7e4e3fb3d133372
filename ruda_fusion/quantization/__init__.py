"""Quantized tensors and layers. They are written in ordinary ops, which fuse inside a context."""

import sys
from collections.abc import Iterable
from typing import TypeVar, overload

from torch import Tensor, nn

from ruda_fusion.engine.imports import ImportWatcher
from ruda_fusion.quantization.adapters import train_copies_in_full_size
from ruda_fusion.quantization.models import quantize_layers
from ruda_fusion.quantization.tensor import Quantized

__all__ = ["Quantized", "quantize"]

Model = TypeVar("Model", bound=nn.Module)

ImportWatcher(["peft.utils.other"], train_copies_in_full_size)


@overload
def quantize(target: Tensor, kind: str, block: int | None = None) -> Quantized: ...
@overload
def quantize(
    target: Model, kind: str, block: int | None = None, *, skip: Iterable[str] = ()
) -> Model: ...
def quantize(
    target: Tensor | nn.Module, kind: str, block: int | None = None, *, skip: Iterable[str] = ()
) -> object:
    """Return a tensor in fewer bits, with one scale in all or one per `block` of its last axis.

    Given a model, quantize the weights of its linear layers in place, and return the model. Without
    a `block` each layer gets one that suits it. `skip` names modules to leave as they are.
    """
    if not isinstance(target, nn.Module):
        if skip:
            raise TypeError("skip names a model's modules, so it does not apply to a tensor")
        return Quantized._of(target, kind, block)
    quantize_layers(target, kind, block, skip)
    # That module is imported when transformers is, and not before.
    if pretrained := sys.modules.get(f"{__name__}.pretrained"):
        pretrained.attach_quantizers(target)
    return target
