"""Decode greedily with a static KV cache, replaying one captured step for every token.

    pip install transformers
    python examples/decode_static_cache.py [--prompt TEXT] [--tokens N] [--eager]

The model comes from the Hugging Face Hub.
"""

import argparse
import time

import torch
import transformers

import ruda_fusion


def make_step(model, longest):
    """A function from the latest tokens to the next one, and the cache that it fills."""
    cache = transformers.StaticCache(model.config, max_cache_len=longest)

    @torch.no_grad()
    def step(tokens, positions):
        # The position is a tensor: a Python number would make each token's call a new variant.
        logits = model(tokens, position_ids=positions, past_key_values=cache).logits
        return logits[:, -1:].argmax(-1), positions[:, -1:] + 1

    return step, cache


def decode(prefill, step, prompt, count):
    token, position = prefill(prompt, torch.arange(prompt.shape[1], device=prompt.device)[None])
    tokens = [token]
    for _ in range(count - 1):
        token, position = step(token, position)
        tokens.append(token)  # no later call overwrites it
    return torch.cat(tokens, dim=1)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--prompt", default="A lighthouse keeper's day begins with")
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--eager", action="store_true", help="plain PyTorch, to compare with")
    args = parser.parse_args()

    device, dtype = (
        ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=dtype).to(device)
    prompt = tokenizer(args.prompt, return_tensors="pt").input_ids.to(device)

    plain, cache = make_step(model, prompt.shape[1] + args.tokens)
    step = plain if args.eager else ruda_fusion.capture(plain)
    for run in ("first", "second"):
        start = time.perf_counter()
        tokens = decode(plain, step, prompt, args.tokens)[0].tolist()
        print(f"{run} run: {args.tokens / (time.perf_counter() - start):.1f} tokens a second")
        cache.reset()
    print(args.prompt + tokenizer.decode(tokens))
    if not args.eager:
        print(step.stats)


if __name__ == "__main__":
    main()
