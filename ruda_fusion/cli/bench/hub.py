"""The target `hf:MODEL`: one forward pass of a Hugging Face model on random inputs."""

import functools
import inspect
from dataclasses import dataclass
from typing import Any

import torch

from ruda_fusion.cli.bench.examples import default_dtype
from ruda_fusion.cli.bench.workload import Builder, Built, one_line
from ruda_fusion.cli.usage import UsageError

# The samples of a waveform that are generated for each unit of `--length`.
AUDIO_SAMPLES_PER_POSITION = 320


@dataclass(frozen=True)
class HubOptions:
    """The size of a model's inputs, and its type. Without a type, the device's default is used."""

    batch: int = 1
    length: int = 128
    dtype: torch.dtype | None = None


def hub_builder(name: str, options: HubOptions) -> Builder:
    """Return the builder for a model, given by its name on the Hub or by its folder."""
    try:
        import transformers
    except ImportError:
        raise UsageError("hf:MODEL needs transformers: pip install 'ruda-fusion[hf]'") from None

    def pretrained(kind: Any) -> Any:
        try:
            return kind.from_pretrained(name)
        except (OSError, ValueError, ImportError) as error:
            raise UsageError(
                f"cannot load hf:{name} ({one_line(error)}); "
                "MODEL is a name on the Hugging Face Hub or a folder that holds a saved model"
            ) from error

    saved_as = pretrained(transformers.AutoConfig).architectures or ["AutoModel"]
    kind = getattr(transformers, saved_as[0], transformers.AutoModel)

    # A forward pass does not change the model, so one copy serves every run.
    @functools.cache
    def build(device: str) -> Built:
        dtype = options.dtype or default_dtype(device)
        model = pretrained(kind).to(device, dtype).eval()
        takes_cache = "use_cache" in inspect.signature(model.forward).parameters
        flags = {"use_cache": False} if takes_cache else {}

        def fn(inputs: dict[str, torch.Tensor]) -> torch.Tensor:
            with torch.no_grad():
                return model(**inputs, **flags)[0]

        inputs = {
            key: value.to(device, dtype if value.is_floating_point() else value.dtype)
            for key, value in _inputs(model, options).items()
        }
        return fn, (inputs,)

    return build


def _inputs(model: Any, options: HubOptions) -> dict[str, torch.Tensor]:
    """Return random keyword arguments for the model's forward pass."""
    config, main = model.config, model.main_input_name
    makers = {
        "input_ids": _tokens,
        "pixel_values": _image,
        "input_features": _spectrogram,
        "input_values": _waveform,
    }
    if main not in makers:
        raise UsageError(
            f"cannot make up {main} for {type(model).__name__}; hf:MODEL takes models of "
            f"{', '.join(makers)}, and file.py:name any other"
        )
    inputs = {main: makers[main](config, options)}
    if hasattr(model, "logit_scale"):  # Models like CLIP match texts against images.
        inputs |= {"input_ids": _tokens(config, options), "pixel_values": _image(config, options)}
    # DETR is an encoder-decoder whose decoder takes no tokens.
    if (
        config.is_encoder_decoder
        and "decoder_input_ids" in inspect.signature(model.forward).parameters
    ):
        inputs["decoder_input_ids"] = _tokens(getattr(config, "decoder", config), options)
    return inputs


def _tokens(config: Any, options: HubOptions) -> torch.Tensor:
    config = getattr(config, "text_config", config)
    for field in ("max_position_embeddings", "max_target_positions"):
        limit = getattr(config, field, None) or options.length
        if 0 < limit < options.length:
            raise UsageError(f"this model takes a --length of at most {limit}")
    tokens = torch.randint(config.vocab_size, (options.batch, options.length))
    end = getattr(config, "eos_token_id", None)
    if isinstance(end, int) and end < config.vocab_size:
        # Sequence classifiers read the end token, and need exactly one in each row.
        tokens[tokens == end] = (end + 1) % config.vocab_size
        tokens[:, -1] = end
    return tokens


def _image(config: Any, options: HubOptions) -> torch.Tensor:
    config = getattr(config, "vision_config", getattr(config, "encoder", config))
    size = getattr(config, "image_size", 224)
    height, width = (size, size) if isinstance(size, int) else size
    return torch.randn(options.batch, getattr(config, "num_channels", 3), height, width)


def _spectrogram(config: Any, options: HubOptions) -> torch.Tensor:
    if not hasattr(config, "num_mel_bins"):
        raise UsageError(f"cannot make up input_features for {config.model_type}; use file.py:name")
    return torch.randn(options.batch, config.num_mel_bins, 2 * config.max_source_positions)


def _waveform(config: Any, options: HubOptions) -> torch.Tensor:
    return torch.randn(options.batch, (options.length + 1) * AUDIO_SAMPLES_PER_POSITION)
