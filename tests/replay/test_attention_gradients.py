"""Training through attention that is spelt out. Neither pass stores the scores."""

import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

import ruda_fusion
from ruda_fusion.cli.bench.timing import peak_bytes
from ruda_fusion.codegen.triton import toolchain
from ruda_fusion.ir import library
from tests.replay.test_attention import (
    biased,
    capped_in_a_window,
    gathered,
    grouped,
    operands_of,
    plain,
)

pytestmark = pytest.mark.parametrize(
    "backend", ["interpreter", pytest.param("triton", marks=pytest.mark.gpu)], indirect=True
)


@pytest.fixture(autouse=True)
def _short_lengths_are_swept(monkeypatch, set_target, fresh_plans):
    monkeypatch.setattr(library, "MIN_SWEPT_LENGTH", 10)
    monkeypatch.setattr("ruda_fusion.replay.autograd.scores.MAX_KEPT_SHARE", math.inf)
    set_target(parallel_tiles=4)


def train(fn, operands, trained=3, between=lambda *leaves: None):
    """The result, and the gradients of the first operands."""
    torch.manual_seed(0)
    leaves = [own.detach().clone().requires_grad_(at < trained) for at, own in enumerate(operands)]
    result = fn(*leaves)
    between(*leaves)
    grad = torch.arange(result.numel(), device=result.device).view(result.shape) % 7 - 3
    return result.detach(), *torch.autograd.grad(result, leaves[:trained], grad.to(result))


def replayed(fn, operands, backend, **options):
    """What `train` gives once both passes replay, and the library calls that those make."""
    step = ruda_fusion.capture(fn, backend=backend)
    for _ in range(4):
        before, replays = step.stats.library_ops, step.stats.replays
        got = train(step, operands, **options)
    assert step.stats.replays == replays + 2
    return got, step.stats.library_ops - before


def check(fn, operands, backend, library_ops=0, **options):
    """A replay has eager's NaNs and infinities, and errs at most twice as much against float64."""
    found, calls = replayed(fn, operands, backend, **options)
    assert calls == library_ops
    exact = train(fn, [own.double() for own in operands], **options)
    for got, eager, want in zip(found, train(fn, operands, **options), exact, strict=True):
        assert (got.shape, got.dtype) == (eager.shape, eager.dtype)
        finite = eager.isfinite()
        torch.testing.assert_close(got[~finite], eager[~finite], equal_nan=True)
        errors = [(own - want)[finite & want.isfinite()].norm() for own in (got, eager)]
        assert errors[0] <= 2 * errors[1]


@pytest.mark.parametrize("fn", [plain, biased, capped_in_a_window, gathered, grouped])
def test_each_spelling_needs_no_library(fn, backend, device):
    check(fn, operands_of(device), backend)


@pytest.mark.exhaustive("interpreter")
@settings(settings.get_profile("seeded"), max_examples=3)
@given(
    lengths=st.tuples(st.integers(10, 140), st.integers(10, 140)),
    widths=st.tuples(*[st.sampled_from([3, 16, 40, 130])] * 2),
    dtype=st.sampled_from([torch.float16, torch.bfloat16]),
)
def test_any_size(backend, device, lengths, widths, dtype):
    check(biased, operands_of(device, *lengths, *widths, dtype), backend)


@pytest.mark.parametrize("finish", [torch.clone, lambda gaps: gaps.float().square().mean(-1)])
def test_one_formula_may_read_parts_of_two_planes(backend, device, finish):
    def fn(q, k):
        first, second = ((a @ b.mT / 4).softmax(-1) for a, b in ((q, k), (k, q)))
        return finish(first[:, :, 1:] - second[:, :, 1:])

    operands = operands_of(device, 20, 20, 8, 8)[:2]
    step = ruda_fusion.capture(fn, backend=backend)
    for _ in range(3):
        got = step(*operands)
    assert (step.stats.replays, step.stats.eager_ops) == (1, 0)
    exact = fn(*(own.double() for own in operands))
    assert (got - exact).norm() <= 2 * (fn(*operands) - exact).norm()


def test_masked_rows_nans_and_infinities(backend, device):
    q, k, v, bias = operands_of(device)
    bias[:, 0, 1] = bias[:, :, 2, :65] = bias[:, :, 3, 1:] = -math.inf
    bias[:, :, 4] = torch.finfo(bias.dtype).min
    q[0, 1, 7, 0], v[1, 1, 69, 0] = math.nan, math.inf
    check(biased, (q, k, v, bias), backend)


@pytest.mark.parametrize(("repeats", "library_ops"), [(1, 0), (5, 2)])
def test_a_trained_bias_needs_one_stored_plane_unless_the_batch_is_tiny(
    backend, device, repeats, library_ops
):
    *planes, bias = operands_of(device, 20, 30)
    planes = [torch.randn_like(own.repeat(repeats, 1, 1, 1)) for own in planes]
    check(biased, (*planes, bias), backend, library_ops, trained=4)


def test_a_mask_on_the_weights(backend, device):
    def dropped(q, k, v, bias):
        return ((q @ k.mT).softmax(-1) * (bias > 0) * 2) @ v

    check(dropped, operands_of(device), backend)


def test_dropout_has_eagers_mask(backend, device):
    def dropped(q, k, v, bias):
        return F.dropout((q @ k.mT / 4).softmax(-1), 0.25) @ v

    operands = operands_of(device, 32, 64)
    got, calls = replayed(dropped, operands, backend)
    torch.testing.assert_close(got, train(dropped, operands), atol=0.1, rtol=0.03)
    assert calls == 0 or device == "cpu"  # only a GPU's draw is split off from its product


@pytest.mark.parametrize("changed", range(4))
def test_a_write_between_the_passes_reaches_only_the_gradients_that_it_does_in_eager(
    backend, device, changed
):
    operands = [own.contiguous() for own in operands_of(device)]
    check(biased, operands, backend, between=lambda *leaves: leaves[changed].data.mul_(-0.5))


def test_one_recording_serves_other_lengths(backend, device):
    step = ruda_fusion.capture(biased, backend=backend)
    for queries, keys in (20, 70), (21, 72), (22, 75), (23, 77), (90, 131), (17, 12):
        operands, before = operands_of(device, queries, keys), step.stats.library_ops
        got, want = (train(own, operands) for own in (step, biased))
        torch.testing.assert_close(got, want, atol=0.3, rtol=0.03)
    assert step.stats.replays == 7 and step.stats.library_ops == before


def test_a_second_derivative(backend, device):
    def penalty(fn):
        q, *others = (own.detach().requires_grad_() for own in operands)
        (grad,) = torch.autograd.grad(fn(q, *others).square().sum(), q, create_graph=True)
        return torch.autograd.grad(grad.square().sum(), others[:2])

    operands, step = operands_of(device), ruda_fusion.capture(plain, backend=backend)
    for got, want in zip([penalty(step) for _ in range(3)][-1], penalty(plain), strict=True):
        assert (got - want).norm() < 0.03 * want.norm()
    assert step.stats.replays


@pytest.mark.exhaustive("interpreter")
def test_the_widest_heads_fit_the_shared_memory_of_ampere(backend, device, monkeypatch):
    def noting(self, name, kernel, *args):
        source = emit(self, name, kernel, *args)
        sweeps.extend([source] * bool(kernel.scores))
        return source

    kind = type(ruda_fusion.codegen.BACKENDS[backend])
    sweeps, emit = [], kind.emit
    monkeypatch.setattr(kind, "emit", noting)
    check(biased, operands_of(device, 64, 64, 256, 256), backend)
    assert len(sweeps) == 2
    assert all(toolchain.compile_for_cuda(own, 86).shared_bytes <= 99 * 1024 for own in sweeps)
    assert not any("wgmma" in toolchain.compile_for_cuda(own, 90).assembly for own in sweeps)


@pytest.mark.exhaustive("interpreter")
def test_a_step_takes_less_memory_than_its_scores(backend, device, monkeypatch):
    monkeypatch.setattr("ruda_fusion.replay.autograd.parts.MIN_PART_BYTES", 2**12)
    monkeypatch.setattr(library, "MIN_SWEPT_LENGTH", 100)
    length = 4096 if device == "cuda" else 256
    operands = operands_of(device, length, length, 8, 8)[:3]
    step = ruda_fusion.capture(lambda *own: plain(*own, None), backend=backend)
    for _ in range(3):
        train(step, operands)
    scores = 2 * 3 * length**2 * operands[0].itemsize
    assert peak_bytes(lambda: train(step, operands), device) < scores
