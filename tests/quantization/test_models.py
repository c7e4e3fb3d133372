"""Which layers `quantize` swaps, what they compute, and how they are saved and loaded."""

import copy
import io
import pickle

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load, save
from torch import nn

import ruda_fusion
from ruda_fusion import quantize
from ruda_fusion.quantization.kinds import KINDS
from tests.compare import compare

pytestmark = pytest.mark.filterwarnings("ignore:a quantized layer's weight was changed")


class Transposed(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(inputs, outputs))
        self.bias = nn.Parameter(torch.randn(outputs))

    def forward(self, x):
        return torch.addmm(self.bias, x, self.weight)


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class ByHand(nn.Linear):
    def forward(self, x):
        return x @ self.weight.T


class Rectified(nn.Linear):
    def forward(self, x):
        return x @ self.weight.relu().T


def small_model():
    return nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 4, bias=False))


def mixed_model():
    return nn.Sequential(Transposed(16, 32), Doubled(32, 32), Rectified(32, 8), nn.Linear(8, 4))


def swapped(model):
    return [name for name, layer in model.named_modules() if hasattr(layer, "quantized")]


def rounded(model, kind, block):
    """A plain copy of the model, with the weights that quantizing should give."""
    model = copy.deepcopy(model)
    for layer in model.modules():
        if isinstance(layer, nn.Linear | Transposed):
            weight = layer.weight.data.T if isinstance(layer, Transposed) else layer.weight.data
            weight.copy_(quantize(weight, kind, block).dequantize())
    return model


@pytest.mark.parametrize("kind", KINDS)
def test_a_model_computes_with_its_quantized_weights(kind):
    model, x = small_model(), torch.randn(5, 16)
    reference = rounded(model, kind, 8)
    assert quantize(model, kind, 8) is model
    assert [name for name, _ in model.named_parameters()] == ["0.bias"]
    compare(model(x), reference(x), tolerance=0)
    other = quantize(small_model(), "int8")
    other.load_state_dict(load(save(model.state_dict())))
    compare(other.bfloat16()(x.bfloat16()), reference.bfloat16()(x.bfloat16()), tolerance=0)


@pytest.mark.filterwarnings("error")
def test_subclasses_and_transposed_layers_keep_their_own_forward():
    model, x = mixed_model(), torch.randn(5, 16)
    reference = rounded(model, "int4", 8)
    assert swapped(quantize(model, "int4", 8)) == ["0", "1", "2", "3"]
    assert all(isinstance(new, type(old)) for new, old in zip(model, reference, strict=True))
    compare(model(x), reference(x))
    loaded = quantize(mixed_model(), "int8")
    loaded.load_state_dict(load(save(model.state_dict())))
    assert loaded[0].quantized.values.stride() == model[0].quantized.values.stride()
    for same in (loaded, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert swapped(same) == swapped(model)
        compare(same(x), model(x), tolerance=0)


def test_a_model_with_subclasses_fuses_and_replays():
    model = quantize(nn.Sequential(Transposed(16, 32), ByHand(32, 32), Doubled(32, 8)), "int4")
    x, captured = torch.randn(1, 16), ruda_fusion.capture(model, backend="numpy")
    with torch.no_grad():
        for _ in range(4):
            compare(captured(x), model(x), tolerance=1e-4)
        assert captured.stats.replays, captured.stats.reasons
        with ruda_fusion.fuse(backend="numpy", replay=False) as context:
            model(x).tolist()
    assert (context.stats.library_ops, context.stats.eager_ops) == (0, 0)


@pytest.mark.parametrize(
    ("kind", "inputs", "block"),
    [("int4", 96, 32), ("int4", 48, 16), ("int4", 10, 10), ("int8", 96, 96)],
)
def test_the_default_block_suits_the_layer(kind, inputs, block):
    assert quantize(nn.Linear(inputs, 4), kind).quantized.block == block


def tied_model():
    model = nn.Sequential(nn.Embedding(8, 16), nn.Linear(16, 16), nn.Linear(16, 8, bias=False))
    model[2].weight = model[0].weight
    return model


def test_layers_that_are_left_alone_are_counted_and_named():
    model = tied_model().extend(
        [
            nn.utils.spectral_norm(nn.Linear(8, 8)),
            nn.utils.parametrizations.weight_norm(nn.Linear(8, 8)),
            nn.LazyLinear(8),
            nn.MultiheadAttention(16, 2),
        ]
    )
    with pytest.warns(
        UserWarning, match=r"left 5 of 7 .*: 2 \(.*tied.* 3, 4 \(.* 5 \(.* 6 \("
    ) as w:
        quantize(model, "int8")
    assert w[0].filename == __file__
    assert swapped(model) == ["1", "6.out_proj"]
    assert model[2].weight is model[0].weight


@pytest.mark.filterwarnings("error")
def test_skip_names_modules_by_the_ends_of_their_paths():
    model = nn.ModuleDict({name: small_model() for name in ("a", "ba", "c")})
    assert swapped(quantize(model, "int8", skip=["a", "c.2"])) == ["ba.0", "ba.2", "c.0"]
    assert swapped(quantize(model, "int4", skip="0")) == ["a.2", "ba.0", "ba.2", "c.0", "c.2"]
    assert model["ba"][2].quantized.kind == "int8"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kind": "int8", "block": 8}, "1: block 8 does not divide its 12 inputs"),
        ({"kind": "int3"}, "unknown kind"),
        ({"kind": "int8", "skip": ["head"]}, "no such module"),
        ({"kind": "int8", "skip": ["0", "1"]}, "no nn.Linear"),
    ],
)
def test_a_refused_model_is_unchanged(options, message):
    model = nn.Sequential(nn.Linear(16, 12), nn.Linear(12, 4))
    with pytest.raises(ValueError, match=message):
        quantize(model, **options)
    assert [type(layer) for layer in model] == [nn.Linear] * 2


@pytest.mark.parametrize("make", [nn.Linear, Doubled, Transposed])
def test_the_backward_pass_keeps_no_weight_in_full_size(make):
    layer, x, saved = make(64, 48), torch.randn(3, 64, requires_grad=True), []
    reference = rounded(layer, "int4", 32)
    quantize(layer, "int4")
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        y = layer(x).tanh_()
    assert not [t for t in saved if type(t) is torch.Tensor and t.numel() == 64 * 48]
    want = torch.autograd.grad(reference(x).tanh().sum(), (x, reference.bias))
    compare(torch.autograd.grad(y.sum(), (x, layer.bias)), want)


def test_other_kinds_of_derivative():
    layer = nn.Linear(8, 3).double()
    reference, x = rounded(layer, "int8", 8), torch.randn(2, 2, 8).double().requires_grad_()
    quantize(layer, "int8")
    assert torch.autograd.gradcheck(layer, x, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(lambda x: layer(x).relu_() ** 2, x)
    compare(torch.func.jacrev(layer)(x).detach(), torch.func.jacrev(reference)(x).detach())
    with torch.autocast("cpu"):
        x = x.detach().float().requires_grad_()
        results = [own.float()(x).sum() for own in (layer, reference)]
    compare(*(torch.autograd.grad(result, x) for result in results))


def with_a_buffer():
    model = small_model()
    model[1].register_buffer("table", torch.arange(4.0), persistent=False)
    return model


@pytest.mark.parametrize("assign", [False, True])
def test_a_model_without_data_loads_as_a_plain_one_does(assign):
    saved, x = quantize(mixed_model(), "int4", 8), torch.randn(5, 16)
    with torch.device("meta"):
        model = quantize(mixed_model(), "int4", 8)
    with pytest.raises(NotImplementedError, match="meta"):
        model[3].to("cpu")
    (model if assign else model.to_empty(device="cpu")).load_state_dict(
        saved.state_dict(), assign=assign
    )
    compare(model(x), saved(x), tolerance=0)


def test_no_route_leaves_garbage_in_a_buffer():
    accelerate = pytest.importorskip("accelerate")
    with torch.device("meta"), pytest.raises(ValueError, match=r"1\.table is on the meta device"):
        quantize(with_a_buffer(), "int8")
    with accelerate.init_empty_weights():
        model = with_a_buffer()
    with pytest.raises(RuntimeError, match=r"garbage in 1\.table"):
        quantize(model, "int8").to_empty(device="cpu")
    saved, file, x = quantize(with_a_buffer(), "int4"), io.BytesIO(), torch.randn(5, 16)
    torch.save(saved.state_dict(), file)
    model.load_state_dict(torch.load(io.BytesIO(file.getvalue())), assign=True)
    compare((model(x), model[1].table), (saved(x), saved[1].table), tolerance=0)


def test_a_plain_model_refuses_quantized_weights_even_if_not_strict():
    with pytest.raises(RuntimeError, match=r"size mismatch for 0\.weight"):
        small_model().load_state_dict(quantize(small_model(), "int8").state_dict(), strict=False)


@pytest.mark.filterwarnings("ignore:quantize left")
def test_each_layer_takes_the_form_that_it_was_saved_in():
    """Here the tied head was saved quantized, the other layer plain, and nothing has a marker."""
    saved, ids = tied_model(), torch.arange(8)
    quantize(saved[2], "int4")
    state = {key: x for key, x in saved.state_dict().items() if key != "2.weight"}
    model = quantize(tied_model(), "int8")
    model.load_state_dict(state)
    assert swapped(model) == ["2"]
    assert torch.equal(model(ids), saved(ids))


@pytest.mark.parametrize(
    ("state", "message"),
    [
        (lambda: {}, r"Missing.*weight\.values"),
        (lambda: {"weight": torch.ones(4, 9)}, r"shape is \[4, 9\], not \[4, 8\]"),
        (lambda: quantize(nn.Linear(8, 5), "int8").state_dict(), r"shape is \[5, 8\]"),
        (lambda: {"weight.values": torch.ones(4, 8)}, "lacks its format and scales"),
    ],
)
def test_a_state_dict_that_does_not_fit_is_refused(state, message):
    layer = quantize(nn.Linear(8, 4), "int8")
    before = layer.quantized
    with pytest.raises(RuntimeError, match=message):
        layer.load_state_dict(state())
    assert layer.quantized is before


def test_a_16_bit_layer_follows_parameters_that_were_cast_one_by_one():
    layer, x = quantize(nn.Linear(8, 4).bfloat16(), "int8"), torch.randn(2, 8)
    layer.bias.data = layer.bias.data.float()
    compare(layer(x), F.linear(x, layer.weight.float(), layer.bias), tolerance=0)
