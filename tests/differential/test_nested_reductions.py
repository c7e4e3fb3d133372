"""A reduction of values that depend on another one. In one kernel, both loop over the same axis."""

import random

import pytest
import torch
import torch.nn.functional as F

from tests.compare import check_against_eager

INNER = [
    lambda x, axis: x.log_softmax(axis),
    lambda x, axis: x - x.logsumexp(axis, True),
    lambda x, axis: x - x.amax(axis, True),
    lambda x, axis: x / x.abs().sum(axis, True),
    lambda x, axis: (x - x.amin(axis, True)).flip(axis),
]
OUTER = [torch.sum, torch.amax, torch.mean, torch.logsumexp]
SHAPES = [(200, 64), (8, 64), (16, 3), (2, 20, 8, 8), (12, 2, 32), (3, 520)]
ON_A_GPU = pytest.param("triton", marks=pytest.mark.gpu)


@pytest.mark.parametrize("backend", ["llvm", "llvm-small", "numpy", ON_A_GPU], indirect=True)
@pytest.mark.usefixtures("fresh_plans")
@pytest.mark.parametrize("inner", range(len(INNER)))
def test_a_reduction_of_a_reduction(backend, device, inner):
    draw = random.Random(inner)
    for shape in SHAPES:
        x, outer = torch.randn(shape, device=device), draw.choice(OUTER)
        axis = draw.randrange(len(shape) - 1)

        def fn(x=x, outer=outer, axis=axis):
            return outer(INNER[inner](x, axis), axis)

        check_against_eager(fn, backend=backend, tolerance=1e-4)


@pytest.mark.usefixtures("fresh_plans")
def test_cross_entropy_of_images_with_label_smoothing(backend, device):
    logits = torch.randn(2, 20, 64, 64, device=device)
    target = torch.randint(20, (2, 64, 64), device=device)

    def loss():
        return F.cross_entropy(logits, target, label_smoothing=0.1)

    check_against_eager(loss, backend=backend, tolerance=1e-5)
