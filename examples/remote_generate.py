"""Generate text on another machine's GPU.

    ruda-fusion serve                        # there; it prints a ticket
    ssh -N -L 7347:127.0.0.1:7347 MACHINE    # here, in a terminal of its own
    python examples/remote_generate.py       # here; it asks for the ticket, or reads RUDA_TICKET

The model comes from the Hugging Face Hub. Only the first run uploads its weights.
"""

import argparse
import getpass
import os

import torch
import transformers

import ruda_fusion


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("prompt", nargs="?", default="Why is the sky blue?")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=64)
    args = parser.parse_args()

    # An argument would show the ticket to everyone who lists the processes.
    gpu = ruda_fusion.device(os.environ.get("RUDA_TICKET") or getpass.getpass("Ticket: "))
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model).to(gpu)
    chat = [{"role": "user", "content": args.prompt}]
    inputs = tokenizer.apply_chat_template(
        chat, add_generation_prompt=True, return_dict=True, return_tensors="pt"
    )
    with ruda_fusion.fuse():
        tokens = model.generate(**inputs.to(gpu), max_new_tokens=args.tokens, do_sample=False)
    print(tokenizer.decode(tokens[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))

    stats = torch.remote.stats()
    print(
        f"\n{stats.ops:,} ops ran on {torch.remote.get_device_name()}, "
        f"in {stats.round_trips} round trips, for {stats.bytes_sent / 1e6:.1f} MB sent"
    )


if __name__ == "__main__":
    main()
