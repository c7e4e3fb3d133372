"""Layers with quantized weights, and their state dicts.

A quantized layer is the same object as before, with its bias and hooks, in a subclass of its old
class. So it runs its own `forward`, and libraries such as PEFT still know what it is.
"""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any, ClassVar, TypeGuard

import torch
from torch import Tensor, nn

from ruda_fusion.notices import warn_once
from ruda_fusion.quantization.tensor import PARTS, Quantized
from ruda_fusion.quantization.weight import QuantizedWeight, as_plain

# A state dict has this text in the place of the weight. Its shape fits no layer, so a loader that
# knows nothing of the parts beside it fails, and does not go on with random weights.
MARKER = b"quantized by ruda_fusion"


class QuantizedLayer(nn.Module):
    """What every quantized layer adds to its old class, which is `plain_class`."""

    plain_class: ClassVar[type[nn.Module]]
    quantized: Quantized
    # For a layer without data: the name of a buffer of its model that no state dict holds.
    unsaved_buffer: str | None = None
    # Where the weight was among the layer's parameters. Optimizers' states go by that order.
    weight_position: int

    @property
    def weight(self) -> Tensor:
        return QuantizedWeight.of(self, self.quantized) if is_quantized(self) else self.weight

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "weight":
            return super().__setattr__(name, value)
        if isinstance(value, QuantizedWeight) and isinstance(value, nn.Parameter):
            value = nn.Parameter(as_plain(value), requires_grad=False)
        if value is not None and not isinstance(value, nn.Parameter):
            raise TypeError(f"weight must be an nn.Parameter or None, not {type(value).__name__}")
        self._become_plain(value)

    def dequantize(self) -> nn.Parameter:
        """Become a layer of the old class again, and return its weight, which is frozen."""
        warn_once(
            "a quantized layer's weight was changed, so that layer is now in full size and has "
            "lost nothing of the change. To shrink it again, quantize() the model once more"
        )
        self._become_plain(weight := self._full_weight())
        return weight

    def _full_weight(self, requires_grad: bool = False) -> nn.Parameter:
        with torch.inference_mode(False):
            return nn.Parameter(self.quantized.dequantize().contiguous(), requires_grad)

    def _become_plain(self, weight: nn.Parameter | None) -> None:
        if "plain_class" not in vars(type(self)):
            raise RuntimeError(f"the weight of a {type(self).__name__} cannot be changed")
        parameters = self._parameters
        names = [name for name in parameters if name != "weight"]
        names.insert(vars(self).pop("weight_position", 0), "weight")
        del self.quantized
        self.__class__ = self.plain_class  # type: ignore[assignment]
        for name in names:
            parameters[name] = parameters.pop(name, None)
        self.register_parameter("weight", weight)

    def extra_repr(self) -> str:
        return f"{self.quantized}, bias={getattr(self, 'bias', None) is not None}"

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A class that `quantized_class` made has no name under which pickle could find it."""
        return _empty_layer, (self.plain_class,), self.__getstate__()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """Move or cast the layer. A cast changes only the type that the weight unpacks to."""
        if not is_quantized(self):
            return self._apply(fn, recurse)
        old = self.quantized
        # A probe tensor shows which device and type `fn` gives.
        moved = fn(torch.empty(1, dtype=old.dtype, device=old.device))
        # If the weight is on the meta device, only `to_empty` can have moved the probe off it.
        is_emptied = old.values.is_meta and not moved.is_meta
        if is_emptied and self.unsaved_buffer:
            raise RuntimeError(
                f"to_empty would leave garbage in {self.unsaved_buffer}, which no state dict "
                "holds. Leave it out, and call load_state_dict with assign=True"
            )
        move = torch.empty_like if is_emptied else Tensor.to
        new = old._map(lambda part: move(part, device=moved.device))
        self.quantized = new if moved.dtype == new.dtype else replace(new, dtype=moved.dtype)
        return super()._apply(fn, recurse)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        if not is_quantized(self):
            return self._save_to_state_dict(destination, prefix, keep_vars)
        super()._save_to_state_dict(destination, prefix, keep_vars)
        # Writing to an inference tensor raises. A write to the marker would not reach the weight.
        with torch.inference_mode():
            destination[f"{prefix}weight"] = torch.tensor(
                [*MARKER], dtype=torch.uint8, device="cpu"
            )
        for name, part in self.quantized.state_dict().items():
            destination[f"{prefix}weight.{name}"] = part

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        """The layer takes the form that its weight was saved in, quantized or not."""
        if not is_quantized(self):
            return self._load_from_state_dict(state_dict, prefix, *args)
        load_the_rest, (_, _, missing, _, errors) = super()._load_from_state_dict, args
        key = f"{prefix}weight"
        if not load_quantized_weight(self, state_dict, prefix, *args):
            if key not in state_dict:
                missing += (f"{key}.{name}" for name in PARTS)
            elif state_dict[key].shape == self.quantized.shape:
                self.dequantize()
            else:
                errors.append(f"{key}: {_misfit(state_dict[key], self.quantized)}")
        load_the_rest(state_dict, prefix, *args)


def is_quantized(layer: nn.Module) -> TypeGuard[QuantizedLayer]:
    """Whether a layer's weight is quantized. One that has been given another becomes plain here.

    Loaders write straight to the dict of parameters, and a shallow copy of a layer shares that.
    """
    if isinstance(layer, QuantizedLayer) and "weight" in layer._parameters:
        layer._become_plain(layer._parameters["weight"])
    return isinstance(layer, QuantizedLayer)


class QuantizedLinear(QuantizedLayer, nn.Linear):  # type: ignore[override]
    """An `nn.Linear` after quantizing."""

    plain_class = nn.Linear

    def forward(self, x: Tensor) -> Tensor:
        # A hook may still hold this method after the layer has become plain.
        if not is_quantized(self):
            return self.__class__.forward(self, x)
        if x.requires_grad and torch.is_grad_enabled() and not _is_transformed():
            return _Linear.apply(x, self.quantized, self.bias)
        return _linear(x, self.quantized, self.bias)


def _linear(x: Tensor, quantized: Quantized, bias: Tensor | None) -> Tensor:
    weight = quantized.dequantize()
    # Code that casts each parameter, as PEFT does before training, does not reach this weight.
    if x.dtype != weight.dtype and x.dtype == torch.float32 and weight.itemsize == 2:
        weight = weight.float()
    return nn.functional.linear(x, weight, bias)


class _Linear(torch.autograd.Function):
    """A linear layer whose backward pass unpacks the weight again, and so need not keep it."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, quantized: Quantized, bias: Tensor | None) -> Tensor:
        ctx.quantized = quantized
        # The result may be a view, which autograd would not let the program write to.
        return _linear(x, quantized, bias).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        of_bias = grad.reshape(-1, grad.shape[-1]).sum(0) if ctx.needs_input_grad[2] else None
        return grad @ ctx.quantized.dequantize().to(grad.dtype), None, of_bias


def _is_transformed() -> bool:
    """Whether `torch.func` or forward-mode AD is at work, for which `_Linear` has no rules."""
    forward_ad: Any = torch.autograd.forward_ad
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


@functools.cache
def quantized_class(plain: type[nn.Module]) -> type[QuantizedLayer]:
    """Return the subclass that a layer has while its weight is quantized."""
    if plain is nn.Linear:
        return QuantizedLinear
    members = {
        "plain_class": plain,
        "extra_repr": QuantizedLayer.extra_repr,
        "__repr__": nn.Module.__repr__,
        "__module__": __name__,
    }
    mixin = QuantizedLinear if issubclass(plain, nn.Linear) else QuantizedLayer
    return type(f"Quantized{plain.__name__}", (plain, mixin), members)


def _empty_layer(plain: Any) -> QuantizedLayer:
    return object.__new__(quantized_class(plain))


def set_weight(layer: Any, quantized: Quantized) -> None:
    """Give a layer this weight, whether its present one is quantized or not."""
    if not is_quantized(layer):
        names = list(layer._parameters)
        layer.weight_position = names.index("weight") if "weight" in names else 0
        del layer.weight
        layer.__class__ = quantized_class(layer.__class__)
    layer.quantized = quantized


def dequantize_layers(model: nn.Module, requires_grad: bool) -> None:
    """Give each quantized layer of a model its old class again, and a weight in full size."""
    for layer in model.modules():
        if is_quantized(layer):
            layer._become_plain(layer._full_weight(requires_grad))


def stored_weight(parts: dict[str, Tensor], like: Tensor | Quantized, is_copy: bool) -> Quantized:
    """Return the weight of a state dict, or with `is_copy` a copy of `like`'s type and device."""
    stored = Quantized.from_state_dict(parts)
    if stored.shape != like.shape:
        raise ValueError(_misfit(stored, like))
    if is_copy:
        stored = replace(stored._map(lambda x: x.to(like.device, copy=True)), dtype=like.dtype)
    # A file is row-major, but the words of a transposed weight must be adjacent too.
    axis = stored.axis
    return stored.transpose(axis, -1)._map(Tensor.contiguous).transpose(axis, -1)


def load_quantized_weight(layer: Any, state_dict: Any, prefix: str, *args: Any) -> bool:
    """Move a quantized weight from a state dict into its layer. Return whether there was one."""
    metadata, *_, errors = args
    key = f"{prefix}weight"
    parts = {
        name: state_dict.pop(f"{key}.{name}") for name in PARTS if f"{key}.{name}" in state_dict
    }
    if parts:
        state_dict.pop(key, None)
        is_copy = not metadata.get("assign_to_params_buffers")
        try:
            set_weight(layer, stored_weight(parts, layer.weight, is_copy))
        except ValueError as error:
            errors.append(f"{key}: {error}")
    return bool(parts)


def _misfit(stored: Tensor | Quantized, like: Tensor | Quantized) -> str:
    return f"its shape is {list(stored.shape)}, not {list(like.shape)}"
