"""Fine-tune a small language model with LoRA, with Hugging Face's `Trainer` inside one context.

    pip install transformers accelerate peft
    python examples/finetune_lora.py [--text FILE] [--steps N] [--eager]

The model comes from the Hugging Face Hub, and the text by default from Python's own manual.
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import peft
import torch
import transformers

import ruda_fusion


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--text", type=Path, help="each of its paragraphs is an example")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--output", default="build/lora", help="the folder for the adapters")
    parser.add_argument("--eager", action="store_true", help="plain PyTorch, to compare with")
    args = parser.parse_args()

    transformers.set_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    text = args.text.read_text() if args.text else "\n\n".join(topics.values())
    paragraphs = [paragraph for paragraph in text.split("\n\n") if len(paragraph.split()) > 1]
    examples = [tokenizer(paragraph, truncation=True, max_length=128) for paragraph in paragraphs]

    on_gpu = torch.cuda.is_available()
    dtype = torch.bfloat16 if on_gpu else torch.float32
    base = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=dtype)
    adapters = peft.LoraConfig(
        task_type="CAUSAL_LM", target_modules="all-linear", lora_dropout=0.05
    )
    trainer = transformers.Trainer(
        peft.get_peft_model(base, adapters),
        transformers.TrainingArguments(
            args.output,
            max_steps=args.steps,
            per_device_train_batch_size=4,
            learning_rate=3e-4,
            logging_steps=max(1, args.steps // 6),
            bf16=on_gpu,
            dataloader_pin_memory=on_gpu,
        ),
        # It pads each batch to its longest example, so the length changes at every step.
        data_collator=transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False),
        train_dataset=examples,
    )

    with ruda_fusion.fuse(enabled=not args.eager) as context:
        trainer.train()

    trainer.save_model()
    print(context.stats)


if __name__ == "__main__":
    main()
