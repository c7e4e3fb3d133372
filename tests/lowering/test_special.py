"""Special functions, searches and running extremes."""

import math
from functools import partial

import pytest
import torch
from torch import special

import ruda_fusion
from tests.compare import check_against_eager, compare

NAMES = (
    "erfc erfcx log_ndtr erfinv ndtri entr gammaln digamma i0 i0e i1 i1e bessel_j0 bessel_j1 "
    "bessel_y0 bessel_y1 modified_bessel_k0 modified_bessel_k1 scaled_modified_bessel_k0 "
    "scaled_modified_bessel_k1 spherical_bessel_j0"
)
FUNCTIONS = {name: getattr(special, name) for name in NAMES.split()}
FUNCTIONS["trigamma"] = partial(special.polygamma, 1)
# At a negative fraction, eager adds one term for each integer from there up to zero.
FUNCTIONS |= {
    f"polygamma{n}": lambda x, n=n: special.polygamma(n, x.clamp(min=-1000.25))
    for n in (2, 3, 4, 5, 9)
}
OTHER_BACKENDS = ["numpy", "interpreter"]
EVERY_BACKEND = ["llvm", *OTHER_BACKENDS, pytest.param("triton", marks=pytest.mark.gpu)]
everywhere = pytest.mark.parametrize("backend", EVERY_BACKEND, indirect=True)


def arguments(dtype, device):
    """Numbers from all of a type's range, with the poles, the ends of domains, and both zeros."""
    digits = math.log10(torch.finfo(dtype).max)
    parts = (
        torch.rand(300, dtype=dtype),
        torch.rand(300, dtype=dtype) * 30,
        torch.logspace(-digits + 1, digits - 1, 200, dtype=dtype),
        1 - torch.logspace(-16, -1, 30, dtype=dtype),
        torch.arange(0, 100, 0.5, dtype=dtype),
        torch.tensor([math.inf, math.nan], dtype=dtype),
    )
    return torch.cat([*parts, *(-part for part in parts)]).to(device)


def check_everywhere(function, dtype, backend, device):
    check_at(function, [arguments(dtype, device)], backend)


def check_at(function, operands, backend):
    """Each element is close to eager's, or else at least as near to the float64 result."""
    with ruda_fusion.fuse(backend=backend) as context:
        got = function(*operands)
    assert (context.stats.kernels, context.stats.eager_ops) == (1, 0)
    want, truth = function(*operands), function(*(own.double() for own in operands))
    limits = (1.3e-6, 1e-5) if got.dtype is torch.float32 else (1e-9, 1e-12)
    is_right = got.isclose(want, *limits, equal_nan=True)
    is_right |= (got - truth).abs() <= (want - truth).abs().nan_to_num(0, 0)
    assert is_right.all(), [own[~is_right] for own in (*operands, got, want)]
    return got, truth


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_function_over_the_whole_range(name, dtype, backend, device):
    check_everywhere(FUNCTIONS[name], dtype, backend, device)


@pytest.mark.parametrize("backend", OTHER_BACKENDS, indirect=True)
@pytest.mark.parametrize(
    "name",
    [
        name if name in ("erfinv", "gammaln") else pytest.param(name, marks=pytest.mark.exhaustive)
        for name in FUNCTIONS
    ],
)
def test_function_on_other_backends(name, backend):
    check_everywhere(FUNCTIONS[name], torch.float32, backend, "cpu")


def test_airy_ai(backend, device):
    check_everywhere(special.airy_ai, torch.float32, backend, device)


def pairs(first, second, dtype, device):
    numbers = (torch.tensor(own, dtype=dtype, device=device) for own in (first, second))
    return [own.contiguous() for own in torch.meshgrid(*numbers, indexing="ij")]


EDGES = [0, -0.0, -1, -2.5, 1, math.inf, -math.inf, math.nan]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_zeta(dtype, backend, device):
    powers = [*EDGES, 1.001, 1.5, 2, 3, 4.25, 7, 12, 32, 100, 1e4]
    starts = [*EDGES, 1e-3, 0.3, 0.5, 2, 8.5, 30, 1e3, 1e9, -1e-3, -0.5, -0.9, -7.25, -300.125]
    x, q = pairs(powers, starts, dtype, device)
    # Where the sum underflows, a GPU's eager kernel multiplies zero by infinity.
    is_left_out = special.zeta(x, q).isnan() & special.zeta(x.double(), q.double()).isfinite()
    check_at(special.zeta, [x[~is_left_out], q[~is_left_out]], backend)


@pytest.mark.parametrize("function", [torch.igamma, torch.igammac], ids=["lower", "upper"])
def test_incomplete_gamma_keeps_the_digits_of_its_tails(function, backend, device):
    numbers = [*EDGES, *(10 ** (n / 8) for n in range(-40, 48)), *(n / 2 for n in range(1, 60))]
    a, x = pairs(numbers, numbers, torch.float32, device)
    got, truth = check_at(function, [a, x], backend)
    assert ((got - truth).abs() / truth)[truth > 1e-30].max() < 1e-4


def test_lgamma_is_zero_at_its_roots(backend, device):
    x = torch.tensor([1.0, 2.0], device=device)
    check_against_eager(x.lgamma, backend, tolerance=0)


@pytest.mark.parametrize("name", [name for name in dir(special) if "_polynomial_" in name])
def test_polynomials_of_a_fixed_degree(name, backend, device):
    x = torch.linspace(-1.25, 1.25, 41, device=device, dtype=torch.float64)
    stats = check_against_eager(lambda: [getattr(special, name)(x, n) for n in (0, 1, 9)], backend)
    assert stats.eager_ops == 0


def test_a_new_degree_never_gets_the_old_kernel(backend, device):
    x = torch.linspace(-1, 1, 9, device=device)
    for degree in (2, 3, 4, 5, 3):
        check_against_eager(partial(special.legendre_polynomial_p, x, degree), backend)


@everywhere
@pytest.mark.parametrize("right", [False, True])
def test_searches_follow_eager_through_ties_nans_and_disorder(right, backend, device):
    rows = torch.randint(9, (3, 13), device=device).float().sort().values
    rows[1, -2:], rows[2] = math.nan, rows[2].flip(0)
    x = torch.tensor([-math.inf, 0, 3, 3.5, 8, 9, math.inf, math.nan], device=device)

    def fn():
        found = torch.searchsorted(rows, x.repeat(3, 1), right=right)
        return found, torch.bucketize(x, rows[0].int(), out_int32=True, right=right)

    assert check_against_eager(fn, backend, tolerance=0).eager_ops == 0


def test_searches_in_growing_lists_stop_compiling(backend, device, fresh_plans, document):
    x = torch.rand(50, device=device) * 70
    bounds = [torch.arange(n, device=device).float() for n in range(20, 64, 3)]
    with ruda_fusion.fuse(backend=backend) as context:
        got = [(torch.bucketize(x, own), ruda_fusion.sync()) for own in bounds]
    compare(got, [(torch.bucketize(x, own), None) for own in bounds])
    assert context.stats.eager_ops == 0 and len(document(context)["kernels"]) <= 3


def test_isin_with_a_few_dozen_choices(backend, device):
    x, choices = torch.randint(99, (2, 70), device=device)
    stats = check_against_eager(lambda: torch.isin(x + 1, choices[:40], invert=True), backend)
    assert stats.eager_ops == 0


@pytest.mark.parametrize("backend", [*EVERY_BACKEND, "interpreter-small"], indirect=True)
@pytest.mark.parametrize("dim", [0, 1])
def test_running_extremes_and_sums(dim, backend, device):
    x = torch.randint(-3, 4, (6, 21), device=device).float()
    x[0], x[1, ::2], x[2, :3], x[3, 9], x[4, 5:7] = -0.0, 0.0, -math.inf, math.nan, math.inf
    x[0, 4] = 0.0

    def extremes():
        return *x.cummax(dim), *x.cummin(dim), *(x > 0).cummax(dim)

    assert check_against_eager(extremes, backend, tolerance=0).eager_ops == 0
    assert check_against_eager(lambda: (x * 40).logcumsumexp(dim), backend).eager_ops == 0


@pytest.mark.parametrize(("dtype", "fused_ops"), [(torch.float32, 0), (torch.float64, 1)], ids=str)
def test_polygamma_whose_factorial_overflows_stays_with_pytorch(dtype, fused_ops):
    x = torch.tensor([-100.25, 3.0, 1000.0], dtype=dtype)
    with ruda_fusion.fuse(backend="llvm") as context:
        got = x.polygamma(40)
    torch.testing.assert_close(got, x.polygamma(40), equal_nan=True)
    assert context.stats.fused_ops == fused_ops
