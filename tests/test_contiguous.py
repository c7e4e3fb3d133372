"""`into_contiguous` and `into_contiguous_aligned`, inside a context and outside."""

import pytest
import torch

import ruda_fusion
from ruda_fusion import into_contiguous, into_contiguous_aligned
from tests.compare import check_against_eager, compare

both = pytest.mark.parametrize("convert", [into_contiguous, into_contiguous_aligned])


def numbered(*shape, dtype=torch.float32, device="cpu"):
    return (torch.arange(torch.Size(shape).numel(), device=device) % 251).to(dtype).view(shape)


@both
@pytest.mark.parametrize("shape", [(), (5,), (0, 3), (7, 1), (2, 3, 5)])
def test_a_contiguous_tensor_is_returned_itself(convert, shape):
    x = numbered(*shape)
    assert convert(x) is x
    with ruda_fusion.fuse(backend="numpy") as context:
        y = x + 1
        assert convert(y) is y
        assert context.stats.kernels == 0


def test_padded_rows_count_as_aligned_but_not_as_contiguous():
    x = numbered(2, 3, 8)[..., :5]
    assert into_contiguous_aligned(x) is x
    compare(into_contiguous(x), x.contiguous(), tolerance=0)


@pytest.mark.parametrize(
    ("dtype", "length", "pitch"),
    [
        (torch.float32, 3, 4),
        (torch.float32, 100, 128),
        (torch.float32, 128, 128),
        (torch.float32, 129, 256),
        (torch.float32, 257, 384),
        (torch.bfloat16, 3, 8),
        (torch.float64, 5, 8),
        (torch.uint8, 2, 16),
        (torch.bool, 17, 32),
    ],
)
def test_rows_are_padded_to_the_pitch(dtype, length, pitch):
    x = numbered(length, 2, 3, dtype=dtype).permute(1, 2, 0)
    y = into_contiguous_aligned(x)
    assert y.stride() == (3 * pitch, pitch, 1)
    assert torch.equal(y, x)
    assert into_contiguous_aligned(y) is y


@pytest.mark.parametrize(
    ("view", "strides"),
    [
        pytest.param(lambda x: x[0, 0, ::2], (1,), id="rank 1"),
        pytest.param(lambda x: x.transpose(0, 1)[..., :1], (2, 1, 1), id="rows of one element"),
        pytest.param(lambda x: x[:, :3], (24, 8, 1), id="gaps between matrices"),
        pytest.param(lambda x: x[0, 0].expand(3, 6), (8, 1), id="repeated rows"),
        pytest.param(lambda x: x[0, 0].unfold(0, 3, 1), (4, 1), id="overlapping rows"),
        pytest.param(lambda x: x[None].permute(0, 3, 1, 2), (48, 8, 4, 1), id="channels last"),
    ],
)
def test_other_layouts_are_copied(view, strides):
    x = view(numbered(2, 4, 6))
    y = into_contiguous_aligned(x)
    assert y.stride() == strides
    assert torch.equal(y, x)


@both
def test_the_copy_joins_its_producer_and_its_consumer(backend, device, convert):
    x = numbered(100, 33, device=device)
    for fn in (lambda: convert((x * 2).t()), lambda: convert((x * 2).t()) + 1):
        stats = check_against_eager(fn, backend, tolerance=0)
        assert (stats.kernels, stats.eager_ops) == (1, 0)


@both
def test_gradients_pass_through(convert):
    x, weights = numbered(5, 3).requires_grad_(), numbered(3, 5)
    (convert(x.t()) * weights).sum().backward()
    assert torch.equal(x.grad, weights.t())


@both
@pytest.mark.parametrize(
    ("wrong", "words"), [([1.0], "list"), (torch.eye(2).to_sparse(), "sparse")]
)
def test_anything_but_a_dense_tensor_is_refused(convert, wrong, words):
    with pytest.raises(TypeError, match=words):
        convert(wrong)
