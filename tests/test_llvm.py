"""The LLVM backend: its own mathematics, its vector code for three machines, its threads."""

import math
import re

import pytest
import torch
import torch.nn.functional as F

import ruda_fusion
from benchmarks import kernels
from ruda_fusion.codegen import BACKENDS
from ruda_fusion.codegen.llvm import toolchain
from ruda_fusion.codegen.llvm.toolchain import Machine
from ruda_fusion.runtime import cpu, execute
from tests.compare import check_against_eager, compare

pytestmark = [
    pytest.mark.usefixtures("fresh_plans"),
    pytest.mark.parametrize("backend", ["llvm"], indirect=True),
]

EDGES = [0.0, 1e-45, 1e-38, 1, 10, 88.7, 88.8, 103.9, 104.1, 3e38, math.inf, math.nan]
# Each with an instruction that only its vector code has.
MACHINES = {
    Machine("x86_64-unknown-linux-gnu", "haswell", ""): r"v(add|mul|sub|fmadd\d+)ps.*ymm",
    Machine("x86_64-unknown-linux-gnu", "znver4", ""): r"v(add|mul|sub|fmadd\d+)ps.*[yz]mm",
    Machine("aarch64-unknown-linux-gnu", "neoverse-n1", ""): r"f(add|mul|sub|mla)\s+v\d+\.4s",
}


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


def test_powers_have_whole_logarithms(backend):
    twos, tens = 2.0 ** torch.arange(-149, 128), torch.tensor([10.0**n for n in range(11)])
    with ruda_fusion.fuse(backend=backend):
        got = twos.log2(), tens.log10()
    compare(got, (torch.arange(-149.0, 128), torch.arange(11.0)), tolerance=0)


def test_a_division_in_a_masked_lane_does_not_trap(backend):
    a, b = torch.tensor([-(2**31) + 1, 7, -7]).int(), torch.tensor([-1, 2, -1]).int()
    check_against_eager(lambda: F.pad(a // b + a % b, (9, 9)), backend)


@pytest.mark.parametrize("name", ["bias_gelu", "heat_step", "masked_softmax", "add_rmsnorm"])
def test_kernels_are_vector_code_on_each_machine(backend, name, monkeypatch):
    sizes = {"bias_gelu": (8, 512), "heat_step": 200, "masked_softmax": (1, 1)}
    monkeypatch.setattr(kernels, "sized", lambda *_, **__: sizes.get(name, 4))
    monkeypatch.setattr(kernels, "randn", lambda _, *shape, **__: torch.randn(shape))
    sources, build = [], BACKENDS[backend].build
    monkeypatch.setattr(BACKENDS[backend], "build", lambda s, d: sources.extend(s) or build(s, d))
    fn, args = kernels.KERNELS[name]("cpu")
    check_against_eager(lambda: fn(*args), backend)
    (source,) = sources
    for machine, instruction in MACHINES.items():
        text = toolchain.assembly(machine, source)
        assert re.search(instruction, text), machine
        assert not re.search(r"\b(call\w?|bl)\s", text), machine


@pytest.mark.parametrize("openmp", [True, False])
def test_threads_change_no_bit(backend, monkeypatch, recorder, openmp):
    if not openmp:
        monkeypatch.setattr(cpu, "openmp", lambda: None)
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


def test_it_is_the_default_for_large_tensors(backend, document):
    x = torch.rand(2**23)
    with ruda_fusion.fuse() as context:
        y = (x * 2 + 1).relu()
    compare(y, (x * 2 + 1).relu(), tolerance=0)
    assert [kernel["source"][:11] for kernel in document(context)["kernels"]] == ["define void"]


def test_scalars_and_sizes_reach_the_kernel(backend, recorder):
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


def test_the_results_of_very_many_rows_stay_off_the_stack(backend):
    x = torch.rand(1, 2**21, 10).expand(256, -1, -1)
    sources = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(execute, "run", lambda plan, *_: sources.extend(plan.template.launches))
        patch.setenv("RUDA_FUSION_RECORDER", "python")
        with ruda_fusion.fuse(backend=backend):
            results = [(x - x.amax(2, keepdim=True)).sum(1)]
        results.clear()
    sizes = [
        int(n) for step in sources for n in re.findall(r"alloca \w+, i64 (\d+)", step.code.source)
    ]
    assert 0 < max(sizes) <= 2**17


def test_without_llvmlite_numpy_serves(backend, python):
    code = """
        import sys
        sys.modules["llvmlite"] = None
        import ruda_fusion
        from ruda_fusion import compiler
        print(ruda_fusion.backends()["llvm"], type(compiler.backend_for("cpu", None)).__name__)
    """
    assert python(code) == "llvmlite is not installed NumpyBackend"
