"""Matmul and convolution as nodes of the graph: their layouts, and the kernels around them."""

import itertools
import tempfile
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import ruda_fusion
from ruda_fusion import compiler
from ruda_fusion.lowering import inference
from ruda_fusion.lowering.ops import libraries
from ruda_fusion.modes import background
from ruda_fusion.trace.ops import TensorArg
from ruda_fusion.trace.plan import LibraryStep, Plan
from tests.compare import check_against_eager, compare

everywhere = pytest.mark.parametrize(
    "backend", ["llvm", "driver", pytest.param("triton", marks=pytest.mark.gpu)], indirect=True
)


@pytest.fixture(autouse=True)
def _at_any_size(monkeypatch, set_features):
    """Calls are deferred however small they are, and on a CPU too."""
    set_features(matmul_prefers_aligned_rows=True, convolution_prefers_channels_last=True)
    for name in ("MIN_OPERATIONS", "MIN_ODD_INTENSITY", "MIN_EVEN_INTENSITY"):
        monkeypatch.setattr(libraries, name, 0)
    monkeypatch.setattr("ruda_fusion.compiler._inferrer", inference.OpInferrer())


@pytest.fixture
def whole(device):
    """Small whole numbers, whose sums are exact in any order."""
    return lambda *shape, dtype=torch.bfloat16: torch.randint(-2, 3, shape, device=device).to(dtype)


@pytest.fixture
def seen(monkeypatch):
    """For each library step that was compiled, the strides of its operands."""

    def noting(trace, *rest):
        template = make_template(trace, *rest)
        numbers = Plan.of(template, trace).numbers
        for step in template.library_steps:
            calls.append([[numbers[at] for at in view.strides] for view in step.operands])
        return template

    calls, make_template = [], compiler.make_template
    monkeypatch.setattr(compiler, "make_template", noting)
    return calls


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


def transposed(t):
    return t.mT.contiguous().mT


@everywhere
@pytest.mark.parametrize("sizes", [(16, 24, 35), (16, 21, 32), (19, 24, 32), (7, 10, 13)], ids=str)
def test_a_product_of_any_layout_equals_eagers(backend, whole, sizes):
    m, k, n = sizes
    for left, right in itertools.product([torch.clone, transposed], repeat=2):
        a, b, bias = left(whole(m, k)), right(whole(k, n)), whole(n)
        stats = check_against_eager(
            lambda a=a, b=b, bias=bias: [a @ b + 0, torch.addmm(bias, a + 1, b) + 0],
            backend,
            tolerance=0,
        )
        assert (stats.library_ops, stats.eager_ops) == (2, 0)


def test_the_library_gets_aligned_rows_and_no_copy_is_left(backend, whole, seen, document):
    x, weight = whole(2, 16, 21), whole(2, 21, 35)
    with ruda_fusion.fuse(backend=backend) as fused:
        got = ((x + 1) @ (weight * 2)).float().sum(-1)
    compare(got, ((x + 1) @ (weight * 2)).float().sum(-1), 0)
    assert seen == [[[16 * 24, 24, 1], [24 * 40, 40, 1]]]
    steps = [step["name"] for step in document(fused)["steps"]]
    assert steps[-2:] == ["bmm", "fused_bmm_to_copy_sum"]
    assert all("add" in name or "mul" in name for name in steps[:-2])


@everywhere
@pytest.mark.parametrize("layout", [torch.clone, transposed])
def test_a_large_padded_result_is_never_held_twice(backend, whole, layout, monkeypatch, document):
    monkeypatch.setattr(libraries, "MIN_SLABBED_BYTES", 0)
    monkeypatch.setattr(libraries, "SLABS", 4)
    b, bias = whole(24, 35), whole(35)
    for rows in (1025, 2001, 2050, 3071):
        a = layout(whole(rows, 24))
        with ruda_fusion.fuse(backend=backend) as fused:
            got = torch.addmm(bias, a, b)
            top = got.amax(1)
        compare((got, top), (want := torch.addmm(bias, a, b), want.amax(1)), 0)
    kinds = "".join(step["kind"][0] for step in document(fused)["steps"])
    assert "lklklklk" in kinds


def test_one_matrix_for_a_whole_batch_is_padded_once(backend, whole, seen):
    weight, x = whole(16, 21), whole(3, 21, 8)
    for batch in (x, x[:2]):
        check_against_eager(
            lambda b=batch: torch.bmm(weight.expand(len(b), -1, -1), b) + 0, backend, tolerance=0
        )
    assert [left for left, _ in seen] == [[0, 24, 1]] * 2


def test_an_aligned_product_runs_at_once(backend, whole, seen):
    a, b = whole(16, 24), whole(24, 32)
    assert check_against_eager(lambda: (a + 1) @ b + 0, backend, tolerance=0).library_ops == 1
    assert not seen


def test_padding_spreads_no_infinity(backend, whole):
    a, b = whole(9, 13), whole(13, 11)
    a[2, -1] = b[0, 3] = torch.inf
    check_against_eager(lambda: a @ b + 0, backend, tolerance=0)


def test_new_sizes_reuse_the_plan(backend, whole):
    compiled = []
    for rows in (16, 48, 80, 112, 144):
        a, b = whole(rows, 24), whole(24, 35)
        stats = check_against_eager(lambda a=a, b=b: (a @ b).relu() + 0, backend, tolerance=0)
        compiled.append(stats.compiled)
    assert compiled[-2:] == [0, 0]


CONVOLUTIONS = {
    "plain": ((2, 8, 9, 10), (16, 8, 3, 3), {"padding": 1}),
    "strided": ((2, 3, 12, 11), (8, 3, 5, 3), {"stride": (2, 3), "padding": (2, 0)}),
    "dilated": ((1, 4, 9, 9), (4, 4, 3, 3), {"dilation": 2}),
    "pointwise": ((2, 8, 5, 6), (12, 8, 1, 1), {}),
    "line": ((2, 8, 11), (16, 8, 3), {"padding": 2, "stride": 2}),
    "grouped line": ((2, 8, 11), (6, 4, 5), {"groups": 2}),
    "grouped": ((2, 8, 7, 7), (12, 4, 3, 3), {"groups": 2}),
    "to one pixel": ((3, 8, 3, 3), (4, 8, 3, 3), {}),
    "to one channel": ((2, 8, 5, 5), (1, 8, 3, 3), {}),
    "volume": ((2, 4, 5, 6, 7), (8, 4, 3, 3, 3), {"padding": 1}),
}


def channels_last(x):
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


@everywhere
@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_a_convolution_keeps_eagers_values_and_strides(backend, whole, name):
    shape, window, options = CONVOLUTIONS[name]
    convolve, layouts = getattr(F, f"conv{len(shape) - 2}d"), [torch.clone, channels_last]
    for own, weights, biased in itertools.product(layouts, layouts, [False, True]):
        x, weight = own(whole(*shape)), weights(whole(*window))
        args = weight, whole(window[0]) if biased else None
        stats = check_against_eager(
            lambda x=x, args=args: convolve(x + 1, *args, **options) + 0, backend, tolerance=0
        )
        assert (stats.library_ops, stats.eager_ops) == (1, 0)


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["tf32", "ieee"])
def test_fp32_is_channels_last_only_where_eager_uses_tf32(precision, seen, monkeypatch):
    monkeypatch.setattr(torch.backends.m, "flags_frozen", lambda: False)
    monkeypatch.setattr(torch.backends.cudnn.conv, "fp32_precision", precision)
    for channels, side, width in itertools.product((4, 16, 64, 256), (14, 56), (3, 7)):
        ruda_fusion.context.engine.forget_plans()
        shapes = (4, channels, side, side), (64, channels, width, width), (64,)
        operands = [torch.randn(shape, device="cuda") for shape in shapes]
        with ruda_fusion.fuse():
            got = F.conv2d(*operands)
        want, eager = F.conv2d(*(own.double() for own in operands)), F.conv2d(*operands)
        assert (got - want).norm() <= 2 * (eager - want).norm()
    assert any(image[1] == 1 for image, _ in seen) == (precision == "tf32")


@pytest.mark.parametrize(
    "backend", ["interpreter", pytest.param("triton", marks=pytest.mark.gpu)], indirect=True
)
@pytest.mark.parametrize(
    ("shape", "window", "options"),
    [
        ((2, 12, 45), (18, 4, 36), {"groups": 3, "padding": 18}),
        ((1, 3, 150), (70, 3, 48), {"stride": 5}),
    ],
)
def test_a_wide_window_in_one_dimension_is_generated(backend, whole, shape, window, options):
    x, weight, bias = whole(*shape), whole(*window), whole(window[0])
    stats = check_against_eager(
        lambda: F.conv1d(x, weight, bias, **options) + 0, backend, tolerance=0
    )
    assert (stats.library_ops, stats.eager_ops) == (0, 0)


@everywhere
@pytest.mark.parametrize("name", ["plain", "strided", "pointwise", "grouped", "to one channel"])
def test_the_gradients_of_a_convolution_are_channels_last_too(backend, whole, seen, name):
    shape, window, options = CONVOLUTIONS[name]
    operands = whole(*shape), whole(*window), whole(window[0])
    grad = whole(*F.conv2d(*operands, **options).shape)

    def gradients(wanted):
        leaves = [own.detach().requires_grad_(at in wanted) for at, own in enumerate(operands)]
        result = F.conv2d(*leaves, **options)
        return [own + 0 for own in torch.autograd.grad(result, [leaves[at] for at in wanted], grad)]

    for wanted in (0, 1, 2), (0,), (1,), (2,):
        check_against_eager(lambda wanted=wanted: gradients(wanted), backend, tolerance=0)
    images = [strides[1] for strides in seen if len(strides) == 3]
    assert len(images) == 4 and all(strides[1] == 1 for strides in images)


class Bottleneck(nn.Module):
    def __init__(self, width):
        super().__init__()
        sizes = [(width, 8, 1), (8, 8, 3), (8, width, 1)]
        self.layers = nn.ModuleList(
            nn.Sequential(nn.Conv2d(a, b, k, padding=k // 2), nn.BatchNorm2d(b))
            for a, b, k in sizes
        )

    def forward(self, x):
        first, second, third = self.layers
        y = third(second(first(x).relu()).relu())
        y += x
        return y.relu_()


@everywhere
def test_one_kernel_follows_each_convolution_of_a_residual_network(backend, device, document):
    net = nn.Sequential(nn.Conv2d(4, 16, 3), nn.ReLU(), *(Bottleneck(16) for _ in range(3)))
    net = net.to(device, torch.float16).eval()
    x = torch.randn(4, 4, 14, 14, device=device).half()
    with torch.no_grad():
        with ruda_fusion.fuse(backend=backend) as fused:
            got = net(x)
        compare(got, net(x), 5e-3)
    assert (fused.stats.library_ops, fused.stats.eager_ops) == (10, 0)
    steps = document(fused)["steps"]
    calls = [at for at, step in enumerate(steps) if step["kind"] == "library"]
    assert len([step for step in steps if set(step["inputs"]) & set(calls)]) == 10
    # The rest repack the image and the four weights that have windows.
    assert fused.stats.kernels <= 15


def test_every_convolution_of_a_chain_gets_channels_last(backend, whole, seen):
    x, wide, narrow = whole(2, 8, 6, 6), whole(16, 8, 3, 3), whole(8, 16, 1, 1)
    check_against_eager(
        lambda: F.conv2d(F.conv2d(x, wide).sign(), narrow) + 0, backend, tolerance=0
    )
    assert [image[1] for image, _ in seen] == [1, 1]


@everywhere
@pytest.mark.parametrize(
    ("filters", "window"), [(2, (3,)), (21, (1, 1)), (1, (3, 3)), (21, (1, 3, 2))], ids=str
)
def test_filters_are_padded_to_whole_vectors(backend, whole, monkeypatch, window, filters):
    def noting(trace, *rest):
        template = make_template(trace, *rest)
        numbers = Plan.of(template, trace).numbers
        counts.extend(numbers[step.results[0].shape[1]] for step in template.library_steps)
        return template

    counts, make_template = [], compiler.make_template
    monkeypatch.setattr(compiler, "make_template", noting)
    x, weight, bias = whole(2, 8, *[5] * len(window)), whole(filters, 8, *window), whole(filters)
    x[0, 0], weight[:, 0], convolve = torch.inf, 1, getattr(F, f"conv{len(window)}d")
    check_against_eager(lambda: convolve(x + 1, weight, bias) + 0, backend, tolerance=0)
    assert counts == [8 if filters < 8 else 24]


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(4, 64, 192, 192), (3, 40, 131, 170)], ids=str)
@pytest.mark.parametrize("norm", [nn.InstanceNorm2d, nn.BatchNorm2d])
def test_a_large_norm_after_a_convolution(shape, norm):
    x = torch.randint(-2, 3, shape, device="cuda").half()
    weight = torch.randint(-2, 3, (shape[1], shape[1], 3, 3), device="cuda").half()
    layer = norm(shape[1], track_running_stats=False, affine=False)
    stats = check_against_eager(lambda: layer(F.conv2d(x, weight).float()), "triton")
    assert (stats.library_ops, stats.eager_ops) == (1, 0)


def test_a_lone_pointwise_convolution_is_not_transposed(backend, whole):
    x, weight = whole(2, 8, 4, 6), whole(16, 8, 1, 1)
    assert check_against_eager(lambda: F.conv2d(x, weight), backend, fuses=False).kernels == 0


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


def test_each_filter_is_repacked_just_before_its_call(backend, whole, document):
    """The first call's operand shares a kernel with a late op. No other filter waits for that."""
    x, weights = whole(2, 8, 6, 6), [whole(8, 8, width, 1) for width in (3, 5, 7, 11)]
    with ruda_fusion.fuse(backend=backend) as fused:
        y = x
        for weight in weights:
            y = F.conv2d(y, weight, padding=(weight.shape[2] // 2, 0)).sign()
        _kept = y, x.movedim(1, -1).contiguous()
    kinds = "".join(step["kind"][0] for step in document(fused)["steps"])
    assert kinds.index("l") <= 2, kinds
