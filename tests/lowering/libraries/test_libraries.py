"""Library calls that stay pending: their order, their errors and the options that serve them."""

import tempfile
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import ruda_fusion
from ruda_fusion import compiler
from ruda_fusion.modes import background
from ruda_fusion.trace.ops import TensorArg
from ruda_fusion.trace.plan import LibraryStep
from tests.compare import check_against_eager, compare
from tests.lowering.libraries import everywhere


@pytest.fixture
def change_calls(monkeypatch):
    """A function that has every library step changed from now on, by the function that it takes."""

    def install(change):
        def changed(*arguments):
            template = make_template(*arguments)
            steps = (change(s) if isinstance(s, LibraryStep) else s for s in template.steps)
            return replace(template, steps=tuple(steps))

        monkeypatch.setattr(compiler, "make_template", changed)

    make_template = compiler.make_template
    return install


@everywhere
def test_writes_keep_their_order_around_a_pending_call(backend, whole):
    a, b = whole(16, 24), whole(24, 35)

    def program():
        x, weight = a.clone(), b.clone()
        ruda_fusion.sync()
        x[:4] += 1
        first = x @ weight
        x[2:6].neg_()
        weight.mul_(2)
        first[0] = 7
        return first + 0, x @ weight + 0, x, weight

    assert check_against_eager(program, backend, tolerance=0).eager_ops == 0


def test_gradients_pass_through_pending_calls(backend, whole):
    x, kernel, weight = whole(2, 4, 6, 6), whole(8, 4, 3, 3), whole(11, 16)

    def program():
        leaves = [t.clone().requires_grad_() for t in (x, kernel, weight)]
        hidden = F.conv2d(*leaves[:2]).clamp(-1, 1).flatten(2)
        return [g + 0 for g in torch.autograd.grad(F.linear(hidden, leaves[2]).sum(), leaves)]

    check_against_eager(program, backend, tolerance=0)


@pytest.mark.parametrize(
    "call",
    [
        lambda r: r(9, 13) @ r(11, 13),
        lambda r: r(9, 13) @ r(13, 11).float(),
        lambda r: torch.addmm(r(5), r(9, 13), r(13, 11)),
        lambda r: F.conv2d(r(2, 8, 6, 6), r(4, 7, 3, 3)),
        lambda r: F.conv2d(r(2, 8, 2, 6), r(4, 8, 3, 3)),
        lambda r: F.conv2d(r(2, 8, 6, 6), r(4, 8, 3, 3), r(5)),
        lambda r: F.conv2d(r(2, 8, 6, 6), r(4, 8, 3, 3), stride=0),
        lambda r: F.conv2d(r(2, 8, 6, 6), r(5, 4, 3, 3), groups=2),
    ],
)
def test_a_bad_call_raises_at_its_line(backend, whole, call):
    with pytest.raises(RuntimeError) as eager:
        call(whole)
    with ruda_fusion.fuse(backend=backend):
        with pytest.raises(RuntimeError) as fused:
            call(whole)
        assert str(fused.value) == str(eager.value)


@pytest.mark.parametrize(
    "change",
    [
        lambda: setattr(torch.backends.cudnn, "deterministic", False),
        lambda: setattr(torch.backends.cuda.matmul, "allow_fp16_accumulation", False),
        lambda: torch.use_deterministic_algorithms(False),
    ],
)
def test_a_call_runs_before_the_librarys_settings_change(backend, whole, change, monkeypatch):
    # Importing PyTorch's OpInfo forbids setting them.
    monkeypatch.setattr(torch.backends.m, "flags_frozen", lambda: False)
    a, b = whole(16, 24), whole(24, 35)
    with ruda_fusion.fuse(backend=backend) as fused:
        product = a @ b
        assert fused.stats.library_ops == 0
        change()
        assert fused.stats.library_ops == 1
    assert torch.equal(product, a @ b)


def test_exact_numerics_leave_the_library_its_operands(backend, whole):
    a, b = whole(16, 24), whole(24, 35)
    assert check_against_eager(lambda: a @ b, backend, numerics="exact", fuses=False).kernels == 0


def test_a_call_that_runs_out_of_memory_falls_back_to_eager(backend, whole, change_calls):
    huge = {"func": torch.ops.aten.new_empty.default, "args": (TensorArg(0), (2**58,))}
    change_calls(lambda step: step._replace(signature=replace(step.signature, **huge)))
    a, b = whole(16, 24), whole(24, 35)
    stats = check_against_eager(lambda: (a + 1) @ b + 0, backend, tolerance=0, fuses=False)
    assert stats.eager_reasons == {("add", "too little memory for the fused plan"): 2}
    assert stats.library_ops == 1


@pytest.fixture
def layers(whole):
    """A function with kernels before, between and after two calls, and one that writes an input."""
    x, w, total = whole(16, 24), whole(24, 35), whole(16, 24)

    def fn():
        hidden = ((x + 1) @ w).clamp(-2, 2)
        return total.add_((hidden @ w.t()).clamp(-1, 1)).clone(), hidden

    fn.total = total
    return fn


@pytest.mark.parametrize("option", ["verify", "background", "dry_run"])
def test_each_option_serves_a_plan_with_calls(backend, layers, option):
    before, fused = layers.total.clone(), ruda_fusion.fuse(backend=backend, **{option: True})
    with ruda_fusion.fuse(enabled=False):
        want = layers()
    for _ in range(3):
        layers.total.copy_(before)
        with fused:
            got = layers()
            ruda_fusion.sync()
            assert [t.tolist() for t in got] == [t.tolist() for t in want]
        compare(layers.total, before if option == "dry_run" else want[0], 0)
        background.worker().jobs.join()
    steps = [step for _, step in fused.to_networkx().nodes(data=True)]
    # On a GPU, reading the results adds copies that belong to no flush.
    flush = max(step["flush"] for step in steps if "flush" in step)
    last_flush = [step["kind"] for step in steps[flush:]]
    assert last_flush[0] == "kernel" and last_flush.count("library") == 2


def test_a_dump_counts_a_padded_copy_as_a_loss(backend, whole, document):
    a, b = whole(16, 24), whole(24, 35)
    with ruda_fusion.fuse(backend=backend) as fused:
        _kept = (a @ b) + 1
    padding, call, _ = document(fused)["steps"]
    assert padding["saved_bytes"] == -padding["moved_bytes"] < 0 and call["inputs"] == [0]


def test_verify_catches_a_call_that_is_given_the_wrong_operand(
    backend, layers, change_calls, monkeypatch, tmp_path
):
    def shifted(step):
        first, *rest = step.operands
        return step._replace(operands=(first._replace(strides=first.strides[1:] * 2), *rest))

    change_calls(shifted)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with pytest.raises(RuntimeError, match=r"result of mm at .*test_libraries.* differs"):
        ruda_fusion.fuse(backend=backend, verify=True)(layers)()


@pytest.mark.parametrize("backend", ["numpy", "driver"], indirect=True)
def test_a_failed_call_spoils_only_what_depends_on_it(backend, whole, change_calls):
    change_calls(lambda step: step._replace(operands=step.operands[:1] * 2))
    x, w = whole(16, 24), whole(24, 35)
    with ruda_fusion.fuse(backend=backend, lines=True):
        before = x + 1
        failed = (before @ w) * 2
        after = w.float().cumsum(0)
    compare((before, after), (x + 1, w.float().cumsum(0)), 0)
    with pytest.raises(RuntimeError, match=r"(?s)be multiplied.*mm, recorded at .*test_libraries"):
        failed.tolist()


def test_a_long_chain_of_calls_is_flushed_on_the_way(backend, whole, set_limit):
    set_limit("MAX_PENDING_LIBRARY_CALLS", 3)
    x, identity = whole(9, 13), torch.eye(13).to(whole(1))
    with ruda_fusion.fuse(backend=backend) as fused:
        y = x
        for _ in range(7):
            y = y @ identity
        assert fused.stats.library_ops == 6
    assert torch.equal(y, x)


@pytest.mark.gpu
@pytest.mark.parametrize("bias_batch", [1, 96])
@pytest.mark.parametrize("scale", [None, 0.3])
def test_attention_over_short_windows_gets_a_padded_bias(bias_batch, scale, document):
    query, key, value = torch.randn(3, 96, 49, 6, 32, device="cuda").bfloat16().transpose(2, 3)
    bias = torch.randn(bias_batch, 6, 49, 49, device="cuda").bfloat16()
    bias[:, 0, 3] = bias[:, 1, :, 7] = -torch.inf

    def attend(*operands):
        return F.scaled_dot_product_attention(*operands[:3], operands[3] * 2, scale=scale)

    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        with ruda_fusion.fuse() as fused:
            got = attend(query, key, value, bias)
        eager = attend(query, key, value, bias)
    want = attend(*(x.double() for x in (query, key, value, bias)))
    assert got.stride() == eager.stride()
    assert torch.equal(got.isnan(), eager.isnan())
    assert (got - want).abs().max() <= 2 * (eager - want).abs().max()
    first, second = document(fused)["steps"]
    assert "attention" in first["name"] and second["kind"] == "library"


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_attention_of_a_row_that_the_least_number_masks_is_eagers(dtype):
    query, key, value = torch.randn(3, 96, 6, 49, 32, device="cuda").to(dtype)
    bias = torch.zeros(96, 1, 49, 49, dtype=dtype, device="cuda")
    bias[:, :, 3] = torch.finfo(dtype).min
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        with ruda_fusion.fuse():
            got = F.scaled_dot_product_attention(query, key, value, bias)
        compare(got, F.scaled_dot_product_attention(query, key, value, bias), 2e-2)
