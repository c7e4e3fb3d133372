"""What fuses with what: results equal eager's, from the number of kernels that they should take."""

import logging

import pytest
import torch
import torch.nn.functional as F

import ruda_fusion
from benchmarks import kernels
from ruda_fusion import compiler
from ruda_fusion.passes import PIPELINE, order_loops
from ruda_fusion.symbolic import nesting
from tests.compare import check_against_eager, compare

# For tests that look for a call in a kernel's source, which in LLVM's IR is inlined.
read_as_python = pytest.mark.parametrize(
    "backend", ["numpy", pytest.param("triton", marks=pytest.mark.gpu)], indirect=True
)

pytestmark = pytest.mark.usefixtures("fresh_plans")


@pytest.fixture
def x(device):
    return torch.randn(12, 20, generator=torch.Generator().manual_seed(1)).to(device)


def test_a_chain_is_one_kernel(backend, x):
    stats = check_against_eager(lambda: torch.sigmoid(x * 2 + x[0]).relu() - 1, backend)
    assert (stats.kernels, stats.fused_ops, stats.eager_ops) == (1, 5, 0)


def test_several_outputs_share_a_kernel(backend, x):
    def fn():
        shared = x.exp()
        return shared, shared + 1, (shared * x).half(), shared > 1

    stats = check_against_eager(fn, backend)
    assert (stats.kernels, stats.fused_ops, stats.eager_ops) == (1, 5, 0)


def test_intermediate_values_are_not_stored(backend, x, document):
    with ruda_fusion.fuse(backend=backend) as context:
        y = ((x + 1) * 2 - 3).abs()
    compare(y, ((x + 1) * 2 - 3).abs(), tolerance=0)
    (kernel,) = document(context)["kernels"]
    assert "buf1" in kernel["source"]
    assert "buf2" not in kernel["source"]


def test_dead_code_is_discarded(backend, x):
    def fn():
        (x.sin() + 1).cos()
        return x * 2

    stats = check_against_eager(fn, backend)
    assert (stats.kernels, stats.fused_ops, stats.discarded_ops) == (1, 1, 3)


def test_nothing_runs_when_nothing_is_kept(backend, x):
    with ruda_fusion.fuse(backend=backend) as context:
        (x + 1).mul_(2).sum()
    assert (context.stats.kernels, context.stats.discarded_ops) == (0, 3)


def test_an_overwritten_value_is_discarded(backend, x):
    stats = check_against_eager(lambda: x.sin().copy_(x * 2), backend)
    assert (stats.kernels, stats.fused_ops, stats.discarded_ops) == (1, 2, 1)


def sources(document, context):
    return [kernel["source"] for kernel in document(context)["kernels"]]


@read_as_python
def test_common_subexpressions_are_computed_once(backend, x, document):
    with ruda_fusion.fuse(backend=backend) as context:
        a, b = x.cos() + x.cos(), x.cos()
    compare((a, b), (x.cos() + x.cos(), x.cos()))
    assert a.data_ptr() != b.data_ptr()
    (source,) = sources(document, context)
    assert source.count(".cos(") == 1


LAYOUTS = {
    "transposed copy": lambda x: x.t().contiguous(),
    "copies of copies": lambda x: x.t().contiguous().clone().t().contiguous(),
    "reshape that copies": lambda x: x.t().reshape(8, 30),
    "slices": lambda x: x[1::2, 3:-2].clone(),
    "expand": lambda x: x[:, None].expand(-1, 3, -1).contiguous(),
    "diagonal": lambda x: x.diagonal(2).clone(),
    "unfold": lambda x: x.unfold(1, 4, 2).contiguous(),
    "cat of rows": lambda x: torch.cat([x, -x[:5], x[:0]]),
    "cat of columns": lambda x: torch.cat([x[:, 7:], x, x[:, :1]], 1),
    "stack": lambda x: torch.stack([x, -x, x.abs()], -1),
    "constant pad": lambda x: F.pad(x, (1, 2, 3, -1), value=7.0),
    "reflect pad": lambda x: F.pad(x[None], (2, 3, 1, 4), "reflect"),
    "replicate pad": lambda x: F.pad(x[None], (2, 3, 1, 4), "replicate"),
    "roll": lambda x: x.roll((5, -3), (0, 1)),
    "flat roll": lambda x: x.roll(7),
    "flip": lambda x: x.flip(0, 1),
    "repeat": lambda x: x.repeat(2, 1, 3),
    "pixel shuffle": lambda x: F.pixel_shuffle(x.view(1, 12, 4, 5), 2),
    "pixel unshuffle": lambda x: F.pixel_unshuffle(x[None], 2),
    "triangles": lambda x: x.tril(1) - x.triu(-2),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_layout_op_joins_its_producer_and_its_consumer(backend, x, name):
    stats = check_against_eager(lambda: LAYOUTS[name](x * 2) + 1, backend, tolerance=0)
    assert (stats.kernels, stats.eager_ops) == (1, 0)


WRITES = {
    "slice": lambda y: y[2:5, 1:].mul_(3),
    "assigned sum": lambda y: y.__setitem__(slice(2, 5), y[2:5].add_(1)),
    "transpose": lambda y: y.t()[3].fill_(7),
    "diagonal": lambda y: y.diagonal().zero_(),
    "out": lambda y: torch.neg(y[:6], out=y[6:]),
    "mask": lambda y: y.masked_fill_(y > 0, -1.0),
}


@pytest.mark.parametrize("name", WRITES)
def test_a_write_through_a_view_joins_the_base(backend, x, name):
    def fn():
        y = x + 1
        WRITES[name](y)
        return y * 2

    stats = check_against_eager(fn, backend, tolerance=0)
    assert (stats.kernels, stats.eager_ops) == (1, 0)


def test_writes_to_an_input_are_one_kernel(backend, x):
    y, want = x.clone(), x.clone()
    with ruda_fusion.fuse(backend=backend) as context:
        y[::2].mul_(2).add_(1).relu_()
    want[::2].mul_(2).add_(1).relu_()
    compare(y, want, tolerance=0)
    assert (context.stats.kernels, context.stats.eager_ops) == (1, 0)


def read_then_overwrite(y):
    before = y * 2
    y.add_(1)
    return before, y * 2


def shift(y):
    y[1:] = y[:-1] + 1


def transpose(y):
    y.copy_(y.t() * 1)


def reverse(y):
    y.copy_(y.flip(0, 1))


def swap(y):
    first = y[0].clone()
    y[0] = y[-1]
    y[-1] = first


def subtract_own_row(y):
    y -= y[0].clone()


def subtract_own_maximum(y):
    y -= y.amax(0)


def stencil(y):
    for _ in range(3):
        y[1:-1, 1:-1] = y[2:, 1:-1] + y[1:-1, :-2]


@pytest.mark.parametrize(
    "backend",
    ["numpy-small", "interpreter-small", pytest.param("triton", marks=pytest.mark.gpu)],
    indirect=True,
)
@pytest.mark.parametrize(
    "hazard",
    [
        read_then_overwrite,
        shift,
        transpose,
        reverse,
        swap,
        subtract_own_row,
        subtract_own_maximum,
        stencil,
    ],
)
def test_no_tile_reads_what_another_has_overwritten(backend, device, hazard):
    # On a GPU, more tiles than run at once.
    side = 2048 if device == "cuda" else 11
    y = torch.randn(side, side, device=device)
    want = y.clone()
    with ruda_fusion.fuse(backend=backend) as context:
        got = hazard(y)
    compare((got, y), (hazard(want), want), tolerance=0)
    assert context.stats.kernels > 0
    assert context.stats.eager_ops == 0


def test_a_library_call_splits_a_chain(backend, x):
    def fn():
        a = x + 1
        return (a @ x.t()).relu() + a[:, :12]

    stats = check_against_eager(fn, backend)
    assert (stats.kernels, stats.library_ops, stats.eager_ops) == (2, 1, 0)


def test_kernels_do_not_merge_around_one_that_runs_between_them(backend, device):
    x = torch.randn(20, 20, device=device)

    def fn():
        first = x.softmax(1)
        return first, first + first.t().cumsum(1).amax(1, keepdim=True)

    stats = check_against_eager(fn, backend)
    assert 2 <= stats.kernels <= 3
    assert stats.eager_ops == 0


@read_as_python
def test_only_a_cheap_producer_is_recomputed_under_a_broadcast(backend, device, document):
    row, wide = torch.rand(4096, device=device), torch.rand(4096, 1, device=device)

    def expensive():
        value = row
        for _ in range(12):
            value = value.sin().erf()
        return value + wide

    with ruda_fusion.fuse(backend=backend) as context:
        got = expensive()
    compare(got, expensive())
    producer, consumer = sources(document, context)
    assert "sin(" in producer
    assert "sin(" not in consumer
    assert check_against_eager(lambda: -row + wide[:512], backend).kernels == 1


def test_a_scalar_read_leaves_other_chains_pending(backend, x):
    with ruda_fusion.fuse(backend=backend) as context:
        other = x * 2 + 1
        count = (x > 0).sum().item()
        assert (context.stats.kernels, context.stats.fused_ops) == (1, 2)
        other = other.relu()
    compare((count, other), ((x > 0).sum().item(), (x * 2 + 1).relu()), tolerance=0)
    assert (context.stats.kernels, context.stats.fused_ops) == (2, 5)


def test_a_value_made_from_nothing_is_carried_and_never_stored(backend, x, device, document):
    def fn():
        mask = torch.arange(20.0, device=device) < 7
        first = (x * mask) @ x.t()
        return first, x.masked_fill(mask, 0)

    with ruda_fusion.fuse(backend=backend) as context:
        got = fn()
    compare(got, fn())
    assert (context.stats.kernels, context.stats.fused_ops) == (2, 4)
    # Each kernel touches x and its own result.
    assert not any("buf2" in source for source in sources(document, context))


def test_a_carried_value_can_be_read_and_written_later(backend, x, device):
    def fn():
        steps, ones = torch.arange(20.0, device=device), torch.ones(20, device=device)
        total = (x * steps + ones).amax().item()
        ones[3:].add_(steps[3:])
        return total, steps, ones

    assert check_against_eager(fn, backend, tolerance=0).eager_ops == 0


def test_each_pass_is_logged(backend, device, caplog):
    x = torch.randn(7, 3, device=device)
    with caplog.at_level(logging.DEBUG, "ruda_fusion.passes"):
        check_against_eager(lambda: x.cos().t().sum(1), backend)
    printed = [message.partition(":\n") for message in caplog.messages]
    names = ["lowering", *(step.__name__ for step in PIPELINE)]
    assert [head for head, _, _ in printed] == [f"after {name}" for name in names]
    assert all("cos" in graph for _, _, graph in printed)


# What each workload's `sized` returns here, and the most kernels that it may take.
WORKLOADS = {
    "bias_gelu": ((48, 256), 1),
    "swiglu": (4, 1),
    "transpose_add": ((96, 160), 1),
    "odd_permute": (1, 1),
    "image_normalize": (2, 1),
    "rope": ((2, 16), 2),
    "shifted_windows": (2, 1),
    "pixel_shuffle": ((2, 8), 1),
    "dequantize_int4": (32, 1),
    "heat_step": (130, 1),
    "box_iou": (200, 2),
    "add_rmsnorm": (16, 1),
    "channel_layernorm": (2, 1),
    "masked_softmax": ((1, 2), 1),
    # With fewer rows, a GPU splits each of them.
    "cross_entropy": (256, 2),
    "layernorm_backward": (32, 2),
    # One for each parameter.
    "adam_loop": (16, 24),
}


@pytest.mark.parametrize("name", kernels.KERNELS)
def test_workload(backend, device, name, monkeypatch):
    size, most = WORKLOADS[name]
    monkeypatch.setattr(kernels, "sized", lambda *args, **kwargs: size)

    def build():
        torch.manual_seed(0)
        return kernels.KERNELS[name](device)

    fn, args = build()
    with ruda_fusion.fuse(backend=backend) as context:
        got = fn(*args)
    fn, args = build()
    # In bf16 a reduction's last bit changes the rounding of all that is computed from it.
    rounded_twice = device == "cuda" and name in ("add_rmsnorm", "layernorm_backward")
    compare(got, fn(*args), tolerance=2**-6 if rounded_twice else None)
    assert 1 <= context.stats.kernels <= most
    assert context.stats.eager_ops == 0


def test_repeated_reshapes_keep_indices_shallow(monkeypatch):
    depths = []
    optimise = compiler.optimise

    def measured(graph, target):
        graph = optimise(graph, target)
        depths.extend(nesting(index) for kernel in graph.kernels for index in kernel.indices)
        return graph

    def scramble(x):
        for _ in range(6):
            x = x.transpose(1, 3).reshape(x.shape) + 1
        return x

    monkeypatch.setattr(compiler, "optimise", measured)
    check_against_eager(lambda: scramble(torch.randn(8, 16, 10, 14)), "numpy")
    assert max(depths) <= 6


@pytest.mark.parametrize("backend", ["numpy-small", "interpreter-small"], indirect=True)
def test_a_pass_that_stops_short_loses_no_kernel(backend, monkeypatch):
    def exhausted(*_):
        return next(iter(()))

    monkeypatch.setitem(order_loops.__globals__, "_order", exhausted)
    x = torch.randn(7, 11, 13)
    with pytest.raises((StopIteration, RuntimeError)), ruda_fusion.fuse(backend=backend):
        ruda_fusion.sync(x.sinh().cosh())


@pytest.mark.parametrize("backend", ["llvm-small", "numpy-small"], indirect=True)
def test_a_kernel_reads_around_a_partial_write_that_it_does_not_store(backend):
    row = torch.tensor([[0.0, 2, 0, -1, 3, 0]], dtype=torch.float64)

    def fn():
        rows = row.expand(2, 1, 6)
        peak, flags = rows.amax([2, 0], True), rows.all(1, True)
        flags[:, :, 5:].copy_(peak)
        return peak, torch.cat([flags, flags.flip(1)], 1)

    assert check_against_eager(fn, backend).eager_ops == 0
