"""Backward ops: eager's gradients, from kernels that join their neighbours."""

import pytest
import torch
import torch.nn.functional as F

import ruda_fusion
from tests.compare import check_against_eager, compare

aten = torch.ops.aten


def labels(x, *shape):
    """Classes below 4. Class 1 is the one to ignore."""
    return (torch.arange(torch.Size(shape).numel(), device=x.device) * 3 % 4).view(shape)


def batch_norm(training):
    return lambda x, c, w: F.batch_norm(x, c.detach() * 2, c.detach().exp(), c, c * 2, training)


def upsample(mode, **options):
    return lambda x, c, w: F.interpolate(x, scale_factor=2.0, mode=mode, **options)


# Each takes a batch of images, a value for each channel, and one for each column.
ELEMENTWISE = {
    **{
        name: lambda x, c, w, name=name: getattr(F, name)(x * 2)
        for name in (
            *("relu", "relu6", "leaky_relu", "elu", "celu", "selu", "gelu", "silu", "mish"),
            *("softplus", "hardtanh", "hardsigmoid", "hardswish", "hardshrink", "softshrink"),
            *("logsigmoid", "sigmoid", "tanh", "elu_", "leaky_relu_", "glu"),
        )
    },
    "gelu_tanh": lambda x, c, w: F.gelu(x, approximate="tanh"),
    "logit": lambda x, c, w: (x.float() * 0.2 + 0.5).logit(0.25),
    "masks": lambda x, c, w: torch.where(x > 0, x, x * 3).masked_fill(x > 1, 2),
    "dropout": lambda x, c, w: aten.native_dropout(x, 0.3, True)[0],
    "slices": lambda x, c, w: x.flatten(1)[:, 3::2][:, :-2],
    "selection": lambda x, c, w: x[..., -2, :],
    "constant_pad": lambda x, c, w: F.pad(x, (1, 2, 0, 1)),
    "reflection_pad": lambda x, c, w: F.pad(x, (2, 4, 3, 0), "reflect"),
    "replication_pad": lambda x, c, w: F.pad(x, (2, 1, 0, 2), "replicate"),
    "max_pool": lambda x, c, w: F.max_pool2d(x, 3, 2, 1),
    "dilated_max_pool": lambda x, c, w: F.max_pool2d(x, 2, (1, 3), dilation=2, ceil_mode=True),
    "avg_pool": lambda x, c, w: F.avg_pool2d(x, 3, 2, 1, True, count_include_pad=False),
    "unpadded_avg_pool": lambda x, c, w: F.avg_pool2d(x, 3, 2, ceil_mode=True),
    "adaptive_avg_pool": lambda x, c, w: F.adaptive_avg_pool2d(x, (3, 2)),
    "adaptive_max_pool": lambda x, c, w: F.adaptive_max_pool2d(x, (2, 4)),
    "nearest": upsample("nearest"),
    "bilinear": upsample("bilinear"),
    "bilinear_by_corners": upsample("bilinear", align_corners=True),
    "mse": lambda x, c, w: F.mse_loss(x, x.detach().flip(0)),
    "smooth_l1": lambda x, c, w: F.smooth_l1_loss(x, x.detach().flip(0), beta=0.7),
    "huber": lambda x, c, w: F.huber_loss(x, x.detach().flip(0), reduction="none"),
    "nll": lambda x, c, w: F.nll_loss(
        x.contiguous(), labels(x, 2, 5, 6), c.detach().abs(), ignore_index=1
    ),
}
REDUCING = {
    "prelu": lambda x, c, w: F.prelu(x, c),
    "softmax": lambda x, c, w: x.softmax(-1),
    "softmax_to_float": lambda x, c, w: x.softmax(1, dtype=torch.float32),
    "log_softmax": lambda x, c, w: x.log_softmax(2),
    "cross_entropy": lambda x, c, w: F.cross_entropy(x.flatten(0, 2), labels(x, 40)),
    "each_entropy": lambda x, c, w: F.cross_entropy(
        x.flatten(0, 2), labels(x, 40), w.detach().abs(), ignore_index=1, reduction="none"
    ),
    "layer_norm": lambda x, c, w: F.layer_norm(x, [6], w, w * 2),
    "frozen_layer_norm": lambda x, c, w: F.layer_norm(x, [6], w.detach()),
    "layer_norm_of_data": lambda x, c, w: F.layer_norm(x.detach(), [6], w.detach(), w),
    "rms_norm": lambda x, c, w: F.rms_norm(x, [6], w),
    "plain_rms_norm": lambda x, c, w: F.rms_norm(x, [5, 6]),
    "group_norm": lambda x, c, w: F.group_norm(x, 2, c, c * 2),
    "instance_norm": lambda x, c, w: F.instance_norm(x),
    "batch_norm": batch_norm(training=True),
    "frozen_batch_norm": batch_norm(training=False),
}


def backward_of(formula, device, dtype=torch.float32, height=5, **layout):
    """A function that takes the gradients. The forward pass has run already, in PyTorch."""
    torch.manual_seed(0)
    x, c, w = (
        torch.randn(shape).bfloat16().to(device, dtype) for shape in ((2, 4, height, 6), 4, 6)
    )
    inputs = [t.requires_grad_() for t in (x.to(**layout), c, w)]
    y = formula(*inputs)
    grad = torch.randn(y.shape).bfloat16().to(y)
    return lambda: torch.autograd.grad(y, inputs, grad, retain_graph=True, allow_unused=True)


@pytest.mark.parametrize("name", ELEMENTWISE | REDUCING)
def test_gradients_equal_eagers(name, backend, device):
    stats = check_against_eager(backward_of((ELEMENTWISE | REDUCING)[name], device), backend)
    assert not stats.eager_ops, stats.eager_reasons
    assert stats.kernels == 1 if name in ELEMENTWISE else stats.kernels >= 1


@pytest.mark.parametrize("name", sorted((ELEMENTWISE | REDUCING).keys() - {"dropout"}))
def test_bf16_gradients_err_at_most_twice_as_much_as_eagers(name, backend, device):
    narrow, wide = (
        backward_of(
            (ELEMENTWISE | REDUCING)[name], device, dtype, memory_format=torch.channels_last
        )
        for dtype in (torch.bfloat16, torch.float64)
    )
    with ruda_fusion.fuse(backend=backend) as context:
        got = narrow()
    # With padding, CUDA's kernel for channels last gives gradients that are out of place.
    left = ["avg_pool2d_backward"] * (name == "avg_pool" and device == "cuda")
    assert [op for op, _ in context.stats.eager_reasons] == left, context.stats.eager_reasons
    for ours, eagers, truth in zip(got, narrow(), wide(), strict=True):
        try:
            compare(ours, eagers)
        except AssertionError:
            assert (ours.dtype, ours.stride()) == (eagers.dtype, eagers.stride())
            assert (ours - truth).abs().max() <= 2 * (eagers - truth).abs().max()


@pytest.mark.parametrize(
    "backend", ["numpy", "torch", pytest.param("triton", marks=pytest.mark.gpu)], indirect=True
)
def test_unwanted_gradients_are_undefined(backend, device):
    x, weight = torch.randn(3, 20, device=device), torch.randn(20, device=device)
    _, *saved = torch.native_layer_norm(x, [20], weight, weight, 1e-5)

    def fn():
        masks = [True, False, True], [False, True, False], [False, False, False]
        backward = aten.native_layer_norm_backward
        return [backward(x.cos(), x, [20], *saved, weight, weight, mask) for mask in masks]

    stats = check_against_eager(fn, backend)
    assert backend == "torch" or stats.eager_ops == 1


@pytest.mark.parametrize(
    "bad",
    [
        lambda x: aten.slice_backward(x, [2, 4, 5, 9], 3, 0, 4, 1),
        lambda x: aten.select_backward(x, [2, 4, 5, 6, 3], 4, 3),
        lambda x: aten.avg_pool2d_backward(x[..., :2], x, [2, 2], [], [0, 0], False, True, None),
        lambda x: aten.reflection_pad2d_backward(x, x[..., :3], [1, 1, 0, 0]),
        lambda x: aten.upsample_nearest2d_backward(x[..., :4, :], [4, 6], [2, 3, 2, 3]),
        lambda x: aten._softmax_backward_data(x, x[:1], 1, x.dtype),
        lambda x: aten.glu_backward(x[..., :2], x, 3),
        lambda x: aten.leaky_relu_backward(x, x, -1.0, True),
    ],
)
def test_bad_arguments_raise_at_once(bad, backend, device):
    x = torch.randn(2, 4, 5, 6, device=device)
    with pytest.raises((RuntimeError, IndexError)) as eager:
        bad(x)
    with ruda_fusion.fuse(backend=backend), pytest.raises(eager.type) as ours:
        bad(x)
    assert str(ours.value) == str(eager.value)


@pytest.mark.parametrize("op", [torch.softmax, torch.log_softmax])
def test_softmax_from_fp16_to_fp32(op, backend, device):
    """CUDA has one op for this, where a CPU casts first."""
    backward = backward_of(lambda x, c, w: op(x, -1, torch.float32), device, torch.float16)
    stats = check_against_eager(backward, backend)
    assert (stats.kernels, stats.eager_ops) == (1, 0)


@pytest.mark.parametrize("training", [False, True])
def test_batch_norm_backward_after_the_context(training, backend, device):
    """On CUDA, cuDNN's backward pass then gets what our forward pass saved."""
    with ruda_fusion.fuse(backend=backend) as context:
        backward = backward_of(batch_norm(training), device)
    assert not [name for name, _ in context.stats.eager_reasons if "batch_norm" in name]
    compare(backward(), backward_of(batch_norm(training), device)())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_cross_entropy_sums_no_row_of_zeros(dtype, backend, device, document):
    backward = backward_of(
        lambda x, c, w: F.cross_entropy(x.view(8, 30), labels(x, 8), ignore_index=1), device, dtype
    )
    with ruda_fusion.fuse(backend=backend) as context:
        got = backward()
    compare(got, backward())
    sources = [kernel["source"] for kernel in document(context)["kernels"]]
    assert sources and not any("reduce" in source for source in sources)


def test_a_one_hot_sum_heeds_the_range(backend, device):
    wanted = torch.tensor([[-1], [0], [19], [20]], device=device)
    values = torch.tensor([[1.0], [-0.0], [3.0], [4.0]], device=device)

    def fn():
        positions = torch.arange(20, device=device)
        return [torch.where(positions == wanted, values, rest).sum(1) for rest in (0, 1)]

    check_against_eager(fn, backend, tolerance=0)


@pytest.mark.parametrize(
    "name", ["layer_norm", "group_norm", "batch_norm", "slices", "max_pool", "bilinear"]
)
def test_new_sizes_reuse_a_plan(name, backend, device):
    compiled = []
    for height in (21, 25, 27, 29):
        backward = backward_of((ELEMENTWISE | REDUCING)[name], device, height=height)
        compiled.append(check_against_eager(backward, backend, tolerance=1e-5).compiled)
    assert not compiled[-1]
