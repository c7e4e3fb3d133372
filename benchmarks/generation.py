"""Hugging Face's `generate()`, unmodified and with its default cache, under plain `fuse()`.

Each function takes a device and the settings, and returns its figures. `ratio` is fused time over
eager's at a length that both have seen, and `unseen_over_seen` is what a new length costs us,
in the median of six. `worst_seen` is the same ratio for a second request, and so shows the noise.
"""

import functools
import gc
import statistics

import torch

from benchmarks.models import from_config, llama
from benchmarks.races import fused, race
from benchmarks.sizes import float_type, sized
from ruda_fusion.cli.bench import timing

NEW_TOKENS = 48
# The lengths of the first prompts, and of later ones whose every step has a new length.
FIRST, UNSEEN = (64, 40, 80), (130, 180, 230, 280, 330, 380)
TINY = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "vocab_size": 512}


def _generate(net, device, settings, **options):
    net = net.to(device, float_type(device)).eval()
    options |= {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS, "pad_token_id": 0}

    def request(length):
        prompt = torch.randint(5, 500, (1, length), device=device)
        return functools.partial(net.generate, prompt, **options)

    def seconds(call):
        return timing.timed(fused(settings, call), device)[0]

    first = [seconds(request(length)) for length in FIRST]
    figures = race(device, settings, request(FIRST[0]))
    gc.collect()  # a full collection is due after building a model, and is no length's fault
    unseen, seen = [], []
    for call in map(request, UNSEEN):
        new, again, *others = (seconds(call) for _ in range(5))
        unseen.append(new / statistics.median(others))
        seen.append(again / statistics.median(others))
    figures |= {"first_s": first[0], "ready_s": sum(first)}
    figures |= {"unseen_over_seen": statistics.median(unseen), "worst_unseen": max(unseen)}
    return figures | {"worst_seen": max(seen)}


def generate_greedy(device, settings):
    return _generate(llama(device), device, settings, do_sample=False)


def generate_sampled(device, settings):
    options = {"do_sample": True, "top_k": 50, "top_p": 0.9, "temperature": 0.8}
    return _generate(llama(device), device, settings, **options)


def generate_beams(device, settings):
    return _generate(llama(device), device, settings, do_sample=False, num_beams=4)


def generate_encoder_decoder(device, settings):
    sizes = {"num_layers": sized(device, 12, cpu=2), "decoder_start_token_id": 0}
    net = from_config(device, "T5ForConditionalGeneration", "T5Config", **sizes)
    return _generate(net, device, settings, do_sample=False)


def generate_tiny(device, settings):
    """Decoders so narrow that only the host's time counts. The figures are their ratios."""
    figures = {}
    for family, layers in (("Llama", 2), ("Llama", 4), ("Llama", 16), ("Qwen3", 4), ("GPTNeoX", 4)):
        sizes = TINY | {"num_hidden_layers": layers, "num_key_value_heads": 2, "head_dim": 16}
        net = from_config(device, f"{family}ForCausalLM", f"{family}Config", **sizes)
        measured = _generate(net, device, settings, do_sample=False)
        figures[f"{family.lower()}_{layers}"] = measured["ratio"]
    return figures


GENERATION = (
    *(generate_greedy, generate_sampled, generate_beams),
    *(generate_encoder_decoder, generate_tiny),
)
