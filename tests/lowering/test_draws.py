"""The formulas of random draws, against numbers that torch 2.11 drew on an H200."""

import pytest
import torch

import ruda_fusion
from ruda_fusion.draws import operators
from ruda_fusion.draws.operators import ops

SEED, THREADS, COUNT = 1234567890123, 132 * 2048, 3_000_008
# Every so many elements are compared. They lie in several threads, calls and words.
STEP = 1021 * 199
DRAWN = {
    ("uniform", torch.float32, -0.3, 1.7, 8): (
        "-0.1861987 0.08038422 0.3933204 1.533509 1.075562 0.5498037"
    ),
    ("uniform", torch.bfloat16, -0.3, 1.7, 8): (
        "-0.1865234 0.07958984 0.3925781 1.53125 1.078125 0.5507812"
    ),
    ("uniform", torch.float32, 0, 1, 2**34 - 4): (
        "0.9821584 0.6492813 0.9140862 0.4863822 0.9535918 0.8512546"
    ),
    ("normal", torch.float32, 0.3, 1.7, 8): (
        "-0.9714275 -2.260025 -0.7474788 -0.3143587 0.01982749 -0.7963791"
    ),
    ("exponential", torch.float32, 1.7, 0, 8): (
        "1.686146 0.9763061 0.6231824 0.05112667 0.2201674 0.5034688"
    ),
    ("bernoulli", torch.float32, 0.3, 0, 8): ("1 1 0 0 0 0 0 0 0 0 1 0 1 0 0"),
    ("dropout_mask", torch.float32, 0.7, 0, 8): ("1 0 1 1 1 1 1 1 1 1 0 1 1 0 1"),
    ("dropout_mask", torch.bfloat16, 0.7, 0, 8): ("1 1 0 1 1 1 1 1 1 0 0 0 1 1 1"),
}


@pytest.fixture(autouse=True)
def _probed_on_the_cpu(monkeypatch):
    """Inference runs each op once, for its type and layout alone."""
    monkeypatch.setattr(operators, "generator_at", lambda key: torch.Generator())
    monkeypatch.setitem(operators.EAGER_DRAWS, "drawn_dropout_mask", lambda x, *_: x > 0)


def check(draw, text):
    want = torch.tensor([float(own) for own in text.split()])
    with ruda_fusion.fuse(backend="interpreter") as context:
        got = draw()[::STEP][: len(want)].float().clone()
    assert (context.stats.kernels, context.stats.eager_ops) == (1, 0)
    torch.testing.assert_close(got, want)


@pytest.mark.parametrize("call", DRAWN, ids=str)
def test_each_distribution(call, stand_ins):
    name, dtype, first, second, offset = call
    op, key = getattr(ops, f"drawn_{name}"), torch.tensor([SEED, offset])
    check(lambda: op(key, COUNT, dtype, THREADS, first, second), DRAWN[call])


def test_a_chance_for_each_element(stand_ins):
    key, chances = torch.tensor([SEED, 8]), (torch.arange(COUNT) % 251 + 1) / 252
    check(lambda: ops.drawn_trials(key, chances), "0 0 1 1 1 1 1 0 1 0 1 1 1 0 1")
