"""A replay sees what has changed: arguments, values that it reads, modules and modes."""

import abc
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import ruda_fusion
from tests.compare import compare
from tests.replay import CALLS, Batch, compiled_graph


def test_each_kind_of_arguments_gets_its_own_variant(capture, randn):
    def fn(x, y, scale):
        return (x + y) * scale

    x, y, step = randn(4, 4), randn(4, 4), capture(fn)
    kinds = [(x, y, 0.0), (x, y, -0.0), (x.int(), y.int(), 1), (x.int(), y.int(), 1.0)]
    kinds += [(x.t(), y, 1), (x, x, 1), (x[:2], y[:2], 1), (x[:2], x[2:], 1)]
    for args in kinds * 3:
        compare(step(*args), fn(*args), tolerance=0)
    # Tensors that are only read need no new variant to lie side by side. Nor does -0.0, which is
    # one value of a float that changes.
    assert step.stats.variants == len(kinds) - 2 and step.stats.replays >= len(kinds)


READS = {
    "bool": lambda flag: bool(flag),
    "item": lambda flag: flag.item(),
    "tolist": lambda flag: flag[None].tolist()[0],
    "constructor": lambda flag: torch.tensor([flag.int()]).item(),
    "host": lambda flag: flag.cpu().item(),
}


@pytest.mark.parametrize("read", READS)
def test_a_failed_value_guard_applies_no_write_twice(capture, randn, device, read):
    def make():
        before, after = torch.zeros(2, device=device), torch.zeros(2, device=device)

        def fn(x):
            before.add_(torch.rand(2, device=device))
            x.mul_(2)
            if READS[read]((x.sum() + before.sum() * 1e-9) > 0):
                after.add_(1)
                return x.sin(), before.clone(), after.clone()
            after.sub_(5)
            return x.cos(), before.clone(), after.clone()

        return fn

    step, outcomes = capture(make()), []
    for fn in (step, make()):
        torch.manual_seed(0)
        inputs = [sign * randn(4).abs() for sign in (1, 1, 1, 1, -1, 1, -1, -1, 1, -1)]
        outcomes.append(([fn(x) for x in inputs], inputs))
    compare(*outcomes)
    assert (step.stats.variants, step.stats.replays) == (2, 6)


def test_nothing_runs_past_a_failed_guard(capture, randn, device):
    table = randn(4)
    step = capture(lambda at: table[at] * 2 if at.max() < 4 else table[:1] * 0)
    for at in (0, 1, 2, 3, 2**40):
        got = step(torch.tensor([at], device=device))
        compare(got, table[at : at + 1] * 2 if at < 4 else table[:1] * 0)
    assert step.stats.replays == 2


def test_guards_share_a_segment_unless_one_overwrites_another(capture, randn):
    def fn(x):
        low = (x - 1).floor()
        signs = [bool(low > 0), bool(x + 1 > 0), int(low), int(low.mul_(0))]
        return x * sum(signs)

    step = capture(fn)
    for value in (2.25, 2.5, 2.75, 3.5, 0.5, -1.5, 2.125):
        compare(step(x := randn(()).fill_(value)), fn(x))
    guards = compiled_graph(step).guards
    assert (step.stats.replays, list(map(len, guards))) == (2, [3, 1, 0])


def test_a_bad_index_raises_eagers_error_after_eagers_writes():
    table, before, after = torch.randn(4, 2), torch.zeros(()), torch.zeros(())

    def fn(at):
        before.add_(1)
        rows = F.embedding(at, table)
        after.add_(1)
        return rows

    step = ruda_fusion.capture(fn, backend="numpy")
    for at in range(4):
        compare(step(torch.tensor([at])), table[at : at + 1])
    with pytest.raises(IndexError, match="index out of range"):
        step(torch.tensor([4]))
    assert (before, after, step.stats.replays) == (5, 4, 2)


def test_an_error_of_a_library_is_not_lost(capture, device):
    step = capture(lambda x: torch.linalg.cholesky(x) * 2)
    for _ in range(3):
        step(torch.eye(2, device=device))
    with pytest.raises(torch.linalg.LinAlgError):
        step(-torch.eye(2, device=device))
    assert step.stats.replays == 1


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.Linear(4, 4)
        self.scales, self.enabled = {"default": 2.0}, True
        self.config = Batch(torch.ones(()), "relu")
        self.register_buffer("shift", torch.randn(4))

    def forward(self, x):
        x = F.dropout(self.inner(x), 1.0, self.training) + self.shift
        return getattr(F, self.config.name)(x) * self.scales["default"] if self.enabled else x


def _replace_data(net):
    net.inner.weight.data = torch.randn_like(net.inner.weight)


def _transpose_data(net):
    net.inner.weight.data = net.inner.weight.data.t()


CHANGES = {
    "train": lambda net: net.train(),
    "flag": lambda net: setattr(net, "enabled", False),
    "item of a dict": lambda net: net.scales.update(default=3.0),
    "attribute of an attribute": lambda net: setattr(net.config, "name", "silu"),
    "parameter": lambda net: setattr(net.inner, "bias", nn.Parameter(net.inner.bias + 1)),
    "no parameter": lambda net: setattr(net.inner, "bias", None),
    "buffer": lambda net: setattr(net, "shift", net.shift + 1),
    "child": lambda net: setattr(net, "inner", nn.Identity()),
    "data": _replace_data,
    "layout of data": _transpose_data,
    "hook": lambda net: net.inner.register_forward_hook(lambda _, args, out: out * 2),
    "pre-hook": lambda net: net.inner.register_forward_pre_hook(lambda _, args: args[0] + 1),
    "forward": lambda net: setattr(net.inner, "forward", torch.sin),
    "parametrization": lambda net: nn.utils.parametrize.register_parametrization(
        net.inner, "weight", nn.Tanh()
    ),
}


@pytest.mark.parametrize("name", CHANGES)
def test_changes_to_modules_are_seen(capture, randn, device, name):
    net, x = Scaled().to(device).eval(), randn(8, 4)
    step = capture(torch.no_grad()(net.forward))
    before = [step(x) for _ in range(4)][-1]
    CHANGES[name](net)
    for _ in range(3):
        compare(step(x), want := net.forward(x).detach())
    assert not torch.allclose(before, want)
    # Another tensor of the same layout needs no new variant, and another number only one recording.
    replays = {"parameter": 5, "buffer": 5, "data": 5, "item of a dict": 4}
    assert step.stats.replays == replays.get(name, 3)


@pytest.mark.parametrize("change", ["moved", "replaced"])
def test_memory_that_only_passing_views_reach_is_seen(capture, randn, change):
    # Each call gets a view of its own, so that no tensor is common to two of them.
    views, x = [randn(4)], randn(4)
    find = lambda: views[0]  # noqa: E731
    step = capture(lambda x: x + find())
    for call in range(8):
        if call == 5 and change == "moved":
            views[0].untyped_storage().resize_(4096)
        elif call == 5:
            views[0] = randn(4)
        views[0] = views[0].data.add_(1)
        compare(step(x), x + views[0])
    assert (step.stats.replays, step.stats.recordings) == (6, 2)


class WithOwnGradient(nn.Parameter):
    grad = None


@pytest.mark.parametrize("kind", [nn.Parameter, WithOwnGradient])
def test_a_gradient_that_comes_and_goes_is_seen(capture, randn, device, kind):
    net, x = nn.Linear(4, 4).to(device), randn(4)
    net.bias = kind(randn(4))

    @torch.no_grad()
    def fn(x):
        return net(x) if net.bias.grad is None else net(x) - net.bias.grad

    step = capture(fn)
    for has_gradient in [False] * 3 + [True] * 3 + [False, True]:
        net.bias.grad = randn(4) if has_gradient else None
        compare(step(x), fn(x))
    assert (step.stats.replays, step.stats.variants) == (4, 2)


@pytest.mark.usefixtures("without_gc")
def test_replaced_parameters_are_freed_and_keep_their_variant(capture, randn, device):
    net, x = nn.Linear(4, 4).to(device).requires_grad_(False), randn(4)
    step = capture(net)
    for _ in range(3):
        for _ in range(CALLS):
            compare(step(x), net(x))
        old = weakref.ref(net.weight.untyped_storage())
        net.load_state_dict({"weight": randn(4, 4), "bias": randn(4)}, assign=True)
        assert old() is None
    assert (step.stats.variants, step.stats.replays) == (1, 3 * CALLS - 2)


def test_parameters_that_take_turns_share_a_variant(capture, randn, device):
    net, x = nn.Linear(4, 4).to(device).requires_grad_(False), randn(4)
    first, second = net.bias, nn.Parameter(randn(4), requires_grad=False)
    step = capture(net)
    for net.bias in [first] * 3 + [second] * 3 + [first, second] * 2:
        compare(step(x), net(x))
    assert (step.stats.variants, step.stats.recordings) == (1, 2)


def test_hooks_that_change_places_are_seen(capture, randn, device):
    net, x = nn.Linear(4, 4).to(device).requires_grad_(False), randn(8, 4)
    first = net.register_forward_hook(lambda _, args, out: out * 2)
    net.register_forward_hook(lambda _, args, out: out + 1)
    step = capture(net)
    before = [step(x) for _ in range(4)][-1]
    net._forward_hooks.move_to_end(first.id)
    compare(step(x), net(x))
    assert step.stats.replays == 2 and not torch.allclose(before, net(x))


def test_weights_updated_in_place_need_no_new_variant(capture, randn, device):
    net, x = Scaled().to(device).eval().requires_grad_(False), randn(2, 4)
    step = capture(net)
    for _ in range(CALLS):
        net.inner.weight.data.mul_(1.5)
        net.load_state_dict(net.state_dict() | {"shift": randn(4)})
        net.scales["default"] = float("2.0")
        compare(step(x), net(x))
    assert step.stats.replays == CALLS - 2


def test_a_global_hook_is_seen(capture, randn, device):
    net, x = nn.Tanh(), randn(3)
    step = capture(net)
    for _ in range(3):
        step(x)
    with nn.modules.module.register_module_forward_hook(lambda _, args, out: out + 1):
        compare(step(x), x.tanh() + 1)
    compare(step(x), x.tanh())
    assert step.stats.replays == 2


def test_variables_of_the_function_are_seen(capture, randn):
    scale, weight, x = 2, randn(3), randn(3)
    step = capture(lambda x: x * scale + weight)
    for scale, weight in [(2, weight), (3, weight), (3, weight + 1)]:  # noqa: B020
        for _ in range(3):
            compare(step(x), x * scale + weight)
    assert step.stats.replays == 6


def test_modes_get_variants_and_autocast_follows_the_weights(capture, randn, device):
    net, x = nn.Linear(8, 8).to(device), randn(2, 8)
    step = capture(net)
    for mode in [torch.no_grad, torch.inference_mode]:
        for cast in (True, False, True):
            net.weight.data.mul_(2)
            with mode(), torch.autocast(device, torch.bfloat16, enabled=cast):
                for _ in range(3):
                    compare(step(x), net(x))
    assert (step.stats.variants, step.stats.replays) == (4, 12)
    step(x).sum().backward()
    compare(net.bias.grad, torch.full_like(net.bias, 2))
    assert (step.stats.variants, step.stats.replays) == (5, 12)


@pytest.mark.parametrize("test", [isinstance, lambda own, kind: issubclass(type(own), kind)])
def test_only_a_registration_that_changes_an_answer_ends_the_replays(test):
    """Triton and networkx register classes when a compilation imports them."""
    abstract, box = abc.ABCMeta("Abstract", (), {}), type("Box", (), {})()
    step, x = ruda_fusion.capture(lambda x: x * (1 + test(box, abstract))), torch.ones(3)
    for _ in range(3):
        step(x)
    before = step.stats.replays
    abstract.register(type("Other", (), {}))
    compare(step(x), x)
    assert before and step.stats.replays == before + 1
    abstract.register(type(box))
    compare(step(x), 2 * x)


@pytest.mark.parametrize("is_proxy", [False, True])
def test_an_object_that_poses_as_another_class_is_tested_anew_after_a_registration(is_proxy):
    abstract, pretended = abc.ABCMeta("Abstract", (), {}), type("Pretended", (), {})
    real = pretended()
    box = weakref.proxy(real) if is_proxy else type("Box", (), {"__class__": pretended})()
    step, x = ruda_fusion.capture(lambda x: x * (1 + isinstance(box, abstract))), torch.ones(3)
    for _ in range(3):
        step(x)
    assert step.stats.replays
    abstract.register(pretended)
    compare(step(x), 2 * x)


def test_each_instance_of_a_class_has_its_attributes_guarded():
    box = type("Box", (), {})
    first, second = box(), box()
    first.factor = second.factor = 2
    step, x = ruda_fusion.capture(lambda x: x * first.factor + second.factor), torch.ones(3)
    for _ in range(3):
        step(x)
    second.factor = 5
    assert step.stats.replays
    compare(step(x), x * 7)
