"""Fine-tuning as it is usually done: Hugging Face's `Trainer`, adapters, lengths that change."""

import pytest
import torch
import transformers
from safetensors.torch import load_file

import ruda_fusion
from benchmarks.models import lora_training
from tests.compare import compare
from tests.integration.test_models import WIDE, fused_share
from tests.integration.test_training import language_model

LAYER = WIDE | {"num_hidden_layers": 1, "num_key_value_heads": 2}


def run_trainer(folder, device, context):
    """What it logged, and the weights in its checkpoint and at its end."""
    torch.manual_seed(0)
    model = language_model("LlamaForCausalLM", device, **LAYER)
    examples = [{"input_ids": row, "labels": row} for row in torch.randint(99, (20, 12))]
    settings = transformers.TrainingArguments(
        folder,
        max_steps=4,
        per_device_train_batch_size=2,
        per_device_eval_batch_size=2,
        gradient_accumulation_steps=2,
        learning_rate=1e-3,
        # Without it Adam turns the noise in a gradient near zero into a whole step.
        adam_epsilon=1e-4,
        max_grad_norm=0.1,
        logging_steps=1,
        eval_strategy="steps",
        eval_steps=2,
        save_steps=2,
        use_cpu=device == "cpu",
        disable_tqdm=True,
        report_to="none",
    )
    trainer = transformers.Trainer(
        model, settings, train_dataset=examples[:16], eval_dataset=examples[16:]
    )
    with context:
        trainer.train()
    logged = {
        name: [float(entry[name]) for entry in trainer.state.log_history if name in entry]
        for name in ("loss", "grad_norm", "eval_loss")
    }
    return logged, load_file(folder / "checkpoint-2/model.safetensors"), dict(model.state_dict())


def test_trainer_equals_its_eager_run(backend, device, tmp_path):
    pytest.importorskip("accelerate")
    context = ruda_fusion.fuse(backend=backend)
    got = run_trainer(tmp_path / "fused", device, context)
    want = run_trainer(tmp_path / "eager", device, ruda_fusion.fuse(enabled=False))
    compare(got, want)
    logged = want[0]
    assert list(map(len, logged.values())) == [4, 4, 2] and min(logged["grad_norm"]) > 0.1
    assert fused_share(context.stats) > 0.9, str(context.stats)
    assert context.stats.fused_ops > 2 * context.stats.kernels, str(context.stats)


@pytest.mark.exhaustive
@pytest.mark.parametrize(("replay", "rounds"), [(False, 3), (True, 5)])
def test_adapters_stop_compiling_for_new_lengths(backend, device, fresh_plans, replay, rounds):
    """A call that begins to replay changes the lazy work around it, so that settles later."""
    batches, lengths = torch.randint(99, (3, 2, 64), device=device), []
    steps = lora_training(language_model("LlamaForCausalLM", device, **LAYER), lengths)
    for start in range(33, 33 + 6 * rounds, 6):
        lengths[:] = start, start + 2, start + 4
        with ruda_fusion.fuse(backend=backend, replay=replay) as context:
            _losses = steps(batches)
    assert context.stats.compiled == 0 and fused_share(context.stats) > 0.97, str(context.stats)
