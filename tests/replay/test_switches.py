"""Every switch of PyTorch's is guarded."""

import contextlib
from unittest import mock

import pytest
import torch

from ruda_fusion.replay.guards import torch_state
from tests.compare import compare

backends, _C = torch.backends, torch._C


def test_every_setter_has_a_getter():
    """A new version of PyTorch fails this if it has a switch that the guards cannot read."""
    assert [name for name, getters in torch_state.setters_and_getters() if getters is None] == []


def test_a_switch_that_cannot_be_read_is_noticed():
    with mock.patch.object(torch._C, "_set_frobnicate", print, create=True):
        assert ("_set_frobnicate", None) in torch_state.setters_and_getters()


@contextlib.contextmanager
def changed(get, set_to, value):
    before = get()
    set_to(value)
    try:
        yield
    finally:
        set_to(before)


def attribute(owner, name, value):
    def set_to(own):
        # Importing PyTorch's OpInfo, as other tests do, forbids setting its flags directly.
        with backends.__allow_nonbracketed_mutation():
            setattr(owner, name, own)

    return lambda: changed(lambda: getattr(owner, name), set_to, value)


SWITCHES = {
    # PyTorch's own test helpers, once imported, forbid setting these two as attributes.
    "benchmark": lambda: changed(_C._get_cudnn_benchmark, _C._set_cudnn_benchmark, True),
    "mkldnn": lambda: changed(_C._get_mkldnn_deterministic, _C._set_mkldnn_deterministic, True),
    "fp16 accumulation": attribute(backends.cuda.matmul, "allow_fp16_accumulation", True),
    "rnn precision": attribute(backends.mkldnn.rnn, "fp32_precision", "bf16"),
    "filling": attribute(torch.utils.deterministic, "fill_uninitialized_memory", False),
    "nnpack": lambda: backends.nnpack.flags(False),
    "priority": lambda: torch.nn.attention.sdpa_kernel(
        [torch.nn.attention.SDPBackend(n) for n in (0, 2, 1, 3, 4)], set_priority=True
    ),
    "math reduction": lambda: changed(
        backends.cuda.fp16_bf16_reduction_math_sdp_allowed,
        backends.cuda.allow_fp16_bf16_reduction_math_sdp,
        True,
    ),
    "fast path": lambda: changed(
        backends.mha.get_fastpath_enabled, backends.mha.set_fastpath_enabled, False
    ),
    "default type": lambda: changed(torch.get_default_dtype, torch.set_default_dtype, torch.double),
    "default device": lambda: torch.device("cpu"),
}


@pytest.mark.parametrize("name", SWITCHES)
def test_a_switch_gets_a_variant_of_its_own(name, capture, randn, device):
    attention = torch.nn.MultiheadAttention(8, 2, batch_first=True).to(device).eval()
    fn = torch.no_grad()(lambda x: attention(x, x, x)[0] + torch.ones(8, device=device))
    step, x = capture(fn), randn(1, 3, 8)
    for _ in range(3):
        step(x)
    with SWITCHES[name]():
        compare(step(x), fn(x))
    assert step.stats.replays == 1
    compare(step(x), fn(x))
    assert step.stats.replays == 2
