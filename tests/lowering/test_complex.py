"""Complex numbers."""

import math

import pytest
import torch
import torch.nn.functional as F

import ruda_fusion
from tests.compare import check_against_eager, compare

EVERY_BACKEND = ["llvm", "numpy", "interpreter", pytest.param("triton", marks=pytest.mark.gpu)]
# With small tiles, the two parts are taken apart as those of large tensors are.
SOME_BACKENDS = ["llvm-small", pytest.param("triton", marks=pytest.mark.gpu)]


def numbers(*shape, device, dtype=torch.complex64):
    return torch.randn(*shape, dtype=dtype, device=device)


# Each takes two complex tensors of one shape.
CHAINS = {
    "phase": lambda z, w: z * torch.exp(-0.01j * z.abs() ** 2),
    "quotient": lambda z, w: (z - 2 * w) / (w + 3j) + w.reciprocal(),
    "functions": lambda z, w: z.log() + w.sqrt() + z.sgn() * w**2,
    "polar": lambda z, w: torch.polar(z.abs(), w.angle()).imag * 2,
    "conjugate": lambda z, w: (z * w.conj()).real + z.conj().imag,
    "real_views": lambda z, w: torch.view_as_complex(torch.view_as_real(z * w) * 2) + 1,
    "parts": lambda z, w: torch.complex(z.imag, w.real).to(torch.complex128) * z.real.double(),
    "moves": lambda z, w: F.pad(z.flip(0) + w.roll(1, 1), (1, 2)),
    "selects": lambda z, w: torch.where(z.real > 0, z, 2j).masked_fill(z == w, 1 - 1j),
    "in_place": lambda z, w: (z + 1).mul_(w).div_(z),
}


@pytest.mark.parametrize("backend", SOME_BACKENDS, indirect=True)
@pytest.mark.parametrize("name", CHAINS)
def test_chain_is_one_kernel(name, backend, device):
    z, w = numbers(2, 6, 20, device=device)
    stats = check_against_eager(lambda: CHAINS[name](z, w) * 1, backend)
    assert (stats.kernels, stats.eager_ops) == (1, 0), stats.eager_reasons


@pytest.mark.parametrize("backend", [*EVERY_BACKEND, "interpreter-small"], indirect=True)
def test_a_step_of_a_wave_equation(backend, device):
    psi, kinetic = numbers(2, 8, 12, device=device)

    def step():
        turned = psi * torch.exp(-0.01j * psi.abs() ** 2)
        moved = torch.fft.ifft2(torch.fft.fft2(turned) * kinetic)
        return moved / (moved * moved.conj()).real.mean().sqrt()

    stats = check_against_eager(step, backend)
    assert (stats.library_ops, stats.eager_ops) == (2, 0)


@pytest.mark.parametrize("backend", ["llvm", *SOME_BACKENDS], indirect=True)
def test_writes_in_place_read_both_old_parts(backend, device):
    (z, w), at = numbers(2, 5, 40, device=device), torch.tensor([1, 1], device=device)

    def fn():
        own = z.clone()
        ruda_fusion.sync()
        own.mul_(w)[1:, ::2].mul_(own[1:, ::2]).exp_()
        own.real.mul_(own.imag)
        return own.scatter_add_(0, at[:, None].expand(2, 40), w[:2])

    assert check_against_eager(fn, backend).eager_ops == 0


@pytest.mark.parametrize("shape", [(4,), (4, 3), (4, 3, 2)], ids=str)
def test_index_add_spreads_an_infinity_where_eager_does(shape, backend, device):
    z = numbers(*shape, device=device)
    values, dim = torch.full_like(z, complex(0, math.inf)), len(shape) // 2
    at = torch.arange(shape[dim], device=device)
    check_against_eager(lambda: torch.view_as_real(z.index_add(dim, at, values)) * 2, backend)


@pytest.mark.parametrize("backend", EVERY_BACKEND, indirect=True)
def test_reductions(backend, device):
    z = numbers(7, 33, device=device, dtype=torch.complex128)

    def fn():
        return z.sum(1), z.mean(), z.cumsum(0), z.var(1), torch.linalg.vector_norm(z, dim=1)

    assert check_against_eager(fn, backend).eager_ops == 0


def test_gradients(backend, device):
    z, w = numbers(2, 4, 9, device=device)

    def fn():
        a, b = z.clone().requires_grad_(), w.real.clone().requires_grad_()
        loss = ((a * a.conj().exp() / (b + 5j)).sqrt().abs() + a.angle() * a.imag).sum()
        return torch.autograd.grad(loss, (a, b))

    reasons = check_against_eager(fn, backend).eager_reasons
    assert not reasons


def test_new_scalars_need_no_new_kernel(backend, device, fresh_plans, document):
    z, factors = numbers(50, device=device), [complex(4 + n, -4.5 - n) for n in range(5)]
    with ruda_fusion.fuse(backend=backend) as context:
        got = [(z * factor).tolist() for factor in factors]
    torch.testing.assert_close(torch.tensor(got), torch.stack([z * f for f in factors]).cpu())
    assert len(document(context)["kernels"]) == 1


EXTREMES = [-math.inf, -3e38, -89, -1, -1e-30, -0.0, 0, 1e-30, 0.5, 89, 3e38, math.inf, math.nan]
AT_EXTREMES = {
    "abs": lambda z, w: z.abs(),
    "angle": lambda z, w: z.angle(),
    "exp": lambda z, w: z.exp(),
    "log": lambda z, w: z.log(),
    "sqrt": lambda z, w: z.sqrt(),
    "sgn": lambda z, w: z.sgn(),
    "neg": lambda z, w: -z,
    "reciprocal": lambda z, w: z.reciprocal(),
    "add": torch.add,
    "sub": torch.sub,
    "div": torch.div,
    "by_a_real": lambda z, w: z * w.real,
}


@pytest.mark.parametrize("name", AT_EXTREMES)
def test_each_part_at_extreme_arguments(name, backend, device):
    """Overflows and NaNs are eager's, and so are the signs of zeros, which choose branches.

    The reference is the CPU. On a GPU, eager's `exp`, `log` and `sqrt` overflow before their
    results do, and an FMA may give a zero the other sign. Only `neg` follows each device.
    """
    values = torch.tensor(EXTREMES, device=device)
    # Eager's scalar code differs from its vector code. No element takes it if their number is a
    # multiple of 16, and too small to be shared among threads.
    points = torch.cartesian_prod(*[values] * 4)
    parts = torch.cat([points, points[: -len(points) % 16]]).T
    assert parts.shape[1] < 2**15
    z, w = torch.complex(*parts[:2]), torch.complex(*parts[2:])

    def fn(where):
        result = AT_EXTREMES[name](z.to(where), w.to(where))
        return torch.view_as_real(result) if result.is_complex() else result

    with ruda_fusion.fuse(backend=backend) as context:
        got = fn(device)
    compare(got.cpu(), fn(device if name == "neg" else "cpu").cpu())
    assert context.stats.fused_ops and not context.stats.eager_ops


def test_ops_without_a_complex_rule_run_in_pytorch(backend, device):
    z = numbers(9, device=device)
    stats = check_against_eager(lambda: (z * 2).tanh().prod(), backend)
    assert {reason for _, reason in stats.eager_reasons} == {"no lowering for complex numbers"}


def test_exact_numerics_only_move_complex_numbers(backend, device):
    z = numbers(4, 9, device=device)
    stats = check_against_eager(
        lambda: z.flip(0).conj() * z, backend, numerics="exact", tolerance=0
    )
    assert list(stats.eager_reasons) == [("mul", "not bit for bit")]


def test_a_complex_module_replays_and_verifies(backend, device):
    z, weight = numbers(2, 64, device=device)
    fn = ruda_fusion.fuse(backend=backend, verify=True)(lambda x: (x * weight * 2j).exp().abs())
    captured = ruda_fusion.capture(lambda x: (x * weight * 2j).exp().abs(), backend=backend)
    for _ in range(4):
        z = z * 0.5j
        for own in (fn, captured):
            torch.testing.assert_close(own(z), (z * weight * 2j).exp().abs())
    assert captured.stats.replays and captured.stats.fused_ops


@pytest.mark.parametrize("read", ["tolist", "item", "__complex__", "__repr__"])
def test_a_conjugated_view_of_a_pending_tensor_can_be_read(backend, device, read):
    z = numbers(8, device=device)

    def program():
        view = z.roll(3).conj()[2]
        return getattr(view, read)(), getattr(view.imag, read)()

    check_against_eager(program, backend, tolerance=0)


@pytest.mark.parametrize("backend", ["numpy", *SOME_BACKENDS], indirect=True)
@pytest.mark.parametrize("dtype", [torch.complex64, torch.complex128])
@pytest.mark.parametrize("fuses_forward", [True, False])
def test_an_infinity_norm_finds_its_element_again(backend, device, dtype, fuses_forward):
    """Its gradient compares magnitudes with the norm, and only one of the passes is fused."""
    z = numbers(40, 8, device=device, dtype=dtype).requires_grad_()

    def loss():
        return sum(torch.linalg.vector_norm(z, p, 1).sum() for p in (math.inf, -math.inf))

    with ruda_fusion.fuse(enabled=fuses_forward, backend=backend) as forward:
        result = loss()
    with ruda_fusion.fuse(enabled=not fuses_forward, backend=backend) as backward:
        got = torch.autograd.grad(result, z)
    torch.testing.assert_close(got, torch.autograd.grad(loss(), z))
    reasons = str((forward if fuses_forward else backward).stats.eager_reasons)
    assert ("last bit" in reasons) == (dtype is torch.complex128), reasons


def test_a_scaled_magnitude_neither_overflows_nor_underflows(set_features):
    set_features(complex_abs_is_scaled_fma=True)
    parts = torch.tensor([0, 1e-44, -3e-30, 0.7, -5, 1e25, 2e38, -math.inf, math.nan])
    z = torch.view_as_complex(torch.cartesian_prod(parts, parts))
    with ruda_fusion.fuse(backend="llvm") as context:
        got = z.abs()
    torch.testing.assert_close(got, z.abs(), equal_nan=True, rtol=2e-7, atol=2e-45)
    assert context.stats.kernels == 1


def test_a_magnitude_is_left_to_a_device_whose_rounding_is_not_known(set_features):
    set_features(complex_abs_is_correctly_rounded=False)
    z = numbers(40, 8, device="cpu")
    stats = check_against_eager(lambda: z * torch.exp(-0.01j * z.abs() ** 2), "llvm")
    assert (stats.kernels, [op for op, _ in stats.eager_reasons]) == (1, ["abs"])


@pytest.mark.gpu
def test_abs_has_eagers_bits_on_a_gpu():
    """The gradient of an infinity norm compares the two, and either may have run in PyTorch."""
    parts = torch.randn(2**20, 2, device="cuda")
    parts[::2] *= torch.empty_like(parts[::2]).uniform_(-100, 88).exp()
    z = torch.view_as_complex(parts).view(-1, 4)
    stats = check_against_eager(lambda: (z.abs(), z.norm(math.inf, 1)), "triton", tolerance=0)
    assert not stats.eager_ops
