"""What Triton makes of generated kernels for sm_90. None of it needs a GPU."""

import re

import pytest
import torch

import ruda_fusion
from ruda_fusion.codegen.triton import toolchain
from ruda_fusion.ir import graph
from tests.compare import check_against_eager, compare

pytestmark = pytest.mark.usefixtures("fresh_plans")

pytest.importorskip("triton")


@pytest.fixture
def ptx_of(stand_ins, document):
    """A function that checks `fn()` against eager, and returns the PTX of its one kernel."""
    # Kernels that differ only in their types have the same source.
    stand_ins["interpreter"].ptx.clear()

    def run(fn):
        with ruda_fusion.fuse(backend="interpreter") as context:
            got = fn()
        compare(got, fn())
        (kernel,) = document(context)["kernels"]
        return stand_ins["interpreter"].ptx[kernel["source"]]

    return run


def widths(ptx, operation):
    """The bits that each global load or store moves."""
    found = re.findall(rf"\b{operation}\.global\S*?(?:\.v(\d))?\.[bufs](\d+)\s", ptx)
    return {int(count or 1) * int(bits) for count, bits in found}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_aligned_streams_move_128_bits(ptx_of, dtype):
    a, b = torch.randn(24, 2048).to(dtype).chunk(2, 1)
    ptx = ptx_of(lambda: (a + b).relu())
    assert widths(ptx, "ld") == widths(ptx, "st") == {128}


def test_streams_whose_size_changes_move_128_bits_where_they_can(ptx_of, monkeypatch):
    monkeypatch.setattr(graph, "MIN_SPECIALISED", 2**13)
    for rows, width in [(40, 256), (56, 320), (72, 464), (88, 208)]:
        ptx = ptx_of(torch.randn(rows, width)[:, 16:].neg)
        assert widths(ptx, "ld") == widths(ptx, "st") == {128}


def test_small_streams_whose_size_changes_share_a_kernel_however_they_are_aligned(ptx_of):
    sizes = [(40, 256), (56, 320), (72, 464), (88, 208), (50, 203)]
    *_, aligned, odd = (ptx_of(torch.randn(rows, width)[:, 16:].neg) for rows, width in sizes)
    assert aligned == odd


def test_a_stream_that_starts_between_vectors_is_not_loaded_as_vectors(ptx_of):
    x = torch.randn(8193)
    ptx = ptx_of(lambda: x[1:].neg())
    assert widths(ptx, "ld") == {32}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_transpose_moves_128_bits_on_both_sides(ptx_of, dtype):
    x = torch.randn(256, 384).to(dtype)
    ptx = ptx_of(lambda: (x * 2).t().contiguous())
    assert widths(ptx, "ld") == widths(ptx, "st") == {128}


def test_long_odd_rows_are_peeled_down_to_vectors(ptx_of):
    x = torch.randn(3, 50_257).bfloat16()
    assert 128 in widths(ptx_of(lambda: x.softmax(1)), "ld")
    assert max(widths(ptx_of(lambda: x.amax(1)), "ld")) >= 64


@pytest.mark.parametrize(
    ("dtype", "suffix"),
    [(torch.float32, "f32"), (torch.float64, "f64"), (torch.float16, "f16")],
    ids=["fp32", "fp64", "fp16"],
)
def test_a_product_and_a_sum_are_not_contracted(ptx_of, dtype, suffix):
    a, b, c = torch.randn(3, 2048).to(dtype)
    ptx = ptx_of(lambda: a * b + c)
    assert "fma." not in ptx
    # Without a rounding mode, the assembler would be free to contract them.
    assert set(re.findall(rf"\b(mul|add)(\.rn)?\.{suffix}", ptx)) == {
        ("mul", ".rn"),
        ("add", ".rn"),
    }


def test_division_and_square_root_are_exact_and_keep_subnormals(ptx_of):
    a, b = torch.rand(2, 2048)
    ptx = ptx_of(lambda: a.sqrt() / b)
    assert "div.rn.f32" in ptx
    assert "sqrt.rn.f32" in ptx
    # The one approximation seeds the steps of `div.rn`; test_substitutions.py checks their bits.
    assert set(re.findall(r"\w+\.(?:approx|full|ftz)\S*", ptx)) == {"rcp.approx.ftz.f32"}


@pytest.mark.parametrize(("rows", "wide"), [(2**14, False), (2**15 + 1, True)])
def test_indices_are_as_wide_as_the_tensor_needs(stand_ins, document, rows, wide):
    column, row = torch.ones(rows, 1, dtype=torch.int8), torch.ones(2**16, dtype=torch.int8)
    with ruda_fusion.fuse(backend="interpreter", dry_run=True) as context:
        _result = column + row
    (kernel,) = document(context)["kernels"]
    assert ("tl.program_id(0).to(tl.int64)" in kernel["source"]) == wide
    assert ("tl.int64" in kernel["source"]) == wide
    assert widths(stand_ins["interpreter"].ptx[kernel["source"]], "st")


@pytest.mark.gpu
def test_elements_past_2_to_the_31_are_reached():
    if torch.cuda.mem_get_info()[0] < 2**33:
        pytest.skip("needs 8 GB of free memory")
    row = (torch.arange(2**16, device="cuda") % 101).to(torch.int8)
    column = row[: 2**15 + 3, None]
    with ruda_fusion.fuse(backend="triton") as context:
        y = column - row
        ruda_fusion.sync()
        tail = y[-5:].t().contiguous()
    assert torch.equal(y[::64], column[::64] - row)
    assert torch.equal(tail, (column[-5:] - row).t())
    assert context.stats.kernels == 2


@pytest.mark.exhaustive
def test_source_does_not_depend_on_the_hash_seed(python):
    code = """
        import torch, ruda_fusion
        from benchmarks import kernels
        from ruda_fusion.codegen import BACKENDS
        from ruda_fusion.trace.plan import Code
        from tests.backends import Interpreter

        def show(sources, device):
            print(*(f"{source.text}{source.options}" for source in sources))
            return [Code(s.name, s.text, lambda *args: None) for s in sources], 0

        BACKENDS["printer"] = Interpreter()
        BACKENDS["printer"].build = BACKENDS["numpy"].build = show
        sizes = dict(rope=(2, 16), box_iou=200, heat_step=130, dequantize_int4=32)
        sizes.update(channel_layernorm=2, layernorm_backward=2048, adam_loop=8)
        for name, size in sizes.items():
            kernels.sized = lambda *args, **kwargs: size
            fn, args = kernels.KERNELS[name]("cpu")
            for backend in ("printer", "numpy"):
                result = ruda_fusion.fuse(backend=backend)(fn)(*args)
    """
    first, second = (python(code, PYTHONHASHSEED=seed, RUDA_FUSION_CACHE_SIZE=0) for seed in (1, 2))
    assert first.count("def fused_") >= 14
    assert first == second


@pytest.mark.parametrize("backend", ["interpreter"], indirect=True)
def test_bfloat16_cast_of_one_lane_compiles(backend):
    x = torch.randn(3, 20001).bfloat16()
    check_against_eager(lambda: x.amax(1), backend)


@pytest.fixture
def huge(device):
    """On a CPU, only the pages that a test touches take memory."""
    return torch.empty(3 * 2**30, dtype=torch.uint8, device=device)


WIDE = ["interpreter", pytest.param("triton", marks=pytest.mark.gpu)]


@pytest.mark.parametrize("backend", WIDE, indirect=True)
def test_one_element_past_32_bits_broadcasts(backend, device, huge):
    huge[-1] = 3
    x = torch.arange(100, dtype=torch.uint8, device=device)
    check_against_eager(lambda: x + huge[-1], backend)


@pytest.mark.parametrize("backend", WIDE, indirect=True)
def test_a_short_loop_steps_past_32_bits(backend, huge):
    x = huge.as_strided((12, 128, 1024), (2**28, 1024, 1)).random_(4)

    def centred_column_sums():
        wide = x.float()
        return (wide - wide.mean(-1, keepdim=True)).sum(0)

    check_against_eager(centred_column_sums, backend)


def test_another_assembler_gives_another_cache_key(tmp_path, monkeypatch):
    pytest.importorskip("triton")
    bundled = toolchain.versions.__wrapped__()
    (ptxas := tmp_path / "ptxas").write_text("#!/bin/sh\necho release 11.0")
    ptxas.chmod(0o755)
    monkeypatch.setenv("TRITON_PTXAS_PATH", str(ptxas))
    assert "release" in bundled and "release 11.0" not in bundled
    assert "release 11.0" in toolchain.versions.__wrapped__()


@pytest.mark.parametrize("backend", ["interpreter"], indirect=True)
def test_nothing_goes_into_tritons_own_cache(backend, stand_ins, tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    x, before = torch.randn(41), len(stand_ins[backend].ptx)
    check_against_eager(lambda: x.atan().floor().neg(), backend)
    assert len(stand_ins[backend].ptx) > before and not list(tmp_path.iterdir())


def test_threads_may_make_the_first_compilations_together(python):
    code = """
        import sys, threading
        from concurrent.futures import ThreadPoolExecutor
        from ruda_fusion.codegen.backend import Source
        from ruda_fusion.codegen.triton import toolchain

        text = "import triton\\n@triton.jit\\ndef nothing(x):\\n    pass\\n"
        options = {"types": {"x": "*fp32"}, "multiples": {}, "warps": 1}
        options |= {"asserts": False, "older_dots": False}
        start = threading.Barrier(8)

        def first(_):
            start.wait()
            return toolchain.compile_for_cuda(Source("nothing", text, None, 1, options), 90).symbol

        assert "triton" not in sys.modules
        print(*ThreadPoolExecutor(8).map(first, range(8)))
    """
    assert python(code).split() == ["nothing"] * 8


def test_no_instruction_works_on_two_16_bit_integers(stand_ins):
    """Triton 3.6 makes such an addition of this gradient's indices, and its ptxas gets it wrong."""
    gradient = torch.ops.aten.upsample_trilinear3d_backward
    grad, ptx = torch.randn(1, 2, 6, 8, 10), stand_ins["interpreter"].ptx
    ptx.clear()
    check_against_eager(lambda: gradient(grad, (6, 8, 10), (1, 2, 3, 4, 5), False), "interpreter")
    assert ptx and not re.search(r"[su]16x2", "".join(ptx.values()))


def test_a_norm_rescues_an_overflow_only_in_the_tiles_that_have_one(stand_ins, document):
    x = torch.randn(600, 96)
    x[7] *= 1e30
    with ruda_fusion.fuse(backend="interpreter") as context:
        got = torch.nn.functional.layer_norm(x, (96,))
    compare(got, torch.nn.functional.layer_norm(x.double(), (96,)).float())
    (kernel,) = document(context)["kernels"]
    # The third of the usual reductions is the test itself.
    usual, rare = kernel["source"].split(" == 0:")
    assert (usual.count("tl.reduce("), rare.count("tl.reduce(")) == (3, 1)


def test_a_replay_at_changing_sizes_has_an_aligned_version_and_an_odd_one(stand_ins, monkeypatch):
    monkeypatch.setattr(graph, "MIN_SPECIALISED", 2**10)
    (ptx := stand_ins["interpreter"].ptx).clear()
    step = ruda_fusion.capture(lambda x: x[:, 16:].neg(), backend="interpreter")
    for width in 256, 320, 464, 203, 208:
        compare(step(x := torch.randn(10, width)), x[:, 16:].neg(), 0)
    (assembly,) = ptx.values()
    assert step.stats.replays == 3 and widths(assembly, "ld") == {32, 128}
