"""The LLVM backend's own fp32 matmul and pointwise convolution, on whatever processor this is."""

import dataclasses
import re

import pytest
import torch
import torch.nn.functional as F

import ruda_fusion
from ruda_fusion import compiler, context
from ruda_fusion.codegen import BACKENDS
from ruda_fusion.lowering import inference
from ruda_fusion.lowering.ops import products
from tests.compare import check_against_eager, compare

pytestmark = pytest.mark.parametrize("backend", ["llvm"], indirect=True)


@pytest.fixture(autouse=True)
def _at_any_size(backend, monkeypatch):
    target = dataclasses.replace(BACKENDS[backend].target, fewest_dense_products=1)
    monkeypatch.setattr(BACKENDS[backend], "target", target)
    monkeypatch.setattr(products, "RESULTS_PER_THREAD", 0)
    monkeypatch.setattr(compiler, "_inferrer", inference.OpInferrer(compiler._target_of))
    context.engine.forget_plans()
    yield
    context.engine.forget_plans()


def whole(*shape):
    """Small whole numbers, whose sums are exact in any order."""
    return torch.randint(-3, 4, shape).float()


def counts(program, backend):
    stats = check_against_eager(program, backend, tolerance=0)
    return stats.kernels, stats.library_ops + stats.eager_ops


LAYOUTS = {
    "rows": whole,
    "columns": lambda m, n: whole(n, m).T,
    "gaps": lambda m, n: whole(m + 1, 2 * n + 3)[1:, 3::2],
}


@pytest.mark.parametrize(
    ("left", "right"), [("rows", "columns"), ("columns", "rows"), ("gaps", "gaps")]
)
def test_any_layout_and_sizes_that_change(backend, left, right):
    for m, k, n in (275, 131, 300), (17, 16, 48), (40, 300, 79), (16, 128, 513):
        operands = whole(n), LAYOUTS[left](m, k), LAYOUTS[right](k, n)
        assert counts(lambda x=operands: torch.addmm(*x), backend) == (1, 0)


def test_a_convolution_takes_in_what_follows_it(backend):
    weight, bias = whole(20, 130, 1, 1), whole(20)
    for batch, height, width in (5, 7, 7), (3, 9, 5), (2, 19, 17), (9, 2, 3):
        x, skip = whole(batch, 130, height, width), whole(batch, 20, height, width)
        program = lambda x=x, skip=skip: (F.conv2d(x, weight, bias) + skip).relu()  # noqa: E731
        assert counts(program, backend) == (1, 0)


def test_a_convolution_takes_the_layout_of_its_filters_as_eager_does(backend):
    x, weight = whole(2, 40, 24, 20)[:, 4:36, 1:], whole(20, 1, 1, 32).permute(0, 3, 1, 2)
    assert counts(lambda: F.conv2d(x, weight), backend) == (1, 0)


def test_lengths_that_change_share_a_few_kernels(backend):
    w, inputs = whole(64, 48), [whole(length, 64) for length in range(70, 120, 3)]
    with ruda_fusion.fuse(backend=backend) as fused:
        for x in inputs:
            ruda_fusion.sync(x @ w)
    assert fused.stats.kernels == 17
    assert fused.stats.compiled <= 2


def _overwriting(x, w):
    own = x + 0
    ruda_fusion.sync()
    own += own @ w
    return own


FORMS = {
    "two that share a factor": (lambda x, w: (x @ w) * (x @ w.T) + 0.5, 1),
    "heads": (lambda x, w: (x @ w).view(2, 32, 4, 16).transpose(1, 2).contiguous(), 1),
    "a transposed result": (lambda x, w: (x @ w).T.contiguous(), 1),
    "a batch": (lambda x, w: x.view(4, 16, 64) @ w.expand(4, -1, -1).contiguous(), 2),
    "a chain": (lambda x, w: ((x + 1) @ w).relu() @ w, 3),
    "a maximum": (lambda x, w: (x @ w).amax(1), 2),
    "over its own operand": (_overwriting, 3),
}


@pytest.mark.parametrize("form", FORMS)
def test_other_forms(backend, form):
    (program, kernels), x, w = FORMS[form], whole(64, 64), whole(64, 64)
    assert counts(lambda: program(x, w), backend) == (kernels, 0)


def test_gradients(backend):
    x, w = whole(48, 50).requires_grad_(), whole(52, 50).requires_grad_()
    stats = check_against_eager(
        lambda: torch.autograd.grad(F.linear(x, w).square().sum(), (x, w)), backend, tolerance=0
    )
    assert stats.library_ops == 0


@pytest.mark.parametrize("depth", [100, 3000])
def test_it_errs_no_more_than_twice_eager_and_threads_change_no_bit(backend, depth):
    a, b, results = torch.randn(100, depth), torch.randn(depth, 300), []
    before = torch.get_num_threads()
    try:
        for threads in 1, 5:
            torch.set_num_threads(threads)
            context.engine.forget_plans()
            with ruda_fusion.fuse() as fused:
                results.append(a @ b)
            assert fused.stats.library_ops == 0
    finally:
        torch.set_num_threads(before)
    compare(*results, tolerance=0)
    ours, eager = ((y - a.double() @ b.double()).norm() for y in (results[0], a @ b))
    assert ours <= 2 * eager


def test_infinities_stay_in_their_rows_and_columns(backend):
    a, b = whole(19, 20), whole(20, 50)
    a[18, 19], b[0, 49] = torch.inf, torch.nan
    assert counts(lambda: a @ b, backend) == (1, 0)


def test_the_library_keeps_the_rest(backend):
    x, w, images = torch.randn(64, 64), torch.randn(64, 64), torch.randn(2, 64, 8, 8)
    filters = w[:, :, None, None]
    calls = [
        lambda: x.double() @ w.double(),
        lambda: x[:4] @ w,
        lambda: x[:1].expand(64, -1) @ w,
        lambda: F.conv2d(images, filters, padding=1),
        lambda: F.conv3d(images[:, :, None], filters[..., None]),
        lambda: F.conv2d(images, filters, stride=2),
        lambda: F.conv2d(images, filters[:, :32], groups=2),
        lambda: F.conv2d(images.contiguous(memory_format=torch.channels_last), filters),
    ]
    for call in calls:
        assert check_against_eager(call, backend, tolerance=0, fuses=False).library_ops == 1
    exact = check_against_eager(lambda: x @ w, backend, tolerance=0, numerics="exact", fuses=False)
    assert exact.library_ops == 1


def test_a_bad_shape_raises_at_once(backend):
    a, b = whole(64, 64), whole(65, 64)
    with pytest.raises(RuntimeError) as eager:
        a @ b
    with ruda_fusion.fuse(), pytest.raises(RuntimeError, match=re.escape(str(eager.value))):
        a @ b
