"""Unmodified pretrained models, with weights as `from_pretrained` leaves them."""

import pytest
import torch

import ruda_fusion
from tests.compare import check_against_eager

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.pretrained

NEW_TOKENS = 8


@pytest.fixture(
    scope="module", params=["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"]
)
def name(request):
    return request.param


@pytest.fixture(scope="module")
def model(name):
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()


def test_greedy_tokens_equal_eagers(name, model):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    prompt = tokenizer("The quickest way to move a tensor is", return_tensors="pt")

    def generate():
        return model.generate(
            **prompt,
            do_sample=False,
            min_new_tokens=NEW_TOKENS,
            max_new_tokens=NEW_TOKENS,
            pad_token_id=tokenizer.eos_token_id,
        )

    stats = check_against_eager(generate, "numpy", replay=False)
    assert stats.kernels >= NEW_TOKENS * model.config.num_hidden_layers
    assert stats.fused_ops > stats.kernels


def test_int8_weights_keep_the_perplexity():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
    text = (
        "A lighthouse keeper climbed the stairs each evening to trim the wick and wind the clock. "
        "In winter the supply boat came only once a month, so he kept hens, grew onions behind a "
        "stone wall, and read the same twelve books until he knew them by heart. When the lamp was "
        "electrified he moved to the mainland, where he found that he could not sleep without the "
        "sound of the sea. His daughter bought him a radio, for the shipping forecast."
    )
    tokens = transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids
    with torch.no_grad():
        before = model(tokens, labels=tokens).loss.exp()
        after = ruda_fusion.quantize(model, "int8", block=64)(tokens, labels=tokens).loss.exp()
    assert before != after
    assert abs(after / before - 1) < 0.02


@pytest.mark.parametrize("rank", [1, 2])
def test_ops_on_loaded_weights_fuse(model, rank):
    weight = [p for p in model.parameters() if p.dim() == rank][-1].detach()
    with ruda_fusion.fuse(backend="numpy") as context:
        got = (weight * 2 + 1).relu() - weight
    assert torch.equal(got, (weight * 2 + 1).relu() - weight)
    stats = context.stats
    assert (stats.kernels, stats.fused_ops, stats.eager_ops) == (1, 4, 0)
