"""Pretrained models under plain `fuse()`, on inputs of mixed lengths."""

import pytest
import torch

import ruda_fusion
from tests.compare import compare

transformers = pytest.importorskip("transformers")
pytestmark = [pytest.mark.pretrained, pytest.mark.exhaustive]

WORDS = (
    "a compiler that merges small steps into one kernel reads each number once and writes it once "
    "so the machine spends its time on sums and not on waiting for memory to arrive"
).split()
WARM_UP, MEASURED = (5, 9, 7, 14, 11), (6, 17, 12, 21, 8)


def replayed_share(request, modules):
    """Compare each request with eager. Returns the share of warm calls of `modules` replayed."""
    calls, replays = [], 0
    for length in (*WARM_UP, *MEASURED):
        with torch.no_grad():
            with ruda_fusion.fuse() as context:
                got = request(length)
            if length in MEASURED:
                hooks = [own.register_forward_hook(lambda *_: calls.append(1)) for own in modules]
            compare(got, request(length), tolerance=1e-4)
        if length in MEASURED:
            replays += context.stats.replays
            for hook in hooks:
                hook.remove()
    # More replays than calls would mean that only their layers replay.
    assert replays <= len(calls)
    return replays / len(calls)


def load(auto, name):
    model = auto.from_pretrained(name, dtype=torch.float32).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    return model, lambda *texts: tokenizer(texts, return_tensors="pt", padding=len(texts) > 1)


def text(length):
    return " ".join(WORDS[:length])


def test_a_decoder():
    model, encode = load(transformers.AutoModelForCausalLM, "HuggingFaceTB/SmolLM2-135M-Instruct")

    def request(length):
        return model.generate(**encode(text(length)), do_sample=False, max_new_tokens=12)

    assert replayed_share(request, [model]) >= 0.9


def test_an_encoder_and_a_decoder():
    model, encode = load(transformers.AutoModelForSeq2SeqLM, "google-t5/t5-small")

    def request(length):
        prompt = encode(f"translate English to German: {text(length)}")
        return model.generate(**prompt, max_new_tokens=16)

    assert replayed_share(request, [model, model.encoder]) >= 0.9


def test_speech_with_beams():
    name = "openai/whisper-tiny"
    model = transformers.WhisperForConditionalGeneration.from_pretrained(name).eval()
    extract = transformers.AutoFeatureExtractor.from_pretrained(name)

    def request(length):
        sound = (torch.arange(length * 4000.0) ** 1.2 * length / 400).sin().numpy()
        features = extract(sound, sampling_rate=16000, return_tensors="pt").input_features
        options = {"min_new_tokens": length, "max_new_tokens": length, "language": "en"}
        return model.generate(features, num_beams=3, **options)

    assert replayed_share(request, [model, model.get_encoder()]) >= 0.9


def test_embeddings_of_padded_batches():
    model, encode = load(transformers.AutoModel, "sentence-transformers/all-MiniLM-L6-v2")

    def request(length):
        batch = encode(*(text(length - row) for row in range(2 + length % 3)))
        return model(**batch).last_hidden_state

    assert replayed_share(request, [model]) >= 0.9
