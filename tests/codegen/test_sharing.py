"""Kernels of one trace that differ only in their sizes are compiled once."""

import pytest
import torch

import ruda_fusion as rf
from tests.compare import compare

pytestmark = [
    pytest.mark.usefixtures("fresh_plans"),
    pytest.mark.parametrize("backend", ["llvm"], indirect=True),
]


def layers(layer, shapes, backend, document):
    """The distinct sources of a call that has the layer at each shape, once it equals eager."""

    def call(tensors):
        # The sort is a library call, so that the kernels stay apart.
        return [layer(x.sort().values) for x in tensors]

    tensors = [torch.randint(-9, 9, shape).float() for shape in shapes]
    step = rf.capture(call, backend=backend)
    for _ in range(3):
        compare(step(tensors), call(tensors), tolerance=0)
    assert (step.stats.replays, step.stats.kernels) == (1, len(shapes))
    return {kernel["source"] for kernel in document(step)["kernels"]}


def test_only_the_sizes_that_differ_become_arguments(backend, document):
    shapes = [(2, channels, 196) for channels in (544, 608, 1000)]
    (source,) = layers(lambda x: (x - x[..., :1]).relu(), shapes, backend, document)
    assert ", 196\n" in source and "544" not in source


def test_rows_of_other_lengths_share_a_reduction(backend, document):
    shapes = [(300, length) for length in (2176, 2304, 2432)]
    assert len(layers(lambda x: x.sum(1), shapes, backend, document)) == 1


def test_a_short_inner_loop_stays_a_constant(backend, document):
    shapes = [(10_000 * length, length) for length in (3, 4)]
    assert len(layers(lambda x: x - x[:, :1], shapes, backend, document)) == 2
