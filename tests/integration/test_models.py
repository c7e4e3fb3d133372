"""Small real models, unmodified: eager's results, with nearly every op fused."""

import pytest
import torch
import transformers

import ruda_fusion
from tests.compare import check_against_eager

TEXT = {"vocab_size": 99, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
WIDE = {"intermediate_size": 48}
STAGES = {"depths": [2, 2], "hidden_sizes": [16, 32]}


def tokens(device, name="input_ids"):
    return {name: torch.randint(3, 99, (2, 12), device=device)}


def pixels(device):
    return {"pixel_values": torch.randn(2, 3, 56, 56, device=device)}


def translation(device):
    return tokens(device) | tokens(device, "decoder_input_ids")


def speech(device):
    features = torch.randn(2, 8, 40, device=device)
    return {"input_features": features} | tokens(device, "decoder_input_ids")


WHISPER = {
    **{"vocab_size": 99, "d_model": 32, "num_mel_bins": 8, "max_source_positions": 20},
    **{f"{side}_layers": 2 for side in ("encoder", "decoder")},
    **{f"{side}_attention_heads": 4 for side in ("encoder", "decoder")},
    **{f"{name}_token_id": 1 for name in ("pad", "bos", "eos", "decoder_start")},
}
MODELS = {
    "LlamaForCausalLM": (TEXT | WIDE | {"num_key_value_heads": 2}, tokens),
    "GPT2LMHeadModel": (TEXT, tokens),
    "BertModel": (TEXT | WIDE, tokens),
    "SwinForImageClassification": (
        {"image_size": 56, "embed_dim": 16, "depths": [2, 2], "num_heads": [2, 4]},
        pixels,
    ),
    "ConvNextForImageClassification": (STAGES | {"num_stages": 2}, pixels),
    "ResNetForImageClassification": (STAGES | {"embedding_size": 8}, pixels),
    "ViTForImageClassification": (TEXT | WIDE | {"image_size": 56, "patch_size": 14}, pixels),
    "T5ForConditionalGeneration": (TEXT | {"d_ff": 48, "d_kv": 8}, translation),
    "WhisperForConditionalGeneration": (WHISPER, speech),
}


def forward(name, device, dtype=torch.float32, **changes):
    sizes, make_inputs = MODELS[name]
    torch.manual_seed(0)
    kind = getattr(transformers, name)
    model = kind(kind.config_class(**sizes | changes)).to(device, dtype).eval()
    inputs = {
        k: v.to(dtype) if v.is_floating_point() else v for k, v in make_inputs(device).items()
    }
    return torch.no_grad()(lambda: model(**inputs)[0])


@pytest.fixture(autouse=True)
def _full_precision_convolutions():
    """In TF32 a last-bit difference of an input can move the result by a thousandth."""
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


def fused_share(stats):
    return stats.fused_ops / (stats.fused_ops + stats.eager_ops)


@pytest.mark.parametrize("name", MODELS)
def test_nearly_every_op_fuses(name, backend, device):
    stats = check_against_eager(forward(name, device), backend)
    assert fused_share(stats) >= 0.98, str(stats)


@pytest.mark.parametrize("name", MODELS)
def test_exact_numerics_keep_every_bit(name, backend, device):
    run = forward(name, device, torch.bfloat16)
    stats = check_against_eager(run, backend, numerics="exact", tolerance=0)
    assert fused_share(stats) >= (0.5 if name.startswith(("Llama", "GPT2")) else 0.01), str(stats)


@pytest.mark.parametrize("use_cache", [False, True])
def test_a_llama_layer_takes_at_most_six_kernels(use_cache, backend, device):
    def kernels(layers):
        # In fp32 CUDA has no attention kernel for grouped heads, and PyTorch writes it out.
        sizes = {"num_hidden_layers": layers, "use_cache": use_cache}
        run = forward("LlamaForCausalLM", device, torch.bfloat16, **sizes)
        with ruda_fusion.fuse(backend=backend) as context:
            _kept = run()
        return context.stats.kernels

    assert 0 < kernels(3) - kernels(2) <= 6


def test_decoding_stops_compiling(backend, device):
    torch.manual_seed(0)
    config = transformers.LlamaConfig(**TEXT, **WIDE, eos_token_id=None)
    model = transformers.LlamaForCausalLM(config).to(device).eval()
    prompt = tokens(device)["input_ids"]

    def generate(count):
        return lambda: model.generate(prompt, max_new_tokens=count, do_sample=False)

    check_against_eager(generate(48), backend, replay=False)
    stats = check_against_eager(generate(96), backend, replay=False)
    assert stats.kernels > 96
    # Of 48 new lengths, only one that outgrows a reduction's block needs new kernels.
    assert stats.compiled <= 4


def test_a_training_step_gives_eager_gradients(backend, device):
    torch.manual_seed(0)
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**TEXT)).to(device)
    batch = tokens(device)["input_ids"]

    def step():
        model.zero_grad()
        model(batch, labels=batch).loss.backward()
        return [parameter.grad for parameter in model.parameters()]

    assert check_against_eager(step, backend).kernels > 10


def test_inference_mode_fuses_as_no_grad_does(backend, device):
    run = forward("BertModel", device)
    stats = check_against_eager(torch.inference_mode()(run), backend)
    with ruda_fusion.fuse(backend=backend, replay=False) as plain:
        _kept = run()
    assert (stats.fused_ops, stats.eager_ops) == (plain.stats.fused_ops, plain.stats.eager_ops)
