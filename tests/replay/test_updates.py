"""Stock optimizers and clipping replay, with their step counts and learning rates as numbers."""

import pytest
import torch

import ruda_fusion
from tests.compare import compare

STEPS = 8
OPTIMIZERS = {
    "SGD": {"momentum": 0.9},
    "AdamW": {},
    "RMSprop": {"momentum": 0.5},
    "Adagrad": {"lr_decay": 0.1},
    "Adamax": {},
}


def updates(name, foreach, device):
    torch.manual_seed(0)
    weights = [torch.randn(shape, device=device, requires_grad=True) for shape in (3, (2, 3), 5, 4)]
    groups = [{"params": weights[:2]}, {"params": weights[2:], "weight_decay": 0.1}]
    optimizer = getattr(torch.optim, name)(groups, 0.01, foreach=foreach, **OPTIMIZERS[name])
    has_momentum = name != "Adagrad"
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, 50, cycle_momentum=has_momentum)
    for _ in range(STEPS):
        for weight in weights:
            weight.grad = torch.randn_like(weight)
        optimizer.step()
        schedule.step()
    return weights, optimizer.state_dict(), [weight._version for weight in weights]


@pytest.mark.parametrize("foreach", [False, True])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_each_group_replays_under_a_schedule(backend, device, name, foreach):
    with ruda_fusion.fuse(backend=backend) as context:
        got = updates(name, foreach, device)
    compare(got, updates(name, foreach, device))
    assert context.stats.replays >= 2 * (STEPS - 3), context.stats


def test_clipping_replays(backend, device):
    def clip():
        torch.manual_seed(0)
        weights, seen = [torch.zeros(n, device=device, requires_grad=True) for n in (2, 3)], []
        for _ in range(STEPS):
            for weight in weights:
                weight.grad = torch.randn_like(weight)
            seen.append((torch.nn.utils.clip_grad_norm_(weights, 2.0), weights[0].grad))
        return seen

    with ruda_fusion.fuse(backend=backend) as context:
        got = clip()
    compare(got, clip())
    assert context.stats.replays == 2 * (STEPS - 2)


def test_a_whole_step_replays_as_one(backend, device):
    def train(wrap):
        torch.manual_seed(0)
        net = torch.nn.Linear(4, 2).to(device)
        optimizer = torch.optim.AdamW(net.parameters())

        def step(x):
            (loss := net(x).square().mean()).backward()
            optimizer.step()
            optimizer.zero_grad()
            return loss.detach()

        step, losses = wrap(step), []
        for at in range(STEPS + 4):
            optimizer.param_groups[0]["lr"] = 0.1 / (1 + at)
            losses.append(step(torch.randn(3, 4, device=device)))
            replays.append(context.stats.replays)
        return losses, net.state_dict(), optimizer.state_dict()

    context, replays = ruda_fusion.fuse(backend=backend), []
    got = train(context)
    assert replays[-1] - replays[-5] == 4
    compare(got, train(lambda fn: fn))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_counters_that_are_set_from_outside(dtype):
    def count(wrap):
        counters = [torch.tensor(0.0, dtype=dtype) for _ in range(2)]

        def fn(x):
            for counter in counters:
                counter += 1
            return x * counters[0].item() + counters[1].item() ** 0.5

        step, seen = wrap(fn), []
        for call in range(16):
            if call in (6, 11):
                counters[call % 2].fill_(2**24 - 2)
            seen.append(step(torch.ones(2, dtype=torch.float64)))
        return step, (seen, counters)

    step, got = count(lambda fn: ruda_fusion.capture(fn, backend="llvm"))
    compare(got, count(lambda fn: fn)[1], tolerance=0)
    assert step.stats.replays >= 11
