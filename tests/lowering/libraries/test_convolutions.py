"""Convolutions: the layouts that the library gets, and the kernels around it."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import ruda_fusion
from tests.compare import check_against_eager, compare
from tests.lowering.libraries import everywhere

CONVOLUTIONS = {
    "plain": ((2, 8, 9, 10), (16, 8, 3, 3), {"padding": 1}),
    "strided": ((2, 3, 12, 11), (8, 3, 5, 3), {"stride": (2, 3), "padding": (2, 0)}),
    "dilated": ((1, 4, 9, 9), (4, 4, 3, 3), {"dilation": 2}),
    "pointwise": ((2, 8, 5, 6), (12, 8, 1, 1), {}),
    "line": ((2, 8, 11), (16, 8, 3), {"padding": 2, "stride": 2}),
    "grouped line": ((2, 8, 11), (6, 4, 5), {"groups": 2}),
    "grouped": ((2, 8, 7, 7), (12, 4, 3, 3), {"groups": 2}),
    "to one pixel": ((3, 8, 3, 3), (4, 8, 3, 3), {}),
    "to one channel": ((2, 8, 5, 5), (1, 8, 3, 3), {}),
    "volume": ((2, 4, 5, 6, 7), (8, 4, 3, 3, 3), {"padding": 1}),
}


def channels_last(x):
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


@everywhere
@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_a_convolution_keeps_eagers_values_and_strides(backend, whole, name):
    shape, window, options = CONVOLUTIONS[name]
    convolve, layouts = getattr(F, f"conv{len(shape) - 2}d"), [torch.clone, channels_last]
    for own, weights, biased in itertools.product(layouts, layouts, [False, True]):
        x, weight = own(whole(*shape)), weights(whole(*window))
        args = weight, whole(window[0]) if biased else None
        stats = check_against_eager(
            lambda x=x, args=args: convolve(x + 1, *args, **options) + 0, backend, tolerance=0
        )
        assert (stats.library_ops, stats.eager_ops) == (1, 0)


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["tf32", "ieee"])
def test_fp32_is_channels_last_only_where_eager_uses_tf32(precision, seen, monkeypatch):
    monkeypatch.setattr(torch.backends.m, "flags_frozen", lambda: False)
    monkeypatch.setattr(torch.backends.cudnn.conv, "fp32_precision", precision)
    for channels, side, width in itertools.product((4, 16, 64, 256), (14, 56), (3, 7)):
        ruda_fusion.context.engine.forget_plans()
        shapes = (4, channels, side, side), (64, channels, width, width), (64,)
        operands = [torch.randn(shape, device="cuda") for shape in shapes]
        with ruda_fusion.fuse():
            got = F.conv2d(*operands)
        want, eager = F.conv2d(*(own.double() for own in operands)), F.conv2d(*operands)
        assert (got - want).norm() <= 2 * (eager - want).norm()
    assert any(image[1] == 1 for image, _ in seen) == (precision == "tf32")


@pytest.mark.parametrize(
    "backend", ["interpreter", pytest.param("triton", marks=pytest.mark.gpu)], indirect=True
)
@pytest.mark.parametrize(
    ("shape", "window", "options"),
    [
        ((2, 12, 45), (18, 4, 36), {"groups": 3, "padding": 18}),
        ((1, 3, 150), (70, 3, 48), {"stride": 5}),
    ],
)
def test_a_wide_window_in_one_dimension_is_generated(backend, whole, shape, window, options):
    x, weight, bias = whole(*shape), whole(*window), whole(window[0])
    stats = check_against_eager(
        lambda: F.conv1d(x, weight, bias, **options) + 0, backend, tolerance=0
    )
    assert (stats.library_ops, stats.eager_ops) == (0, 0)


@everywhere
@pytest.mark.parametrize("name", ["plain", "strided", "pointwise", "grouped", "to one channel"])
def test_the_gradients_of_a_convolution_are_channels_last_too(backend, whole, seen, name):
    shape, window, options = CONVOLUTIONS[name]
    operands = whole(*shape), whole(*window), whole(window[0])
    grad = whole(*F.conv2d(*operands, **options).shape)

    def gradients(wanted):
        leaves = [own.detach().requires_grad_(at in wanted) for at, own in enumerate(operands)]
        result = F.conv2d(*leaves, **options)
        return [own + 0 for own in torch.autograd.grad(result, [leaves[at] for at in wanted], grad)]

    for wanted in (0, 1, 2), (0,), (1,), (2,):
        check_against_eager(lambda wanted=wanted: gradients(wanted), backend, tolerance=0)
    images = [strides[1] for strides in seen if len(strides) == 3]
    assert len(images) == 4 and all(strides[1] == 1 for strides in images)


class Bottleneck(nn.Module):
    def __init__(self, width):
        super().__init__()
        sizes = [(width, 8, 1), (8, 8, 3), (8, width, 1)]
        self.layers = nn.ModuleList(
            nn.Sequential(nn.Conv2d(a, b, k, padding=k // 2), nn.BatchNorm2d(b))
            for a, b, k in sizes
        )

    def forward(self, x):
        first, second, third = self.layers
        y = third(second(first(x).relu()).relu())
        y += x
        return y.relu_()


@everywhere
def test_one_kernel_follows_each_convolution_of_a_residual_network(backend, device, document):
    net = nn.Sequential(nn.Conv2d(4, 16, 3), nn.ReLU(), *(Bottleneck(16) for _ in range(3)))
    net = net.to(device, torch.float16).eval()
    x = torch.randn(4, 4, 14, 14, device=device).half()
    with torch.no_grad():
        with ruda_fusion.fuse(backend=backend) as fused:
            got = net(x)
        compare(got, net(x), 5e-3)
    assert (fused.stats.library_ops, fused.stats.eager_ops) == (10, 0)
    steps = document(fused)["steps"]
    calls = [at for at, step in enumerate(steps) if step["kind"] == "library"]
    assert len([step for step in steps if set(step["inputs"]) & set(calls)]) == 10
    # The rest repack the image and the four weights that have windows.
    assert fused.stats.kernels <= 15


def test_every_convolution_of_a_chain_gets_channels_last(backend, whole, seen):
    x, wide, narrow = whole(2, 8, 6, 6), whole(16, 8, 3, 3), whole(8, 16, 1, 1)
    check_against_eager(
        lambda: F.conv2d(F.conv2d(x, wide).sign(), narrow) + 0, backend, tolerance=0
    )
    assert [image[1] for image, _ in seen] == [1, 1]


@everywhere
@pytest.mark.parametrize(
    ("filters", "window"), [(2, (3,)), (21, (1, 1)), (1, (3, 3)), (21, (1, 3, 2))], ids=str
)
def test_filters_are_padded_to_whole_vectors(backend, whole, noting, window, filters):
    counts = noting(lambda step, numbers: numbers[step.results[0].shape[1]])
    x, weight, bias = whole(2, 8, *[5] * len(window)), whole(filters, 8, *window), whole(filters)
    x[0, 0], weight[:, 0], convolve = torch.inf, 1, getattr(F, f"conv{len(window)}d")
    check_against_eager(lambda: convolve(x + 1, weight, bias) + 0, backend, tolerance=0)
    assert counts == [8 if filters < 8 else 24]


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(4, 64, 192, 192), (3, 40, 131, 170)], ids=str)
@pytest.mark.parametrize("norm", [nn.InstanceNorm2d, nn.BatchNorm2d])
def test_a_large_norm_after_a_convolution(shape, norm):
    x = torch.randint(-2, 3, shape, device="cuda").half()
    weight = torch.randint(-2, 3, (shape[1], shape[1], 3, 3), device="cuda").half()
    layer = norm(shape[1], track_running_stats=False, affine=False)
    stats = check_against_eager(lambda: layer(F.conv2d(x, weight).float()), "triton")
    assert (stats.library_ops, stats.eager_ops) == (1, 0)


def test_a_lone_pointwise_convolution_is_not_transposed(backend, whole):
    x, weight = whole(2, 8, 4, 6), whole(16, 8, 1, 1)
    assert check_against_eager(lambda: F.conv2d(x, weight), backend, fuses=False).kernels == 0


def test_each_filter_is_repacked_just_before_its_call(backend, whole, document):
    """The first call's operand shares a kernel with a late op. No other filter waits for that."""
    x, weights = whole(2, 8, 6, 6), [whole(8, 8, width, 1) for width in (3, 5, 7, 11)]
    with ruda_fusion.fuse(backend=backend) as fused:
        y = x
        for weight in weights:
            y = F.conv2d(y, weight, padding=(weight.shape[2] // 2, 0)).sign()
        _kept = y, x.movedim(1, -1).contiguous()
    kinds = "".join(step["kind"][0] for step in document(fused)["steps"])
    assert kinds.index("l") <= 2, kinds
