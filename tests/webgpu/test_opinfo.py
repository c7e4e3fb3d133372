"""PyTorch's own samples for each of its operators, on the adapter and against the CPU."""

import re
import warnings

import pytest
import torch

from tests.tensors.test_opinfo import DTYPES, LEFT_OUT, cases, check, operators

pytestmark = pytest.mark.exhaustive

SHARDS = 8
# The device has a generator of its own. `test_libraries.py` checks its distributions.
DRAWS = re.compile(
    r"rand.*|normal.*|uniform|bernoulli|exponential|multinomial|cauchy|geometric|log_normal"
    r"|.*dropout.*|.*rrelu|.*_lowrank|.*fractional_max_pool.*|.*multi_head_attention_forward"
)


@pytest.fixture
def limit(request):
    return request.config.getoption("--opinfo-samples") or None


def function_to_check(op, function):
    """Which of several equal elements `topk` picks is not defined, so only its values count."""
    is_ambiguous = op.name == "topk" and function is op.op
    return (lambda *args, **kwargs: function(*args, **kwargs).values) if is_ambiguous else function


@pytest.mark.parametrize("shard", range(SHARDS))
def test_operators_equal_the_cpus(wgpu, shard, limit):
    warnings.simplefilter("ignore")
    failures, kernels = {}, torch.wgpu.stats().kernels
    for op in operators()[shard::SHARDS]:
        if LEFT_OUT.fullmatch(op.formatted_name) or DRAWS.fullmatch(op.name):
            continue
        for dtype in DTYPES[: 1 if op.name.startswith("_foreach_") else None]:
            samples = cases(op, dtype, limit) if op.supports_dtype(dtype, "cpu") else ()
            for name, function, sample in samples:
                if sample.kwargs.get("dropout_p"):
                    continue
                try:
                    check(function_to_check(op, function), sample, wgpu)
                except (AssertionError, TypeError) as error:
                    text = " ".join(f"{error!s:.300} for {sample.summary():.200}".split())
                    if not re.search("WebGPU .*has no torch.(float64|complex128)", text):
                        failures.setdefault(f"{op.formatted_name}, {dtype}, {name}", text)
    assert not failures, "\n".join(f"{key}: {text}" for key, text in failures.items())
    assert torch.wgpu.stats().kernels > kernels + 100
