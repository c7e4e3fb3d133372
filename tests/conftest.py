import gc
import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

from ruda_fusion import compiler, context
from ruda_fusion.codegen import BACKENDS
from ruda_fusion.devices import cuda
from ruda_fusion.engine import limits
from ruda_fusion.engine.native.build import Build, Unavailable
from tests import backends

ROOT = Path(__file__).parent.parent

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
        default=2,
        help="OpInfo samples for each op and type; 0 for all",
    )
    parser.addoption("--opinfo-backend", default="numpy", help="the backend for OpInfo on a CPU")


@pytest.fixture(autouse=True, scope="session")
def _private_cache(tmp_path_factory):
    """One for all of xdist's workers, so that the native recorder is built once."""
    base = tmp_path_factory.getbasetemp()
    shared = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base
    os.environ.setdefault("RUDA_FUSION_CACHE", str(shared / "cache"))


@pytest.fixture(scope="session")
def why_not_native(_private_cache):
    try:
        Build().load(wait=True)
    except Unavailable as why:
        return str(why)
    return None


@pytest.fixture(autouse=True, scope="session")
def _one_recorder(request, _private_cache):
    """Left to itself, the recorder would change whenever the build happened to finish."""
    if "RUDA_FUSION_RECORDER" not in os.environ:
        missing = request.getfixturevalue("why_not_native")
        os.environ["RUDA_FUSION_RECORDER"] = "python" if missing else "native"
    # Load it now: some tests move the cache, where it would be built again.
    with context.fuse():
        pass


@pytest.fixture(params=["python", "native"])
def recorder(request, monkeypatch):
    if request.param == "native" and (why := request.getfixturevalue("why_not_native")):
        pytest.skip(why)
    monkeypatch.setenv("RUDA_FUSION_RECORDER", request.param)
    return request.param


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
def _driver_in_place(stand_ins, monkeypatch):
    if torch.cuda.is_available():
        pytest.skip("the real driver is tested")
    monkeypatch.setattr(cuda, "_driver", lambda: stand_ins["driver"])
    monkeypatch.setattr(cuda, "current_stream", lambda device: 0)


@pytest.fixture(params=["numpy", pytest.param("triton", marks=pytest.mark.gpu)])
def backend(request):
    """A test may name others, with `parametrize("backend", names, indirect=True)`."""
    if request.param.startswith("interpreter"):
        pytest.importorskip("triton")
    if request.param.startswith("llvm") and (why := BACKENDS["llvm"].unavailable()):
        pytest.skip(why)
    if request.param not in BACKENDS:
        request.getfixturevalue("stand_ins")
    if request.param == "driver":
        request.getfixturevalue("_driver_in_place")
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
    context._scopes.choice.forget_plans()


@pytest.fixture
def set_limit(monkeypatch):
    """A function that changes one of `limits` for this test."""

    def change(name, value):
        monkeypatch.setattr(limits, name, value)
        context._scopes.choice.forget_plans()

    yield change
    monkeypatch.undo()
    context._scopes.choice.forget_plans()


@pytest.fixture
def document(tmp_path):
    """A function from a context to its JSON dump."""

    def read(finished):
        finished.dump(tmp_path / "document.json")
        return json.loads((tmp_path / "document.json").read_text())

    return read


@pytest.fixture
def python():
    """A function that runs code in a new process, with more environment, and returns its output."""

    def run(code, **environment):
        command = [sys.executable, "-c", textwrap.dedent(code)]
        if "RUDA_FUSION_CACHE" in environment:
            # Another cache would mean another build.
            environment.setdefault("RUDA_FUSION_RECORDER", "python")
        environment = os.environ | {name: str(value) for name, value in environment.items()}
        done = subprocess.run(
            command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=300
        )
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    return run
