"""Autograd, autocast and optimizers on the device."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from ruda_fusion.replay.recording.graph import RecordedOp, TensorRef
from ruda_fusion.tensors.inference import infer
from ruda_fusion.trace.ops import Layout
from tests.remote.harness import Counted, assert_close
from tests.tensors import models

OPTIMIZERS = {
    "AdamW": torch.optim.AdamW,
    "AdamW one by one": functools.partial(torch.optim.AdamW, foreach=False),
    "fused AdamW": functools.partial(torch.optim.AdamW, fused=True),
    "fused SGD": functools.partial(torch.optim.SGD, momentum=0.9, fused=True),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_training_gives_the_cpus_losses_in_one_round_trip_a_step(remote, name):
    def train(device):
        torch.manual_seed(0)
        model, batches = models.convolutional(), torch.randn(2, 4, 3, 8, 8)
        optimizer = OPTIMIZERS[name](model.to(device).parameters(), lr=0.01)
        return models.losses(model, optimizer, lambda m, n: m(batches[n].to(device)).var(), 2)

    with Counted() as counted:
        assert_close(train(remote), train("cpu"), rtol=1e-4, atol=1e-6)
    assert (counted.round_trips, counted.cpu_ops) == (2, {})


@pytest.mark.parametrize("is_checkpointed", [False, True])
def test_attention_drops_the_same_elements_both_ways(remote, is_checkpointed):
    def gradients(device):
        model, ids = models.Decoder(layers=1, dropout=0.5).to(device), torch.randint(50, (2, 6))
        torch.manual_seed(1)
        run = functools.partial(checkpoint, model.loss, use_reentrant=False)
        (run if is_checkpointed else model.loss)(ids.to(device)).backward()
        return [own.grad for own in model.parameters()], torch.rand(3, device=device)

    with Counted() as counted:
        got = gradients(remote)
    torch.manual_seed(0)
    assert_close(got, gradients("cpu"))
    assert not counted.cpu_ops


def test_gradients_cross_devices_and_are_differentiable(remote):
    x = torch.tensor([1.0, 2], requires_grad=True)
    (first,) = torch.autograd.grad(x.to(remote)[[1, 1]].pow(3).sum().cpu(), x, create_graph=True)
    assert (first.tolist(), torch.autograd.grad(first.sum(), x)[0].tolist()) == ([0, 24], [0, 24])


def test_errors_of_a_backward_pass_are_raised(remote):
    def hook(gradient):
        raise ValueError("mine")

    x = torch.ones(2, device=remote, requires_grad=True)
    (y := x * 2).register_hook(hook)
    with pytest.raises(ValueError, match="mine"):
        y.sum().backward()
    for _ in range(2):  # a new call, and then a known one
        y = x.exp()
        torch._foreach_add_([y.detach()], 1)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            y.sum().backward()


def test_autocast_has_cudas_types(remote):
    x = torch.randn(4, 4).to(remote)
    with torch.autocast(remote.type, torch.bfloat16):
        low = F.linear(x, x)
        assert_close(low, F.linear(x.cpu().bfloat16(), x.cpu().bfloat16()))
        lowered = low + low, F.scaled_dot_product_attention(*[x[None, None]] * 3), low.atan2(low)
        widened = low.softmax(-1), low.sum(), F.layer_norm(low, [4]), low.addcmul(x, low), low**2
        assert {own.dtype for own in lowered} == {torch.bfloat16}
        assert {own.dtype for own in widened} == {torch.float32}
        assert low.sum(dtype=torch.float16).dtype is torch.float16
        assert (x.double() @ x.double()).dtype is torch.float64
        assert (x.cpu() @ x.cpu()).dtype is torch.float32
        with pytest.raises(RuntimeError, match="unsafe to autocast"):
            F.binary_cross_entropy(x, x)


def test_a_gradient_scaler_skips_a_step_that_overflows(remote):
    weight = torch.ones(2, device=remote, requires_grad=True)
    optimizer, scaler = torch.optim.SGD([weight], lr=1), torch.amp.GradScaler(remote.type, 8)
    with Counted() as counted:
        for factor in (torch.inf, 0.25):
            optimizer.zero_grad()
            scaler.scale((weight * factor).sum()).backward()
            scaler.step(optimizer)
            scaler.update()
    assert (weight.tolist(), scaler.get_scale(), counted.cpu_ops) == ([0.75, 0.75], 4, {})


def _norms(device):
    x, row = (torch.ones(*shape, device=device, dtype=torch.bfloat16) for shape in ((2, 3), (3,)))
    aten = torch.ops.aten
    yield aten.native_layer_norm.default, (x, (3,), row, row, 1e-5)
    for is_training in (False, True):
        yield aten.native_batch_norm.default, (x, row, row, row, row, is_training, 0.1, 1e-5)
    yield aten.log_sigmoid_forward.default, (x,)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_what_is_saved_for_backward_follows_the_runtimes_device(device):
    def layout(tensor):
        return Layout(tuple(tensor.shape), tensor.stride(), tensor.dtype)

    for func, args in _norms(device):
        refs = (TensorRef(0, layout(own)) if torch.is_tensor(own) else own for own in args)
        found = infer(RecordedOp(func, tuple(refs), (), ()), is_gpu=device == "cuda")
        assert found.values == tuple(map(layout, func(*args)))
