"""What cannot be replayed runs fused and says why, and recording stays bounded."""

import random

import numpy as np
import pytest
import torch
from torch import nn

from ruda_fusion.replay import budget, captured
from tests.compare import compare
from tests.replay import CALLS


def _seeds(x):
    torch.manual_seed(1234)
    return x + torch.rand_like(x)


def _catches(x):
    try:
        return x @ x
    except RuntimeError:
        return x + 1


REFUSED = {
    "depends on the data": lambda x: x[x > 0],
    "calls numpy": lambda x: x * float(x.cpu().numpy().sum()),
    "calls data_ptr": lambda x: x * bool(x.data_ptr()),
    "sets the seed": _seeds,
    "catches an error": _catches,
    "generator of its own": lambda x: x * torch.rand((), generator=torch.Generator()),
    "random numbers from Python": lambda x: x * (random.random() < 2),
    "more of its arguments": lambda x: x.t_() + 1,
    "shares memory with numpy": lambda x: x * torch.from_numpy(np.ones(4)).to(x),
    "sparse": lambda x: x.to_sparse().to_dense(),
}


@pytest.mark.parametrize("reason", REFUSED)
def test_what_cannot_be_captured_runs_fused_and_says_why(check, randn, reason):
    fn = REFUSED[reason]
    stats = check(lambda x: fn(x) * 2 + 1, lambda: (randn(3, 4),))
    if reason == "sparse":
        reason = ""
    assert [reason in text for text in stats.reasons] == [True], stats
    assert (stats.replays, stats.recordings) == (0, 2)
    assert stats.fused_ops >= 2 * (CALLS - 2)


def test_a_result_that_no_op_wrote_is_not_replayed(capture, randn):
    step = capture(torch.empty_like)
    assert [step(randn(3)).shape for _ in range(3)] == [(3,)] * 3
    assert step.stats.reasons == {"it returns memory that no op has written": 3}


def test_a_module_that_counts_its_calls_is_not_replayed(capture, randn):
    class Warming(nn.Module):
        calls = 0

        def forward(self, x):
            self.calls += 1
            return x * (self.calls > 4)

    step, x = capture(Warming()), randn(3)
    compare([step(x) for _ in range(6)], [x * (call > 3) for call in range(6)])
    assert "each call changes Warming.calls" in step.stats.reasons


def test_an_argument_that_is_also_state(capture, randn):
    state, other = randn(3), randn(3)
    step = capture(lambda x: x - state)
    for x in (state, state, other, other, other, state, other):
        compare(step(x), x - state)
    assert any("shares memory" in reason for reason in step.stats.reasons)


@pytest.mark.parametrize("packs", [False, True])
def test_packed_lengths_are_not_taken_for_constants(capture, randn, device, packs):
    net, pack = nn.GRU(2, 2).to(device), nn.utils.rnn.pack_padded_sequence

    @torch.no_grad()
    def fn(x, lengths):
        return pack(x, lengths).data if packs else net(x)[1]

    step, x = capture(fn), randn(4, 3, 2)
    for lengths in torch.tensor([[4, 2, 2]] * 3 + [[4, 3, 1], [4, 1, 1]]):
        args = (x, lengths) if packs else (pack(x, lengths), None)
        compare(step(*args), fn(*args))
    assert step.stats.replays == 0


def test_a_value_that_never_repeats_soon_stops_being_recorded(check, randn):
    stats = check(lambda x: x * x.sum().item(), lambda: (randn(3),), calls=budget.MAX_DEBT + 3)
    assert (stats.replays, stats.recordings, stats.fused_ops) == (0, budget.MAX_DEBT, 6)
    assert "a value that it reads from a tensor changes between calls" in stats.reasons


def test_variants_are_bounded(capture, randn, monkeypatch):
    monkeypatch.setattr(captured, "MAX_VARIANTS", 2)
    step = capture(lambda x: x + 1)
    for size in [1, 2, 3, 4] * 4:
        compare(step(x := randn(size)), x + 1)
    assert (step.stats.variants, step.stats.replays) == (2, 4)
    assert "it has 2 variants already" in step.stats.reasons
