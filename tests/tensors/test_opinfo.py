"""PyTorch's own samples for each of its operators, through the device and against the CPU.

`--opinfo-samples 0` takes every sample. The first of each type runs until the server compiles it.
"""

import random
import re
import warnings

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from ruda_fusion.remote.compiled import LAZY_RUNS
from tests.remote.harness import Counted

pytestmark = pytest.mark.exhaustive

SHARDS = 8
DTYPES = [torch.float32, torch.bfloat16, torch.int64, torch.bool, torch.complex64]
# These return memory that nothing has written, need CUDA, or make sparse tensors.
LEFT_OUT = re.compile(
    r"(new_)?empty.*|resize(_as)?_|jiterator.*|.*sparse.*|torch_ops_aten_.*attention_forward"
)


@pytest.fixture
def limit(request):
    return request.config.getoption("--opinfo-samples") or None


def is_inexact(tensor):
    return tensor.is_floating_point() or tensor.is_complex()


def moved(sample, device, dtype=None):
    """The arguments on copies of their whole storages, which keeps strides, offsets and aliases."""
    storages = {}

    def move(arg):
        if isinstance(arg, str | torch.device) and str(arg) == "cpu":
            return device
        if not torch.is_tensor(arg):
            return dtype if dtype and getattr(arg, "is_floating_point", False) else arg
        if arg.is_conj() or not arg.numel():
            return arg.detach().to(device, copy=True)
        if (key := (arg.untyped_storage(), arg.dtype)) not in storages:
            flat = arg.detach().as_strided([key[0].nbytes() // arg.itemsize], [1], 0)
            wanted = (
                torch.promote_types(flat.dtype, dtype) if dtype and is_inexact(flat) else flat.dtype
            )
            storages[key] = flat.to(device, wanted, copy=True)
        return storages[key].as_strided(arg.shape, arg.stride(), arg.storage_offset())

    return tree_map(move, ((sample.input, *sample.args), sample.kwargs))


def outcome(function, sample, device, dtype=None):
    """The result, and the tensors among the arguments as the call has left them. Or an error."""
    args, kwargs = moved(sample, device, dtype)
    torch.default_generator.manual_seed(0)
    if device != "cpu":
        torch.get_device_module(device).manual_seed(0)
    try:
        given = filter(torch.is_tensor, tree_leaves((args, kwargs)))
        leaves = [*tree_leaves(function(*args, **kwargs)), *given]
        return tree_map_only(torch.Tensor, lambda own: own.detach().cpu(), leaves)
    except Exception as error:
        return error


def check(function, sample, remote):
    """Close to the CPU's, or no more than twice as far from a float64 run as that is."""
    want, got = outcome(function, sample, "cpu"), outcome(function, sample, remote)
    if isinstance(want, Exception):
        return
    if isinstance(got, Exception):
        # As on CUDA, some arguments must stay on the CPU.
        assert re.search("CPU int64|to be on (CPU|cpu)|to be a CPU", str(got)), repr(got)
        return
    for at, (ours, theirs) in enumerate(zip(got, want, strict=True)):
        if not torch.is_tensor(theirs):
            assert repr(ours) == repr(theirs)
            continue
        try:
            torch.testing.assert_close(ours, theirs, equal_nan=True)
        except AssertionError:
            truth = outcome(function, sample, "cpu", torch.float64)
            is_alike = (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
            if not (is_alike and is_inexact(theirs)) or isinstance(truth, Exception):
                raise
            errors = [(x - truth[at]).nan_to_num(0, 1e300, 1e300).abs() for x in (ours, theirs)]
            if errors[0].max() > 2 * errors[1].max() or not ours.isnan().equal(theirs.isnan()):
                raise


def with_out(op):
    def call(*args, **kwargs):
        out = tree_map_only(torch.Tensor, lambda own: own.new_empty(0), op(*args, **kwargs))
        return op(*args, **kwargs, out=out)

    return call


def with_gradients(op):
    def call(*args, **kwargs):
        leaves = [own.requires_grad_() for own in tree_leaves(args[0]) if torch.is_tensor(own)]
        result = tree_leaves(op(*args, **kwargs))[0]
        gradient = (torch.arange(result.numel()) % 7 - 2).view(result.shape).to(result)
        return torch.autograd.grad(result, leaves, gradient, allow_unused=True)

    return call


def cases(op, dtype, limit, first_runs=1):
    samples = list(op.sample_inputs("cpu", dtype))
    random.Random(f"{op.name} {dtype}").shuffle(samples)
    for at, sample in enumerate(samples[:limit]):
        tensors = filter(torch.is_tensor, tree_leaves((sample.input, sample.args, sample.kwargs)))
        if sample.kwargs.get("sparse") or any(own.layout != torch.strided for own in tensors):
            continue
        yield from [("plain", op.op, sample)] * (1 if at else first_runs)
        if dtype is torch.float32 and at < 3:
            variants = {
                "in place": op.inplace_variant,
                "out": op.supports_out and with_out(op.op),
                "gradients": op.supports_autograd and with_gradients(op.op),
            }
            yield from ((name, own, sample) for name, own in variants.items() if own)


def operators():
    """It takes seconds to import them, so only the process that tests them does."""
    from torch.testing._internal import common_methods_invocations as invocations
    from torch.testing._internal import common_utils
    from torch.testing._internal.opinfo import core

    # For its own reports, PyTorch reads the whole stack with each sample and each seed.
    common_utils.extract_test_fn = core.extract_test_fn = lambda: None
    torch.cuda.manual_seed_all = torch.xpu.manual_seed_all = torch.mtia.manual_seed_all = int
    kinds = "unary", "binary", "pointwise", "reduce", "other"
    lists = (op for kind in kinds for op in getattr(invocations, f"foreach_{kind}_op_db"))
    return [*invocations.op_db, *lists]


@pytest.mark.parametrize("shard", range(SHARDS))
def test_operators_equal_the_cpus(remote, shard, limit):
    warnings.simplefilter("ignore")
    failures, count = {}, 0
    with Counted() as counted:
        for op in operators()[shard::SHARDS]:
            is_list = op.name.startswith("_foreach_")
            for dtype in DTYPES[: 1 if is_list else None]:
                if LEFT_OUT.fullmatch(op.formatted_name) or not op.supports_dtype(dtype, "cpu"):
                    continue
                most = limit if dtype is torch.float32 and not is_list else min(limit or 3, 3)
                for name, function, sample in cases(op, dtype, most, LAZY_RUNS + 1):
                    try:
                        count += 1
                        check(function, sample, remote)
                    except AssertionError as error:
                        text = " ".join(f"{error!s:.300} for {sample.summary():.200}".split())
                        failures.setdefault(f"{op.formatted_name}, {dtype}, {name}", text)
    print(f"{count} calls: {counted.ops} ops on the server, on the client {dict(counted.cpu_ops)}")
    assert not failures, "\n".join(f"{key}: {text}" for key, text in failures.items())
    assert counted.compiled_runs > 100
