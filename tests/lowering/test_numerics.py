"""The ops that must equal eager bit for bit, on the values where rounding goes wrong."""

import itertools
import math
import operator

import numpy as np
import pytest
import torch

import ruda_fusion
from ruda_fusion.codegen.numpy.scalar import erf
from tests.compare import check_against_eager, compare

HALVES = [torch.bfloat16, torch.float16]
FLOATS = [*HALVES, torch.float32, torch.float64]
INTEGERS = [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
DTYPES = [torch.bool, *INTEGERS, *FLOATS]
ARITHMETIC = [operator.add, operator.sub, operator.mul, operator.truediv]
COMPARISONS = [operator.lt, operator.ge, operator.eq]

GPU = pytest.param("triton", marks=pytest.mark.gpu)
also_interpreted = pytest.mark.parametrize("backend", ["numpy", "interpreter", GPU], indirect=True)


def each(name, dtypes):
    return pytest.mark.parametrize(name, dtypes, ids=lambda d: str(d).removeprefix("torch."))


def values(dtype, device):
    """32 of them: the type's edges, and numbers that narrower types must round."""
    if dtype is torch.bool:
        edges = [True, False]
    elif dtype.is_floating_point:
        info = torch.finfo(dtype)
        edges = [0.0, -0.0, math.inf, -math.inf, math.nan, info.max, info.min, info.tiny]
        edges += [info.tiny * info.eps, 1 + info.eps, 1, -1, 0.1, -1 / 3, 2.5, 255.5, 65519, 1e-5]
        edges += [1 + 2**-8 + 2**-30, 1 + 2**-11 + 2**-30, 3.1415926, -7.77, 1234.567, 2**24 + 1]
    else:
        info = torch.iinfo(dtype)
        wanted = [0, 1, -1, 2, 3, -7, 100, 257, 2049, -4099, 65520, 2**24 + 1, 2**24 + 2**16 + 1]
        edges = [
            info.min,
            info.max,
            *(n for n in [*wanted, 2**53 + 1] if info.min <= n <= info.max),
        ]
    return torch.tensor(list(itertools.islice(itertools.cycle(edges), 32)), dtype=dtype).to(device)


def pairs(first, second, device):
    """Dense, since eager's rounding of a broadcast operand may depend on its layout."""
    return values(first, device).repeat_interleave(32), values(second, device).repeat(32)


def check_bits(cases, backend):
    """Each of the named functions fuses, and equals eager."""
    with ruda_fusion.fuse(backend=backend) as context:
        got = {name: fn() for name, fn in cases.items()}
    for name, fn in cases.items():
        try:
            compare(got[name], fn(), tolerance=0)
        except AssertionError as error:
            raise AssertionError(f"{name}: {error}") from None
    assert context.stats.eager_ops == 0, context.stats
    assert context.stats.fused_ops >= len(cases)


def applied(ops, operands):
    """The calls that PyTorch accepts: it subtracts no bools."""

    def is_bool(value):
        return isinstance(value, bool) or getattr(value, "dtype", None) is torch.bool

    def label(value):
        return f"{value.dtype}{list(value.shape)}" if torch.is_tensor(value) else repr(value)

    return {
        f"{op.__name__}({label(a)}, {label(b)})": lambda op=op, a=a, b=b: op(a, b)
        for a, b in operands
        for op in ops
        if not (op is operator.sub and (is_bool(a) or is_bool(b)))
    }


@each("first", DTYPES)
def test_arithmetic_and_comparisons_of_each_pair_of_types(backend, device, first):
    operands = [pairs(first, second, device) for second in DTYPES]
    check_bits(applied(ARITHMETIC + COMPARISONS, operands), backend)


@each("dtype", DTYPES)
def test_python_scalars_on_either_side(backend, device, dtype):
    x = values(dtype, device)
    scalars = [True, 0, 3, 101, -0.0, 0.1, -1 / 3, 1e-7, 70_000.0, math.inf]
    operands = [pair for scalar in scalars for pair in ((x, scalar), (scalar, x))]
    check_bits(applied(ARITHMETIC + COMPARISONS, operands), backend)


@each("dtype", [torch.uint8, torch.int32, *FLOATS])
def test_tensors_without_axes_as_scalars(backend, device, dtype):
    x = values(dtype, device)
    kinds = [(7, torch.int64), (0.1, torch.float32), (1 / 3, torch.float64)]
    for where in dict.fromkeys([device, "cpu"]):
        scalars = [torch.tensor(value, dtype=kind, device=where) for value, kind in kinds]
        operands = [pair for scalar in scalars for pair in ((x, scalar), (scalar, x))]
        check_bits(applied([*ARITHMETIC, operator.lt], operands), backend)


@also_interpreted
@each("source", DTYPES)
def test_casts(backend, device, source):
    x = values(source, device)
    # Beyond an integer type's range, a float's conversion is undefined.
    small = x.nan_to_num(0).clamp(0, 127) if source.is_floating_point else x
    operands = {to: small if to in INTEGERS else x for to in DTYPES if to is not source}
    check_bits({to: lambda to=to: operands[to].to(to) for to in operands}, backend)


@also_interpreted
@each("dtype", INTEGERS)
def test_integer_ops(backend, device, dtype):
    a, b = pairs(dtype, dtype, device)
    # The lowest number over -1 overflows.
    divisor = torch.where((b == 0) | (b == -1), 5, b)
    cases = applied([operator.and_, operator.or_, operator.xor, torch.maximum], [(a, b)])
    cases |= applied([operator.floordiv, operator.mod, torch.fmod], [(a, divisor), (a, 7)])
    cases |= applied([operator.lshift, operator.rshift], [(a, b), (a, 3)])
    check_bits(cases | {"neg": a.neg, "abs": a.abs, "not": a.bitwise_not}, backend)


def test_an_integer_division_by_zero_raises_at_its_line():
    x = torch.arange(100, dtype=torch.int32)
    with ruda_fusion.fuse(backend="numpy") as context:
        divisor = x - 40
        with pytest.raises(RuntimeError, match="ZeroDivisionError"):
            x // divisor
        y = x // (divisor + 41)
    compare(y, x // (x + 1))
    assert context.stats.fused_ops == 3


def test_a_scalar_is_checked_against_its_type_on_every_call(backend, device):
    x = values(torch.float16, device)
    mask = x > 0
    check_bits({"fits": lambda: x.masked_fill(mask, -1e4)}, backend)
    with ruda_fusion.fuse(backend=backend), pytest.raises(RuntimeError, match="overflow"):
        x.masked_fill(mask, -1e9)


@also_interpreted
@each("dtype", FLOATS)
def test_each_op_of_a_chain_is_rounded(backend, device, dtype):
    generator = torch.Generator().manual_seed(0)
    a, b, c = torch.randn(3, 4096, dtype=torch.float64, generator=generator).to(device, dtype)
    check_bits({"fma": lambda: a * b + c, "chain": lambda: ((a + b) * 0.1 - c) / b + a}, backend)


@also_interpreted
@each("dtype", [torch.float32, torch.float64])
def test_constants_fold_only_where_the_bits_stay(backend, device, dtype):
    x = values(dtype, device)
    cases = {
        "plus zero": lambda: x + torch.zeros_like(x),
        "times zero": lambda: x * torch.zeros_like(x),
        "zero minus": lambda: torch.zeros_like(x) - x,
        "minus itself": lambda: x - x,
        "over itself": lambda: x / x,
        "equals itself": lambda: x == x,
        "negated": lambda: -x,
        "there and back": lambda: x.half().to(dtype),
    }
    check_bits(cases, backend)


@also_interpreted
def test_square_root_is_correctly_rounded(backend, device):
    generator = torch.Generator().manual_seed(0)
    x = torch.randint(0x7F800000, (2**14,), generator=generator).int().view(torch.float32)
    on_device = x.to(device)
    with ruda_fusion.fuse(backend=backend) as context:
        got = on_device.sqrt()
    compare(got.cpu(), x.double().sqrt().float(), tolerance=0)
    assert context.stats.kernels == 1


def every_value(dtype, device):
    return torch.arange(-(2**15), 2**15).short().view(dtype).to(device)


@also_interpreted
@each("dtype", HALVES)
def test_casts_of_every_16_bit_value(backend, device, dtype):
    x = every_value(dtype, device)
    others = [other for other in (torch.bool, *FLOATS) if other is not dtype]
    check_bits({other: lambda other=other: x.to(other) for other in others}, backend)


@also_interpreted
@each("dtype", HALVES)
def test_rounding_at_and_beside_every_tie(backend, device, dtype):
    x = every_value(dtype, "cpu").double()
    ties = (x / 2 + x.roll(1) / 2).float()
    near = [ties.nextafter(torch.tensor(side)) for side in (-math.inf, math.inf)]
    wide = torch.stack([ties, *near]).to(device)
    check_bits({"narrowed": lambda: wide.to(dtype)}, backend)


@also_interpreted
@each("dtype", HALVES)
def test_arithmetic_on_every_16_bit_value(backend, device, dtype):
    x = every_value(dtype, device)
    shuffled = x[torch.randperm(len(x), generator=torch.Generator().manual_seed(0)).to(device)]
    # Neighbours cancel, and make subnormal numbers.
    near = -x.roll(3)
    cases = applied(ARITHMETIC, [(x, shuffled), (x, 0.5), (x, 0.1)])
    check_bits(cases | {"near": lambda: x + near, "square": lambda: x * x}, backend)


@pytest.mark.gpu
def test_bf16_tanh_has_the_bits_of_eager_for_every_value(document):
    x = every_value(torch.bfloat16, "cuda")
    with ruda_fusion.fuse(backend="triton") as context:
        got = x.tanh()
    compare(got, x.tanh(), tolerance=0)
    assert "tanh.approx" in document(context)["kernels"][0]["source"]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_erf_for_numpy_is_within_two_roundings(dtype):
    tiny = np.geomspace(1e-30, 1, 500)
    x = np.concatenate([np.linspace(-7, 7, 20_001), tiny, -tiny]).astype(dtype)
    got = erf(x)
    assert got.dtype == dtype
    want = [math.erf(value) for value in x.tolist()]
    np.testing.assert_allclose(got, want, rtol=2 * np.finfo(dtype).eps, atol=0)


@each("dtype", FLOATS)
def test_erf_at_the_edges(backend, device, dtype):
    x = values(dtype, device)
    assert check_against_eager(x.erf, backend).fused_ops == 1
