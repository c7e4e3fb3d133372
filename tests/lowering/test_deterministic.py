"""Under `torch.use_deterministic_algorithms`, results have eager's bits, or its error."""

import warnings

import pytest
import torch
import torch.nn.functional as F

import ruda_fusion
from tests.compare import check_against_eager, compare

WRITES = {
    "index_put_": lambda x, at, values: x.index_put_((at,), values),
    "scatter_": lambda x, at, values: x.scatter_(0, at, values),
    "index_copy_": lambda x, at, values: x.index_copy_(0, at, values),
}


@pytest.fixture(autouse=True)
def _restore_the_mode():
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("name", WRITES)
def test_writes_at_repeated_indices(name, backend, device):
    at, values = torch.randint(0, 4096, (2**20,), device=device), torch.randn(2**20, device=device)

    def write():
        return WRITES[name](torch.zeros(4096, device=device), at, values * 2)

    # What was compiled before the mode came on must not serve.
    with ruda_fusion.fuse(backend=backend) as context:
        write().sum().item()
    assert not context.stats.eager_ops
    torch.use_deterministic_algorithms(True)
    replayed = ruda_fusion.capture(write, backend=backend)
    for _ in range(4):
        stats = check_against_eager(write, backend, tolerance=0)
        compare(replayed(), write(), tolerance=0)
    assert (name, "deterministic mode") in stats.eager_reasons and replayed.stats.replays


@pytest.mark.parametrize("numerics", ["eager", "fast"])
def test_every_result_has_eagers_bits(numerics, backend, device):
    x = torch.randn(64, 3000, device=device, dtype=torch.bfloat16)
    torch.use_deterministic_algorithms(True)

    def fn():
        y = ((x * 3 + 1) * x).float()
        return y.sum(), y.cumsum(1), F.layer_norm(y, [3000]), y.softmax(0), torch.empty_like(y)

    check_against_eager(fn, backend, tolerance=0, numerics=numerics)


@pytest.mark.parametrize("warn_only", [False, True])
def test_an_op_without_a_deterministic_form_complains_as_in_eager(warn_only, backend, device):
    x = torch.randn(2, 3, 8, 8, device=device, requires_grad=True)
    ops = [
        lambda: F.adaptive_avg_pool2d(x * 2, 4),
        lambda: F.avg_pool3d(x * 2, 2),
        lambda: torch.ops.aten.reflection_pad2d(x * 2, [1] * 4),
        lambda: F.nll_loss(x * 2, x.new_zeros(2, 8, 8, dtype=torch.long)),
        lambda: (x * 2).put(x.new_zeros(1, dtype=torch.long), x.new_ones(1)),
    ]

    def complaints(op):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            try:
                op().sum().backward()
            except RuntimeError as error:
                return [str(error)]
        return [str(warning.message) for warning in caught]

    def fn():
        return [complaints(op) for op in ops]

    check_against_eager(fn, backend)
    torch.use_deterministic_algorithms(True, warn_only=warn_only)
    check_against_eager(fn, backend)
    assert any(fn())


@pytest.mark.parametrize("name", [None, "llvm"])
def test_tensors_that_are_filled_from_python_data(name):
    """The mode fills new memory with NaN, just before C++ writes the data there."""
    data = list(map(float, range(2**15)))
    torch.use_deterministic_algorithms(True)

    def fn():
        x = torch.tensor(data)
        return x * 2, torch.tensor(5), torch.Tensor(data), x.new_tensor(data), torch.empty(2**15)

    check_against_eager(fn, name)
