"""Generated convolutions whose filters read one channel each, and their gradients."""

import functools

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

import ruda_fusion
from tests.compare import check_against_eager, compare

everywhere = pytest.mark.parametrize(
    "backend",
    ["llvm", "numpy", "interpreter", pytest.param("triton", marks=pytest.mark.gpu)],
    indirect=True,
)


def with_gradients(operands, **options):
    """The convolution and its three gradients. Whole numbers make each sum exact in any order."""
    leaves = [own.detach().requires_grad_() for own in operands]
    result = getattr(F, f"conv{leaves[0].dim() - 2}d")(*leaves, **options)
    grad = (torch.arange(result.numel(), device=result.device) % 3 - 1).view(result.shape)
    return [own + 0 for own in (result, *torch.autograd.grad(result, leaves, grad.to(result)))]


@st.composite
def windows(draw):
    """For one axis: the input's size, and the width, stride, padding and dilation."""
    width, padding = draw(st.integers(1, 5)), draw(st.integers(0, 3))
    stride, dilation = draw(st.sampled_from([(1, 1), (1, 1), (2, 1), (3, 1), (1, 2)]))
    return dilation * (width - 1) + draw(st.integers(1, 12)), width, stride, padding, dilation


@everywhere
@settings(settings.get_profile("seeded"), max_examples=6)
@given(
    axes=st.lists(windows(), min_size=1, max_size=2),
    outer=st.tuples(st.integers(1, 3), st.integers(1, 5)),
    is_channels_last=st.booleans(),
    dtype=st.sampled_from([torch.float32, torch.bfloat16]),
)
def test_any_window_gives_eagers_result_and_gradients(
    backend, device, axes, outer, is_channels_last, dtype
):
    plane, widths, stride, padding, dilation = zip(*axes, strict=True)
    shapes = (*outer, *plane), (outer[1], 1, *widths), outer[1:]
    x, *parameters = (torch.randint(-1, 2, shape, device=device).to(dtype) for shape in shapes)
    x = x.movedim(1, -1).contiguous().movedim(-1, 1) if is_channels_last else x
    options = {"stride": stride, "padding": padding, "dilation": dilation, "groups": outer[1]}
    stats = check_against_eager(
        lambda: with_gradients([x, *parameters], **options), backend, tolerance=0
    )
    assert (stats.library_ops, stats.eager_ops) == (0, 0)


@pytest.mark.exhaustive("interpreter")
@pytest.mark.parametrize(
    "backend", ["interpreter", pytest.param("triton", marks=pytest.mark.gpu)], indirect=True
)
@settings(settings.get_profile("seeded"), max_examples=4)
@given(axes=st.lists(windows(), min_size=1, max_size=2))
def test_a_gpu_sums_the_weights_gradient_over_a_large_batch_first(
    backend, device, set_target, fresh_plans, axes
):
    set_target(parallel_tiles=2, stream_tile=8)
    plane, widths, stride, padding, dilation = zip(*axes, strict=True)
    shapes = (27, 2, *plane), (2, 1, *widths), (2,)
    operands = [torch.randint(-1, 2, shape, device=device).float() for shape in shapes]
    options = {"stride": stride, "padding": padding, "dilation": dilation, "groups": 2}
    check_against_eager(lambda: with_gradients(operands, **options), backend, tolerance=0)


@pytest.mark.exhaustive("interpreter")
@everywhere
@settings(settings.get_profile("seeded"), max_examples=4)
@given(
    axes=st.lists(windows(), min_size=1, max_size=2),
    group=st.sampled_from([(2, 2), (3, 3), (1, 2), (2, 1), (3, 2)]),
    is_channels_last=st.booleans(),
)
def test_so_do_groups_of_a_few_channels(
    backend, device, set_features, axes, group, is_channels_last
):
    set_features(convolution_prefers_channels_last=True)
    (plane, widths, stride, padding, dilation), (channels, filters) = zip(*axes, strict=True), group
    shapes = (2, 4 * channels, *plane), (4 * filters, channels, *widths), (4 * filters,)
    x, *parameters = (torch.randint(-1, 2, shape, device=device).float() for shape in shapes)
    x = x.movedim(1, -1).contiguous().movedim(-1, 1) if is_channels_last else x
    options = {"stride": stride, "padding": padding, "dilation": dilation, "groups": 4}
    stats = check_against_eager(
        lambda: with_gradients([x, *parameters], **options), backend, tolerance=0
    )
    assert (stats.library_ops, stats.eager_ops) == (0, 0)


@everywhere
@settings(settings.get_profile("seeded"), max_examples=8)
@given(
    sizes=st.tuples(st.integers(1, 20), st.integers(1, 20), st.integers(2, 40)),
    rank=st.integers(1, 3),
    are_channels_last=st.tuples(st.booleans(), st.booleans()),
    dtype=st.sampled_from([torch.float32, torch.bfloat16]),
)
def test_so_do_images_of_one_pixel(
    backend, device, set_features, sizes, rank, are_channels_last, dtype
):
    set_features(convolution_prefers_channels_last=True)
    (batch, filters, channels), plane = sizes, (1,) * rank

    def draw(count, is_channels_last):
        strides = channels, 1, *[channels if is_channels_last else 1] * rank
        flat = torch.randint(-1, 2, [count * channels], device=device).to(dtype)
        return flat.as_strided((count, channels, *plane), strides)

    x, weight = map(draw, (batch, filters), are_channels_last)
    operands = x, weight, torch.randint(-1, 2, [filters], device=device).to(dtype)
    stats = check_against_eager(lambda: with_gradients(operands), backend, tolerance=0)
    assert (stats.library_ops, stats.eager_ops) == (0, 0)
    if device == "cuda":  # only cuDNN's strides are known for the unit axes
        with ruda_fusion.fuse(backend=backend):
            got = torch.convolution(*operands, plane, [0] * rank, plane, False, [0] * rank, 1)
        want = torch.convolution(*operands, plane, [0] * rank, plane, False, [0] * rank, 1)
        assert got.stride() == want.stride()


@everywhere
@pytest.mark.parametrize(
    ("shape", "window", "groups"),
    [
        ((2, 3, 9, 8), (6, 1, 3, 3), 3),
        ((2, 1, 40), (12, 1, 10), 1),
        ((1, 2, 5, 6, 7), (2, 1, 3, 3, 3), 2),
        ((2, 3, 26, 21), (3, 1, 11, 11), 3),
    ],
    ids=["two filters a channel", "one channel", "a volume", "a wide window"],
)
def test_other_filters_are_generated_too(backend, device, shape, window, groups):
    x, weight = (torch.randint(-2, 3, own, device=device).float() for own in (shape, window))
    convolve = getattr(F, f"conv{len(shape) - 2}d")
    stats = check_against_eager(
        lambda: convolve(x, weight, groups=groups) + 0, backend, tolerance=0
    )
    assert (stats.library_ops, stats.kernels) == (0, 1)


@everywhere
def test_a_nan_or_an_infinity_reaches_only_the_windows_that_hold_it(backend, device):
    x, weight = torch.randn(2, 3, 12, 9, device=device), torch.randn(3, 1, 3, 3, device=device)
    x[0, 0, 0, 0], x[0, 1, 5, -1], x[1, 2, -1, 4] = torch.nan, torch.inf, -torch.inf
    for stride in (1, 2):
        options = {"stride": stride, "padding": 1, "groups": 3}
        backward = {"input_size": (2, 3, 12 * stride, 9 * stride), **options}
        with ruda_fusion.fuse(backend=backend) as context:
            got = F.conv2d(x, weight, **options)
            grad = torch.nn.grad.conv2d_input(weight=weight, grad_output=x, **backward)
        assert context.stats.library_ops == 0
        compare(got, F.conv2d(x, weight, **options))
        compare(grad, torch.nn.grad.conv2d_input(weight=weight, grad_output=x, **backward))


@everywhere
def test_an_infinity_is_not_multiplied_by_the_padding(backend, device):
    x, weight = torch.rand(2, 3, 8, 9, device=device), torch.rand(3, 1, 3, 3, device=device)
    grad = torch.rand_like(x)
    weight[0, 0, 0, 2] = grad[1, 1, 0, 0] = torch.inf

    def program():
        leaves = [own.detach().requires_grad_() for own in (x, weight)]
        result = F.conv2d(*leaves, padding=1, groups=3)
        return result.detach(), *torch.autograd.grad(result, leaves, grad)

    with ruda_fusion.fuse(backend=backend) as context:
        got = program()
    assert context.stats.library_ops == 0
    assert all(own.isinf().any() and not own.isnan().any() for own in got)
    compare(got, program())


def test_new_sizes_reuse_the_kernel(backend, device, fresh_plans):
    weight, compiled = torch.randn(4, 1, 3, 3, device=device), []
    for side in (20, 24, 28, 33, 37):
        x = torch.randn(2, 4, side, side + 1, device=device)
        stats = check_against_eager(lambda x=x: F.conv2d(x, weight, groups=4), backend)
        compiled.append(stats.compiled)
    assert compiled[-2:] == [0, 0]


def test_exact_numerics_leave_it_to_the_library(backend, device):
    x, weight = torch.randn(2, 4, 9, 9, device=device), torch.randn(4, 1, 3, 3, device=device)
    stats = check_against_eager(
        lambda: F.conv2d(x, weight, groups=4), backend, numerics="exact", fuses=False, tolerance=0
    )
    assert (stats.library_ops, stats.kernels) == (1, 0)


def test_groups_whose_sizes_change(backend, device, set_features):
    set_features(convolution_prefers_channels_last=True)
    for groups, channels, filters in (
        (4, 2, 2),
        (5, 3, 2),
        (7, 2, 3),
        (6, 1, 1),
        (9, 1, 2),
        (4, 4, 2),
    ):
        shapes = (2, groups * channels, 9), (groups * filters, channels, 3), (groups * filters,)
        operands = [torch.randint(-1, 2, shape, device=device).float() for shape in shapes]
        step = functools.partial(with_gradients, operands, groups=groups)
        assert bool(check_against_eager(step, backend, tolerance=0).library_ops) == (channels > 3)
