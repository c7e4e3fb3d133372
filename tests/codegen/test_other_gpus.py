"""Turing's and AMD's GPUs, against stand-ins: which backend serves, and what is checked first."""

import types
from dataclasses import replace

import pytest
import torch

import ruda_fusion
from ruda_fusion import compiler, trial
from ruda_fusion.codegen import BACKENDS, triton
from ruda_fusion.codegen.triton import first_use, toolchain
from ruda_fusion.ir.node import PRIMITIVES
from ruda_fusion.trace.plan import Code
from tests.compare import check_against_eager
from tests.differential.fuzz.check import fuzz

pytest.importorskip("triton")

pytestmark = pytest.mark.usefixtures("fresh_plans")


@pytest.fixture
def install(monkeypatch, tmp_path):
    """A function that makes PyTorch see these cards. It returns a list of the trials that run."""

    def installed(*cards, failure=None):
        def properties(gpu):
            card = cards[getattr(gpu, "index", gpu)]
            if isinstance(card, str):
                return types.SimpleNamespace(gcnArchName=f"{card}:sramecc+:xnack-")
            return types.SimpleNamespace(
                major=card // 10, minor=card % 10, multi_processor_count=132
            )

        trials = []
        monkeypatch.setattr(torch.version, "hip", "7.0" if isinstance(cards[0], str) else None)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(cards))
        monkeypatch.setattr(torch.cuda, "get_device_properties", properties)
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda gpu: "a card")
        monkeypatch.setattr(first_use, "_failure", lambda *args: trials.append(args) or failure)
        monkeypatch.setattr(first_use, "source_digest", lambda: "this test's")
        first_use.objection.cache_clear()
        return trials

    monkeypatch.setenv("RUDA_FUSION_CACHE", str(tmp_path))
    yield installed
    first_use.objection.cache_clear()


def serving(index=0):
    return compiler.backend_for.__wrapped__(torch.device("cuda", index), None)


def test_each_card_gets_its_own_form_or_none(install):
    trials = install(70, 75, 80, 90)
    assert serving(0) is None and serving(2) is BACKENDS["triton"]
    assert not serving(2).target.persistent_tiles and serving(3).target.persistent_tiles == 264
    assert type(serving(1)) is triton.PortableBackend
    assert ruda_fusion.backends()["triton"] is None and trials == [("cuda:1", "triton")]


def test_a_pass_is_remembered_for_that_kind_of_card(install):
    assert install("gfx942") == [] and serving()
    trials = install("gfx942", "gfx1100")
    assert serving(0) and serving(1) and trials == [("cuda:1", "triton")]


def test_a_card_that_fails_its_trial_is_not_used(install):
    install("gfx942", failure="no kernel ran")
    assert serving() is None
    why = str(BACKENDS["triton"].unavailable(torch.device("cuda", 0)))
    assert "no kernel ran" in why and "ruda-fusion doctor" in why
    trials = install("gfx942")
    assert serving() and len(trials) == 1


@pytest.mark.parametrize(("card", "lanes"), [(75, 32), (90, 32), ("gfx942", 64), ("gfx1100", 32)])
def test_a_kernel_is_built_with_all_that_a_launch_needs(
    card, lanes, install, stand_ins, monkeypatch
):
    name = "interpreter" if card == 90 else "interpreter-portable"
    sources, build = [], stand_ins[name].build
    monkeypatch.setattr(stand_ins[name], "compile_too", False)
    monkeypatch.setattr(stand_ins[name], "build", lambda s, d: sources.extend(s) or build(s, d))
    x, rows = torch.randn(64, 512).bfloat16(), torch.arange(64)
    check_against_eager(lambda: (x[rows] * 1.5 + x).softmax(1), name)

    install(card)
    (code,), _ = serving().build(sources, torch.device("cuda", 0))
    binary = code.compiled
    assert binary.image.startswith(b"\x7fELF") and binary.symbol == code.name
    assert binary.threads == max(lanes, 32 * sources[0].options["warps"])
    # Three buffers, the scalar, and Triton's two addresses of scratch memory.
    assert binary.parameters.replace("i", "").replace("q", "") == "PPPfPP"


@pytest.mark.exhaustive
@pytest.mark.parametrize("backend", ["interpreter-portable"], indirect=True)
def test_the_portable_kernels_pass_the_trial(backend):
    assert trial.failure("cpu", backend) is None


@pytest.mark.parametrize("backend", ["interpreter-portable"], indirect=True)
def test_each_vendor_has_every_mathematical_function(backend, set_features):
    set_features(remainder_needs_finite_quotient=False)
    unary = [name for name, cost in PRIMITIVES.items() if cost >= 8 and hasattr(torch, name)]
    binary = [unary.pop(unary.index(name)) for name in ("div", "pow", "atan2")]
    unary += "floor", "ceil", "trunc", "round"
    binary += "fmod", "copysign"
    assert len(unary) > 20

    def each_of(x):
        results = [getattr(torch, name)(x + (name == "acosh")) for name in unary]
        return results + [getattr(torch, name)(x, x + 1) for name in binary]

    x, wide = torch.rand(32), torch.rand(32).double()
    assert check_against_eager(lambda: (each_of(x), each_of(wide)), backend).eager_ops == 0


@pytest.mark.parametrize("backend", ["hip"], indirect=True)
def test_a_launch_through_hip_leaves_the_current_device_alone(backend, stand_ins):
    assert trial.failure("cpu", backend) is None and stand_ins["hip"].current == 1


def test_the_trial_finds_a_maximum_that_drops_nan(monkeypatch):
    backend, emit_source = BACKENDS["numpy"], BACKENDS["numpy"].emit

    def faulty(*args):
        source = emit_source(*args)
        return replace(source, text=source.text.replace("np.maximum", "np.fmax"))

    monkeypatch.setattr(backend, "emit", faulty)
    assert trial.failure("cpu", "numpy") == "the kernel for NaN differs from eager"


@pytest.mark.exhaustive
def test_the_trial_runs_in_a_child_process_whatever_modes_are_on(monkeypatch):
    monkeypatch.setenv("RUDA_FUSION_BACKGROUND", "1")
    assert first_use._failure("cpu", "numpy") is None
    assert first_use._failure("cpu", "torch") == "no kernel ran for arithmetic"


class TuringAnywhere(triton.PortableBackend):
    """It hands the driver PTX for sm_75, which any later card can run too."""

    def for_device(self, device):
        return self

    def build(self, sources, device):
        def code(source):
            built = triton._load(source, toolchain.compile_to_entry(75, source))
            ptx = toolchain.compile_for_cuda(source, 75).assembly.encode() + b"\0"
            return Code(built.name, built.source, replace(built.compiled, image=ptx))

        return list(map(code, sources)), len(sources)


@pytest.mark.gpu
def test_kernels_for_turing_run(monkeypatch):
    monkeypatch.setitem(BACKENDS, "turing", TuringAnywhere())
    assert trial.failure("cuda", "turing") is None
    assert fuzz(25, "cuda", "turing", seed=0)["fused_ops"] > 25
