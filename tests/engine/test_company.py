"""Loaders, loggers and checkpoints beside a training loop must not wear its fusion down."""

import contextlib

import numpy as np
import pytest
import torch

import ruda_fusion as rf
from tests.compare import compare


@contextlib.contextmanager
def alone(batches, model, folder):
    yield batches, lambda loss: None


@contextlib.contextmanager
def workers(batches, model, folder):
    yield torch.utils.data.DataLoader(batches, batch_size=None, num_workers=1), lambda loss: None


@contextlib.contextmanager
def tensorboard(batches, model, folder):
    pytest.importorskip("tensorboard")
    from torch.utils.tensorboard import SummaryWriter

    with SummaryWriter(folder) as writer:
        yield batches, lambda loss: writer.add_scalar("loss", loss.detach())


@contextlib.contextmanager
def torch_save(batches, model, folder):
    yield batches, lambda loss: torch.save(model.state_dict(), folder / "model.pt")


@contextlib.contextmanager
def safetensors(batches, model, folder):
    save_file = pytest.importorskip("safetensors.torch").save_file
    yield batches, lambda loss: save_file(model.state_dict(), folder / "model.safetensors")


@contextlib.contextmanager
def pretrained(batches, model, folder):
    """Two of its weights are tied, so saving compares their addresses."""
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(n_layer=1, n_embd=8, n_head=1, vocab_size=16)
    with torch.random.fork_rng():
        outer = transformers.GPT2LMHeadModel(config)
    outer.lm_head.weight = outer.transformer.wte.weight = model[0].weight
    outer.extra = model[2]
    yield batches, lambda loss: outer.save_pretrained(folder)


@contextlib.contextmanager
def safetensors_model(batches, model, folder):
    save_model = pytest.importorskip("safetensors.torch").save_model
    yield batches, lambda loss: save_model(model, folder / "model.safetensors")


@contextlib.contextmanager
def histograms(batches, model, folder):
    def report(loss):
        for weight in model.parameters():
            np.histogram(weight.detach().numpy())
            np.from_dlpack(weight.detach()).mean()
            weight.untyped_storage().nbytes()

    yield batches, report


def train(company, folder, on=True):
    """The weights, and what each step fused. An outer context spans the steps and the company."""
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.GELU(), torch.nn.Linear(16, 8))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    data, counts = [torch.randn(4, 8) for _ in range(3)], []
    with rf.fuse(enabled=on, backend="llvm"), company(data, model, folder) as (batches, report):
        for batch in batches:
            with rf.fuse(enabled=on, backend="llvm") as step:
                optimizer.zero_grad()
                loss = (model(batch * 2 + 1) - batch).square().mean()
                loss.backward()
                optimizer.step()
            report(loss)
            counts.append((step.stats.fused_ops, step.stats.kernels))
    return list(model.parameters()), counts


@pytest.mark.parametrize(
    "company",
    [workers, tensorboard, torch_save, safetensors, safetensors_model, pretrained, histograms],
)
def test_a_training_step_fuses_as_well_in_company(company, tmp_path):
    weights, counts = train(company, tmp_path)
    compare(weights, train(alone, tmp_path, on=False)[0])
    assert counts == train(alone, tmp_path)[1]
    assert all(fused_ops > kernels > 0 for fused_ops, kernels in counts)
