import contextlib
import gc
import json
import os
import shutil
import subprocess
import sys
import textwrap
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
import torch
from hypothesis import HealthCheck, settings

from ruda_fusion import compiler, context
from ruda_fusion.caching.folders import ENGINE
from ruda_fusion.codegen import BACKENDS
from ruda_fusion.devices import CpuDevice, CudaDevice, cuda, hip
from ruda_fusion.engine import limits
from ruda_fusion.lowering import probe
from ruda_fusion.planning import drafts
from ruda_fusion.trace.plan import DeviceBinary
from tests import backends

ROOT = Path(__file__).parent.parent
pytest_plugins = ["tests.children", "tests.remote.harness"]

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--opinfo-samples",
        type=int,
        default=1,
        help="OpInfo samples for each op and type; 0 for all",
    )
    parser.addoption("--opinfo-backend", default="llvm", help="the backend for OpInfo on a CPU")
    parser.addoption("--adapter", default="wgpu:cpu", help="the adapter for the tests of WebGPU")
    parser.addoption("--exhaustive", action="store_true", help="also run the tests marked so")


def pytest_collection_modifyitems(config, items):
    """Tests that the quick run leaves out are deselected, and so are not reported as skipped."""
    if not config.getoption("--exhaustive"):
        config.hook.pytest_deselected(items=list(filter(_is_exhaustive, items)))
        items[:] = [item for item in items if not _is_exhaustive(item)]


def _is_exhaustive(item):
    """The mark may name the backends for which it holds."""
    mark = item.get_closest_marker("exhaustive")
    return mark and (not mark.args or item.callspec.params["backend"] in mark.args)


@pytest.fixture(autouse=True, scope="session")
def built_engine(tmp_path_factory):
    """The path of the engine's binary. All of xdist's workers share one cache, and so one build."""
    base = tmp_path_factory.getbasetemp()
    shared = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base
    os.environ.setdefault("RUDA_FUSION_CACHE", str(shared / "cache"))
    context.engine.require()
    return Path(context.engine.path)


@pytest.fixture(autouse=True, scope="session")
def _no_stored_plans():
    """Tests patch the compiler, which no key can see. `stored_plans` turns the shelf back on."""
    with (
        mock.patch.object(drafts, "source_digest", lambda: None),
        mock.patch.object(probe, "source_digest", lambda: None),
    ):
        yield


@pytest.fixture
def stored_plans(tmp_path, monkeypatch, fresh_plans):
    """An empty disk cache that keeps plans too. Returns its folder."""
    for module in (drafts, probe):
        monkeypatch.setattr(module, "source_digest", lambda: "this test's")
    monkeypatch.setenv("RUDA_FUSION_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def passes(monkeypatch):
    """Gains an item each time that the passes run."""
    runs, optimise = [], compiler.optimise
    monkeypatch.setattr(compiler, "optimise", lambda *args: runs.append(args) or optimise(*args))
    return runs


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session")
def _stand_ins():
    """Made once: plans outlive a test, and their PTX stays with the backend that built them."""
    before = set(BACKENDS)
    backends.register()
    return {name: BACKENDS.pop(name) for name in list(BACKENDS) if name not in before}


@pytest.fixture
def stand_ins(_stand_ins):
    """The backends of `tests.backends` by name, registered for one test."""
    BACKENDS.update(_stand_ins)
    compiler.backend_for.cache_clear()
    yield _stand_ins
    for name in _stand_ins:
        del BACKENDS[name]
    compiler.backend_for.cache_clear()


@pytest.fixture
def load_through(stand_ins, monkeypatch):
    """A function that makes the CPU load binaries as the GPU of a stand-in driver does."""

    def put_in_place(name):
        if torch.cuda.is_available():
            pytest.skip("the real driver is tested")
        gpu = (hip.HipDevice if name == "hip" else CudaDevice)(torch.device("cuda", 0))
        load_on_cpu = CpuDevice.load

        def load(cpu, code):
            is_binary = isinstance(code.compiled, DeviceBinary)
            return gpu.load(code) if is_binary else load_on_cpu(cpu, code)

        monkeypatch.setattr(cuda, "driver", lambda: stand_ins["driver"])
        monkeypatch.setattr(hip, "runtime", lambda: stand_ins["hip"])
        if name == "hip":
            monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
        monkeypatch.setattr(CpuDevice, "load", load)

    return put_in_place


@pytest.fixture(params=["llvm", pytest.param("triton", marks=pytest.mark.gpu)])
def backend(request):
    """A test may name others, with `parametrize("backend", names, indirect=True)`."""
    if request.param.startswith("interpreter"):
        pytest.importorskip("triton")
    if request.param.startswith("llvm") and (why := BACKENDS["llvm"].unavailable()):
        pytest.skip(str(why))
    if request.param not in BACKENDS:
        request.getfixturevalue("stand_ins")
    if request.param in ("driver", "hip"):
        request.getfixturevalue("load_through")(request.param)
    return request.param


@pytest.fixture
def device(backend):
    return "cuda" if backend == "triton" else "cpu"


@pytest.fixture
def without_gc():
    """For memory that must be freed at once, as in eager."""
    gc.disable()
    yield
    gc.enable()


@pytest.fixture
def fresh_plans():
    """A size that another test has used would become a symbol, and change the kernels."""
    context.engine.forget_plans()


@pytest.fixture
def set_limit(monkeypatch):
    """A function that changes one of `limits` for this test."""

    def change(name, value):
        monkeypatch.setattr(limits, name, value)
        context.engine.forget_plans()

    yield change
    monkeypatch.undo()
    context.engine.forget_plans()


@pytest.fixture
def set_target(backend, device, monkeypatch):
    """A function that changes fields of the target, in the backend that serves this very card."""

    def change(**fields):
        own = compiler.backend_for(torch.empty(0, device=device).device, backend)
        monkeypatch.setattr(own, "target", replace(own.target, **fields))

    return change


@pytest.fixture
def set_features(monkeypatch):
    """A function that gives the CPU some of a GPU's features for this test."""

    def change(**features):
        monkeypatch.setattr(CpuDevice, "features", replace(CpuDevice.features, **features))
        context.engine.forget_plans()

    yield change
    context.engine.forget_plans()


@pytest.fixture
def document(tmp_path):
    """A function from a context to its JSON dump."""

    def read(finished):
        finished.dump(tmp_path / "document.json")
        return json.loads((tmp_path / "document.json").read_text())

    return read


def share_engine(binary, cache):
    """Copy the engine into another cache, which would otherwise mean another build."""
    if not (folder := cache / ENGINE / binary.parent.name).exists():
        shutil.copytree(binary.parent, folder)


@pytest.fixture
def python(built_engine):
    """A function that runs code in a new process, with more environment, and returns its output."""

    def run(code, **environment):
        command = [sys.executable, "-c", textwrap.dedent(code)]
        if "RUDA_FUSION_CACHE" in environment:
            share_engine(built_engine, Path(environment["RUDA_FUSION_CACHE"]))
        environment = os.environ | {name: str(value) for name, value in environment.items()}
        done = subprocess.run(
            command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=300
        )
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    return run
