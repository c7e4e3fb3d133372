"""Hooks run at eager's places in a replayed backward pass."""

import functools

import pytest
import torch
from torch import nn

import ruda_fusion
from tests.compare import compare
from tests.replay.test_autograd import assert_both_passes_replay, both, warmed_up


def test_a_hook_on_a_leaf_may_put_one_on_a_result():
    x, weight = torch.randn(2, 3, requires_grad=True), torch.randn(3, requires_grad=True)

    def fn(x):
        hidden = x.sin()
        return (hidden * weight).sum(), hidden

    step, kept = ruda_fusion.capture(fn, backend="llvm"), []
    weight.register_hook(lambda _: kept[-1].retain_grad())
    for _ in range(5):
        loss, hidden = step(x)
        kept.append(hidden)
        loss.backward()
        compare(hidden.grad, weight.detach().expand(2, 3).contiguous())
    assert step.stats.replays == 5


def three_layers():
    return nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4), nn.GELU(), nn.Linear(4, 2))


@pytest.mark.parametrize("kind", ["register_hook", "register_post_accumulate_grad_hook"])
@pytest.mark.parametrize("first_hooked_step", [0, 4])
def test_a_hook_on_a_leaf_may_change_a_weight_that_is_still_needed(
    kind, first_hooked_step, backend, device
):
    def program(net):
        def clip(_):
            net[2].weight.data.mul_(0.5)

        for step in range(8):
            if step == first_hooked_step:
                getattr(net[4].weight, kind)(clip)
            net(torch.randn(3, 4, device=device)).sum().backward()

    assert both(program, three_layers().to(device), backend).replays >= 10


class Heads(nn.Module):
    """The ops of its two results take turns."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(4, 4) for _ in range(5))

    def forward(self, x):
        trunk, a1, b1, a2, b2 = self.layers
        x = trunk(x).tanh()
        a, b = a1(x).sin(), b1(x).sin()
        return a2(a), b2(b)


@pytest.mark.parametrize(("hooked", "changed"), [(4, 3), (3, 2), (2, 3), (1, 2), (2, 1)])
def test_hooks_keep_their_places_among_independent_results(hooked, changed):
    def program(net):
        def clip(_):
            net.layers[changed].weight.data.mul_(0.8)

        net.layers[hooked].weight.register_post_accumulate_grad_hook(clip)
        for _ in range(6):
            sum(net(torch.randn(3, 4))).sum().backward()

    assert_both_passes_replay(both(program, Heads(), "llvm"), 6)


def test_a_hook_on_a_leafs_node_gets_its_cut():
    def program(net):
        def clip(*_):
            net[2].weight.data.mul_(0.8)

        (node := torch.autograd.graph.get_gradient_edge(net[4].weight).node).register_hook(clip)
        for _ in range(6):
            net(torch.randn(3, 4)).sum().backward()
        return node.name()

    assert_both_passes_replay(both(program, three_layers(), "llvm"), 6)


def test_a_hook_that_is_only_there_between_the_passes_gets_its_cut_once_it_has_been_seen():
    def program(net):
        def clip(factor, _):
            net[2].weight.data.mul_(factor)

        for factor in (1, 1, 1, 0.8, 0.8, 0.8, 0.8):
            loss = net(torch.randn(3, 4)).sum()
            with net[4].weight.register_hook(functools.partial(clip, factor)):
                loss.backward()

    assert both(program, three_layers(), "llvm").replays >= 7


@pytest.mark.parametrize("kind", ["register_hook", "register_post_accumulate_grad_hook"])
def test_a_late_hook_that_changes_another_saved_weight_unseen_raises(kind, backend, device):
    net, x = three_layers().to(device), torch.randn(3, 4, device=device)
    step = ruda_fusion.capture(net, backend=backend)
    for _ in range(3):
        step(x).sum().backward()

    def halve(_):
        net[2].weight.data.mul_(0.5)

    loss = step(x).sum()
    getattr(net[4].weight, kind)(halve)
    with pytest.raises(RuntimeError, match="before the forward pass"):
        loss.backward()
    step(x).sum().backward()


def test_late_hooks_may_update_their_own_weights(backend, device):
    def update(weight):
        weight.data.sub_(weight.grad, alpha=0.1)

    def program(net):
        for step in range(7):
            loss = net(torch.randn(3, 4, device=device)).sum()
            for weight in net.parameters() if step == 4 else ():
                weight.register_post_accumulate_grad_hook(update)
            loss.backward()
        return [len(weight._backward_hooks or ()) for weight in net.parameters()]

    assert both(program, three_layers().to(device), backend).replays >= 7


@pytest.mark.parametrize("is_late", [False, True])
@pytest.mark.parametrize("hooked", range(6))
def test_a_hook_sees_the_gradients_that_eager_has_by_then(hooked, is_late):
    def program(net):
        weights, seen = list(net.parameters()), []

        def look(_):
            seen.append([own.grad is not None for own in weights])

        for step in range(6):
            net.zero_grad()
            loss = net(torch.randn(3, 4)).sum()
            if step == (5 if is_late else 0):
                weights[hooked].register_post_accumulate_grad_hook(look)
            loss.backward()
        return seen

    assert_both_passes_replay(both(program, three_layers(), "llvm"), 6)


def test_a_late_hook_may_change_a_weight_whose_layer_is_done():
    def program(net):
        def decay(_):
            net[4].weight.data.mul_(0.5)

        for step in range(6):
            loss = net(torch.randn(3, 4)).sum()
            if step == 5:
                net[4].bias.register_post_accumulate_grad_hook(decay)
            loss.backward()

    assert_both_passes_replay(both(program, three_layers(), "llvm"), 6)


def test_a_late_hook_may_change_an_independent_results_weight():
    def program(net):
        def halve(_):
            net.layers[3].weight.data.mul_(0.5)

        for step in range(6):
            loss = sum(net(torch.randn(3, 4))).sum()
            if step == 5:
                net.layers[2].weight.register_hook(halve)
            loss.backward()

    assert_both_passes_replay(both(program, Heads(), "llvm"), 6)


def test_a_hook_that_writes_to_a_saved_weight_gets_eagers_error():
    net, x = three_layers(), torch.randn(3, 4)
    step = warmed_up(net, x)
    net[4].bias.register_hook(lambda _: net[2].weight.detach().mul_(2).new_zeros(2))
    for own in (net, step):
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            own(x).sum().backward()


def test_hooks_that_move_from_leaf_to_leaf_stop_causing_recordings(backend, device):
    def program(net):
        order = []
        for at, weight in [*enumerate(net.parameters())] * 3:
            handle = weight.register_hook(lambda gradient, at=at: order.append(at))
            net(torch.randn(3, 4, device=device)).sum().backward()
            handle.remove()
        return order

    stats = both(program, three_layers().to(device), backend)
    assert stats.recordings <= 3 and stats.replays >= 30


def test_a_hook_on_a_node_is_refused():
    x = torch.randn(3, requires_grad=True)
    with pytest.raises(RuntimeError, match="replay=False"):
        warmed_up(lambda x: x.tanh() * x, x)(x).grad_fn.register_hook(print)


@pytest.mark.parametrize("result", [0, 1])
def test_a_hook_on_a_result_keeps_its_place_among_independent_ones(result):
    def program(net):
        seen = []

        def look_and_change(_):
            seen.append([own.grad is not None for own in net.parameters()])
            net.layers[2].weight.data.mul_(0.8)

        for _ in range(6):
            net.zero_grad()
            results = net(torch.randn(3, 4))
            results[result].register_hook(look_and_change)
            sum(results).sum().backward()
        return seen

    assert_both_passes_replay(both(program, Heads(), "llvm"), 6)


@pytest.mark.parametrize("hooked", range(5))
def test_so_does_a_late_hook_on_a_leaf(hooked):
    def program(net):
        seen = []
        for step in range(6):
            net.zero_grad()
            loss = sum(net(torch.randn(3, 4))).sum()
            if step == 5:
                net.layers[hooked].weight.register_hook(
                    lambda _: seen.append([own.grad is not None for own in net.parameters()])
                )
            loss.backward()
        return seen

    assert_both_passes_replay(both(program, Heads(), "llvm"), 6)
