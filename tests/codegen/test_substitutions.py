"""Cheaper instructions that must give eager's bits, checked on every input that can matter."""

import pytest
import torch

import ruda_fusion
from ruda_fusion.quantization.kinds import KINDS

ON_A_GPU = pytest.mark.parametrize(
    "backend", [pytest.param("triton", marks=pytest.mark.gpu)], indirect=True
)
ALSO_INTERPRETED = pytest.mark.parametrize(
    "backend", ["interpreter", pytest.param("triton", marks=pytest.mark.gpu)], indirect=True
)


def assert_same_bits(fn, backend, *args):
    with ruda_fusion.fuse(backend=backend) as context:
        got = fn(*args)
    want = fn(*args)
    bits = {2: torch.int16, 4: torch.int32}[want.element_size()]
    differs = (got.view(bits) != want.view(bits)) & ~(got.isnan() & want.isnan())
    assert (context.stats.kernels, context.stats.eager_ops, int(differs.sum())) == (1, 0, 0)


def random_floats(count, device):
    return torch.randint(-(2**31), 2**31, (count,), device=device).int().view(torch.float32)


@ON_A_GPU
@pytest.mark.parametrize("broadcast", [False, True])
def test_division_by_every_mantissa(backend, device, broadcast):
    divisors = (torch.arange(2**23, device=device).int() + 0x3F800000).view(torch.float32)
    numerators = 1 + torch.rand(16, 2**23, device=device)
    numerators[0], numerators[1] = 1, divisors[-1]
    # Quotients next to the middle between two floats are the hardest to round.
    numerators[2:8] = (divisors.double() * (numerators[2:8].double() + 2**-24)).float()
    divisors = divisors if broadcast else divisors.repeat(16, 1)
    assert_same_bits(torch.div, backend, numerators, divisors)


@ON_A_GPU
def test_division_of_any_bit_patterns(backend, device):
    assert_same_bits(torch.div, backend, *random_floats(2**27, device).chunk(2))


@ON_A_GPU
@pytest.mark.parametrize("repeats", [1, 4])
def test_division_across_every_pair_of_exponents(backend, device, repeats):
    """Repeated, so that no neighbour sends an element down the slow path."""
    exponents = torch.arange(512, device=device) << 23
    mantissas = torch.tensor([0, 1, 0x400000, 0x2AAAAB, 0x7FFFFF], device=device)
    values = (exponents[:, None] | mantissas).flatten().int().view(torch.float32)
    a, b = (t.repeat_interleave(repeats) for t in torch.meshgrid(values, values, indexing="ij"))
    assert_same_bits(torch.div, backend, a, b)


@ALSO_INTERPRETED
@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int16], ids=str)
def test_every_narrow_integer_becomes_its_float(backend, device, dtype):
    info = torch.iinfo(dtype)
    integers = torch.arange(info.min, info.max + 1, device=device).to(dtype)
    assert_same_bits(torch.Tensor.float, backend, integers)


@ON_A_GPU
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("count", [2, 67, 2**26], ids=str)
def test_floats_are_narrowed_in_pairs(backend, device, dtype, count):
    assert_same_bits(lambda x: x.to(dtype), backend, random_floats(count, device))


@ALSO_INTERPRETED
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("kind", ["int4", "int2"])
def test_every_packed_integer_times_every_scale(backend, device, dtype, kind):
    """Each place of a word holds each code. The interpreter takes a sample of the scales."""
    scales = torch.arange(-(2**15), 2**15, 1 if device == "cuda" else 257, device=device)
    scales = scales.short().view(dtype)[:, None]
    codes = (torch.arange(16, device=device)[:, None] + torch.arange(16, device=device)).flatten()
    words = KINDS[kind].pack(codes.int()).repeat(len(scales), 1)
    q = ruda_fusion.Quantized(words, scales, torch.Size((len(scales), 256)), dtype, kind, 256, 1)
    assert_same_bits(q.dequantize, backend)
