"""What shader compilers get wrong by themselves: NaNs, infinities, roundings and wide integers."""

import math

import pytest
import torch

from ruda_fusion.ir.dtypes import INT32
from ruda_fusion.ir.node import const
from ruda_fusion.ir.rewrite import Rewriter
from ruda_fusion.lowering.generated.random import threefry
from ruda_fusion.passes.fold_constants import fold
from tests.webgpu import fuzz
from tests.webgpu.checks import check

EXTREMES = [-math.inf, -3e38, -90, -2, -1, -0.5, -1e-30, 0, 1e-30, 1, 3, 2e38, math.inf, math.nan]
UNARY = {
    "exponentials": "exp exp2 expm1 sinh cosh tanh sigmoid erf",
    "logarithms": "log log2 log10 log1p asinh acosh atanh",
    "angles": "sin cos tan asin acos atan",
    "roots and roundings": "sqrt rsqrt reciprocal floor ceil trunc round sign",
}


def floats():
    """From all of fp32's normal range."""
    sizes = torch.cat([torch.rand(500) * 4, torch.rand(200) * 90, torch.logspace(-37, 38, 400)])
    return torch.cat([sizes, -sizes, torch.tensor(EXTREMES)])


@pytest.mark.parametrize("kind", UNARY)
def test_functions_have_the_cpus_relative_accuracy(wgpu, kind):
    functions = [getattr(torch, name) for name in UNARY[kind].split()]
    # The CPU's own `sinh` and `cosh` overflow early, in some layouts.
    x = floats()
    x = x[~((x.abs() > 88) & (x.abs() < 90))]
    check(wgpu, lambda x: [f(x) for f in functions], x, rtol=1.3e-6, atol=1e-37)


def test_functions_of_two_arguments(wgpu):
    def fn(x, y):
        return x.pow(y), x.atan2(y), x.maximum(y), x.hypot(y), x / y

    pairs = torch.cartesian_prod(*[torch.tensor(EXTREMES)] * 2)
    steep = torch.stack([torch.rand(999) * 2 + 0.3, torch.randn(999) * 20], 1)
    check(wgpu, fn, *torch.cat([pairs, steep]).T, rtol=1.3e-6, atol=1e-37)


def test_odd_powers_keep_their_digits(wgpu):
    """With AVX-512, lavapipe's LLVM loses a mask in this kernel."""
    check(wgpu, torch.pow, torch.randn(50, 5) * 5, torch.randint(-9, 9, (50, 5)).float())


def test_quotients_remainders_and_powers_of_two_are_exact(wgpu):
    x, y = torch.randn(2, 2000)

    def fn(x, y):
        whole = (x * 9).round()
        return x / y, (x * 1e9).fmod(y), 2**whole, (whole * whole).sqrt(), (2**whole).log2()

    check(wgpu, fn, x, y, rtol=0, atol=0)


def test_no_short_cut_loses_a_nan_or_a_rounding(wgpu):
    def fn(x, y):
        compared = x != x, x != 1, x < y, ~(x < y), x.isnan(), x.isfinite()
        compared += (x * (y > 0), (y != y).float() / (y != y))
        return *compared, x - x, x / x, x * torch.zeros_like(x), (x + y) - x, x.half().float()

    check(wgpu, fn, *torch.cartesian_prod(*[torch.tensor([*EXTREMES, 0.1])] * 2).T, rtol=0, atol=0)


def test_arithmetic_keeps_its_order_and_each_rounding(wgpu):
    def fn(x, y, z):
        return x + 1e6 + -1e6, x * 1e-3 * 1e3, x * y + z, x * y + x * z

    check(wgpu, fn, *torch.randn(3, 500), rtol=0, atol=0)


def test_a_known_constant_does_not_cancel(wgpu):
    def fn(x):
        one = torch.ones_like(x)
        constants = one, -one, one + one, one.tanh().sign(), (x == x).float()
        return [((x + c) - c, (c + x) + -c, (c - x) - c, x * c + 1 - 1) for c in constants]

    check(wgpu, fn, torch.randn(500) * 1e-5, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_every_16_bit_number_and_every_tie(wgpu, dtype):
    every = torch.arange(-(2**15), 2**15).short().view(dtype)
    wide = every[(every == 0) | ~(every.float().abs() < 2**-120)].float()
    ties = (wide[:-1] / 2 + wide[1:] / 2).view(torch.int32)
    near = torch.cat([ties, ties + 1]).view(torch.float32)
    check(wgpu, lambda a, b: (a.float(), b.to(dtype)), wide.to(dtype), near, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int16, torch.int64])
def test_integers_wrap_and_divide_as_on_the_cpu(wgpu, dtype):
    bits = torch.randint(-(2**63), 2**63 - 1, (2, 501)) >> torch.randint(63, (2, 501))
    a, b = bits.to(dtype)

    def fn(a, b):
        count, divisor = b & (8 * dtype.itemsize - 1), (b & ~2) | 1
        arithmetic = a + b, a - b, a * b, a // divisor, a % divisor, -a, a.abs(), a.maximum(b)
        return *arithmetic, a << count, a >> count, a < b, a.float(), (a // 2).float().long()

    check(wgpu, fn, a, b, rtol=0, atol=0)


def test_a_float_scalar_fills_integers_with_all_its_digits(wgpu):
    check(wgpu, lambda x: x.clone().fill_(123456789012.0), torch.zeros(3).long(), rtol=0, atol=0)


def test_narrow_elements_leave_their_neighbours_alone(wgpu):
    def fn(flags, halves):
        flags, halves = flags.clone(), halves.clone()
        flags[1::3].logical_not_()
        halves[:, 1:].mul_(3)
        return flags, halves, halves.T.contiguous() + 1

    check(wgpu, fn, torch.rand(999) > 0.5, torch.randn(260, 64).half(), rtol=0, atol=0)


def test_threefry_gives_its_published_answer():
    zero = const(0, INT32)
    words = (Rewriter(fold).node(word).detail for word in threefry((zero, zero), zero, zero))
    assert [word % 2**32 for word in words] == [0x6B200159, 0x99BA4EFE]


def test_a_branch_on_a_constant_gives_the_driver_no_short_cut(wgpu):
    """The imaginary part is a constant, whose cosine has a branch."""
    check(wgpu, lambda x: x.to(torch.complex64).exp(), torch.randn(100))


def test_random_programs_equal_the_cpus(wgpu):
    before = torch.wgpu.stats().kernels
    for seed in range(6):
        fuzz.check_program(seed, wgpu)
    assert torch.wgpu.stats().kernels > before + 12
