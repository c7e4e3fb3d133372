"""State that C code reads or writes with no instruction of the program's to show for it."""

import collections
import functools
import operator
import types

import pytest
import torch
from torch import nn

import ruda_fusion
from tests.compare import compare
from tests.replay import CALLS

capture = functools.partial(ruda_fusion.capture, backend="torch")


@pytest.mark.parametrize("getter", [dict.__getitem__, dict.get])
def test_a_dict_whose_items_are_its_attributes(getter):
    class Config(dict):
        __getattr__, __setattr__, __delattr__ = getter, dict.__setitem__, dict.__delitem__

    @capture
    def step(config, x):
        config.last = x * config.gain
        del config.used

    for gain in [2] * CALLS + [3] * CALLS:
        step(config := Config(gain=gain, used=True), x := torch.randn(3))
        compare(dict(config), {"gain": gain, "last": x * gain})
    assert step.stats.replays == 2 * CALLS - 3


@pytest.mark.parametrize(
    "holder_of",
    [
        lambda table: type("Holder", (), {"__getitem__": table.get})(),
        lambda table: type("Holder", (), {"__getitem__": staticmethod(table.get)})(),
        lambda table: type("Holder", (dict,), {"__missing__": table.get})(),
        lambda table: type("Holder", (), {"__getitem__": object.__getattribute__})(),
    ],
)
def test_a_special_method_that_is_another_method_in_c(holder_of):
    holder = holder_of(table := {})
    step = capture(lambda x: x * holder["gain"])
    for gain in [2] * CALLS + [3]:
        table["gain"] = holder.gain = gain
        compare(step(x := torch.randn(3)), x * gain)


def test_a_modules_getattr_in_c():
    settings, table = types.ModuleType("settings"), {}
    settings.__getattr__ = table.get
    step = capture(lambda x: x * settings.gain)
    for gain in [2] * CALLS + [3]:
        table["gain"] = gain
        compare(step(x := torch.randn(3)), x * gain)


def test_what_a_container_holds_besides_its_items():
    step = capture(lambda recent, table: (recent.append(3), table.copy()["key"])[1])
    for length, factory in [(2, int)] * CALLS + [(3, int), (2, float)]:
        recent = collections.deque([1, 2], length)
        compare(step(recent, collections.defaultdict(factory)), factory())
        assert list(recent) == [1, 2, 3][-length:]
    assert step.stats.replays == CALLS - 2


@pytest.mark.parametrize(
    "fn", [lambda d: operator.itemgetter("a")(d), lambda d: "{a}".format_map(d)]
)
def test_a_key_that_c_code_adds_to_a_defaultdict(fn):
    step = capture(fn)
    for _ in range(CALLS):
        step(table := collections.defaultdict(int))
        assert table == {"a": 0}


def test_the_text_of_an_older_exception():
    step = capture(lambda error: str(error))
    for text in ["a"] * CALLS + ["b"]:
        assert step(ValueError(text)) == text


def test_a_replaced_object_is_finalized_once():
    state, closed = types.SimpleNamespace(), []

    class Handle:
        def __del__(self):
            closed.append(True)

    step = capture(lambda: setattr(state, "handle", Handle()))
    for call in range(CALLS):
        step()
        assert len(closed) == call


def test_hooks_on_saved_tensors_that_come_later():
    weight = torch.ones(3, requires_grad=True)
    step = capture(lambda x: torch.autograd.grad((weight * x).sum(), weight)[0])
    for _ in range(CALLS):
        compare(step(x := torch.randn(3)), x)
    with torch.autograd.graph.saved_tensors_hooks(torch.round, lambda saved: saved):
        compare(step(x), x.round())
    assert step.stats.replays == CALLS - 2


def test_the_gradient_of_a_new_tensor():
    @capture
    def step(x):
        x = x.clone().requires_grad_()
        x.square().sum().backward()
        return x.requires_grad_(False)

    for _ in range(CALLS):
        compare(step(x := torch.randn(3)).grad, 2 * x)


def test_a_second_loss_whose_graph_is_only_partly_spent():
    first, second = nn.Parameter(torch.randn(3)), nn.Parameter(torch.randn(3))

    @capture
    def step(x):
        hidden = first * x
        hidden.sin().sum().backward()
        return (hidden * second).sum()

    for _ in range(CALLS):
        (gradient,) = torch.autograd.grad(step(x := torch.randn(3)), second)
        compare(gradient, first.detach() * x)


def test_a_custom_function_behind_decorators_is_replayed():
    class Scaled(torch.autograd.Function):
        @staticmethod
        @torch.amp.custom_fwd(device_type="cpu")
        def forward(context, x, gain):
            context.gain = gain
            return x.clone()

        @staticmethod
        @torch.amp.custom_bwd(device_type="cpu")
        def backward(context, gradient):
            return gradient * context.gain, None

    step = capture(lambda x, gain: torch.autograd.grad(Scaled.apply(x, gain).sum(), x)[0])
    for gain in [2.0] * CALLS + [3.0]:
        compare(step(torch.randn(3, requires_grad=True), gain), torch.full((3,), gain))
    assert step.stats.replays == CALLS - 2
