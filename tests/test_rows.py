"""Ops in the company that real programs give them: each must join its neighbours' kernel."""

import pytest
import torch
import torch.nn.functional as F

import ruda_fusion
from tests.compare import check_against_eager

# Each takes two tensors of one shape.
CHAINS = {
    "cross": lambda x, y: torch.cross(x[..., :3], y[:1, ..., 2:5], dim=-1),
    "cross_of_channels": lambda x, y: torch.linalg.cross(x[:, :3], y[:, 1:], dim=1),
    "logits": lambda x, y: F.binary_cross_entropy_with_logits(x, y.sigmoid(), reduction="none"),
    "weighted_logits": lambda x, y: F.binary_cross_entropy_with_logits(
        x * 50, y.sigmoid(), y[0].abs(), pos_weight=y[0, 0, 0].abs()
    ),
}


@pytest.mark.parametrize("name", CHAINS)
def test_op_joins_its_neighbours(name, backend, device):
    x, y = torch.randn(2, 2, 4, 5, 6, device=device)
    stats = check_against_eager(lambda: CHAINS[name](x * 2, y) + 1, backend)
    assert (stats.kernels, stats.eager_ops, stats.library_ops) == (1, 0, 0), stats.eager_reasons


def test_one_component_of_a_cross_product_selects_nothing(backend, device, fresh_plans, document):
    x, y = torch.randn(2, 50, 3, device=device)
    with ruda_fusion.fuse(backend=backend) as context:
        got = torch.linalg.cross(x, y)[:, 1] * 2
    torch.testing.assert_close(got, torch.linalg.cross(x, y)[:, 1] * 2)
    (kernel,) = document(context)["kernels"]
    assert "where" not in kernel["source"]
