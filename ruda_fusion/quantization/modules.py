"""Linear layers with quantized weights."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from ruda_fusion.quantization.read_only import ReadOnlyWeight
from ruda_fusion.quantization.tensor import Quantized, check_arguments


class QuantizedLinear(nn.Module):
    """An `nn.Linear` after quantizing: the same object, with its bias and hooks, in a new class."""

    in_features: int
    out_features: int
    bias: Tensor | None
    quantized: Quantized

    @property
    def weight(self) -> Tensor:
        """The dequantized weight, for code such as attention's. Writing to it raises."""
        with torch.inference_mode(False):
            return ReadOnlyWeight.of(self.quantized.dequantize())

    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.linear(x, self.quantized.dequantize(), self.bias)

    def extra_repr(self) -> str:
        return f"{self.quantized}, bias={self.bias is not None}"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """Move or cast the layer. A cast changes only the type that `dequantize` returns."""
        old = self.quantized
        # A probe tensor shows which device and type `fn` gives.
        moved = fn(torch.empty(1, dtype=old.dtype, device=old.device))
        # If the weight is on the meta device, only `to_empty` can have moved the probe off it.
        move = torch.empty_like if old.device.type == "meta" else Tensor.to
        new = old._map(lambda part: move(part, device=moved.device))
        self.quantized = replace(new, dtype=moved.dtype)
        return super()._apply(fn, recurse)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for name, part in self.quantized.state_dict().items():
            destination[f"{prefix}weight.{name}"] = part

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        metadata, _, missing, _, errors = args
        keys = {name: f"{prefix}weight.{name}" for name in ("values", "scales", "format")}
        parts = {name: state_dict.pop(key) for name, key in keys.items() if key in state_dict}
        super()._load_from_state_dict(state_dict, prefix, *args)
        # As a mere unexpected key, it would be dropped under `strict=False`.
        if f"{prefix}weight" in state_dict:
            errors.append(f"{prefix}weight is not quantized. Load it before you quantize the model")
        if not parts:
            missing += keys.values()
            return
        old = self.quantized
        try:
            new = Quantized.from_state_dict(parts)
            if new.shape != old.shape:
                raise ValueError(f"its shape is {list(new.shape)}, not {list(old.shape)}")
        except ValueError as error:
            errors.append(f"{prefix}weight: {error}")
            return
        if not metadata.get("assign_to_params_buffers"):
            new = replace(new._map(lambda part: part.to(old.device, copy=True)), dtype=old.dtype)
        self.quantized = new


def swap_linears(model: nn.Module, kind: str, block: int | None) -> nn.Module:
    """Quantize the model's `nn.Linear` layers, but no subclass: it may compute something else."""
    layers = {name: layer for name, layer in model.named_modules() if type(layer) is nn.Linear}
    if not layers:
        raise ValueError(f"{type(model).__name__} has no nn.Linear to quantize")
    # All layers are checked first, so that an error leaves the model as it was.
    for name, layer in layers.items():
        try:
            check_arguments(layer.weight, kind, block)
            if not isinstance(layer.weight, nn.Parameter):
                raise TypeError("its weight is computed by a hook")
        except (TypeError, ValueError) as error:
            raise type(error)(f"{name or 'the layer'}: {error}") from None
    for layer in layers.values():
        quantized = Quantized._of(layer.weight, kind, block)
        del layer.weight
        layer.__class__ = QuantizedLinear  # type: ignore[assignment]
        vars(layer)["quantized"] = quantized
    return model
