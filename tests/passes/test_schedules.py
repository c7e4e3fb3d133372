"""Each rule of the scheduler, by its mark on the generated code, on a program that equals eager."""

import dataclasses
import math
import re
import types
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

import ruda_fusion
from ruda_fusion import context
from ruda_fusion.codegen.triton import TritonBackend
from ruda_fusion.codegen.triton.helpers import portable
from ruda_fusion.codegen.triton.toolchain import compile_for_cuda, compile_for_rocm
from ruda_fusion.lowering.ops import reductions
from ruda_fusion.passes.tiles.neighbours import neighbours
from tests.codegen.test_triton import widths
from tests.compare import compare

pytestmark = pytest.mark.usefixtures("fresh_plans")

pytest.importorskip("triton")

# Enough elements to be worth scheduling.
MANY = 2**14 + 2**10
# Of the GPUs that have least.
SHARED_BYTES = 99 * 1024


@pytest.fixture
def kernels_of(stand_ins, monkeypatch, request):
    """A function that checks `fn()` against eager. Each source that it returns has its `ptx`."""
    interpreter, built = stand_ins["interpreter"], []
    build = interpreter.build
    monkeypatch.setattr(interpreter, "build", lambda s, device: built.extend(s) or build(s, device))

    def run(fn, tolerance=None, **options):
        built.clear()
        with ruda_fusion.fuse(backend="interpreter", **options):
            got = fn()
        compare(got, fn(), tolerance)
        for source in built:
            object.__setattr__(source, "ptx", interpreter.ptx[source.text])
            if request.config.getoption("--exhaustive"):
                for_amd = replace(source, text=portable(source.text))
                assert compile_for_rocm(for_amd, "gfx942").image.startswith(b"\x7fELF")
        return list(built)

    return run


def pixels(*shape):
    return torch.randint(0, 256, shape, dtype=torch.uint8)


def test_16_bit_arithmetic_is_not_widened(kernels_of):
    a, b = torch.randn(2, 2048).bfloat16()
    (kernel,) = kernels_of(lambda: a * b + a, tolerance=0)
    assert "bf16x2" in kernel.ptx
    assert ".f32" not in kernel.ptx


def test_a_stack_of_formulas_leaves_no_selection(kernels_of):
    x = torch.randn(MANY, 3)
    (kernel,) = kernels_of(lambda: torch.stack([x[:, 0] + x[:, 1], -x[:, 2], x.sum(1)], 1))
    assert "tl.where" not in kernel.text
    assert kernel.text.count("tl.store") == 1


def test_a_tiny_row_is_computed_once_and_moved_as_a_vector(kernels_of):
    x = torch.randn(MANY, 8).bfloat16()
    (kernel,) = kernels_of(lambda: x.softmax(1))
    assert kernel.text.count("= quick_exp(") == 8
    assert widths(kernel.ptx, "ld") == widths(kernel.ptx, "st") == {128}


def test_interleaved_bytes_are_loaded_as_words(kernels_of):
    image = pixels(2, 96, 96, 3)
    (kernel,) = kernels_of(lambda: image.permute(0, 3, 1, 2).half().contiguous(), tolerance=0)
    assert min(widths(kernel.ptx, "ld") | widths(kernel.ptx, "st")) >= 32
    assert not re.search(r"cvt\.rn\.f32\.[us]", kernel.ptx)


def test_interleaved_bytes_are_stored_as_words(kernels_of):
    image = pixels(4 * MANY, 3)
    (kernel,) = kernels_of(lambda: image.flip(1) + 1)
    assert min(widths(kernel.ptx, "ld") | widths(kernel.ptx, "st")) >= 32


def test_a_stencil_keeps_vector_loads_and_shares_rows(kernels_of):
    def step():
        out = u.clone()
        out[1:-1, 1:-1] = u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 1:-1]
        return out

    u = torch.randn(24, 1024)
    (kernel,) = kernels_of(step, tolerance=0)
    assert widths(kernel.ptx, "ld") == {128}
    assert "tl.arange(0, 4)[:, None]" in kernel.text


def test_an_outer_product_loads_its_columns_once_for_many_rows(kernels_of):
    a, b = torch.rand(64, 1), torch.rand(1024)
    (kernel,) = kernels_of(lambda: a * (b * 2 + 1).abs().sqrt())
    assert "tl.arange(0, 8)[:, None]" in kernel.text


@pytest.mark.parametrize("shape", [(2**18 + 3,), (257, 1021)], ids=str)
def test_only_the_last_tile_of_an_odd_stream_is_masked(kernels_of, shape):
    x = torch.randn(shape).bfloat16()
    row = x[-1].clone()
    (kernel,) = kernels_of(lambda: x + row, tolerance=0)
    assert 128 in widths(kernel.ptx, "ld") & widths(kernel.ptx, "st")


def test_a_row_of_96_is_three_of_32(kernels_of):
    x = torch.randn(256, 96)
    (kernel,) = kernels_of(lambda: F.layer_norm(x, [96]))
    assert kernel.text.count("tl.load") == 3
    assert "_inside" not in kernel.text


@pytest.mark.parametrize("shape", [(3, 127, 131), (127, 521)], ids=str)
def test_threads_lie_along_odd_columns(kernels_of, shape):
    x = torch.randn(shape).bfloat16()
    (kernel,) = kernels_of(lambda: x.amax(-2))
    # Along the reduced axis, each result would take five.
    assert kernel.ptx.count("shfl.sync") <= 5


def test_large_windows_are_summed_within_a_thread(kernels_of, stand_ins, monkeypatch):
    backend = stand_ins["interpreter"]
    monkeypatch.setattr(backend, "target", dataclasses.replace(backend.target, parallel_tiles=1))
    x = torch.randn(1, 1, 33, 40)
    (kernel,) = kernels_of(lambda: F.avg_pool2d(x, 7, 1, 3))
    assert "tl.reduce" not in kernel.text


def test_column_sums_grow_beside_whole_rows(kernels_of):
    x = torch.rand(8192, 64)
    first, _ = kernels_of(lambda: ((y := x - x.amax(1, keepdim=True)), y.sum(0)))
    assert "num_stages=3" in first.text


@pytest.fixture
def few_tiles_are_enough(stand_ins, monkeypatch):
    target = dataclasses.replace(stand_ins["interpreter"].target, parallel_tiles=16)
    monkeypatch.setattr(stand_ins["interpreter"], "target", target)


@pytest.mark.usefixtures("few_tiles_are_enough")
def test_loads_ahead_fit_in_shared_memory(kernels_of):
    def rows_and_columns():
        x = a + b + c + d
        return (y := x - x.amax(1, keepdim=True)), y.amin(0)

    a, b, c, d = (torch.rand(512, 512) for _ in range(4))
    first, *_ = kernels_of(rows_and_columns, tolerance=0)
    assert "num_stages" in first.text
    assert compile_for_cuda(first, 86).shared_bytes <= SHARED_BYTES


@pytest.mark.usefixtures("few_tiles_are_enough")
def test_a_transpose_of_mixed_widths_fits_in_shared_memory(kernels_of, stand_ins, monkeypatch):
    interpreter, seen = stand_ins["interpreter"], []
    emit = interpreter.emit
    monkeypatch.setattr(interpreter, "emit", lambda *args: seen.append(args[1]) or emit(*args))
    narrow, wide = pixels(512, 512), torch.randn(512, 512).double()
    (kernel,) = kernels_of(lambda: narrow + wide.t(), tolerance=0)
    assert compile_for_cuda(kernel, 86).shared_bytes <= SHARED_BYTES
    assert max(near.lanes for near in neighbours(*seen, interpreter.target)) * 8 <= SHARED_BYTES


def test_a_kernel_that_the_gpu_cannot_hold_is_refused_before_its_launch(kernels_of, monkeypatch):
    x = torch.randn(128, 128)
    (kernel,) = kernels_of(lambda: x.t().contiguous())
    gpu = types.SimpleNamespace(major=9, minor=0, shared_memory_per_block_optin=SHARED_BYTES)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: gpu)
    TritonBackend().build([kernel], x.device)
    gpu.shared_memory_per_block_optin = 64
    with pytest.raises(RuntimeError, match="shared memory"):
        TritonBackend().build([kernel], x.device)


@pytest.mark.parametrize("shape", [(2, 5 * 2**13), (2, 20_011), (2, 601, 37)], ids=str)
def test_the_variance_of_a_long_row_reads_it_once(kernels_of, monkeypatch, shape):
    monkeypatch.setattr(reductions, "MIN_TO_CHUNK", 1)
    x = torch.randn(shape) + torch.linspace(1000, 1005, shape[-1])
    first, _ = kernels_of(lambda: torch.var_mean(x, list(range(1, x.ndim))))
    assert first.text.count("tl.load") == 1
    assert "tl.range" not in first.text


def test_a_broadcast_divisor_has_one_reciprocal(kernels_of):
    x, scale = torch.randn(8, 1024), torch.rand(8, 1)
    (kernel,) = kernels_of(lambda: x / scale, tolerance=0)
    assert kernel.ptx.count("rcp.approx") == 1


def test_indices_are_asserted_after_the_loads(kernels_of):
    table, rows = torch.randn(50, 256), torch.randint(0, 50, (2, 16))
    (kernel,) = kernels_of(lambda: table[rows[0]] + table[rows[1]], tolerance=0)
    assert kernel.text.rindex("tl.load") < kernel.text.index("tl.device_assert")


def test_unrelated_small_kernels_share_a_launch(kernels_of):
    a, b, c = torch.randn(5), torch.randn(33, 70), torch.randn(9, 40)
    (kernel,) = kernels_of(lambda: (a * 2, b.t().contiguous(), c.softmax(1)))
    assert kernel.text.count("if (tl.program_id(0) >=") == 3


def test_views_of_a_flat_buffer_share_their_code(kernels_of):
    flat = torch.randn(2**18)
    (first,) = kernels_of(lambda: flat[2**16 :][:2048].neg(), tolerance=0)
    context.engine.forget_plans()
    (second,) = kernels_of(lambda: flat[2**17 + 16 :][:2048].neg(), tolerance=0)
    assert (first.text, first.options) == (second.text, second.options)
    assert widths(first.ptx, "ld") == {128}


def test_the_pieces_of_a_large_cat_test_no_other(kernels_of, stand_ins, monkeypatch):
    backend = stand_ins["interpreter"]
    monkeypatch.setattr(backend, "target", dataclasses.replace(backend.target, launch_cost=1e5))
    pieces = [torch.randn(2, rows, 256) for rows in (7, 1, 12, 3, 5)]
    (kernel,) = kernels_of(lambda: torch.cat(pieces, 1).neg(), tolerance=0)
    assert kernel.text.count("tl.load") == kernel.text.count("tl.store") == 5
    assert "tl.where" not in kernel.text


def test_a_gather_along_rows_is_flat(kernels_of):
    x = torch.randn(2, 3, 40, 64)
    (kernel,) = kernels_of(lambda: F.interpolate(x, (61, 128), mode="bilinear"))
    assert "None" not in kernel.text


def test_a_lone_short_row_has_one_kernel_for_any_length(kernels_of):
    masks = [torch.randint(0, 2, (1, length)) for length in (16, 144, 77, 1024)]
    built = [kernel for mask in masks for kernel in kernels_of(lambda m=mask: m.cumsum(1) - 1)]
    assert len(built) == 2
    assert (built[0].text, built[0].options) == (built[1].text, built[1].options)


def test_a_kernel_that_needs_another_has_its_own_launch(kernels_of):
    x = torch.randn(40, 70)
    assert len(kernels_of(lambda: x.sum(0).sum() + x)) > 1


def test_fast_numerics_contract_and_approximate(kernels_of):
    a, b = torch.rand(2, 2048) + 1
    (kernel,) = kernels_of(lambda: (a * b + a).log().exp() / b, numerics="fast")
    assert {"fma.rn.f32", "lg2.approx.f32"} <= set(kernel.ptx.split())
    assert "div.rn" not in kernel.ptx


@pytest.mark.parametrize("whole", [torch.floor, torch.Tensor.int, torch.Tensor.byte])
def test_fast_numerics_divide_exactly_before_a_fraction_is_dropped(kernels_of, whole):
    b = torch.arange(1.0, 2049)
    a = b * 3
    (kernel,) = kernels_of(lambda: whole(a / b), tolerance=0, numerics="fast")
    assert "quick_div" not in kernel.text


def test_fast_numerics_round_a_chain_once(backend, device):
    a, b = torch.randn(2, 4096, device=device).bfloat16()
    with ruda_fusion.fuse(backend=backend, numerics="fast"):
        got = (a + b) - a
    compare(got, ((a.float() + b.float()) - a.float()).bfloat16(), tolerance=0)
    assert not torch.equal(got, (a + b) - a)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("fn", "low", "high", "relative", "absolute"),
    [
        (lambda x: x.flip(0) / x, 1e-6, 1e6, 2**-21, 0),
        (torch.exp, -80, 80, 2**-16, 0),
        (torch.log, 1e-6, 1e6, 2**-21, 2**-21),
        (torch.tanh, -10, 10, 2**-10, 0),
    ],
    ids=["div", "exp", "log", "tanh"],
)
def test_fast_functions_err_as_documented(fn, low, high, relative, absolute):
    x = torch.linspace(low, high, 2**22, device="cuda")
    if low > 0:
        x = torch.logspace(math.log10(low), math.log10(high), 2**22, device="cuda")
    with ruda_fusion.fuse(backend="triton", numerics="fast"):
        got = fn(x)
    torch.testing.assert_close(got.double(), fn(x.double()), rtol=relative, atol=absolute)
