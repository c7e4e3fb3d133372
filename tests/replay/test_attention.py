"""Attention that is spelt out, in a replay, which is where both of its matmuls are in one trace."""

import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.attention import SDPBackend, sdpa_kernel

import ruda_fusion
from ruda_fusion.codegen.triton import toolchain
from ruda_fusion.ir import graph

pytestmark = pytest.mark.parametrize(
    "backend", ["interpreter", pytest.param("triton", marks=pytest.mark.gpu)], indirect=True
)


def check(fn, operands, backend, library_ops=0):
    """A replay has eager's NaNs and infinities, and errs at most twice as much against float64."""
    step = ruda_fusion.capture(fn, backend=backend)
    for _ in range(3):
        got = step(*operands)
    assert (step.stats.replays, step.stats.library_ops) == (1, library_ops)
    eager = fn(*operands)
    want = fn(*(own.double() if own.is_floating_point() else own for own in operands))
    assert (got.shape, got.stride(), got.dtype) == (eager.shape, eager.stride(), eager.dtype)
    finite = eager.isfinite()
    torch.testing.assert_close(got[~finite], eager[~finite], equal_nan=True)
    errors = [(own - want)[finite & want.isfinite()].norm() for own in (got, eager)]
    assert errors[0] <= 2 * errors[1]
    return step


def plain(q, k, v, bias):
    return (q @ k.mT / math.sqrt(q.shape[-1])).softmax(-1) @ v


def biased(q, k, v, bias):
    scores = q @ k.mT
    scores += bias
    return (scores.softmax(-1) @ v).transpose(1, 2).contiguous()


def capped_in_a_window(q, k, v, bias):
    rows, columns = (torch.arange(own.shape[2], device=q.device) for own in (q, k))
    gaps = rows[:, None] - columns
    scores = ((q @ k.mT * 0.1).tanh() * 10).masked_fill((gaps < 0) | (gaps > 9), -math.inf)
    return scores.softmax(-1, torch.promote_types(q.dtype, torch.float32)).to(q.dtype) @ v


def gathered(q, k, v, bias):
    columns = torch.arange(k.shape[2], device=q.device).flip(0).expand(bias.shape)
    return (torch.einsum("bhmd,bhnd->bhmn", q, k) + bias.gather(3, columns)).softmax(3) @ v


def grouped(q, k, v, bias):
    k, v = (own[:, :1].expand(-1, q.shape[1], -1, -1).contiguous() for own in (k, v))
    return (q @ k.mT + bias).softmax(-1) @ v


def fallback(q, k, v, bias):
    with sdpa_kernel(SDPBackend.MATH):
        return F.scaled_dot_product_attention(q, k, v, bias)


def operands_of(device, queries=20, keys=70, depth=24, features=16, dtype=torch.bfloat16):
    """Laid out as projections give them, with a bias whose heads are innermost."""
    shapes = (queries, depth), (keys, depth), (keys, features)
    planes = [torch.randn(2, n, 3, d, device=device).transpose(1, 2) for n, d in shapes]
    bias = torch.randn(1, queries, keys, 3, device=device).permute(0, 3, 1, 2)
    return [own.to(dtype) for own in (*planes, bias)]


@pytest.mark.parametrize("fn", [plain, biased, capped_in_a_window, gathered, grouped, fallback])
def test_each_spelling_needs_no_library(fn, backend, device):
    check(fn, operands_of(device), backend)


@settings(settings.get_profile("seeded"), max_examples=4)
@given(
    lengths=st.tuples(st.integers(2, 150), st.integers(10, 200)),
    widths=st.tuples(*[st.sampled_from([3, 16, 40, 64, 130])] * 2),
    dtype=st.sampled_from([torch.float16, torch.bfloat16]),
)
def test_any_size(backend, device, lengths, widths, dtype):
    check(biased, operands_of(device, *lengths, *widths, dtype), backend)


@pytest.mark.parametrize("fn", [biased, fallback])
def test_masked_rows_nans_and_infinities(fn, backend, device):
    q, k, v, bias = operands_of(device)
    bias[:, :, 1] = bias[:, :, 2, :65] = bias[:, :, 3, 1:] = -math.inf
    bias[:, :, 4] = torch.finfo(bias.dtype).min
    bias[:, 0, 5, 66], bias[:, 1, 6, 3] = math.inf, math.nan
    q[0, 0, 7, 0], k[1, 1, 69, 5], v[0, 2, 0, 3], v[1, 2, 69, 0] = (math.nan,) * 4
    check(fn, (q, k, v, bias), backend)


def test_weights_that_eager_keeps_in_fp32_stay_fine_where_values_cancel(backend, device):
    q, k, v, bias = operands_of(device, keys=200)
    v = v - v.mean(2, keepdim=True)
    v[0, 0, 5, 0], v[0, 1, 150, 1] = math.inf, -math.inf
    check(fallback, (q * 0.1, k * 0.1, v, bias * 0.01), backend)


def test_attention_runs_before_a_generated_matmul_that_reads_it(backend, device):
    def projected(q, k, v, codes):
        weight = codes.to(q.dtype)
        return F.linear(plain(q, k, v, None), weight)

    codes = torch.randint(-3, 4, (256, 32), dtype=torch.int8, device=device)
    check(projected, (*operands_of(device, features=32)[:3], codes), backend)


@pytest.mark.parametrize("widths", [(0, 16), (16, 0)])
def test_heads_without_features(backend, device, widths):
    step, operands = (
        ruda_fusion.capture(biased, backend=backend),
        operands_of(device, 20, 30, *widths),
    )
    for _ in range(3):
        torch.testing.assert_close(step(*operands), biased(*operands), atol=1e-2, rtol=1e-2)
    assert step.stats.replays == 1


def test_one_recording_serves_other_lengths(backend, device):
    step = ruda_fusion.capture(biased, backend=backend)
    for queries, keys in (20, 70), (21, 72), (22, 75), (90, 131), (7, 12):
        operands = operands_of(device, queries, keys)
        torch.testing.assert_close(step(*operands), biased(*operands), atol=3e-2, rtol=2e-2)
    assert step.stats.replays == 3 and not step.stats.library_ops


def returns_its_weights(q, k, v, bias):
    weights = (q @ k.mT).softmax(-1)
    return torch.cat([weights @ v, weights], -1)


def changes_its_values(q, k, v, bias):
    v = v.contiguous()
    result = (q @ k.mT).softmax(-1) @ v
    return torch.cat([result, v.neg_()], 2)


def normalises_columns(q, k, v, bias):
    return (q @ k.mT).softmax(-2) @ v


def stays_wide(q, k, v, bias):
    q, k, v = (own.to(torch.promote_types(q.dtype, torch.float32)) for own in (q, k, v))
    return (q @ k.mT).softmax(-1) @ v


@pytest.mark.parametrize("fn", [returns_its_weights, normalises_columns, stays_wide])
def test_what_is_no_flash_attention_keeps_its_matmuls(fn, backend, device):
    check(fn, operands_of(device, 30, 30), backend, library_ops=2)


def test_values_that_are_overwritten_later_are_read_in_time(backend, device):
    step = ruda_fusion.capture(changes_its_values, backend=backend)
    operands = operands_of(device)
    got = [step(*operands) for _ in range(3)]
    torch.testing.assert_close(got[2], got[0], atol=3e-2, rtol=2e-2)
    assert step.stats.replays == 1


def test_the_widest_heads_fit_the_shared_memory_of_ampere(backend, device, monkeypatch):
    def noting(self, *args):
        sources.append(emit(self, *args))
        return sources[-1]

    kind = type(ruda_fusion.codegen.BACKENDS[backend])
    sources, emit = [], kind.emit
    monkeypatch.setattr(kind, "emit", noting)
    check(biased, operands_of(device, 64, 64, 256, 256), backend)
    assert toolchain.compile_for_cuda(sources[-1], 86).shared_bytes <= 99 * 1024


def test_round_lengths_leave_no_guard_that_another_length_fails(backend, device, monkeypatch):
    """The length at hand equals the depth, is aligned, and is too long for a thin matmul."""

    def projected(q, k, v, bias, weight):
        return F.linear(biased(q, k, v, bias).flatten(2), weight)

    monkeypatch.setattr(graph, "MIN_SPECIALISED", 2**10)
    step, weight = ruda_fusion.capture(projected, backend=backend), torch.randn(64, 48) / 7
    compiled = []
    for length in 48, 40, 32, 32, 37, 9, 130:
        operands = *operands_of(device, length, length, depth=32), weight.to(device).bfloat16()
        torch.testing.assert_close(step(*operands), projected(*operands), atol=6e-2, rtol=2e-2)
        compiled.append(step.stats.compiled)
    assert step.stats.replays == 5 and compiled[2] == compiled[-1]
    assert len(step._manner._variants[0].replayers) == 1
