"""Ops in the company that real programs give them: each must join its neighbours' kernel."""

import math

import pytest
import torch
import torch.nn.functional as F

import ruda_fusion
from tests.compare import check_against_eager, compare
from tests.lowering import ops_page


def out_of_order(x):
    """CUDA shuffles only images whose pixels it can view as one axis."""
    return x.transpose(1, 3) if x.is_cpu else x.permute(0, 3, 1, 2)


# Each takes two tensors of one shape.
CHAINS = {
    "cross": lambda x, y: torch.cross(x[..., :3], y[:1, ..., 2:5], dim=-1),
    "cross_of_channels": lambda x, y: torch.linalg.cross(x[:, :3], y[:, 1:], dim=1),
    "logits": lambda x, y: F.binary_cross_entropy_with_logits(x, y.sigmoid(), reduction="none"),
    "weighted_logits": lambda x, y: F.binary_cross_entropy_with_logits(
        x * 50, y.sigmoid(), y[0].abs(), pos_weight=y[0, 0, 0].abs()
    ),
    "log_sigmoid": lambda x, y: F.logsigmoid(x * 30),
    "smooth_l1": lambda x, y: F.smooth_l1_loss(x, y, beta=0.7),
    "l1_as_smooth_l1": lambda x, y: F.smooth_l1_loss(x, y, reduction="none", beta=0.0),
    "huber": lambda x, y: F.huber_loss(x, y, reduction="none"),
    "logit": lambda x, y: x.logit(1e-3),
    "nansum": lambda x, y: x.log().nansum(-1),
    "count_nonzero": lambda x, y: x.relu().count_nonzero((1, 2)),
    "channel_shuffle": lambda x, y: F.channel_shuffle(out_of_order(x), 2),
    "rot90": lambda x, y: x.rot90(3, (2, -1)),
    "unfold": lambda x, y: F.unfold(x, (3, 2), dilation=(1, 2), padding=(1, 0), stride=(2, 1)),
    "bicubic": lambda x, y: F.interpolate(y, scale_factor=1.7, mode="bicubic"),
    "warp": lambda x, y: F.grid_sample(y, x[..., :2] / 2, align_corners=False),
    "warp_by_corners": lambda x, y: F.grid_sample(y, x[..., :2] / 2, align_corners=True),
    "slice_scatter": lambda x, y: x.slice_scatter(y[..., :2], -1, -5, 99, 3),
    "select_scatter": lambda x, y: x.select_scatter(y[:, 0], 1, -2),
    "diag_embed": lambda x, y: x[0].diag_embed(-2, 3, 1),
    "weight_norm": lambda x, y: torch._weight_norm(x, y.view(-1)[:2].view(2, 1, 1, 1), 0),
    "eye": lambda x, y: x + torch.eye(5, 6, device=x.device),
    "linspace": lambda x, y: x * torch.linspace(-1, 2.5, 6, device=x.device),
}
EXTREMES = [-math.inf, -3e38, -90, -1, -0.5, -1e-30, 0, 1e-30, 0.5, 1, 90, 3e38, math.inf, math.nan]
AT_EXTREMES = {
    "hypot": torch.hypot,
    "logaddexp2": torch.logaddexp2,
    "nextafter": lambda x, y: torch.nextafter(x, y).nan_to_num().view(torch.int32),
    "heaviside": torch.heaviside,
    "sinc": lambda x, y: x.sinc(),
    "logit": lambda x, y: (x.logit(), x.logit(1e-6)),
    "softshrink": lambda x, y: F.softshrink(x) + 0,
    "log_sigmoid": lambda x, y: F.logsigmoid(x) + 0,
    "logits": lambda x, y: F.binary_cross_entropy_with_logits(x, y.clamp(0, 1), reduction="none"),
    "huber": lambda x, y: F.huber_loss(x, y, reduction="none"),
    "smooth_l1": lambda x, y: F.smooth_l1_loss(x, y, reduction="none"),
}


@pytest.mark.parametrize("name", CHAINS)
def test_op_joins_its_neighbours(name, backend, device):
    x, y = torch.randn(2, 2, 4, 5, 6, device=device)
    stats = check_against_eager(lambda: CHAINS[name](x * 2, y) + 1, backend)
    assert (stats.kernels, stats.eager_ops, stats.library_ops) == (1, 0, 0), stats.eager_reasons


def test_the_page_of_ops_is_current():
    assert ops_page.PAGE.read_text() == ops_page.text(), "run `python -m tests.lowering.ops_page`"


def test_one_component_of_a_cross_product_selects_nothing(backend, device, fresh_plans, document):
    x, y = torch.randn(2, 50, 3, device=device)
    with ruda_fusion.fuse(backend=backend) as context:
        got = torch.linalg.cross(x, y)[:, 1] * 2
    torch.testing.assert_close(got, torch.linalg.cross(x, y)[:, 1] * 2)
    (kernel,) = document(context)["kernels"]
    assert "where" not in kernel["source"]


@pytest.mark.parametrize("name", AT_EXTREMES)
def test_extreme_arguments(name, backend, device):
    values = torch.tensor(EXTREMES, device=device)
    x, y = torch.cartesian_prod(values, values).T.contiguous()
    assert check_against_eager(lambda: AT_EXTREMES[name](x, y), backend).eager_ops == 0


@pytest.mark.parametrize("align_corners", [False, True])
@pytest.mark.parametrize("padding", ["zeros", "border"])
@pytest.mark.parametrize("mode", ["bilinear", "nearest"])
def test_sampling_at_ties_and_far_outside(mode, padding, align_corners, backend, device):
    image = torch.randn(1, 2, 7, 11, device=device)
    ties = torch.cat([torch.arange(-n - 2, n + 3) / n for n in (6, 7, 10, 11)])
    values = torch.cat([ties, torch.tensor(EXTREMES)]).to(device)
    grid = torch.cartesian_prod(values, values)[None, None]
    stats = check_against_eager(
        lambda: F.grid_sample(image, grid, mode, padding, align_corners) + 0, backend
    )
    assert (stats.kernels, stats.eager_ops) == (1, 0)


def test_new_lengths_of_linspace_stop_compiling(backend, device, fresh_plans, document):
    def fn():
        made = []
        for n in range(33, 64, 2):
            made.append(torch.linspace(0, 999, n, device=device).long())
            ruda_fusion.sync()
        return made

    with ruda_fusion.fuse(backend=backend) as context:
        got = fn()
    compare(got, fn(), tolerance=0)
    assert context.stats.eager_ops == 0 and len(document(context)["kernels"]) <= 3


@pytest.mark.parametrize(
    "bad",
    [
        lambda x: torch.linalg.cross(x, x),
        lambda x: F.grid_sample(x, x, align_corners=False),
        lambda x: F.channel_shuffle(x, 3),
        lambda x: F.unfold(x, 6),
        lambda x: F.unfold(x, 2, stride=0),
        lambda x: x.select_scatter(x[0], 0, 2),
        lambda x: x.slice_scatter(x[:, :2], 1, 0, 3),
        lambda x: x.slice_scatter(x, 1, step=0),
        lambda x: F.softshrink(x, -1),
        lambda x: F.huber_loss(x, x, delta=0.0),
        lambda x: torch.eye(-1, device=x.device),
    ],
)
def test_bad_arguments_raise_at_once(bad, backend, device):
    x = torch.randn(2, 4, 5, 6, device=device)
    with pytest.raises((RuntimeError, IndexError)) as eager:
        bad(x)
    with ruda_fusion.fuse(backend=backend), pytest.raises(eager.type) as fused:
        bad(x + 1)
    assert str(fused.value) == str(eager.value)
