"""PyTorch's own samples for each of its operators, with operands that are pending values.

By default each operator gets a sample in fp32 and one in another type. `--exhaustive` takes every
type, and `--opinfo-samples 0` every sample.
"""

import itertools
import random
import re
import warnings
from collections import Counter

import pytest
import torch
from torch.testing._internal import common_utils
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.opinfo import core
from torch.utils._pytree import tree_leaves, tree_map_only

import ruda_fusion
from ruda_fusion.codegen import BACKENDS
from ruda_fusion.engine.memory import storage_of
from ruda_fusion.lowering.table import RULES

DTYPES = [torch.float32, torch.bfloat16, torch.int32, torch.bool, torch.complex64]
# Eager's own result is undefined: these return memory that nothing has written.
UNDEFINED = {
    "empty",
    "empty_like",
    "empty_permuted",
    "empty_strided",
    "new_empty",
    "new_empty_strided",
}
# Only other overloads, types or orders of these have a lowering rule.
WITHOUT_A_RULE = r"linspace_tensor_overload|silu_complex|_polynomial_|_p_5"
# A GPU leaves these to PyTorch. It has no atomic product, cannot check values before it runs an op,
# and adds these gradients in a fixed order.
ONLY_ON_A_CPU = r"(index|scatter)_reduce_prod|bincount"
GRADIENTS_ONLY_ON_A_CPU = r"nn_functional_(embedding|interpolate_nearest.*)"
WITH_A_BACKWARD_RULE = (
    r"^(tanh|sigmoid|logit|select|narrow|(log_)?softmax(_with_dtype)?|nn_functional_("
    r"(?!rrelu)\w+lu6?|hard\w+|logsigmoid|softshrink|mish|softplus|threshold|pad_(reflect|replicate)"
    r"|cross_entropy|(nll|mse|smooth_l1|huber)_loss|(layer|group|batch|rms|instance)_norm"
    r"|(adaptive_)?(avg|max)_pool\dd|embedding|grid_sample|interpolate_(?!area)\w+)"
    r"|gather|take|index_(select|add|put)|__getitem__|scatter_(add|reduce_\w+)|cumm(ax|in)"
    r"|l?gamma|digamma|erf(c|inv)|i0|special_(i0e|i1e?|ndtri|log_ndtr|erfcx|entr|xlog1py)"
    r"|abs|angle|polar|complex|exp|log|sqrt|sgn|mul|div_no_rounding_mode|real|imag)$"
)
LOWERED = {name.partition(".")[0] for name in RULES}


@pytest.fixture(autouse=True)
def _repeatable_convolutions():
    with torch.backends.cudnn.flags(enabled=True, deterministic=True):
        yield


@pytest.fixture(autouse=True)
def _without_stack_walks(monkeypatch):
    """For its own reports, PyTorch reads the whole stack with each sample and each seed.

    That would take three quarters of the time of these tests.
    """
    for module in (common_utils, core):
        monkeypatch.setattr(module, "extract_test_fn", lambda: None, raising=False)
    for accelerator in (torch.cuda, torch.xpu, torch.mtia):
        if not accelerator.is_available():
            monkeypatch.setattr(accelerator, "manual_seed_all", lambda seed: None, raising=False)


def rule_name(op):
    names = (op.aten_name, op.name.replace(".", "_"))
    return next((name for name in names if name in LOWERED), op.name.rpartition(".")[2])


def is_lowered(op):
    """Whether the operator is one that has a lowering rule, or is likely made of those."""
    return rule_name(op) in LOWERED or op.name.startswith(("nn.functional", "_softmax"))


@pytest.fixture
def backend_name(where, request):
    name = "triton" if where == "cuda" else request.config.getoption("--opinfo-backend")
    if name not in BACKENDS:
        request.getfixturevalue("stand_ins")
    return name


def cases():
    for op in op_db:
        for where in ("cpu", "cuda") if is_lowered(op) else ("cpu",):
            can_run = any(op.supports_dtype(own, where) for own in DTYPES)
            if can_run and op.name not in UNDEFINED and not op.name.startswith("jiterator"):
                marks = [pytest.mark.gpu] if where == "cuda" else []
                marks += [] if is_lowered(op) else [pytest.mark.exhaustive]
                yield pytest.param(op, where, id=f"{where}-{op.formatted_name}", marks=marks)


def copies(sample, dtype=None):
    """The arguments on copies of their whole storages, which keeps strides, offsets and aliases."""
    storages = {}

    def copy(tensor):
        if tensor.layout != torch.strided or tensor.is_conj() or not tensor.numel():
            return tensor.clone()
        key = storage_of(tensor), tensor.dtype
        if key not in storages:
            flat = tensor.as_strided([key[0].nbytes() // tensor.element_size()], [1], 0)
            is_widened = dtype and (flat.is_floating_point() or flat.is_complex())
            wide = torch.promote_types(flat.dtype, dtype) if is_widened else flat.dtype
            storages[key] = flat.to(wide) if is_widened else flat.clone()
        return storages[key].as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    return tree_map_only(torch.Tensor, copy, ((sample.input, *sample.args), sample.kwargs))


def outcome(function, sample, dtype=None):
    """The result, then the arguments as the call left them."""
    args, kwargs = copies(sample, dtype)
    if dtype and getattr(kwargs.get("dtype"), "is_floating_point", False):
        kwargs["dtype"] = dtype
    if dtype:
        args = [dtype if isinstance(a, torch.dtype) and a.is_floating_point else a for a in args]
    torch.manual_seed(0)
    try:
        return tree_leaves((function(*args, **kwargs), args, kwargs))
    except Exception as error:
        return [type(error)]


def assert_same(got, want, exact, precise):
    """Close to eager, or no more than twice as far from a float64 run as eager is."""
    assert len(got) == len(want), f"{got[0]} in place of {want[0]}"
    for at, (ours, theirs) in enumerate(zip(got, want, strict=True)):
        if not isinstance(theirs, torch.Tensor):
            assert repr(ours) == repr(theirs)
            continue
        if theirs.layout == torch.strided and theirs.numel():
            assert (ours.stride(), ours.dtype) == (theirs.stride(), theirs.dtype)
        try:
            limits = {"rtol": 0, "atol": 0} if exact else {}
            torch.testing.assert_close(ours, theirs, equal_nan=True, **limits)
        except AssertionError:
            is_inexact = theirs.is_floating_point() or theirs.is_complex()
            if exact or not is_inexact or len(truth := precise()) != len(want):
                raise
            wide = torch.promote_types(theirs.dtype, torch.float64)
            errors = [
                (x.to(wide) - truth[at]).abs().nan_to_num(0, 1e300, 1e300) for x in (ours, theirs)
            ]
            if errors[0].max() > 2 * errors[1].max() or not ours.isnan().equal(theirs.isnan()):
                raise


def with_out(op):
    def call(*args, **kwargs):
        out = tree_map_only(torch.Tensor, torch.zeros_like, op(*args, **kwargs))
        return op(*args, **kwargs, out=out)

    return call


def check(function, sample, backend, numerics, fused):
    """Returns eager's outcome.

    `fused` counts the ops that ran in kernels, with 0 for the others.
    """
    with ruda_fusion.fuse(backend=backend, numerics=numerics) as context:
        got = outcome(function, sample)
    want = outcome(function, sample)
    # Some of CUDA's own backward kernels add atomically, and do not repeat their bits.
    unfused = (name for name, _ in context.stats.eager_reasons)
    repeats = backend != "triton" or not any(name.endswith("_backward") for name in unfused)
    try:
        exact = numerics == "exact" and repeats
        assert_same(got, want, exact, lambda: outcome(function, sample, torch.float64))
    except AssertionError as error:
        raise AssertionError(f"{numerics}, {function}, {sample.summary()}: {error}") from None
    assert not [reason for _, reason in context.stats.eager_reasons if "failed" in reason], sample
    for _, step in context.to_networkx().nodes(data=True):
        fused.update(op.partition(" = ")[2].partition("(")[0] for op in step["ops"])
    fused.update({name: 0 for name, _ in context.stats.eager_reasons if name not in fused})
    return want


def dtypes_of(op, where, request):
    supported = [dtype for dtype in DTYPES if op.supports_dtype(dtype, where)]
    if request.config.getoption("--exhaustive") or where == "cuda" or len(supported) < 2:
        return supported
    # Of an operator that runs in PyTorch, only the flush before it is tested, and no type matters.
    others = [random.Random(op.formatted_name).choice(supported[1:])] if is_lowered(op) else []
    return [supported[0], *others]


def samples_of(op, where, dtype, request, **options):
    """The samples that are to be tried, and the others."""
    samples = list(op.sample_inputs(where, dtype, **options))
    random.Random(f"{op.name} {dtype}").shuffle(samples)
    limit = request.config.getoption("--opinfo-samples") or len(samples)
    return samples[:limit], samples[limit:]


def has_pending_operands(sample):
    """Whether `copies` records an op for it."""
    leaves = tree_leaves((sample.input, sample.args, sample.kwargs))
    dense = (t for t in leaves if torch.is_tensor(t) and t.layout == torch.strided and t.numel())
    return any(t.dtype in (*DTYPES, torch.int64) for t in dense)


@pytest.mark.parametrize(("op", "where"), list(cases()))
def test_operator_equals_eager(op, where, backend_name, request):
    warnings.simplefilter("ignore")
    fused, spare, should_fuse = Counter(), [], False
    for dtype in dtypes_of(op, where, request):
        chosen, others = samples_of(op, where, dtype, request)
        spare += others
        should_fuse |= any(map(has_pending_operands, chosen + others))
        for sample in chosen:
            check(op, sample, backend_name, "eager", fused)
            if not is_lowered(op):
                continue
            check(op, sample, backend_name, "exact", fused)
            if op.inplace_variant and dtype is not torch.bool:
                check(op.inplace_variant, sample, backend_name, "eager", fused)
            if op.supports_out and dtype is torch.float32:
                check(with_out(op), sample, backend_name, "eager", fused)

    # A rule may refuse a sample, such as an empty one. So more are tried, until it has taken one.
    name = rule_name(op) if not re.search(WITHOUT_A_RULE, op.formatted_name) else None
    name = None if where == "cuda" and re.fullmatch(ONLY_ON_A_CPU, op.formatted_name) else name
    should_fuse |= name in LOWERED

    def has_fused():
        was_refused = name in LOWERED and fused.get(name) == 0
        return not was_refused and (fused.total() or not should_fuse)

    types = (dtype for dtype in DTYPES if op.supports_dtype(dtype, where))
    others = (sample for dtype in types for sample in op.sample_inputs(where, dtype))
    for sample in itertools.chain(spare, others):
        if has_fused():
            break
        check(op, sample, backend_name, "eager", fused)
    assert has_fused(), f"it never ran in a generated kernel: {fused}"


def with_gradients(op):
    """Only the backward pass is fused, so that it has the same operands as eager's."""

    def call(*args, **kwargs):
        with ruda_fusion.fuse(enabled=False):
            x = args[0].requires_grad_()
            others = [t for t in tree_leaves((args[1:], kwargs)) if getattr(t, "requires_grad", 0)]
            y = tree_leaves(op(*args, **kwargs))[0]
            grad = torch.randint(-99, 99, y.shape).to(y) / 32 * (1 - 0.5j if y.is_complex() else 1)
        return torch.autograd.grad(y, [x, *others], grad, allow_unused=True)

    return call


@pytest.mark.parametrize(
    ("op", "where"),
    [case for case in cases() if re.search(WITH_A_BACKWARD_RULE, case.values[0].formatted_name)],
)
def test_gradients_equal_eager(op, where, backend_name, request):
    warnings.simplefilter("ignore")
    fused, outcomes, spare = Counter(), [], []
    for dtype in op.supported_backward_dtypes(where) & {*DTYPES[:2], torch.complex64}:
        chosen, others = samples_of(op, where, dtype, request, requires_grad=True)
        spare += others
        for sample in chosen:
            for numerics in ("eager", "exact"):
                outcomes.append(check(with_gradients(op), sample, backend_name, numerics, fused))

    def has_fused():
        is_excused = where == "cuda" and re.fullmatch(GRADIENTS_ONLY_ON_A_CPU, op.formatted_name)
        return is_excused or any(count for name, count in fused.items() if name != "clone")

    while spare and not has_fused():
        outcomes.append(check(with_gradients(op), spare.pop(0), backend_name, "eager", fused))
    assert has_fused(), f"no op of the backward pass ran in a generated kernel: {fused}"
    assert any(isinstance(first, torch.Tensor) for first, *_ in outcomes), outcomes


@pytest.mark.parametrize(
    "op",
    [op for op in op_db if op.error_inputs_func and is_lowered(op)],
    ids=lambda op: op.formatted_name,
)
def test_operator_raises_as_eager(op):
    warnings.simplefilter("ignore")
    context, samples = ruda_fusion.fuse(backend="llvm"), list(op.error_inputs("cpu"))
    for bad in samples:
        with context:
            got = outcome(op, bad.sample_input)
        want = outcome(op, bad.sample_input)
        assert isinstance(got[0], type) == isinstance(want[0], type), bad.error_regex
        assert not isinstance(want[0], type) or got == want, bad.error_regex
    recorded = context.stats.fused_ops + context.stats.discarded_ops
    assert recorded or not any(has_pending_operands(bad.sample_input) for bad in samples)
