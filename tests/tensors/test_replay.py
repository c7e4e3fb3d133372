"""Under a context, calls on the device are replayed, and so record no op in Python."""

import itertools
import warnings

import pytest
import torch

import ruda_fusion
from tests.remote.harness import Counted, assert_close
from tests.tensors import models


@pytest.mark.parametrize("mode", ["no_grad", "inference_mode"])
def test_decoding_is_replayed_at_every_length(remote, mode):
    model, prompt = models.Decoder(), torch.randint(50, (1, 5))
    want = [*itertools.islice(model.tokens(prompt), 14)]
    tokens = model.to(remote).tokens(prompt.to(remote))
    with warnings.catch_warnings(), getattr(torch, mode)():
        warnings.simplefilter("error")
        with ruda_fusion.fuse():
            got = [*itertools.islice(tokens, 10)]
        with Counted() as counted, ruda_fusion.fuse() as context:
            got += itertools.islice(tokens, 4)
    assert got == want
    assert context.stats.replays == 4, context.stats
    assert (counted.round_trips, counted.traces_sent, counted.lazy_runs) == (4, 0, 0)


def test_a_training_step_is_replayed(remote):
    def train(device, context):
        torch.manual_seed(0)
        model, batches = models.Decoder(dropout=0.2), torch.randint(50, (8, 2, 6))
        optimizer = torch.optim.AdamW(model.to(device).parameters(), lr=0.01)
        batches = batches.to(device)
        torch.manual_seed(1)
        with context:
            return models.losses(model, optimizer, lambda m, n: m.loss(batches[n]), 8)

    with Counted() as counted:
        got = train(remote, context := ruda_fusion.fuse())
    assert_close(got, train("cpu", torch.enable_grad()), rtol=1e-4, atol=1e-6)
    assert context.stats.replays >= 12, context.stats
    assert (counted.round_trips, counted.cpu_ops) == (8, {})
    assert counted.compiled_runs


def test_a_guard_that_fails_undoes_the_replay(remote):
    def step(x):
        total.add_(torch.rand_like(x))
        return x * 2 if (x + total).sum() > 0 else x - 1

    outcomes = []
    for device, run in ((remote, captured := ruda_fusion.capture(step)), ("cpu", step)):
        torch.manual_seed(0)
        total = torch.zeros(3, device=device)
        inputs = (
            torch.full((3,), value, device=device) for value in (1.0, 2.0, 3.0, 4.0, -99.0, 5.0)
        )
        outcomes.append([*map(run, inputs), total])
    assert_close(*outcomes)
    assert captured.stats.replays == 3


def test_autocast_is_guarded(remote):
    captured, x = ruda_fusion.capture(lambda x: x @ x), torch.eye(2, device=remote)
    for is_on in (False, True) * 4:
        with torch.autocast(remote.type, torch.bfloat16, enabled=is_on):
            assert captured(x).dtype is (torch.bfloat16 if is_on else torch.float32)
    assert captured.stats.replays >= 3


def test_a_call_with_an_op_on_the_cpu_is_not_replayed(remote):
    captured, x = ruda_fusion.capture(torch.linalg.matrix_exp), torch.eye(2, device=remote)
    for scale in range(4):
        assert_close(captured(x * scale), torch.linalg.matrix_exp(torch.eye(2) * scale))
    assert not captured.stats.replays
    assert "remote:0 does not have linalg_matrix_exp as one op" in str(captured.stats)


def test_a_replay_can_be_verified(remote):
    captured = ruda_fusion.capture(lambda x: (x * 2).relu().sum(), verify=True)
    assert [captured(torch.full((3,), 1.0 + n, device=remote)).item() for n in range(4)] == [
        6,
        12,
        18,
        24,
    ]
    assert captured.stats.replays == 2


def test_a_saved_graph_runs_on_the_device_at_new_sizes(remote, tmp_path):
    model = models.saved_attention(tmp_path / "graph")
    loaded = ruda_fusion.load(tmp_path / "graph", remote)
    for rows in (5, 9, 12):
        got = loaded((x := torch.randn(rows, 8)).to(remote))
        assert got.device == remote
        assert_close(got, model(x))
    assert loaded.stats.replays == 3
