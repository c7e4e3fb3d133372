"""Captured backward passes and optimizer steps."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.compare import compare
from tests.replay import CALLS


def mlp(device):
    layers = nn.Linear(8, 16), nn.BatchNorm1d(16), nn.GELU(), nn.Dropout(0.25), nn.Linear(16, 4)
    return nn.Sequential(*layers).to(device)


def _optimizer(name, parameters, device):
    if name == "sgd":
        return torch.optim.SGD(parameters, lr=0.1, momentum=0.9)
    on_device = {"capturable": True} if device == "cuda" else {"fused": True}
    return torch.optim.AdamW(parameters, lr=0.01, eps=1e-2, **on_device)


@pytest.mark.parametrize("zeroing", ["first", "last", "in place", "outside", "never"])
@pytest.mark.parametrize("name", ["sgd", "adamw"])
def test_a_training_step(capture, randn, device, name, zeroing):
    def train(net, wrap):
        optimizer = _optimizer(name, net.parameters(), device)

        def fn(x, y):
            if zeroing in ("first", "in place"):
                optimizer.zero_grad(set_to_none=zeroing == "first")
            loss = F.cross_entropy(net(x), y) + 0.1 * net[0].weight.square().sum()
            loss.backward()
            nn.utils.clip_grad_norm_(net.parameters(), 1.0)
            optimizer.step()
            if zeroing == "last":
                optimizer.zero_grad()
            return loss

        step, losses = wrap(fn), []
        torch.manual_seed(0)
        for count in range(10):
            if count == 6:
                optimizer.param_groups[0]["lr"] /= 2
            if zeroing == "outside":
                optimizer.zero_grad()
            losses.append(step(randn(16, 8), torch.randint(4, (16,), device=device)))
        return step, (losses, net.state_dict(), [p.grad for p in net.parameters()])

    net = mlp(device)
    _, want = train(copy.deepcopy(net), lambda fn: fn)
    step, got = train(net, capture)
    compare(got, want)
    assert step.stats.replays >= 4, step.stats
    with pytest.raises(RuntimeError, match="already run backward"):
        got[0][-1].backward()


def test_the_gradient_of_an_argument(capture, randn):
    step = capture(lambda x: (x * x).sum().backward())
    for _ in range(CALLS):
        x = randn(3, requires_grad=True)
        step(x)
        compare(x.grad, 2 * x.detach())
    assert step.stats.replays == CALLS - 2


def test_hooks_on_tensors_are_seen(capture, randn, device):
    net = nn.Linear(3, 1, bias=False).to(device)

    def fn(x):
        return torch.autograd.grad(net(x).sum(), [net.weight, x])

    step = capture(fn)
    for call in range(3 * CALLS):
        x = randn(2, 3, requires_grad=True)
        if call in (CALLS, 2 * CALLS):
            net.weight.register_hook(torch.neg)
        if call == CALLS - 1:
            x.register_hook(torch.neg)
        compare(step(x), fn(x))
    assert step.stats.replays == 3 * (CALLS - 2) - 1
