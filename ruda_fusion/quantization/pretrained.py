"""The quantizer through which transformers saves and loads quantized models.

`import ruda_fusion` has this module imported as soon as the program imports transformers' models.

A model loads as a plain one on the meta device. Each weight that is to be quantized is then handed
to `_SwapLayer`, one at a time. It is the real weight, or the marker beside a quantized one's parts.
"""

import re
from collections.abc import Iterable
from typing import Any

from safetensors import safe_open
from torch import Tensor, nn
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from ruda_fusion.quantization.kinds import KINDS
from ruda_fusion.quantization.models import Scheme, choose_schemes
from ruda_fusion.quantization.modules import (
    dequantize_layers,
    is_quantized,
    set_weight,
    stored_weight,
)
from ruda_fusion.quantization.tensor import PARTS, Quantized, check_options
from ruda_fusion.quantization.weight import QuantizedWeight

METHOD = "ruda_fusion"

# After loading, transformers initialises each weight that lacks this flag.
QuantizedWeight._is_hf_initialized = True  # type: ignore[attr-defined]


@register_quantization_config(METHOD)
class QuantizationConfig(QuantizationConfigMixin):
    """The arguments of `quantize`. A saved model has none, since each weight has its format."""

    def __init__(
        self,
        quant_method: str = METHOD,
        kind: str | None = None,
        block: int | None = None,
        skip: Iterable[str] = (),
    ) -> None:
        self.quant_method = quant_method
        if kind is not None:
            check_options(kind, block)
            self.kind, self.block = kind, block
            self.skip = [skip] if isinstance(skip, str) else list(skip)


@register_quantizer(METHOD)
class Quantizer(HfQuantizer):
    """Loads quantized weights, or quantizes plain ones as they load, and marks a saved model."""

    is_trainable = is_compileable = True

    def __init__(self, quantization_config: QuantizationConfig, **kwargs: Any) -> None:
        # Only if it takes the checkpoint for a plain one does the loader hand its weights over.
        super().__init__(quantization_config, pre_quantized=False)
        # By the names of layers: how to quantize each, or the name of its weight in the checkpoint.
        self._schemes: dict[str, Scheme] = {}
        self._stored: dict[str, str] = {}
        # The file of each of the checkpoint's tensors, and the bytes of each weight's elements.
        self._files: dict[str, str] = {}
        self._sizes: dict[str, float] = {}
        # The shape of each parameter before loading.
        self._shapes: dict[str, list[int]] = {}
        # The model's own rules for renaming, splitting and joining its weights when it is saved.
        self._conversions: Any = None

    def validate_environment(self, device_map: Any = None, **kwargs: Any) -> None:
        places = set(map(str, device_map.values())) if isinstance(device_map, dict) else set()
        if "disk" in places or ("cpu" in places and len(places) > 1):
            raise ValueError("quantized layers cannot be offloaded to the CPU or to a disk")

    def _process_model_before_weight_loading(
        self, model: Any, checkpoint_files: Any = None, **kwargs: Any
    ) -> None:
        config, self._shapes = self.quantization_config, _shapes_of(model)
        for file in (file for file in checkpoint_files or () if file.endswith(".safetensors")):
            with safe_open(file, "pt") as tensors:
                self._files |= dict.fromkeys(tensors.keys(), file)
        self._stored = _stored_layers(model, self._files)
        kinds = {}
        for name, key in self._stored.items():
            kinds[name] = Quantized.from_state_dict(self._read(key)).kind
            model.all_tied_weights_keys.pop(f"{name}.weight", None)
        if not self._stored and hasattr(config, "kind"):
            model.tie_weights()
            self._schemes = choose_schemes(model, config.kind, config.block, config.skip)
            kinds = dict.fromkeys(self._schemes, config.kind)
        elif not self._stored:
            raise ValueError(
                "found no quantized weight in a safetensors file of this checkpoint. "
                "To quantize a plain one, give a kind in quantization_config"
            )
        self._sizes = {f"{name}.weight": KINDS[kind].bits / 8 for name, kind in kinds.items()}
        parts = re.escape(".weight.") + f"({'|'.join(PARTS)})$"
        ignored = model._keys_to_ignore_on_load_unexpected or ()
        model._keys_to_ignore_on_load_unexpected = {*ignored, parts}

    def param_needs_quantization(self, model: Any, param_name: str, **kwargs: Any) -> bool:
        return param_name in self._sizes

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> float:
        return self._sizes.get(param_name, param.element_size())

    def get_quantize_ops(self) -> "_SwapLayer":
        return _SwapLayer(self)

    def swap(self, model: Any, name: str, loaded: Tensor) -> None:
        """Quantize a layer. `loaded` has the type and the device that its weight should have."""
        layer = model.get_submodule(name)
        if name in self._stored:
            like = loaded.new_empty(()).expand(layer.weight.shape)
            set_weight(layer, stored_weight(self._read(self._stored[name]), like, is_copy=True))
        elif loaded.shape == layer.weight.shape:
            set_weight(layer, self._schemes[name].apply(loaded))
        else:
            raise ValueError(f"its shape is {list(loaded.shape)}, not {list(layer.weight.shape)}")

    def _read(self, key: str) -> dict[str, Tensor]:
        """Return the parts of a stored weight. They are mapped from their files, and not copied."""
        parts = {}
        for name in PARTS:
            if file := self._files.get(f"{key}.{name}"):
                with safe_open(file, "pt") as tensors:
                    parts[name] = tensors.get_tensor(f"{key}.{name}")
        return parts

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> None:
        # A checkpoint need not have markers, and the loader has not seen a weight without one.
        for name in self._stored:
            if not is_quantized(layer := model.get_submodule(name)):
                self.swap(model, name, layer.weight)
        # Some releases of transformers check no shapes when a quantizer takes part.
        for name, shape in _shapes_of(model).items():
            if shape != (expected := self._shapes.get(name, shape)):
                raise ValueError(f"size mismatch: {name} is stored as {shape}, not {expected}")
        # With this flag transformers would refuse casts, which these layers can follow.
        del model.is_quantized, model.hf_quantizer
        attach_quantizers(model)

    def is_serializable(self) -> bool:
        return True

    def get_state_dict_and_metadata(self, model: Any) -> tuple[None, dict[str, str]]:
        """Describe the model as it is now. With no quantized layer left, it is a plain one."""
        if _is_quantized(model):
            model.config.quantization_config = self.quantization_config
            # The parts of a quantized weight cannot be split or joined as the weight could.
            model._weight_conversions = []
        else:
            vars(model.config).pop("quantization_config", None)
            model._weight_conversions = self._conversions
        return None, {}

    def _dequantize(self, model: Any, dtype: Any = None) -> Any:
        dequantize_layers(model, requires_grad=True)
        return model


class _SwapLayer:
    """The step of transformers' loader that takes a weight, and leaves it nothing to assign."""

    def __init__(self, quantizer: Quantizer) -> None:
        self._quantizer = quantizer

    def convert(
        self, loaded: dict[str, Any], model: Any, missing_keys: set[str], **kwargs: Any
    ) -> dict[str, Tensor]:
        rest = {}
        for key, tensors in loaded.items():
            if self._quantizer.param_needs_quantization(model, key):
                tensor = tensors[0] if isinstance(tensors, list) else tensors
                self._quantizer.swap(model, key.removesuffix(".weight"), tensor)
                missing_keys.discard(key)
            else:
                rest[key] = tensors
        return rest


def attach_quantizers(model: nn.Module) -> None:
    """Have `save_pretrained` mark the model as quantized, and any model inside it too."""
    # This imports the module whose import brings in this one.
    from transformers import PreTrainedModel

    for part in (part for part in model.modules() if isinstance(part, PreTrainedModel)):
        if not getattr(part, "hf_quantizer", None) and _is_quantized(part):
            part.hf_quantizer = Quantizer(QuantizationConfig())
            part.hf_quantizer._conversions = getattr(part, "_weight_conversions", None)


def _is_quantized(model: nn.Module) -> bool:
    return any(map(is_quantized, model.modules()))


def _shapes_of(model: nn.Module) -> dict[str, list[int]]:
    return {name: list(own.shape) for name, own in model.named_parameters(remove_duplicate=False)}


def _stored_layers(model: Any, keys: Iterable[str]) -> dict[str, str]:
    """Return, for each layer that a checkpoint has quantized, the name of its weight there."""
    # These import the module whose import brings in this one.
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightRenaming, rename_source_key

    rules = [own for own in get_model_conversion_mapping(model) if isinstance(own, WeightRenaming)]
    expected, found = model.state_dict(), {}
    parts = (key.rpartition(".") for key in keys)
    for key in {key for key, _, part in parts if part in PARTS and key.endswith(".weight")}:
        for renamings in (rules, []):
            name, _ = rename_source_key(key, renamings, [], model.base_model_prefix, expected)
            if name in expected:
                found[name.removesuffix(".weight")] = key
                break
    return found
