"""Arguments that overflow, underflow or are not finite. Eager's infinities and zeros are ours."""

import itertools
import math
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F

import ruda_fusion
from tests.compare import check_against_eager, compare

aten = torch.ops.aten
VALUES = [-math.inf, -3e38, -1e30, -90, -1, -1e-30, -0.0, 0, 1e-30, 0.5, 1e30, math.inf, math.nan]
SCALARS = [0, 0.0, -0.0, 1.0, -1.5, 0.25, 1e-50, -1e-42, 1e-20, 1e20, 1e50, math.inf, math.nan]
# Rounding to fp32 makes an integer of the first, and an even one of the second.
SCALARS += [2 + 1e-9, 2.0**24 + 1]

# Each takes three tensors and a scalar.
WITH_A_SCALAR = {
    "add": lambda x, y, z, s: x.add(y, alpha=s),
    "sub": lambda x, y, z, s: x.sub(y, alpha=s),
    "rsub": lambda x, y, z, s: torch.rsub(x, y, alpha=s),
    "elu": lambda x, y, z, s: F.elu(x, s),
    "celu": lambda x, y, z, s: F.celu(x, s),
    # At a NaN, eager's vector code and its leftovers take different branches.
    "elu_backward": lambda x, y, z, s: aten.elu_backward(y, s, 1, 1, False, x.fmin(x.new_ones(1))),
    "leaky_relu": lambda x, y, z, s: F.leaky_relu(x, s),
    "softplus": lambda x, y, z, s: F.softplus(x, s),
    "softplus_threshold": lambda x, y, z, s: F.softplus(x, 1, s),
    "hardshrink": lambda x, y, z, s: F.hardshrink(x, s),
    "threshold": lambda x, y, z, s: F.threshold(x, s, 2),
    "addcmul": lambda x, y, z, s: x.addcmul(y, z, value=s),
    "addcdiv": lambda x, y, z, s: x.addcdiv(y, z, value=s),
    "fmod": lambda x, y, z, s: (x.fmod(s), x.fmod(y)),
    "remainder": lambda x, y, z, s: (x.remainder(s), x.remainder(y)),
    "floor_divide": lambda x, y, z, s: (x // s, x // y),
    "pow": lambda x, y, z, s: (x**s, s**x),
    "lerp": lambda x, y, z, s: x.lerp(y, s),
    "logit": lambda x, y, z, s: x.logit(s),
}


def outcome(function):
    try:
        return function()
    except RuntimeError as error:
        return str(error)


@pytest.mark.parametrize("name", WITH_A_SCALAR)
def test_extreme_scalars(name, backend, device):
    values = torch.tensor(VALUES, device=device)
    # A whole number of vectors, since eager's own vector code and its leftovers can disagree.
    operands = torch.cartesian_prod(values, values, values).repeat(2, 1)[:4096].T.contiguous()
    context, wrong = ruda_fusion.fuse(backend=backend), {}
    for scalar in SCALARS:

        def call(scalar=scalar):
            return WITH_A_SCALAR[name](*operands, scalar)

        with context:
            got = outcome(call)
        try:
            compare(got, outcome(call))
        except AssertionError as error:
            wrong[repr(scalar)] = str(error)
    assert not wrong
    assert context.stats.fused_ops


@pytest.mark.parametrize("exponent", [1.3, -1.3, 1.5, 5, 5 + 1e-9, -1e-50])
def test_a_large_power_has_all_of_eagers_exponent(exponent, backend, device):
    x = torch.cat([torch.logspace(-29, 29, 51), torch.tensor(VALUES)]).to(device)
    check_against_eager(lambda: (x**exponent, (-x) ** exponent), backend)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
def test_the_gradient_of_hardswish_at_a_nan(dtype, backend, device):
    """Whole vectors, since the leftovers of torch 2.13 pass the gradient on."""
    x = torch.tensor([*VALUES, -3, 3, 2], dtype=dtype, device=device).repeat(4)
    check_against_eager(lambda: aten.hardswish_backward(torch.ones_like(x), x), backend)


NORMS = {
    "layer": lambda x: F.layer_norm(x, x.shape[-1:]),
    "group": lambda x: F.group_norm(x, 2),
    "batch": lambda x: F.batch_norm(x, None, None, training=True),
    "instance": F.instance_norm,
}


@pytest.mark.parametrize("shape", [(4, 8, 64), (2, 4, 200_000)])
@pytest.mark.parametrize("name", NORMS)
def test_a_norm_is_right_where_the_variance_overflows(name, shape, backend, device):
    """Zeros would hide a run that has diverged."""
    noise = torch.randn(shape, device=device)
    # The mean of the second is exactly zero.
    for x, size in itertools.product([noise, torch.cat([noise, -noise], -1)], [1, 1e19, 1e30]):
        scaled = x * size
        with ruda_fusion.fuse(backend=backend) as context:
            got = NORMS[name](scaled)
        compare(got, NORMS[name](scaled.double()).float(), tolerance=1e-4)
        assert context.stats.fused_ops


@pytest.mark.parametrize("op", [torch.var_mean, torch.std_mean])
def test_the_mean_beside_a_variance_of_infinite_data(op, backend, device):
    """Eager's running mean turns an infinity into NaN at the next element."""
    x = torch.randn(5, 3, 40, device=device)
    x[0, 0, 0] = x[1, 1, 5] = x[2, 0, 2] = x[2, 2, 39] = math.inf
    x[3, 0, 1] = -math.inf
    if device == "cpu":  # a GPU's last element depends on how eager spreads a row over threads
        x[4, 2, 39] = math.inf
    for dims in ((1, 2), 2) if device == "cpu" else ((1, 2),):
        check_against_eager(lambda dims=dims: op(x, dims), backend)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_numbers_just_past_a_tie_round_as_in_eager(dtype, backend, device):
    """Some versions of torch round fp64 to fp32 first, which makes a tie of them."""
    number = 1 + torch.finfo(dtype).eps / 2 + 2**-30
    wide = torch.tensor([number, -number, *VALUES, 1e300], dtype=torch.float64, device=device)
    x = torch.arange(8, dtype=dtype, device=device)

    def fn():
        return wide.to(dtype), x + number, x == number, x.clamp(min=number), x.new_full([9], number)

    assert check_against_eager(fn, backend, tolerance=0).eager_ops == 0


def test_denormals_are_flushed_as_in_eager():
    x = torch.tensor([1e-40, 1e-38, 1.0, -1e-40]).repeat(16)

    def fn():
        return (x * 0.5, x.bfloat16(), x.abs().log(), (x - 90).exp(), x.double() * 1e-270)

    check_against_eager(fn, "llvm")
    torch.set_flush_denormal(True)
    try:
        with ruda_fusion.fuse(backend="llvm"):
            got = fn()
        want = fn()
    finally:
        torch.set_flush_denormal(False)
    compare(got, want, tolerance=0)
    assert not got[0][0]


def test_a_thread_that_flushes_denormals_computes_another_threads_results():
    x = torch.full([64], 1e-39)

    def read(y):
        return y.view(torch.int32).tolist(), (x * 0.5).view(torch.int32).tolist()

    with ThreadPoolExecutor(1) as other:
        other.submit(torch.set_flush_denormal, True).result()
        check_against_eager(lambda: other.submit(read, x * 0.5).result(), "llvm")
