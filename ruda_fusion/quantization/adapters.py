"""What PEFT trains must be in full size: a quantized weight is no parameter, and would not change.

PEFT needs no other help, since a quantized layer keeps its class, and its weight takes writes.
"""

import functools
from types import ModuleType
from typing import Any

from torch import nn

from ruda_fusion.quantization.modules import dequantize_layers


def adapter_layers(model: nn.Module) -> set[nn.Module]:
    """Return the modules inside the model's adapters."""
    names = ((own, getattr(type(own), "adapter_layer_names", ())) for own in model.modules())
    parts = (getattr(wrapper, name, None) for wrapper, own in names for name in own)
    return {inner for part in parts if isinstance(part, nn.Module) for inner in part.modules()}


def train_copies_in_full_size(module: ModuleType, _: str) -> None:
    """Dequantize the copy that PEFT makes of each of its `modules_to_save`, such as a head.

    It has no hook for that, so this wraps a method in `module`, which is `peft.utils.other`.
    """
    update = module.ModulesToSaveWrapper.update

    @functools.wraps(update)
    def update_and_dequantize(wrapper: Any, adapter_name: str, *args: Any, **kwargs: Any) -> Any:
        result = update(wrapper, adapter_name, *args, **kwargs)
        is_trained = adapter_name == wrapper.active_adapter
        dequantize_layers(wrapper.modules_to_save[adapter_name], requires_grad=is_trained)
        return result

    module.ModulesToSaveWrapper.update = update_and_dequantize
