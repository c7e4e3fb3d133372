"""Quantized tensors, against a reference that searches each format's values."""

import math

import pytest
import torch
from safetensors.torch import load, load_file, save

import ruda_fusion
from ruda_fusion import Quantized, into_contiguous, into_contiguous_aligned, quantize
from ruda_fusion.quantization.kinds import KINDS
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


def nearest(scaled, kind):
    """The kind's nearest values, with ties going to even codes."""
    sizes = SIZES[kind]
    values, codes = torch.cat([sizes, -sizes]), torch.arange(len(sizes)).repeat(2)
    if kind in ("int4", "int2"):
        values = torch.cat([values, -sizes[-1:] - 1])
        codes = values
    gaps = (scaled.double()[..., None] - values).abs()
    return values[(gaps + 1e-12 * (codes % 2)).argmin(-1)]


def plain_scales(groups, kind, dtype):
    scales = groups.abs().amax(1, keepdim=True) / SIZES[kind][-1]
    return scales if "8" in kind else scales.to(dtype).float()


@each_kind
@pytest.mark.parametrize("block", [None, 1, 5, 35])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_each_element_takes_the_nearest_value(kind, block, dtype):
    x = (torch.randn(3, 4, 35) * torch.rand(3, 4, 1) ** 4).to(dtype)
    q, groups = quantize(x, kind, block), x.float().reshape(-1, block or x.numel())
    assert (q.shape, q.scales.shape) == (x.shape, (3, 4, 35 // block) if block else ())
    scales = q.scales.float().view(-1, 1)
    assert "8" not in kind or torch.equal(scales, plain_scales(groups, kind, dtype))
    want = nearest(groups / scales, kind) * scales
    assert torch.equal(q.dequantize(), want.to(dtype).view_as(x))


@pytest.mark.parametrize(("kind", "share"), [("int4", 0.75), ("int2", 0.4), ("fp4_e2m1", 0.85)])
def test_the_search_beats_the_largest_magnitude_in_every_block(kind, share):
    x = torch.randn(120, 32)
    scales, importance = plain_scales(x, kind, x.dtype), x.abs() / x.abs().amax(1, True) + 0.5
    plain, found = nearest(x / scales, kind) * scales - x, quantize(x, kind, 32).dequantize() - x
    assert ((found**2 * importance).sum(1) <= (plain**2 * importance).sum(1) + 1e-6).all()
    assert found.square().sum() < share * plain.square().sum()


def test_the_search_favours_unusual_columns_and_ignores_broken_rows(backend, device):
    x = torch.randn(2, 128, 64)
    x[..., 3] /= 4
    x[0, 0], x[0, 1, 0] = 0, math.inf
    found = quantize(x, "int4", 32).dequantize()
    few_at_a_time = torch.stack([quantize(part, "int4", 32).dequantize() for part in x[1].split(1)])
    errors = [(own - x[1])[:, 3].square().mean() for own in (found[1], few_at_a_time[:, 0])]
    assert errors[0] < 0.7 * errors[1]
    assert found.isnan().sum() == 32 and not found[0, 0].any()
    with ruda_fusion.fuse(backend=backend):
        q = quantize(x.to(device), "int4", 32)
    compare(q.to("cpu").dequantize(), found, tolerance=0)


@pytest.mark.parametrize("block", [None, 8])
def test_the_search_finds_the_same_in_chunks_of_any_size(block, monkeypatch):
    x = torch.randn(9, 40)
    want = quantize(x, "int4", block).state_dict()
    monkeypatch.setattr("ruda_fusion.quantization.scales.CPU_CHUNK", 17)
    compare(quantize(x, "int4", block).state_dict(), want, tolerance=0)


@each_kind
def test_every_value_survives_and_ties_go_to_even_codes(kind):
    sizes, number_format = SIZES[kind], KINDS[kind]
    assert torch.equal(quantize(x := torch.cat([sizes, -sizes]), kind).dequantize(), x)
    ties, even = (sizes[:-1] + sizes[1:]) / 2, sizes[(torch.arange(len(sizes) - 1) + 1) // 2 * 2]
    codes = number_format.encode(torch.cat([ties, -ties]))
    assert torch.equal(number_format.decode(codes, 2 * len(ties)).float(), torch.cat([even, -even]))


@pytest.mark.parametrize("kind", ["int4", "fp4_e2m1"])
def test_a_subnormal_scale_loses_no_block(kind, backend, device):
    x = torch.arange(1, 512, dtype=torch.int16, device=device).view(torch.float16)
    # The least scale cannot make a 5 in fp4, which is the worst case.
    assert ((quantize(x, kind, 1).dequantize().double() - x).abs() * 5 <= x).all()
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
        (lambda x: quantize(x, "int8", skip=["a"]), TypeError, "not apply to a tensor"),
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
