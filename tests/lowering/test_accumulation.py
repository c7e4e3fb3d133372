"""Scatters that accumulate, and the gradients that are made of them."""

import math

import pytest
import torch
import torch.nn.functional as F

import ruda_fusion
from tests.compare import check_against_eager

EVERY_BACKEND = ["llvm", "numpy", "interpreter", pytest.param("triton", marks=pytest.mark.gpu)]
everywhere = pytest.mark.parametrize("backend", EVERY_BACKEND, indirect=True)


def quarters(*shape, device, dtype=torch.float32):
    """Numbers whose sums are exact in any order."""
    values = torch.randint(-8, 9, shape, device=device)
    return (values / 4 if dtype.is_floating_point else values).to(dtype)


@everywhere
def test_messages_of_a_graph_are_never_stored(backend, device):
    x, weights = quarters(13, 7, device=device), quarters(50, 1, device=device)
    sources, targets = torch.randint(13, (2, 50), device=device)

    def fn():
        messages = weights * x.index_select(0, sources)
        return x.new_zeros(13, 7).scatter_add_(0, targets[:, None].expand(50, 7), messages)

    stats = check_against_eager(fn, backend, tolerance=0)
    # One kernel writes the zeros, and the other does all the rest.
    assert (stats.kernels, stats.eager_ops) == (2, 0)


# Each takes a 5 x 6 tensor, 9 positions below 5, and 9 x 6 values.
WRITES = {
    "rows": lambda x, at, v: x.index_add(0, at, v, alpha=3),
    "columns": lambda x, at, v: x.clone()[:, 1:].index_add_(1, at, v.T[:5]),
    "one_place": lambda x, at, v: x.index_add(0, torch.zeros_like(at), torch.ones_like(v)),
    "flat": lambda x, at, v: x.T.clone().put_(at - 5, v[:, 0], accumulate=True),
    "twice": lambda x, at, v: x.index_add(0, at, v).index_add_(0, 4 - at, v) * 2,
    "row_sums": lambda x, at, v: x[:, 0].index_add(0, at, v.repeat(1, 3).sum(1, dtype=x.dtype)),
    "reads_itself": lambda x, at, v: (y := x + 1).index_add_(0, at, y[at.flip(0)]),
}


@everywhere
@pytest.mark.parametrize("name", WRITES)
def test_repeated_positions_all_count(name, backend, device):
    x, v = quarters(5, 6, device=device), quarters(9, 6, device=device)
    at = torch.randint(5, (9,), device=device)
    assert check_against_eager(lambda: WRITES[name](x, at, v), backend, tolerance=0).eager_ops == 0


@everywhere
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64, torch.int8, torch.int64])
def test_other_types(dtype, backend, device):
    x, v = quarters(5, 6, device=device, dtype=dtype), quarters(9, 6, device=device, dtype=dtype)
    at = torch.randint(5, (9,), device=device)

    def fn():
        return x.index_add(0, at, v), x.index_reduce(0, at, v + 1, "amin")

    assert check_against_eager(fn, backend, tolerance=0).eager_ops == 0


@everywhere
@pytest.mark.parametrize("reduce", ["sum", "mean", "amax", "amin"])
def test_reductions_with_nans_infinities_and_untouched_places(reduce, backend, device):
    x, v = torch.randn(7, 4, device=device), torch.randn(9, 4, device=device)
    v[0], x[1, 1] = torch.tensor([math.nan, math.inf, -math.inf, -math.nan]), math.nan
    at = torch.randint(5, (9, 4), device=device)

    def fn():
        return [x.scatter_reduce(0, at, v, reduce, include_self=own) for own in (True, False)]

    assert check_against_eager(fn, backend).eager_ops == 0


def test_a_16_bit_sum_is_rounded_once():
    ones, at = torch.ones(1000, 2, dtype=torch.bfloat16), torch.zeros(1000, dtype=torch.long)
    with ruda_fusion.fuse(backend="llvm"):
        total = ones.new_zeros(1, 2).index_add_(0, at, ones)
    assert total.tolist() == [[1000, 1000]]


@pytest.mark.parametrize("dim", [0, 1])
def test_threads_change_no_bit(dim):
    values = torch.randn(600, 300)
    at = torch.randint(9, (600, 1) if dim == 0 else (600, 300)).expand(600, 300)
    before, results = torch.get_num_threads(), []
    try:
        for threads in (1, 4):
            torch.set_num_threads(threads)
            with ruda_fusion.fuse(backend="llvm") as context:
                results.append(torch.zeros(600, 300).scatter_add_(dim, at, values * 3))
            assert context.stats.eager_ops == 0
    finally:
        torch.set_num_threads(before)
    assert torch.equal(*results)
    torch.testing.assert_close(results[0], torch.zeros(600, 300).scatter_add_(dim, at, values * 3))


@pytest.mark.parametrize("backend", ["llvm", "numpy"], indirect=True)
def test_histograms(backend):
    values, weights = torch.randint(6, (99,)), torch.randn(99)

    def fn():
        return values.bincount(minlength=6), values.bincount(weights * 2, minlength=70)

    assert check_against_eager(fn, backend).eager_ops == 0
    longer = check_against_eager(lambda: values.bincount(weights * 2, minlength=3), backend)
    assert longer.eager_ops == 1


def gradient_of(fn, *inputs):
    def run():
        leaves = [x.clone().requires_grad_() for x in inputs]
        result = fn(*leaves)
        grad = torch.linspace(-1, 2, result.numel(), device=result.device).view(result.shape)
        return torch.autograd.grad(result, leaves, grad)

    return run


POSITIONS = [[3, 0, 3], [1, 3, 2]]
# Each takes a 2 x 3 x 4 x 5 tensor. On a GPU, eager adds these gradients with atomics.
ATOMIC_GRADIENTS = {
    "gather": lambda x: x[0, 0].gather(1, x.new_tensor(POSITIONS).long()),
    "index_select": lambda x: x.index_select(2, x.new_tensor(POSITIONS[0]).long()),
    "take": lambda x: x.take(x.new_tensor(POSITIONS).long()),
    "linear": lambda x: F.interpolate(x[0], 13, mode="linear", align_corners=True),
    "bilinear": lambda x: F.interpolate(x, scale_factor=(2.7, 0.7), mode="bilinear"),
    "trilinear": lambda x: F.interpolate(x[None], scale_factor=2, mode="trilinear"),
    "bicubic": lambda x: F.interpolate(x, (9, 7), mode="bicubic"),
}
# And these it adds in a fixed order.
ORDERED_GRADIENTS = {
    "index": lambda x: x[:, [0, 2, 0], :, [1, -1, 1]],
    "embedding": lambda x: F.embedding(x.new_tensor(POSITIONS).long(), x[0, 0], padding_idx=1),
    "rare_words": lambda x: F.embedding(
        x.new_tensor(POSITIONS).long(), x[0, 0], scale_grad_by_freq=True
    ),
    "nearest": lambda x: F.interpolate(x, (8, 17)),
    "nearest_exact": lambda x: F.interpolate(x, scale_factor=1.6, mode="nearest-exact"),
}


@pytest.mark.parametrize("backend", EVERY_BACKEND[::2] + EVERY_BACKEND[3:], indirect=True)
@pytest.mark.parametrize("name", ATOMIC_GRADIENTS | ORDERED_GRADIENTS)
def test_gradients(name, backend, device):
    fn = (ATOMIC_GRADIENTS | ORDERED_GRADIENTS)[name]
    stats = check_against_eager(gradient_of(fn, torch.randn(2, 3, 4, 5, device=device)), backend)
    in_pytorch = ["eager adds in a fixed order"] * (
        backend == "triton" and name in ORDERED_GRADIENTS
    )
    # The positions come from the host.
    reasons = [reason for _, reason in stats.eager_reasons if reason != "copy between devices"]
    assert reasons == in_pytorch


@pytest.mark.parametrize("name", ORDERED_GRADIENTS)
def test_atomics_replace_no_fixed_order(name, set_features):
    set_features(scatters_use_atomics=True)
    run = gradient_of(ORDERED_GRADIENTS[name], torch.randn(2, 3, 4, 5))
    stats = check_against_eager(run, "llvm")
    assert [reason for _, reason in stats.eager_reasons] == ["eager adds in a fixed order"]


@pytest.mark.parametrize("backend", EVERY_BACKEND[::2] + EVERY_BACKEND[3:], indirect=True)
@pytest.mark.parametrize(
    ("mode", "padding", "align_corners", "channels"),
    [
        ("bilinear", "zeros", False, 12),
        ("bilinear", "border", True, 2),
        ("nearest", "zeros", True, 2),
    ],
)
def test_gradients_of_grid_sample(mode, padding, align_corners, channels, backend, device):
    image = torch.randn(2, channels, 4, 5, device=device)
    grid = torch.randn(2, 3, 6, 2, device=device)
    run = gradient_of(lambda x, at: F.grid_sample(x, at, mode, padding, align_corners), image, grid)
    assert check_against_eager(run, backend, tolerance=2e-5).eager_ops == 0


def test_deterministic_mode_keeps_eagers_kernel(backend, device):
    x, at = torch.randn(5, 6, device=device), torch.randint(5, (5,), device=device)
    torch.use_deterministic_algorithms(True)
    try:
        stats = check_against_eager(lambda: x.index_add(0, at, x * 2), backend, tolerance=0)
    finally:
        torch.use_deterministic_algorithms(False)
    assert ("index_add", "deterministic mode") in stats.eager_reasons
