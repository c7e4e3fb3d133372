"""Calls that the engine records as simpler ones, and writes between views that interleave."""

import itertools
import random

import pytest
import torch

import ruda_fusion
from ruda_fusion.trace.ops import Layout
from ruda_fusion.trace.overlap import Place, _interleave
from tests.compare import check_against_eager


@pytest.mark.parametrize("dim", [0, 1, -1])
@pytest.mark.parametrize("join", [torch.cat, torch.stack])
def test_many_pieces(join, dim, backend, device):
    x = torch.randn(75, 3, 1, 4, device=device)
    stats = check_against_eager(lambda: join([own * 2 for own in x], dim), backend, tolerance=0)
    assert stats.eager_ops == 0


def test_pieces_of_other_lengths_and_their_gradients(backend, device):
    x = torch.randn(4, 66, device=device, requires_grad=True)

    def fn():
        joined = torch.cat(x.split(list(range(1, 12)), 1)[::-1], 1)
        return joined, joined._version, torch.autograd.grad(joined, x, joined.detach())

    assert check_against_eager(fn, backend, tolerance=0).eager_ops == 0


def test_unusual_pieces_keep_eagers_results_and_errors(backend, device):
    x = torch.randn(12, 2, 3, 4, 5, device=device)
    last = [own.contiguous(memory_format=torch.channels_last) for own in x]
    lists = last, [*x, x[0].double()], [*x, x.new_empty(0)]
    check_against_eager(lambda: [torch.cat(own, 1) for own in lists], backend, tolerance=0)
    with ruda_fusion.fuse(backend=backend), pytest.raises(RuntimeError, match="must match"):
        torch.cat([*x, x[0, :, :, :2]])


def test_a_growing_stack_stops_compiling(backend, device, fresh_plans, document):
    history = [torch.randn(3, 20, device=device) for _ in range(10)]
    with ruda_fusion.fuse(backend=backend) as context:
        for _ in range(30):
            history.append(torch.randn(3, 20, device=device))
            got = (torch.stack(history) * 3).amax().item()
            with ruda_fusion.fuse(enabled=False):
                assert got == (torch.stack(history) * 3).amax().item()
    assert context.stats.eager_ops == 0 and len(document(context)["kernels"]) <= 6


def test_a_clone_of_a_lazy_view_is_plain(backend, device):
    z = torch.randn(4, 5, dtype=torch.complex64, device=device).T

    def fn():
        clones = z.conj().clone(), z.conj().imag.contiguous(), z.conj()[::2].resolve_conj()
        return [(own, own.is_conj(), own.is_neg(), own._version) for own in clones]

    assert check_against_eager(fn, backend, tolerance=0).eager_ops == 0


INTERLEAVED = {
    "columns": lambda x: x[:, 0].add_(x[:, 1]),
    "halves": lambda x: x[:, 3:].copy_(x[:, :3]),
    "every_other": lambda x: x.view(-1)[1::2].mul_(x.view(-1)[::2]),
    "into_a_column": lambda x: torch.amax(x[:, 1:], 1, out=x[:, 0]),
}


@pytest.mark.parametrize("name", INTERLEAVED)
def test_views_that_only_interleave_fuse(name, backend, device):
    x = torch.randn(40, 6, device=device)

    def fn(x):
        INTERLEAVED[name](own := x * 2)
        return own + 1

    assert check_against_eager(lambda: fn(x), backend, tolerance=0).eager_ops == 0
    captured = ruda_fusion.capture(fn, backend=backend)
    for _ in range(4):
        assert torch.equal(captured(x), fn(x))
    assert captured.stats.replays and not captured.stats.eager_ops


def test_views_that_share_elements_run_in_pytorch():
    x = torch.randn(40, 6)
    stats = check_against_eager(lambda: (own := x * 2)[:, 1:3].add_(own[:, :2]), "llvm")
    assert ("add_", "the result overlaps an operand") in stats.eager_reasons


def test_views_said_to_interleave_share_no_byte():
    draw, verdicts = random.Random(0), []

    def place():
        rank, dtype = draw.randint(1, 3), draw.choice([torch.int16, torch.int32])
        shape = tuple(draw.randint(1, 3) for _ in range(rank))
        strides = tuple(draw.choice([0, 1, 2, 4, 6, 8, 12]) for _ in range(rank))
        return Place(0, Layout(shape, strides, dtype), draw.randrange(8))

    def bytes_of(own):
        steps = [[n * stride for n in range(size)] for size, stride in own.steps()]
        within = range(own.layout.dtype.itemsize)
        return {own.bounds[0] + sum(point) for point in itertools.product(*steps, within)}

    for a, b in ((place(), place()) for _ in range(3000)):
        verdicts.append(_interleave(a, b))
        assert not verdicts[-1] or bytes_of(a).isdisjoint(bytes_of(b))
    assert sum(verdicts) > 200
