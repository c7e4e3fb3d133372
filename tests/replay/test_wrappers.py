"""A captured module is a module, and every wrapper follows its object through a copy."""

import copy
import pickle

import pytest
import torch
from torch import nn

import ruda_fusion
from tests.compare import compare

COPIES = {"deepcopy": copy.deepcopy, "pickle": lambda value: pickle.loads(pickle.dumps(value))}
WRAPS = {
    "capture": lambda target: ruda_fusion.capture(target, backend="llvm"),
    "fuse": lambda target: ruda_fusion.fuse(backend="llvm")(target),
    "both": lambda target: ruda_fusion.fuse(backend="llvm")(ruda_fusion.capture(target)),
}


def network():
    return nn.Sequential(nn.Linear(4, 4), nn.Dropout(), nn.Tanh()).requires_grad_(False).eval()


@ruda_fusion.capture
def doubled(x):
    return x * 2


def test_a_captured_module_has_the_modules_attributes():
    net, x = network(), torch.randn(2, 4)
    step = ruda_fusion.capture(net, backend="llvm")
    assert isinstance(step, nn.Module) and step.eval() is step and step.to("cpu") is step
    assert (len(step), step[0], list(step)) == (3, net[0], list(net)) and "weight" in dir(step[0])
    step.note = "kept"
    assert net.note == "kept" and not hasattr(step, "absent")
    step.register_forward_hook(lambda _, args, out: out + 1)
    for _ in range(3):
        compare(step(x), net.forward(x) + 1)
        compare(step.forward(x), net.forward(x))
    assert step.stats.replays == 2
    assert step.train().training and net[1].training


def test_the_state_dict_has_the_modules_keys_within_a_parent_too():
    parent, plain = nn.Sequential(ruda_fusion.capture(network())), nn.Sequential(network())
    parent.load_state_dict(plain.state_dict())
    compare(parent.state_dict(), plain.state_dict())
    assert dict(parent.named_parameters()).keys() == dict(plain.named_parameters()).keys()
    compare(parent.double()(x := torch.randn(2, 4).double()), plain.double()(x))


@pytest.mark.parametrize("how", COPIES)
@pytest.mark.parametrize("wrap", WRAPS)
@pytest.mark.parametrize("target", ["module", "method"])
def test_a_copy_runs_on_its_own_weights(how, wrap, target):
    net, x = network(), torch.randn(2, 4)
    want = net(x)
    if target == "module":
        net = WRAPS[wrap](net)
    else:
        net.forward = WRAPS[wrap](net.forward)
    for _ in range(3):
        net(x)
    twin = COPIES[how](net)
    twin[0].weight.zero_()
    for _ in range(3):
        compare(twin(x), twin[0].bias.tanh().repeat(2, 1))
        compare(net(x), want)
    if wrap == "capture":
        assert (twin if target == "module" else twin.forward).stats.replays == 1


def test_a_decorated_function_is_pickled_by_its_name():
    assert COPIES["pickle"](doubled) is doubled


def test_a_decorated_generator_method_follows_a_copy():
    net = network()
    net.weights = ruda_fusion.fuse(backend="llvm")(net.parameters)
    twin = copy.deepcopy(net)
    assert next(twin.weights()) is twin[0].weight


@torch.no_grad()
def test_a_captured_module_takes_a_parametrization(capture, randn, device):
    step, x = capture(net := nn.Linear(4, 4).to(device)), randn(4)
    nn.utils.parametrizations.weight_norm(step)
    for _ in range(4):
        net.parametrizations.weight.original0.mul_(2)
        compare(step(x), net(x))
    assert isinstance(step, nn.Linear) and step.stats.replays == 2


def test_the_items_of_a_captured_container_can_change(capture):
    step = capture(net := nn.Sequential(nn.ReLU(), nn.Tanh()))
    step[0] = layer = nn.Sigmoid()
    del step[1]
    assert list(net) == [layer]


def test_a_shallow_copy_has_its_own_attributes(capture):
    step = capture(nn.Linear(4, 4))
    other = copy.copy(step).eval()
    assert step.training and not other.training and other.weight is step.weight


def test_what_is_bound_or_built_in_is_not_bound_again(capture, randn):
    class Holder:
        method, builtin = capture(nn.ReLU().forward), capture(torch.relu)

    x = randn(4)
    compare((Holder().method(x), Holder().builtin(x)), (x.relu(), x.relu()))
