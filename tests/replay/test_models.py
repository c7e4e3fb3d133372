"""Hugging Face's models, unmodified, through `capture`."""

import copy

import pytest
import torch

import ruda_fusion
from tests.compare import compare

transformers = pytest.importorskip("transformers")
from examples.decode_static_cache import decode, make_step  # noqa: E402


@pytest.fixture
def llama(device):
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=64, num_hidden_layers=2, **sizes)
    return transformers.LlamaForCausalLM(config).to(device).eval()


def test_a_module_returns_its_own_classes(llama, backend, device):
    step = ruda_fusion.capture(llama, backend=backend)
    mask = torch.tensor([[0, 1, 1, 1], [1, 1, 1, 1]], device=device)
    with torch.no_grad():
        for at in range(7):
            given = {"input_ids": torch.randint(64, (2, 4), device=device)}
            given["attention_mask"] = mask if at < 4 else torch.ones_like(mask)
            got, want = step(**given), llama(**given)
            assert type(got) is type(want)
            compare(got.logits[:, 1:], want.logits[:, 1:], tolerance=1e-5)
            compare(*(out.past_key_values.layers[1].keys[1] for out in (got, want)), tolerance=1e-5)
            assert got.past_key_values.get_seq_length() == 4
    assert (step.stats.variants, step.stats.replays) == (2, 3), step.stats


def test_a_growing_cache_is_replayed(llama, backend, device):
    step = ruda_fusion.capture(llama, backend="torch")
    caches = [transformers.DynamicCache(config=llama.config) for _ in range(2)]
    with torch.no_grad():
        for token in torch.randint(64, (12, 1, 1), device=device):
            got = step(token, past_key_values=caches[0]).logits
            compare(got, llama(token, past_key_values=caches[1]).logits)
    compare(*([layer.keys, layer.values] for layer in (own.layers[1] for own in caches)))
    # Lengths of 0 and 1 are never symbols.
    assert (step.stats.recordings, step.stats.replays) == (4, 8), step.stats


def test_decoding_with_a_static_cache(llama, backend, device):
    plain, cache = make_step(llama, 16)
    step = ruda_fusion.capture(plain, backend=backend)
    for prompt in torch.randint(64, (2, 1, 4), device=device):
        got = decode(plain, step, prompt, 8), cache.layers[1].values.clone()
        cache.reset()
        compare(got, (decode(plain, plain, prompt, 8), cache.layers[1].values), tolerance=1e-5)
        cache.reset()
    assert step.stats.replays == 2 * 7 - 2, step.stats


def test_disabling_an_adapter_is_seen(llama, backend, device):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    base, tokens = copy.deepcopy(llama), torch.randint(64, (1, 4), device=device)
    model = peft.get_peft_model(llama, config).eval()
    step = ruda_fusion.capture(lambda x: model(x).logits, backend=backend)
    with torch.no_grad():
        adapted, plain = model(tokens).logits, base(tokens).logits
        assert not torch.allclose(adapted, plain, atol=1e-4)
        for _ in range(4):
            compare(step(tokens), adapted, tolerance=1e-5)
            with model.disable_adapter():
                compare(step(tokens), plain, tolerance=1e-5)
    assert step.stats.replays >= 3, step.stats


@pytest.mark.pretrained
@pytest.mark.exhaustive
def test_a_pretrained_model_decodes_eagers_tokens():
    name, count = "HuggingFaceTB/SmolLM2-135M-Instruct", 12
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    prompt = tokenizer("The quickest way to move a tensor is", return_tensors="pt").input_ids
    want = model.generate(prompt, do_sample=False, max_new_tokens=count)[:, prompt.shape[1] :]
    plain, _ = make_step(model, prompt.shape[1] + count)
    step = ruda_fusion.capture(plain)
    compare(decode(plain, step, prompt, count), want)
    assert step.stats.replays == count - 3, step.stats
