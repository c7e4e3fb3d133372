"""The kernels that stand in for libraries: products, convolutions, sorts and random draws."""

import math

import pytest
import torch
import torch.nn.functional as F

import ruda_fusion
from tests.webgpu.checks import check


def quarters(*shape):
    """Numbers whose products and sums are exact in any order."""
    return torch.randint(-4, 5, shape) / 4


@pytest.mark.parametrize(
    ("rows", "depth", "columns"),
    [
        (67, 35, 130),
        (1, 300, 70),
        (9, 5000, 8),
        pytest.param(1030, 9, 1025, marks=pytest.mark.exhaustive),
    ],
)
def test_matmuls_at_odd_sizes(wgpu, rows, depth, columns):
    def fn(a, b, bias):
        return F.linear(a, b, bias).relu()

    sizes = (rows, depth), (columns, depth), (columns,)
    kernels = check(wgpu, fn, *(quarters(*own) for own in sizes), rtol=0, atol=0)
    # The epilogue joins the matmul, and only a deep one has a second kernel.
    assert kernels == 1 + (depth > 4096)


def test_batches_of_transposed_16_bit_matrices(wgpu):
    a, b = quarters(3, 20, 9).half(), quarters(3, 20, 11).half()
    check(wgpu, lambda a, b: torch.baddbmm(b[:, :1], a.mT, b, beta=2, alpha=0.5), a, b)


def test_a_quantized_weight_is_never_unpacked_for_a_few_rows(wgpu):
    layer = ruda_fusion.quantize(torch.nn.Sequential(torch.nn.Linear(64, 24)), "int4")
    x = torch.randn(2, 64)
    with torch.no_grad():
        want, before = layer(x), torch.wgpu.stats()
        got = layer.to(wgpu)(x.to(wgpu))
    torch.testing.assert_close(got.cpu(), want)
    after = torch.wgpu.stats()
    assert (after.kernels - before.kernels, after.cpu_ops) == (1, before.cpu_ops)


CONVOLUTIONS = {
    "strided": (F.conv2d, (2, 9, 7, 6), (10, 9, 3, 2), {"stride": 2, "padding": (2, 1)}),
    "depthwise": (F.conv1d, (2, 4, 11), (8, 1, 3), {"groups": 4, "dilation": 2, "padding": 1}),
    "transposed": (F.conv_transpose2d, (1, 4, 3, 3), (4, 3, 3, 3), {"stride": 2, "groups": 2}),
}


@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_convolutions_and_their_gradients(wgpu, name):
    function, image, weight, options = CONVOLUTIONS[name]

    def fn(x, w):
        y = function(x, w, **options)
        return y, torch.autograd.grad(y, (x, w), y.detach())

    check(wgpu, fn, *(quarters(*own).requires_grad_() for own in (image, weight)), rtol=0, atol=0)


def test_long_rows_and_columns_are_reduced_and_scanned(wgpu):
    def fn(x):
        return x.softmax(1), x.sum(0), x.argmin(1), x.cumsum(1), x.T.contiguous().amax(0)

    check(wgpu, fn, quarters(3, 5003))


def test_repeated_positions_all_count(wgpu):
    def fn(at, values):
        counts = at.new_zeros(5).index_add_(0, at, at * 2**31 - 1)
        return counts, values.new_zeros(5, 3).index_add_(0, at, values)

    check(wgpu, fn, torch.randint(5, (700,)), quarters(700, 3), rtol=0, atol=0)


def test_a_sort_is_stable_and_puts_nan_last(wgpu):
    x = quarters(2, 700)
    x[0, ::9], x[1, 5] = math.nan, -math.inf

    def fn(x):
        return x.sort(stable=True, descending=True), x[1].topk(4, largest=False).values

    check(wgpu, fn, x, rtol=0, atol=0)


def test_more_pieces_than_a_kernel_can_bind(wgpu):
    check(wgpu, lambda *pieces: torch.cat(pieces, 1), *(quarters(2, 3) for _ in range(40)))


def test_draws_have_their_distributions(wgpu):
    count = 40_000
    uniform, normal = torch.rand(count, device=wgpu), torch.randn(count, device=wgpu)
    dropped = F.dropout(torch.ones(count, device=wgpu), 0.25)
    whole = torch.randint(3, 7, (count,), device=wgpu)
    weights = torch.tensor([1.0, 0, 3], device=wgpu)
    chosen = weights.expand(count, 3).multinomial(1), weights.multinomial(count, replacement=True)
    means = uniform, uniform**2, normal, normal**2, dropped, dropped == 0, whole, *chosen
    got = torch.stack([own.cpu().float().mean() for own in means])
    want = torch.tensor([1 / 2, 1 / 3, 0, 1, 1, 1 / 4, 4.5, 1.5, 1.5])
    torch.testing.assert_close(got, want, rtol=0, atol=0.025)
    assert set(whole.tolist()) == {3, 4, 5, 6} and all(1 not in own.cpu() for own in chosen)
    assert sorted(order := torch.randperm(50, device=wgpu).tolist()) == list(range(50)) != order


def test_a_seed_and_a_state_repeat_the_draws(wgpu):
    def draw():
        return torch.rand(4, device=wgpu).tolist()

    torch.manual_seed(3)
    first, state, second = draw(), torch.wgpu.get_rng_state(), draw()
    torch.wgpu.set_rng_state(state)
    assert draw() == second != first
    torch.manual_seed(3)
    assert draw() == first
