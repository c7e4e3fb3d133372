"""Generated draws have eager's very numbers, and leave the generator as eager does."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import ruda_fusion
from ruda_fusion.draws import check, operators
from tests.compare import compare

pytestmark = pytest.mark.gpu
# More elements than PyTorch's kernels take in one round.
SHAPE = 1208, 2056
DRAWS = {
    "rand": lambda x: torch.rand(x.shape, dtype=x.dtype, device="cuda"),
    "randn_like": lambda x: torch.randn_like(x.T),
    "uniform_": lambda x: x.clone().T.uniform_(-0.3, 1.7),
    "normal": lambda x: torch.normal(0.3, 1.7, (77, 3), dtype=x.dtype, device="cuda"),
    "exponential_": lambda x: torch.empty_like(x).exponential_(1.7),
    "bernoulli_": lambda x: torch.empty_like(x).bernoulli_(0.3),
    "bernoulli": torch.bernoulli,
    "dropout": lambda x: F.dropout(x, 0.1),
}


def both(fn, **options):
    """The stats of a fused run, whose bits and whose generator afterwards are eager's."""
    torch.manual_seed(-7)
    with ruda_fusion.fuse(**options) as context:
        got = fn(), torch.cuda.get_rng_state()
    torch.manual_seed(-7)
    compare(got, (fn(), torch.cuda.get_rng_state()), 0)
    return context.stats


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("name", DRAWS)
def test_a_draw_joins_its_reader(name, dtype):
    x = torch.rand(SHAPE, device="cuda").to(dtype)
    stats = both(lambda: DRAWS[name](x) * 3, backend="triton")
    assert (stats.kernels, stats.eager_ops) == (1, 0) and stats.fused_ops >= 2


@pytest.mark.parametrize("options", [{"backend": "torch"}, {"backend": "triton", "verify": True}])
def test_draws_keep_their_order_among_those_of_pytorch(options):
    x = torch.rand(64, 64, device="cuda")

    def fn():
        drawn = [draw(x) for draw in DRAWS.values()]
        torch.rand(5, device="cuda")
        return drawn, torch.randint(9, (7,), device="cuda"), F.dropout(x[:, 1:]), F.dropout(x)

    both(fn, **options)


@pytest.mark.parametrize(("count", "fused_ops"), [(2**10, 1), (2**23, 2)])
def test_by_default_only_a_large_draw_is_split(count, fused_ops):
    assert both(lambda: torch.randn(count, device="cuda") * 2).fused_ops == fused_ops


def test_a_draw_that_differs_from_eagers_stays_with_pytorch(monkeypatch, tmp_path):
    monkeypatch.setenv("RUDA_FUSION_CACHE", str(tmp_path))
    monkeypatch.setitem(operators.EAGER_DRAWS, "drawn_normal", lambda x, *_: x.zero_())
    check._agrees.cache_clear()
    try:
        assert both(lambda: torch.randn(99, device="cuda") * 2, backend="triton").fused_ops == 1
    finally:
        check._agrees.cache_clear()


@pytest.mark.parametrize("requires_grad", [False, True])
def test_dropout_of_an_operand_that_loses_its_alignment(requires_grad):
    x = torch.randn(5000, device="cuda", requires_grad=requires_grad)

    def dropped(x):
        return F.dropout(x, 0.3) + 1

    def results(fn):
        torch.manual_seed(0)
        return [fn(x[start : start + 4096]) for start in (0, 4, 8, 12, 16, 1, 2, 20)]

    step = ruda_fusion.capture(dropped)
    compare(results(step), results(dropped), 0)
    assert step.stats.replays >= 4


def test_a_seeded_training_run_has_eagers_masks_and_stores_none(document):
    layers = (own for _ in range(3) for own in (nn.Linear(64, 64), nn.Dropout(0.3)))
    original, batches = nn.Sequential(*layers).cuda(), [8, 8, 8, 8, 11, 5, 17, 5, 40]

    def train(net):
        torch.manual_seed(0)
        optimizer, seen = torch.optim.SGD(net.parameters(), 0.1), []
        for rows in batches:
            y = net(torch.randn(rows, 64).cuda())
            y.square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            seen += y == 0, torch.cuda.get_rng_state()
        return seen, list(net.parameters())

    with ruda_fusion.fuse(backend="triton") as context:
        masks, weights = train(copy.deepcopy(original))
    wanted_masks, wanted_weights = train(copy.deepcopy(original))
    compare(masks, wanted_masks, 0)
    compare(weights, wanted_weights)
    assert context.stats.replays >= 8
    drawing = (own for own in document(context)["steps"] if "drawn_dropout_mask" in own["name"])
    assert any(own["kind"] == "kernel" and "sum" in own["name"] for own in drawing)


def test_a_replay_with_large_draws_is_saved_with_pytorchs_ops(tmp_path):
    def fn(x):
        return x + torch.randn_like(x)

    step, x = ruda_fusion.capture(fn), torch.rand(2**22, device="cuda")
    for _ in range(4):
        step(x)
    step.save(tmp_path / "noisy.graph")
    results = []
    for contender in (step, ruda_fusion.load(tmp_path / "noisy.graph", device="cuda"), fn):
        torch.manual_seed(1)
        results.append((contender(x), torch.cuda.get_rng_state()))
    compare(results[:2], results[2:] * 2, 0)
    assert step.stats.fused_ops == 2 * step.stats.replays > 0
