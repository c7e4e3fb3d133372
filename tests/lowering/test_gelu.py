"""A GPU's short formulas for `gelu` and its gradient, on every input of 16 bits."""

import math

import pytest
import torch

import ruda_fusion
from tests.compare import compare


def cdf(x):
    return torch.erfc(x * -math.sqrt(0.5)) / 2


def slope(x):
    return cdf(x) + x * torch.exp(x * x / -2) / math.sqrt(2 * math.pi)


def eager_cdf(x):
    return (1 + torch.erf(x * math.sqrt(0.5))) / 2


# The op, its exact value, and what CUDA computes in fp32. A CPU's kernel differs at infinity.
CASES = {
    "forward": (torch.nn.functional.gelu, lambda x: x * cdf(x), lambda x: x * eager_cdf(x)),
    "backward": (
        lambda x: torch.ops.aten.gelu_backward(torch.ones_like(x), x),
        slope,
        lambda x: eager_cdf(x) + x * (torch.exp(x * x / -2) / math.sqrt(2 * math.pi)),
    ),
}


@pytest.fixture
def _lowered_as_for_a_gpu(set_features):
    set_features(gelu_prefers_polynomial=True)


@pytest.mark.usefixtures("_lowered_as_for_a_gpu")
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("case", CASES)
def test_every_input_rounds_as_well_as_in_eager(case, dtype, backend, device, document):
    op, exact, formula = CASES[case]
    x = torch.arange(-(2**15), 2**15, device=device).short().view(dtype)
    with ruda_fusion.fuse(backend=backend) as context:
        got = op(x)
    (kernel,) = document(context)["kernels"]
    assert "erf" not in kernel["source"] and not context.stats.eager_ops

    want = op(x) if x.is_cuda else formula(x.float()).to(dtype)
    special = ~x.isfinite() | (x == 0) | (x.abs() > 15)
    compare(got[special], want[special], tolerance=0)
    torch.testing.assert_close(got, want, equal_nan=True)

    truth, limits = exact(x[~special].double()), torch.finfo(dtype)
    last_bit = truth.abs().clamp(min=limits.tiny).log2().floor().exp2() * limits.eps
    ours, eagers = ((y[~special] - truth).abs() / last_bit for y in (got, want))
    # Only a value near the middle between two others may go to the farther one, and few do.
    assert (ours - eagers).max() < 0.25
    assert (ours - eagers > 0.001).sum() < 2**16 / 500
    assert ours.sum() <= eagers.sum()
