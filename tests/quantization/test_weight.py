"""A quantized layer's `weight` reads as a plain one does. A write takes effect, or raises."""

import copy
import pickle

import numpy as np
import pytest
import torch
from torch import nn

import ruda_fusion
from tests.compare import compare

pytestmark = pytest.mark.filterwarnings("ignore:a quantized layer's weight was changed")
in_each_mode = pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])


@pytest.fixture
def layer():
    return ruda_fusion.quantize(nn.Linear(8, 8), "int4")


@pytest.fixture
def plain(layer):
    twin = nn.Linear(8, 8)
    twin.weight, twin.bias = nn.Parameter(layer.quantized.dequantize(), False), layer.bias
    return twin


def _add_through_data(layer):
    layer.weight.data += 1e-4


def _assign_data(layer):
    old = layer.weight.data
    layer.weight.data = torch.ones(8, 8)
    layer.weight.add_(old)


def _assign_a_row(layer):
    layer.weight[0] = 1


def _write_through_two_aliases(layer):
    weight, column = layer.weight, layer.weight[:, 1]
    weight.mul_(2)
    column.add_(weight[0])


def _write_and_assign_it_back(layer):
    weight = layer.weight
    weight.data -= 1
    layer.weight.data = weight


def _write_after_new_data(layer):
    weight = layer.weight
    weight.data = torch.ones(8, 8)
    weight.data += 1
    weight.T[0] = 0


def _replace_and_read_the_old(layer):
    old = layer.weight
    layer.weight = nn.Parameter(torch.ones(8, 8), False)
    layer.weight.add_(old)


WRITES = [
    *(_write_after_new_data, _add_through_data, _assign_data, _assign_a_row),
    *(_write_through_two_aliases, _write_and_assign_it_back, _replace_and_read_the_old),
    lambda layer: layer.weight.T.T[1].zero_(),
    lambda layer: nn.init.eye_(layer.weight),
    lambda layer: layer.weight.detach().t()[2:].zero_(),
    lambda layer: layer.weight.reshape(-1).contiguous()[3:7].zero_(),
    lambda layer: layer.weight.t().reshape(-1).zero_(),
    lambda layer: layer.weight.chunk(2)[1].copy_(torch.ones(8)),
    lambda layer: layer.weight.unsafe_chunk(2)[1].zero_(),
    lambda layer: layer.weight.unsafe_split_with_sizes([3, 5])[1].zero_(),
    lambda layer: torch.ops.aten._unsafe_view(layer.weight, [-1])[5:].zero_(),
    lambda layer: copy.copy(layer.weight).zero_(),
    lambda layer: layer.weight.view(torch.int32)[1].zero_(),
    lambda layer: torch.add(torch.ones(8, 8), 1, out=layer.weight),
    lambda layer: torch.mm(torch.ones(8, 8), torch.ones(8, 8), out=layer.weight),
    lambda layer: torch._foreach_mul_([layer.weight], 2),
    lambda layer: torch.Tensor(layer.weight).zero_(),
    lambda layer: torch.Tensor._make_subclass(torch.Tensor, layer.weight).zero_(),
    lambda layer: torch.Tensor.as_subclass(layer.weight, torch.Tensor).zero_(),
    lambda layer: layer.weight.requires_grad_(),
    lambda layer: nn.Parameter(layer.weight, False).zero_(),
    lambda layer: setattr(layer, "weight", nn.Parameter(layer.weight.t(), False)),
    lambda layer: layer.load_state_dict({"weight": torch.ones(8, 8)}, strict=False),
    lambda layer: layer._parameters.update(weight=nn.Parameter(torch.ones(8, 8), False)),
    lambda layer: copy.copy(layer).weight.mul_(2),
    lambda layer: nn.functional.batch_norm(torch.eye(8), *layer.weight[:2], training=True),
]


@in_each_mode
@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("write", WRITES)
def test_a_write_takes_effect_exactly(write, fused, mode, layer, plain):
    x = torch.randn(2, 8)
    with mode():
        write(plain)
        with ruda_fusion.fuse(enabled=fused, backend="numpy"):
            write(layer)
        compare(layer(x), plain(x), tolerance=0)
    assert layer.weight.requires_grad == plain.weight.requires_grad


def _set_data_of_another(layer):
    other = torch.empty(8, 8)
    other.data = layer.weight
    other.zero_()


REFUSED = [
    _set_data_of_another,
    lambda layer: torch.empty(0).set_(layer.weight.untyped_storage()).zero_(),
    lambda layer: torch.empty(0).set_(layer.weight).zero_(),
    lambda layer: layer.weight.numpy().fill(1),
    lambda layer: np.asarray(layer.weight).fill(1),
    lambda layer: layer.weight.apply_(abs),
    lambda layer: layer.weight[0].map_(torch.ones(8), max),
    lambda layer: layer.weight.set_(torch.ones(8, 8)),
    lambda layer: layer.weight.t_(),
    lambda layer: layer.weight.data_ptr(),
    lambda layer: setattr(layer.weight, "real", torch.ones(8, 8)),
    lambda layer: torch.utils.swap_tensors(layer.weight, torch.ones(8, 8)),
    lambda layer: torch.from_dlpack(layer.weight).zero_(),
    lambda layer: torch.from_dlpack(torch.utils.dlpack.to_dlpack(layer.weight)).zero_(),
    lambda layer: layer.weight.data.untyped_storage().fill_(0),
    lambda layer: layer.weight.storage().fill_(0),
    lambda layer: layer.weight[0].requires_grad_(),
    lambda layer: (layer.weight, layer.double())[0].zero_(),
]


@in_each_mode
@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("write", REFUSED)
def test_a_write_that_could_not_take_effect_raises(write, fused, mode, layer):
    with (
        ruda_fusion.fuse(enabled=fused, backend="numpy"),
        mode(),
        pytest.raises((RuntimeError, ValueError, BufferError)),
    ):
        write(layer)
    assert hasattr(layer, "quantized")


@pytest.mark.parametrize("order", [["weight", "bias"], ["bias", "weight"]])
def test_a_layer_that_becomes_plain_has_its_parameters_in_their_old_order(order):
    """Optimizers' states, averaged models and flat vectors pair parameters by their positions."""
    layer = nn.Linear(8, 8)
    layer._parameters = {name: layer._parameters[name] for name in order}
    other = copy.copy(ruda_fusion.quantize(layer, "int4"))
    layer.weight.requires_grad_()
    assert [name for name, _ in layer.named_parameters()] == list(layer.state_dict()) == order
    assert other.weight is layer.weight and list(other.state_dict()) == order


def test_a_write_to_the_state_dicts_marker_raises(layer):
    with pytest.raises(RuntimeError, match="inference tensor"):
        layer.state_dict()["weight"].zero_()


def test_a_write_is_told_of_once(layer, monkeypatch):
    monkeypatch.setattr("ruda_fusion.notices._given", set())
    forward, x = layer.forward, torch.randn(8)
    with pytest.warns(UserWarning, match="now in full size"):
        layer.weight.zero_()
    assert type(layer) is nn.Linear
    assert torch.equal(forward(x), layer.bias)


READS = [
    lambda w: w * 2,
    lambda w: w.t()[1:, ::2].sum(0),
    lambda w: torch.cat([w, w.flip(0)]),
    lambda w: torch.ones(8) @ w.T,
    lambda w: w.double(),
    lambda w: w[1, 2].item(),
    lambda w: w[[0, 3]].tolist(),
    lambda w: w.unbind()[3].tolist(),
    lambda w: w.detach().cpu().numpy(),
    lambda w: (w.shape, w.dtype, w.device, w.stride(), w[2].storage_offset(), w.requires_grad),
    lambda w: (repr(w.data), f"{w[0, 0]:.3f}"),
    lambda w: copy.deepcopy(w.data),
    lambda w: pickle.loads(pickle.dumps(w.data)),
    lambda w: torch.zeros(8, 8).copy_(w),
]


@in_each_mode
@pytest.mark.parametrize("read", READS)
def test_a_read_gives_what_a_plain_weight_would(read, mode, layer, plain):
    with mode():
        compare(read(layer.weight), read(plain.weight), tolerance=0)
    assert hasattr(layer, "quantized")


def test_a_read_fuses(layer):
    x = torch.randn(8)
    with ruda_fusion.fuse(backend="numpy") as context:
        got = layer.weight.t()[:, 0] * x
    compare(got, layer.quantized.dequantize()[0] * x)
    assert context.stats.kernels == 1


@pytest.mark.parametrize(
    "backend", ["eager", pytest.param("aot_eager", marks=pytest.mark.exhaustive)]
)
def test_torch_compile_takes_the_weight_and_the_layer(backend, layer, plain):
    def product(x, weight):
        return (x @ weight.T).relu()

    x = torch.randn(2, 8)
    want = product(x, plain.weight)
    compare(torch.compile(product, backend=backend)(x, layer.weight), want)
    compare(torch.compile(lambda x: product(x, layer.weight), backend=backend)(x), want)
    for own in (x, x.clone().requires_grad_()):
        compare(torch.compile(layer, backend=backend, fullgraph=True)(own), plain(own))
    torch.compile(lambda: layer.weight.mul_(2), backend=backend)()
    compare(layer.weight.data, 2 * plain.weight)
    torch.compiler.reset()
