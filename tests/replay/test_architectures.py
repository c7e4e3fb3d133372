"""Many architectures, tiny and unmodified, replay whole under plain `fuse()` at any length."""

import pytest
import torch

import ruda_fusion
from tests.compare import compare

transformers = pytest.importorskip("transformers")

# Each configuration takes those that it knows, under one of their names.
TINY = {
    "vocab_size": 96,
    **dict.fromkeys(("hidden_size", "d_model", "embedding_size", "word_embed_proj_dim"), 32),
    **dict.fromkeys(("intermediate_size", "ffn_dim", "d_ff", "hidden_dim"), 48),
    **dict.fromkeys(("encoder_ffn_dim", "decoder_ffn_dim", "moe_intermediate_size"), 48),
    **dict.fromkeys(("num_hidden_layers", "num_layers", "num_decoder_layers"), 2),
    **dict.fromkeys(("encoder_layers", "decoder_layers", "num_key_value_heads"), 2),
    **dict.fromkeys(("num_attention_heads", "encoder_attention_heads"), 4),
    **dict.fromkeys(("decoder_attention_heads", "num_experts", "num_local_experts"), 4),
    **dict.fromkeys(("head_dim", "d_kv", "rotary_dim"), 8),
    **{"num_experts_per_tok": 2, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2},
}
DECODERS = """
    llama qwen2 qwen3 mistral gemma gemma2 gemma3_text phi phi3 opt gpt2 gpt_neox gptj gpt_bigcode
    olmo olmo2 falcon bloom stablelm starcoder2 cohere granite smollm3 glm persimmon biogpt xglm
    mpt codegen mixtral qwen3_moe
""".split()
ENCODER_DECODERS = "t5 bart mbart pegasus marian m2m_100".split()
ENCODERS = """
    bert roberta distilbert albert electra deberta-v2 modernbert mpnet roformer ernie
    clip_text_model
""".split()
QUICK = "llama", "t5", "deberta-v2"


def cases(names):
    return [pytest.param(name, marks=[pytest.mark.exhaustive][name in QUICK :]) for name in names]


def tiny(name, auto, device):
    default = transformers.AutoConfig.for_model(name)
    settable = (key for key in TINY if not isinstance(getattr(type(default), key, None), property))
    sizes = {key: TINY[key] for key in settable if hasattr(default, key)}
    if name.startswith("deberta"):
        sizes |= {"relative_attention": True, "pos_att_type": ["p2c", "c2p"]}
    if name in ENCODER_DECODERS:
        sizes["decoder_start_token_id"] = 1
    return auto.from_config(transformers.AutoConfig.for_model(name, **sizes)).to(device).eval()


def serve(request, device, lengths):
    """Compare a request at each length with eager. Returns the stats of the last."""
    for length in lengths:
        tokens = torch.randint(3, TINY["vocab_size"], (1, length), device=device)
        with torch.no_grad():
            with ruda_fusion.fuse() as context:
                got = request(tokens)
            compare(got, request(tokens), tolerance=1e-4)
    return context.stats


@pytest.mark.parametrize("name", cases(DECODERS + ENCODER_DECODERS))
def test_generate_replays_each_step(name, device):
    has_encoder, steps = name in ENCODER_DECODERS, 6
    auto = transformers.AutoModelForSeq2SeqLM if has_encoder else transformers.AutoModelForCausalLM
    model = tiny(name, auto, device)
    options = {"min_new_tokens": steps, "max_new_tokens": steps, "do_sample": False}

    def request(tokens):
        result = model.generate(tokens, output_logits=True, return_dict_in_generate=True, **options)
        return result.sequences, result.logits

    stats = serve(request, device, (9, 13, 11, 17, 21, 14))
    assert (stats.replays, stats.recordings) == (steps + has_encoder, 0), stats


@pytest.mark.parametrize("name", cases(ENCODERS))
def test_an_encoder_replays(name, device):
    model = tiny(name, transformers.AutoModel, device)
    stats = serve(lambda tokens: model(tokens).last_hidden_state, device, (9, 13, 11, 17, 21, 14))
    assert (stats.replays, stats.recordings) == (1, 0), stats
