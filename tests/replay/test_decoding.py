"""Attention of one query, which a replay generates on a GPU however the program spells it."""

import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

import ruda_fusion
from ruda_fusion.replay.recording import decoding
from tests.replay.test_attention import check

pytestmark = pytest.mark.parametrize(
    "backend", ["interpreter", pytest.param("triton", marks=pytest.mark.gpu)], indirect=True
)


def builtin(q, k, v, bias=None):
    return F.scaled_dot_product_attention(q, k, v, bias, enable_gqa=q.shape[1] > k.shape[1])


def written_out(q, k, v, bias):
    k, v = (own.repeat_interleave(q.shape[1] // k.shape[1], 1) for own in (k, v))
    return ((q @ k.mT * 0.1).tanh() + bias).softmax(-1) @ v


def operands_of(device, keys, batch=2, heads=(4, 2), depth=16, dtype=torch.bfloat16):
    query = torch.randn(batch, 1, heads[0], depth, device=device).transpose(1, 2)
    cache = torch.randn(2, batch, heads[1], keys, depth, device=device)
    return [own.to(dtype) for own in (query, *cache, torch.randn(batch, 1, 1, keys, device=device))]


@pytest.mark.exhaustive("interpreter")
@settings(settings.get_profile("seeded"), max_examples=5)
@given(
    keys=st.integers(2, 300),
    batch=st.integers(1, 3),
    heads=st.sampled_from([(1, 1), (3, 3), (6, 2), (4, 1)]),
    depth=st.sampled_from([8, 40, 64]),
    dtype=st.sampled_from([torch.float16, torch.bfloat16]),
)
def test_any_size(backend, device, keys, batch, heads, depth, dtype):
    operands = operands_of(device, keys, batch, heads, depth, dtype)
    check(builtin, operands[:3], backend)
    check(written_out, operands, backend)


def test_masked_rows_nans_and_infinities(backend, device):
    q, k, v, bias = operands_of(device, 72, batch=4, heads=(2, 2))
    bias[0], bias[1, ..., :70], bias[2, ..., 5:] = -math.inf, -math.inf, torch.finfo(q.dtype).min
    q[3, 0, 0, 1], v[3, 1, 9, 2], v[3, 1, 4, 3] = math.nan, math.nan, math.inf
    check(builtin, (q, k, v, bias), backend)


def test_a_cache_is_read_in_place_by_two_kernels(backend, device):
    stats = check(builtin, operands_of(device, 100, 1, (8, 2), 64)[:3], backend).stats
    assert stats.kernels == 2


def test_a_long_cache_is_split(backend, device):
    assert check(builtin, operands_of(device, 3000, 1, (2, 1), 64)[:3], backend).stats.kernels > 2


def test_a_cache_that_has_grown_too_long_goes_back_to_the_library(backend, device, monkeypatch):
    monkeypatch.setattr(decoding, "MAX_PRODUCTS", 128 * 20)
    monkeypatch.setattr(decoding, "MAX_GROWN_PRODUCTS", 128 * 40)
    step, calls = ruda_fusion.capture(builtin, backend=backend), []
    for keys in 10, 11, 12, 40, 41, 42, 43, 44:
        operands = operands_of(device, keys)[:3]
        torch.testing.assert_close(step(*operands), builtin(*operands), atol=2e-2, rtol=2e-2)
        calls.append((step.stats.replays, step.stats.library_ops))
    assert calls[3] == (2, 0) and calls[-1][1] == calls[-1][0] - 2 > 0


def test_exact_numerics_keep_the_library(backend, device):
    step = ruda_fusion.capture(builtin, backend=backend, numerics="exact")
    operands = operands_of(device, 30)[:3]
    assert all(torch.equal(step(*operands), builtin(*operands)) for _ in range(3))
    assert step.stats.library_ops == 1


def test_one_compilation_serves_a_growing_cache(backend, device):
    step, compiled = ruda_fusion.capture(builtin, backend=backend), []
    for keys in 20, 21, 22, 23, 128, 129, 300, 1000:
        operands = operands_of(device, keys, 1, (2, 1), 64)[:3]
        torch.testing.assert_close(step(*operands), builtin(*operands), atol=2e-2, rtol=2e-2)
        compiled.append(step.stats.compiled)
    assert compiled[3] == compiled[-1] and (step.stats.replays, step.stats.library_ops) == (6, 0)
