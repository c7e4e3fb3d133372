"""Live values that a flush leaves pending, because computing them again is cheaper than storing."""

import pytest
import torch

import ruda_fusion
from tests.compare import check_against_eager, compare

pytestmark = [
    pytest.mark.usefixtures("fresh_plans"),
    pytest.mark.parametrize(
        "backend",
        ["interpreter-small", pytest.param("triton", marks=pytest.mark.gpu)],
        indirect=True,
    ),
]


@pytest.fixture(autouse=True)
def _small_values_count(set_target):
    set_target(recomputed_bytes=64)


@pytest.fixture
def x(device):
    return torch.randn(6, 8, device=device)


def stores(context, document):
    """For each kernel that ran."""
    dump = document(context)
    steps = (step for step in dump["steps"] if step["kind"] == "kernel")
    return [dump["kernels"][step["kernel"]]["source"].count("tl.store") for step in steps]


def activation(h):
    return 0.5 * h * (1 + torch.tanh(h + 0.04 * h.pow(3)))


def test_what_autograd_saves_is_never_stored(backend, x, document, set_limit):
    set_limit("MIN_ORPHAN_BYTES", 0)
    set_limit("FLUSH_WINDOW", 16)
    set_limit("MAX_FLUSH_WINDOW", 24)
    weight = torch.randn(8, 8, device=x.device) / 3

    def gradient():
        h = leaf = x.clone().requires_grad_()
        for _ in range(10):
            h = activation(h @ weight)
        return torch.autograd.grad(h @ weight, leaf, x)

    with ruda_fusion.fuse(backend=backend) as context:
        got = gradient()
    compare(got, gradient(), tolerance=1e-5)
    # The copy, and then each layer's result and its gradient.
    assert stores(context, document) == [1] * 21


def chain(x, change):
    root = x @ x.T
    hidden = root * 2
    first, second = hidden + 1, hidden.abs()
    del hidden
    product = (first * second) @ x
    return change(root), product, first, second


CHANGES = {
    "nothing": lambda root: None,
    "a fused write": lambda root: root.add_(1),
    "a write to a part": lambda root: root[2:].zero_(),
    "a library's write": lambda root: torch.mm(root.clone(), root.clone(), out=root),
    "a random write": lambda root: root.uniform_(),
    "a resize": lambda root: root.resize_(1000).fill_(7),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_rematerialized_value_outlives_changes_to_what_it_reads(backend, x, name):
    check_against_eager(lambda: chain(x, CHANGES[name]), backend, tolerance=0)


def test_a_write_that_causes_the_flush_is_waited_for(backend, x):
    def program():
        root = x @ x.T
        between = root + 1
        rematerialized = between * 2
        last = rematerialized * root
        del between
        root.uniform_()
        return rematerialized, last

    check_against_eager(program, backend, tolerance=0)


def test_a_write_waits_for_values_that_are_rematerialized_twice(backend, x):
    def program():
        # A small part of a large storage is not worth keeping, so its readers can be rematerialized
        # again.
        root = (x.repeat(10, 1) @ x.T)[:6]
        first = (root + 1) * 2
        second = (first * root).abs()
        last = second + root
        root.uniform_()
        return first, second, last

    check_against_eager(program, backend, tolerance=0)


def test_what_it_reads_is_not_reused(backend, x, set_limit):
    set_limit("MIN_DONATED_BYTES", 0)

    def program():
        saved = (x @ x.T).relu()
        return (saved * 3) @ x, saved

    assert check_against_eager(program, backend, tolerance=0).kernels == 2


def test_a_value_that_is_read_again_is_stored_then(backend, x, document):
    with ruda_fusion.fuse(backend=backend) as context:
        table = x.cos()
        products = [(table * scale) @ x.T for scale in range(4, 8)]
    compare(products[-1], (x.cos() * 7) @ x.T)
    assert stores(context, document) == [1, 2, 1, 1]


@pytest.mark.parametrize("name", ["a sum", "two inputs"])
def test_other_values_are_stored_at_once(backend, x, name):
    other = x.flip(0)

    def program():
        value = x.softmax(1) if name == "a sum" else x * other
        return (value * 3) @ x.T, value

    assert check_against_eager(program, backend).kernels == 1


def test_rematerialized_values_are_bounded(backend, x, set_limit):
    for name, limit in {"MAX_PARKED_OPS": 4, "FLUSH_WINDOW": 8, "MAX_FLUSH_WINDOW": 8}.items():
        set_limit(name, limit)
    with ruda_fusion.fuse(backend=backend) as context:
        values = []
        for _ in range(30):
            values.append(x.neg())
            values[-1].abs() @ x.T
        inside = context.stats.kernels
    assert inside > 30
    compare(values, [x.neg()] * 30, tolerance=0)
