"""With lines, each op has its module's path, and a gradient the line of its forward op."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import ruda_fusion


def origins(dump, gradient):
    """The line's text and the module's path for each op's name."""
    return {
        call["name"]: (
            dump["lines"][call["line"]]["text"],
            None if call["module"] is None else dump["modules"][call["module"]]["path"],
        )
        for call in dump["calls"]
        if call["gradient"] == gradient and call["line"] is not None
    }


class Wave(nn.Module):
    def forward(self, x):
        y = x.sin()
        return y.erf()


class Outer(nn.Module):
    def __init__(self):
        super().__init__()
        self.parts = nn.ModuleDict({"waves": nn.ModuleList([nn.Identity(), Wave()])})
        self.unregistered = [nn.Softplus()]

    def forward(self, x):
        return self.unregistered[0](self.parts["waves"][1](x))


@pytest.mark.parametrize("replay", [False, True])
def test_a_gradient_has_the_line_and_the_module_of_its_forward_op(document, replay):
    net, x = Outer(), torch.ones(4, requires_grad=True)
    for _ in range(5):
        with ruda_fusion.fuse(backend="numpy", lines=True, replay=replay) as context:
            (loss := net(x).sum()).backward()
    assert loss > 0
    dump = document(context)
    assert [(own["name"], own["replays"]) for own in dump["callees"]] == (
        [("Outer", 1), ("backward of Outer", 1)] if replay else []
    )
    forward, backward = origins(dump, False), origins(dump, True)
    assert forward["sin"] == backward["cos"] == ("y = x.sin()", "Outer.parts.waves.1")
    assert forward["erf"] == backward["exp"] == ("return y.erf()", "Outer.parts.waves.1")
    assert forward["softplus"] == backward["softplus_backward"]
    assert forward["softplus"][1] == "Outer.Softplus"


class Halved(torch.autograd.Function):
    forward = staticmethod(lambda context, x: x * 0.5)
    backward = staticmethod(lambda context, gradient: gradient.div(2))


def test_code_that_runs_in_a_backward_pass_keeps_its_own_line(document):
    x = torch.ones(4, requires_grad=True)
    with ruda_fusion.fuse(backend="numpy", lines=True, replay=False) as context:
        y = checkpoint(Wave(), Halved.apply(x), use_reentrant=False).clone()
        y[:2].sinh_()
        y.sum().backward()
    dump = document(context)
    assert origins(dump, False)["div"][0].startswith("backward = ")
    assert origins(dump, True)["cos"] == ("y = x.sin()", "Wave")
    assert origins(dump, True)["cosh"] == ("y[:2].sinh_()", None)


def test_noting_modules_keeps_no_tensor_alive(document):
    """Python would, if the locals of a `forward` were read, and then `y` would be stored."""
    net, x = Wave(), torch.ones(64)
    moved = []
    for lines in False, True:
        with ruda_fusion.fuse(backend="numpy", lines=lines, replay=False) as context:
            kept = net(x)
        moved.append([step["moved_bytes"] for step in document(context)["steps"]])
    assert moved == [[2 * kept.nbytes]] * 2
