"""The LLVM backend: its own mathematics, its vector code for three machines, its threads."""

import ctypes
import math
import platform
import re

import pytest
import torch
import torch.nn.functional as F

import ruda_fusion
from benchmarks import kernels
from ruda_fusion.codegen import BACKENDS
from ruda_fusion.codegen.backend import Source
from ruda_fusion.codegen.llvm import library, objects, toolchain
from ruda_fusion.codegen.llvm.toolchain import Machine
from ruda_fusion.devices import cpu
from tests.compare import check_against_eager, compare

pytestmark = [
    pytest.mark.usefixtures("fresh_plans"),
    pytest.mark.parametrize("backend", ["llvm"], indirect=True),
]

EDGES = [0.0, 1e-45, 1e-38, 1, 10, 88.7, 88.8, 103.9, 104.1, 3e38, math.inf, math.nan]
HASWELL = Machine("x86_64-unknown-linux-gnu", "haswell", "")
ZEN4 = Machine("x86_64-unknown-linux-gnu", "znver4", "")
NEOVERSE = Machine("aarch64-unknown-linux-gnu", "neoverse-n1", "")
# Each with an instruction that only its vector code has.
MACHINES = {
    HASWELL: r"v(add|mul|sub|fmadd\d+)ps.*ymm",
    ZEN4: r"v(add|mul|sub|fmadd\d+)ps.*[yz]mm",
    NEOVERSE: r"f(add|mul|sub|mla)\s+v\d+\.4s",
}


@pytest.fixture
def sources(backend, monkeypatch):
    """Those that the backend is asked to build."""
    found, build = [], BACKENDS[backend].build
    monkeypatch.setattr(BACKENDS[backend], "build", lambda s, d: found.extend(s) or build(s, d))
    return found


@pytest.mark.parametrize("name", ["exp", "expm1", "tanh", "log", "log2", "log10", "log1p", "erf"])
def test_functions_are_within_a_few_ulp(backend, name):
    anything = torch.randint(-(2**31), 2**31, (2**18,)).int().view(torch.float32)
    edges = torch.tensor(EDGES)
    x = torch.cat(
        [anything, torch.randn(2**18) * 2, torch.linspace(-110, 110, 2**16), edges, -edges]
    )
    with ruda_fusion.fuse(backend=backend):
        got = getattr(torch, name)(x)
    want = getattr(torch, name)(x.double()).float()
    torch.testing.assert_close(got, want, rtol=3 * 2**-23, atol=2**-148, equal_nan=True)
    assert torch.equal(got[want == 0].signbit(), want[want == 0].signbit())


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("exported", [True, False])
def test_called_functions_equal_eager_wherever_they_stand(backend, monkeypatch, dtype, exported):
    if not exported:
        monkeypatch.setattr(library, "symbols", dict)
    anything = torch.randint(0, 256, (2**15,), dtype=torch.uint8).view(dtype)
    x = torch.cat(
        [anything, torch.randn(999, dtype=dtype), torch.tensor(EDGES), -torch.tensor(EDGES)]
    )
    names = [
        "sin",
        "cos",
        "tan",
        "asin",
        "acos",
        "atan",
        "atanh",
        "exp",
        "exp2",
        "expm1",
        "log",
        "log2",
        "log10",
        "tanh",
        "erf",
    ]

    def functions(a):
        b = a.flip(0)
        return [*(getattr(torch, name)(a) for name in names), a.pow(b), a.atan2(b)]

    with ruda_fusion.fuse(backend=backend) as context:
        got = functions(x)
        ruda_fusion.sync()
        # Vectors and the loop's tail now take other elements.
        backwards = [y.flip(0) for y in functions(x.flip(0))]
    assert context.stats.eager_ops == 0
    compare(backwards, got, tolerance=0)
    want = [y.to(dtype) for y in functions(x.double())]
    close = {"rtol": 8 * torch.finfo(dtype).eps, "atol": torch.finfo(dtype).tiny}
    torch.testing.assert_close(got, want, equal_nan=True, **close)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_nan_of_either_sign_is_the_extreme(backend, dtype):
    x = torch.randn(16, 16, dtype=dtype)
    x[0], x[:, 1], x[2, 2], x[3, 3] = -math.inf, math.inf, math.nan, -math.nan
    x[4].view(torch.int8)[-8:] = -1
    check_against_eager(
        lambda: [f(d) for f in (x.amax, x.amin) for d in (0, 1)], backend, tolerance=0
    )


SEAMS = {
    "cat": lambda x: torch.cat([x[:, :11], x * 2, x[:, 5:]], 1),
    "pad": lambda x: F.pad(x, (1, 2, 3, 0), value=5),
    "roll": lambda x: x.roll((3, 5), (0, 1)),
    "band": lambda x: F.pad(x.tril(7).triu(-2), (0, 1)),
}


@pytest.mark.parametrize("name", SEAMS)
def test_loops_are_cut_where_a_condition_changes(backend, name, sources):
    # The later sizes are symbols, and the longest row is several tiles.
    for shape in (40, 200), (21, 77), (12, 20_001):
        x = torch.randn(shape).bfloat16()
        check_against_eager(lambda x=x: SEAMS[name](x), backend, tolerance=0)
    assert not re.search(r"select i1 \S+, ptr", sources[0].text)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.bfloat16, torch.float32, torch.float64])
def test_transposes_are_turned_in_registers(backend, dtype, sources):
    # Whole squares, squares that overlap, and edges that are too thin for one.
    for shape in (2, 67, 131), (3, 150, 85), (2, 5, 70):
        x = torch.randint(0, 100, shape).to(dtype)
        check_against_eager(lambda x=x: (x.mT + 1).contiguous(), backend, tolerance=0)
    assert "shufflevector" in sources[0].text or toolchain.vector_bytes() < 4 * dtype.itemsize


@pytest.mark.parametrize(
    ("machine", "vector_bytes", "shuffle"),
    [(HASWELL, 32, r"vunpck.*ymm"), (ZEN4, 64, r"vperm.*zmm"), (NEOVERSE, 16, r"zip1\s+v\d+\.4s")],
    ids=["haswell", "zen4", "neoverse"],
)
def test_each_machine_turns_squares_of_its_own_width(
    backend, machine, vector_bytes, shuffle, sources, monkeypatch
):
    monkeypatch.setattr(toolchain, "vector_bytes", lambda: vector_bytes)
    x = torch.randn(2, 67, 131)
    check_against_eager(lambda: (x.mT + 1).contiguous(), backend, tolerance=0)
    (source,) = sources
    assert re.search(shuffle, toolchain.assembly(machine, source))


def test_what_rows_share_is_computed_once(backend, sources):
    x, scales = torch.randn(64, 96), torch.rand(96)
    check_against_eager(lambda: x * scales.sqrt(), backend)
    (source,) = sources
    assert source.text.index("llvm.sqrt") < source.text.index("i0.loop")


def test_signs_are_read_from_the_right_vector_register(backend):
    """With AVX-512, this kernel has so many values that one is in a register past the sixteenth."""
    labels = torch.randint(50, (2, 5))
    for x in [torch.randn(2, 6, 50)[:, :-1].mT for _ in range(8)]:
        check_against_eager(lambda x=x: F.cross_entropy(x, labels), backend)


def test_powers_have_whole_logarithms(backend):
    twos, tens = 2.0 ** torch.arange(-149, 128), torch.tensor([10.0**n for n in range(11)])
    with ruda_fusion.fuse(backend=backend):
        got = twos.log2(), tens.log10()
    compare(got, (torch.arange(-149.0, 128), torch.arange(11.0)), tolerance=0)


def test_a_division_in_a_masked_lane_does_not_trap(backend):
    a, b = torch.tensor([-(2**31) + 1, 7, -7]).int(), torch.tensor([-1, 2, -1]).int()
    check_against_eager(lambda: F.pad(a // b + a % b, (9, 9)), backend)


@pytest.mark.parametrize("name", ["bias_gelu", "heat_step", "masked_softmax", "add_rmsnorm"])
def test_kernels_are_vector_code_on_each_machine(backend, name, monkeypatch, sources):
    sizes = {"bias_gelu": (8, 512), "heat_step": 200, "masked_softmax": (1, 1)}
    monkeypatch.setattr(kernels, "sized", lambda *_, **__: sizes.get(name, 4))
    monkeypatch.setattr(kernels, "randn", lambda _, *shape, **__: torch.randn(shape))
    fn, args = kernels.KERNELS[name]("cpu")
    check_against_eager(lambda: fn(*args), backend)
    (source,) = sources
    for machine, instruction in MACHINES.items():
        text = toolchain.assembly(machine, source)
        assert re.search(instruction, text), machine
        assert not re.search(r"\b(call\w?|bl)\s", text), machine


@pytest.mark.parametrize("openmp", [True, False])
def test_threads_change_no_bit(backend, monkeypatch, openmp):
    if not openmp:
        monkeypatch.setattr(cpu, "openmp_entry", lambda: 0)
    x, before, results = torch.randn(1031, 517), torch.get_num_threads(), []
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            with ruda_fusion.fuse(backend=backend):
                results.append((x.sum(), x.sum(0), x.softmax(1), x.T.contiguous(), x.cumsum(0)))
    finally:
        torch.set_num_threads(before)
    compare(*results, tolerance=0)
    compare(results[0][1:4], (x.double().sum(0).float(), x.softmax(1), x.T.contiguous()))


@pytest.mark.exhaustive
def test_a_second_process_and_a_fork_of_it_compile_nothing(backend, python, tmp_path):
    code = """
        import os, torch, ruda_fusion
        x = torch.ones(2**18)
        def run():
            with ruda_fusion.fuse(backend="llvm") as context:
                y = (x * 3).exp()
            assert y[-1].item() == y[0].item() > 20
            return context.stats.compiled
        print(run(), flush=True)
        if not os.fork():
            torch.set_num_threads(1)
            os._exit(run())
        print(os.wait()[1])
    """
    runs = [python(code, RUDA_FUSION_CACHE=tmp_path).split() for _ in range(2)]
    assert runs == [["1", "0"], ["0", "0"]]


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="counts on glibc's allocator")
def test_results_of_a_loop_reuse_their_pages(backend, python):
    code = """
        import resource, torch, ruda_fusion
        x, faults = torch.ones(2**19), []
        for _ in range(200):
            with ruda_fusion.fuse():
                y = [x * n + 1 for n in range(2, 8)]
            del y
            faults.append(resource.getrusage(resource.RUSAGE_SELF).ru_minflt)
        print(faults[-1] - faults[-101])
    """
    # Each turn's results have 3,072 small pages.
    assert int(python(code, OMP_NUM_THREADS=1)) < 3 * 3072


def test_it_is_the_default_inside_the_cache_too(backend, document):
    x = torch.rand(2**14)
    with ruda_fusion.fuse() as context:
        y = (x * 2 + 1).relu()
    compare(y, (x * 2 + 1).relu(), tolerance=0)
    assert [kernel["source"][:11] for kernel in document(context)["kernels"]] == ["define void"]


def test_scalars_and_sizes_reach_the_kernel(backend):
    for length, rate, step in [(40_000, 0.1, 3), (70_001, -2.5, 2**40), (9, 1e30, -7)]:
        x, n = torch.randn(length), torch.arange(length)
        check_against_eager(
            lambda a=(x, rate, n, step): (a[0] * a[1], a[2] + a[3]), backend, tolerance=0
        )


def test_the_last_write_to_a_place_wins(backend):
    rows, values = torch.randint(0, 3, (4096,)), torch.randn(4096, 64)

    def program():
        return torch.zeros(3, 64).index_copy_(0, rows, values - values.amax(1, keepdim=True))

    with ruda_fusion.fuse(backend=backend):
        got = program()
    last = values[[int((rows == row).nonzero()[-1]) for row in range(3)]]
    compare(got, last - last.amax(1, keepdim=True), tolerance=0)


def test_the_results_of_very_many_rows_stay_off_the_stack(backend, sources):
    x = torch.rand(1, 2**21, 10).expand(256, -1, -1)
    with ruda_fusion.fuse(backend=backend, dry_run=True):
        _result = (x - x.amax(2, keepdim=True)).sum(1)
    sizes = [int(n) for own in sources for n in re.findall(r"alloca \w+, i64 (\d+)", own.text)]
    assert 0 < max(sizes) <= 2**17


def test_without_llvmlite_numpy_serves(backend, python):
    code = """
        import sys
        sys.modules["llvmlite"] = None
        import torch, ruda_fusion
        from ruda_fusion import compiler
        best = compiler.backend_for(torch.device("cpu"), None)
        print(ruda_fusion.backends()["llvm"], type(best).__name__)
    """
    assert python(code) == "llvmlite is not installed NumpyBackend"


def test_a_kernel_fits_a_small_stack(backend, python):
    code = """
        import threading, torch, ruda_fusion
        torch.set_num_threads(2)
        xs = [torch.randn(8, 65536, dtype=torch.float64) for _ in range(4)]

        def ensemble():
            with ruda_fusion.fuse() as context:
                y = sum(x.softmax(-1) for x in xs)
            torch.testing.assert_close(y, sum(x.softmax(-1) for x in xs))
            print(context.stats.kernels > 0)

        ensemble()
        threading.stack_size(2**18)
        threading.Thread(target=ensemble).start()
    """
    assert python(code, OMP_STACKSIZE="256K").split() == ["True"] * 2


def test_llvm_prints_no_remarks(backend, capfd, monkeypatch):
    """These loops call the C library, and so cannot be vectorized."""
    monkeypatch.setenv("RUDA_FUSION_CACHE_SIZE", "0")
    x = torch.randn(61, 509)
    check_against_eager(lambda: [x.sinh().sum(-1), x.fmod(3).amax(-1), x.asinh().var(-1)], backend)
    # Two pieces of this loop have only two elements each.
    y, c = torch.randn(2, 9, 4, 48), torch.randn(9, 1, 4)

    def rotated():
        h = y[..., :4]
        turned = torch.cat([(h * c)[..., 2:], -(h * c)[..., :2]], -1)
        return torch.cat([h * c + turned, y[..., 4:]], -1).sum((0, 1))

    check_against_eager(rotated, backend)
    assert not capfd.readouterr().err


SELECTED_SIGN = """
declare <16 x float> @llvm.copysign.v16f32(<16 x float>, <16 x float>)
define void @selected(ptr %p) {
  %q = getelementptr <16 x i32>, ptr %p, i64 1
  %x = load <16 x float>, ptr %p, align 4
  %y = load <16 x i32>, ptr %q, align 4
  %square = mul <16 x i32> %y, %y
  %sign = bitcast <16 x i32> %square to <16 x float>
  %signed = call <16 x float> @llvm.copysign.v16f32(<16 x float> %x, <16 x float> %sign)
  %bits = bitcast <16 x float> %signed to <16 x i32>
  %taken = icmp sgt <16 x i32> %y, zeroinitializer
  %result = select <16 x i1> %taken, <16 x i32> %bits, <16 x i32> %square
  store <16 x i32> %result, ptr %p, align 4
  ret void
}
"""


def test_a_selected_copysign_survives_llvms_masked_logic(backend):
    """Under AVX-512, LLVM 22.1 makes one instruction of these two, with a wrong truth table."""
    x, y = memory = torch.randn(2, 16).view(torch.int32)
    signed = x.view(torch.float32).copysign((y * y).view(torch.float32))
    want = torch.where(y > 0, signed.view(torch.int32), y * y)
    image = objects.compile_for(tuple(toolchain.host()), Source("selected", SELECTED_SIGN, None))
    _owner, address = toolchain.load(image, "selected")
    ctypes.CFUNCTYPE(None, ctypes.c_void_p)(address)(memory.data_ptr())
    assert torch.equal(x, want)
