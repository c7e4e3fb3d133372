"""Quantized tensors and layers, against a reference that searches each format's values."""

import copy
import math

import pytest
import torch
from safetensors.torch import load, load_file, save
from torch import nn

import ruda_fusion
from ruda_fusion import Quantized, into_contiguous, into_contiguous_aligned, quantize
from tests.compare import check_against_eager, compare
from tests.conftest import ROOT


def every(dtype):
    values = torch.arange(128, dtype=torch.uint8).view(dtype).float()
    return values[values.isfinite()]


# The values of each kind that are not negative, in the order of their codes.
SIZES = {
    "int8": torch.arange(128.0),
    "int4": torch.arange(8.0),
    "int2": torch.arange(2.0),
    "fp8_e4m3": every(torch.float8_e4m3fn),
    "fp8_e5m2": every(torch.float8_e5m2),
    "fp4_e2m1": torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6]),
}
each_kind = pytest.mark.parametrize("kind", SIZES)


@each_kind
@pytest.mark.parametrize("block", [None, 1, 5, 35])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_each_element_takes_the_nearest_value(kind, block, dtype):
    x, sizes = (torch.randn(3, 4, 35) * torch.rand(3, 4, 1) ** 4).to(dtype), SIZES[kind]
    groups = x.float().reshape(-1, block or x.numel())
    scales = groups.abs().amax(1, keepdim=True) / sizes[-1]
    scales = scales if "8" in kind else scales.to(dtype).float()
    gaps = ((groups / scales).abs()[..., None] - sizes).abs()
    nearest = sizes[(gaps + 1e-7 * gaps * (torch.arange(len(sizes)) % 2)).argmin(-1)]
    q = quantize(x, kind, block)
    assert (q.shape, q.scales.shape) == (x.shape, (3, 4, 35 // block) if block else ())
    assert torch.equal(q.dequantize(), (nearest * groups.sign() * scales).to(dtype).view_as(x))


@each_kind
def test_every_value_survives_and_ties_go_to_even_codes(kind):
    sizes = SIZES[kind]
    ties, even = (sizes[:-1] + sizes[1:]) / 2, sizes[(torch.arange(len(sizes) - 1) + 1) // 2 * 2]
    q = quantize(torch.cat([sizes, -sizes, ties, -ties]), kind)
    assert torch.equal(q.dequantize(), torch.cat([sizes, -sizes, even, -even]))


@pytest.mark.parametrize("kind", ["int4", "fp4_e2m1"])
def test_a_subnormal_scale_clips_nothing(kind, backend, device):
    x = torch.arange(1, 512, dtype=torch.int16, device=device).view(torch.float16)
    assert (quantize(x, kind, 1).scales.double() * SIZES[kind][-1] >= x).all()
    check_against_eager(lambda: quantize(x, kind, 1).dequantize(), backend, tolerance=0)


def test_low_bits_come_first():
    words = quantize(torch.tensor([1.0, 2, 3, 4, 5, 6, 7, -1, -7]), "int4").values
    assert (words.dtype, [w % 2**32 for w in words.tolist()]) == (torch.int32, [0xF7654321, 0x9])
    assert quantize(torch.tensor([1.0, 0, -1]), "int2").values.tolist() == [0b110001]
    assert quantize(torch.tensor([0.5, -6]), "fp4_e2m1").values.tolist() == [0xF1]


@each_kind
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_zeros_and_what_is_not_finite_stay_in_their_blocks(kind, dtype):
    top = torch.finfo(dtype).max
    x = torch.tensor([0, 0, 1, math.inf, 1, math.nan, top, -top], dtype=dtype)
    want = torch.tensor([0, 0, *[math.nan] * 4, top, -top], dtype=dtype)
    torch.testing.assert_close(quantize(x, kind, 2).dequantize(), want, equal_nan=True)


@each_kind
@pytest.mark.parametrize("block", [None, 4])
@pytest.mark.parametrize("shape", [(0, 8), (3, 0)], ids=str)
def test_an_empty_tensor(kind, block, shape):
    assert quantize(torch.ones(shape), kind, block).dequantize().shape == shape


VIEWS = [
    lambda t: t.transpose(0, -1),
    lambda t: t.permute(1, 2, 0)[1:, 4:, 2],
    lambda t: t.permute([2, 0, 1])[16:32],
    lambda t: t[1],
    lambda t: t[..., 4:12],
    lambda t: t[::2, -1, -8:],
    lambda t: t[:, ..., 8:8],
]


@each_kind
@pytest.mark.parametrize("block", [None, 4])
def test_views_copies_and_files_hold_the_same_numbers(kind, block):
    q = quantize(torch.randn(3, 5, 36), kind, block)
    assert into_contiguous(q) is into_contiguous_aligned(q) is q.to("cpu") is q
    for view in VIEWS:
        part, want = view(q), view(q.dequantize())
        dense, aligned = into_contiguous(part), into_contiguous_aligned(part)
        loaded = Quantized.from_state_dict(load(save(part.state_dict())))
        assert dense.values.is_contiguous() and dense.scales.is_contiguous()
        assert into_contiguous_aligned(aligned) is aligned
        for same in (part, dense, aligned, loaded):
            assert same.shape == want.shape and torch.equal(same.dequantize(), want)


def test_a_file_of_format_1_opens():
    q = Quantized.from_state_dict(load_file(ROOT / "tests/data/quantized-1.safetensors"))
    assert (q.kind, q.block, q.dtype) == ("int4", 2, torch.bfloat16)
    assert q.dequantize().tolist() == [[7, 14], [-3, 2]]


@each_kind
def test_dequantizing_joins_its_consumer(kind, backend, device):
    q = quantize(torch.randn(48, 256, device=device).bfloat16(), kind, 32)
    x = torch.randn(256, 48, device=device)
    stats = check_against_eager(lambda: q.transpose(0, 1).dequantize() * x, backend, tolerance=0)
    assert (stats.kernels, stats.eager_ops) == (1, 0)


@each_kind
def test_quantizing_in_a_context_or_on_any_device_gives_the_same(kind, backend, device):
    x = torch.randn(6, 64)
    with ruda_fusion.fuse(backend=backend):
        q = quantize(x.to(device), kind, 16)
    compare(q.to("cpu").dequantize(), quantize(x, kind, 16).dequantize(), tolerance=0)


def damaged(**parts):
    return Quantized.from_state_dict(quantize(torch.ones(8), "int4").state_dict() | parts)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: quantize(x, "int3"), ValueError, "use one of: int8"),
        (lambda x: quantize(x, "int8", 0), ValueError, "1 or more"),
        (lambda x: quantize(x, "int8", 2.0), ValueError, "whole number"),
        (lambda x: quantize(x, "int8", 3), ValueError, "does not divide the last axis, of 8"),
        (lambda x: quantize(x.long(), "int8"), TypeError, "not torch.int64"),
        (lambda x: quantize(x.sum(), "int8"), ValueError, "at least one axis"),
        (lambda x: quantize([1.0], "int8"), TypeError, "not list"),
        (lambda x: quantize(nn.ReLU(), "int8"), ValueError, "no nn.Linear"),
        (lambda x: quantize(x, "int8", 4)[:, 2:], IndexError, "cuts through a block of 4"),
        (lambda x: quantize(x, "int8", 4)[:, 0], IndexError, "plain slice"),
        (lambda x: quantize(x, "int8")[x > 0], TypeError, "only integers"),
        (lambda x: quantize(x, "int8").to(torch.half), TypeError, "dequantize"),
        (lambda x: Quantized.from_state_dict({"values": x}), ValueError, "format and scales"),
        (lambda x: damaged(format=torch.tensor([2])), ValueError, "format 2"),
        (lambda x: damaged(format=torch.tensor([1, 9, 0, 0, 0, 8])), ValueError, "do not agree"),
        (lambda x: damaged(values=x), ValueError, "do not agree"),
    ],
)
def test_bad_input_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call(torch.ones(2, 8))


def small_model():
    return nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 4, bias=False))


@each_kind
def test_a_model_computes_with_its_quantized_weights(kind):
    model, x = small_model(), torch.randn(5, 16)
    reference = copy.deepcopy(model)
    for layer in reference[::2]:
        layer.weight.data = quantize(layer.weight, kind, 8).dequantize()
    assert quantize(model, kind, 8) is model
    assert [name for name, _ in model.named_parameters()] == ["0.bias"]
    compare(model(x), reference(x), tolerance=0)
    other = quantize(small_model(), "int8")
    other.load_state_dict(load(save(model.state_dict())))
    compare(other.bfloat16()(x.bfloat16()), reference.bfloat16()(x.bfloat16()), tolerance=0)


@pytest.mark.parametrize("assign", [False, True])
def test_a_model_without_data_loads_as_a_plain_one_does(assign):
    saved, x = quantize(small_model(), "int4", 8), torch.randn(5, 16)
    with torch.device("meta"):
        model = quantize(small_model(), "int4", 8)
    with pytest.raises(NotImplementedError, match="meta"):
        model[2].to("cpu")
    (model if assign else model.to_empty(device="cpu")).load_state_dict(
        saved.state_dict(), assign=assign
    )
    compare(model(x), saved(x), tolerance=0)


def test_a_refused_model_is_unchanged():
    model = nn.Sequential(nn.Linear(16, 12), nn.Linear(12, 4))
    with pytest.raises(ValueError, match="1: block 8"):
        quantize(model, "int8", 8)
    assert [type(layer) for layer in model] == [nn.Linear] * 2
    with pytest.raises(RuntimeError, match=r"Missing.*0\.weight\.values"):
        quantize(copy.deepcopy(model), "int8").load_state_dict(model.state_dict())


def _add_through_data(layer):
    layer.weight.data += 1


def _assign_data(layer):
    layer.weight.data = torch.ones(8, 8)


def _assign_a_row(layer):
    layer.weight[0] = 1


WRITES = [
    *(_add_through_data, _assign_data, _assign_a_row),
    lambda layer: torch.nn.init.normal_(layer.weight),
    lambda layer: layer.weight.detach().t()[2:].zero_(),
    lambda layer: layer.weight.chunk(2)[1].copy_(torch.ones(8)),
    lambda layer: torch.add(torch.ones(8, 8), 1, out=layer.weight),
    lambda layer: torch._foreach_mul_([layer.weight], 2),
    lambda layer: layer.weight.requires_grad_(),
    lambda layer: layer.weight.numpy().fill(1),
    lambda layer: layer.weight.apply_(abs),
    lambda layer: layer.weight[0].map_(torch.ones(8), max),
    lambda layer: layer.weight.set_(torch.ones(8, 8)),
    lambda layer: setattr(layer.weight, "real", torch.ones(8, 8)),
    lambda layer: torch.utils.swap_tensors(layer.weight, torch.ones(8, 8)),
    lambda layer: torch.from_dlpack(layer.weight).zero_(),
    lambda layer: layer.weight.untyped_storage().fill_(0),
    lambda layer: layer.weight.untyped_storage()[:4].fill_(0),
    lambda layer: layer.weight.untyped_storage().__setitem__(0, 0),
    lambda layer: layer.weight.data.untyped_storage().copy_(torch.UntypedStorage(256)),
    lambda layer: layer.weight.storage().fill_(0),
    lambda layer: layer.weight.as_subclass(torch.Tensor).zero_(),
    lambda layer: layer.load_state_dict({"weight": torch.ones(8, 8)}, strict=False),
]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("write", WRITES)
def test_a_write_to_a_quantized_layers_weight_raises(write, mode):
    layer = ruda_fusion.quantize(torch.nn.Linear(8, 8), "int8")
    for fused in (False, True):
        with (
            ruda_fusion.fuse(enabled=fused, backend="llvm"),
            mode(),
            pytest.raises(
                (RuntimeError, ValueError, BufferError), match=r"is a copy|read-only|not quantized"
            ),
        ):
            write(layer)


def test_reading_a_quantized_layers_weight_fuses_and_gives_plain_tensors():
    layer, x = ruda_fusion.quantize(torch.nn.Linear(64, 8), "int8"), torch.randn(64)
    with ruda_fusion.fuse(backend="llvm") as context:
        got = layer.weight.t()[:, 0] * x
    compare(got, layer.quantized.dequantize()[0] * x)
    assert context.stats.kernels == 1
    compare(copy.deepcopy(layer.weight), layer.quantized.dequantize())


def test_the_storage_of_a_quantized_layers_weight_can_be_read():
    layer = ruda_fusion.quantize(torch.nn.Linear(8, 8), "int8")

    def read(weight):
        storage = weight.untyped_storage()
        copies = storage.clone(), copy.deepcopy(storage), storage.clone().fill_(1)
        return storage.tolist(), [(type(own), own.tolist()) for own in copies]

    with ruda_fusion.fuse(backend="llvm"):
        got = read(layer.weight)
    compare(got, read(layer.quantized.dequantize()))
