"""Every acceptance case equals eager. Each runs in its own process, so a crash costs one case."""

import faulthandler
import functools
import importlib
import importlib.util
import multiprocessing
import os
import traceback
import warnings
from multiprocessing import forkserver
from unittest import mock

import pytest
import torch

import ruda_fusion
from tests.compare import compare

# Generous, because one case waits for torch.compile's C++ compiler.
SECONDS_PER_CASE = 180
CPU_FILES = ["reading", "mutation", "modes", "unusual", "reported", "bypass"]
CUDA_FILES = [*CPU_FILES, "gpu"] if importlib.util.find_spec("triton") else CPU_FILES
# Slow to import, so the server does it once, before it forks.
PRELOAD = ["torch._dynamo", "tests.differential.warmed_up", __name__]

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")


def cases_in(files):
    return [
        case
        for file in files
        for name, case in vars(importlib.import_module(f"tests.differential.cases.{file}")).items()
        if name.startswith("case_") and getattr(case, "is_possible", True)
    ]


def outcome(case, device):
    torch.manual_seed(0)
    try:
        return case(device), None
    except Exception as error:
        return None, error


def check(case, device, backend):
    """Return how many generated kernels ran; raise where the fused run differs."""
    # Fused first: afterwards, unwritten memory could still hold eager's answers.
    with ruda_fusion.fuse(backend=backend) as context:
        got, raised = outcome(case, device)
    want, expected = outcome(case, device)
    if expected is not None and not case.__name__.endswith("_raises"):
        raise AssertionError("eager raised") from expected
    if type(raised) is not type(expected):
        raise AssertionError(f"raised {raised!r}, eager raised {expected!r}") from raised
    compare(got, want)
    return context.stats.kernels


def child(case, device, backend, pipe):
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    faulthandler.dump_traceback_later(SECONDS_PER_CASE - 10)
    # A DataLoader's workers must inherit the pending work, as they do by default on Linux.
    multiprocessing.set_start_method("fork", force=True)
    try:
        pipe.send((check(case, device, backend), None))
    except Exception:
        pipe.send((0, traceback.format_exc()))


@functools.cache
def _server():
    """One of our own, since another test may have started the shared one with other modules."""
    server = forkserver.ForkServer()
    server.set_forkserver_preload(PRELOAD)
    return server


def run_isolated(case, device, backend):
    """Return the number of generated kernels that ran, and the failure or None."""
    # Not a plain fork: this process may have started CUDA, or threads, for other tests.
    server = multiprocessing.get_context("forkserver")
    ours, theirs = server.Pipe(duplex=False)
    process = server.Process(target=child, args=(case, device, backend, theirs))
    with mock.patch.object(forkserver, "connect_to_new_process", _server().connect_to_new_process):
        process.start()
    theirs.close()
    try:
        return ours.recv() if ours.poll(SECONDS_PER_CASE) else (0, "no answer in time")
    except EOFError:
        process.join()
        return 0, f"died with exit code {process.exitcode}"
    finally:
        process.kill()
        process.join()
        ours.close()


@pytest.fixture(scope="module")
def count_file(tmp_path_factory):
    """Where a case leaves its kernel count, so that no xdist worker has to run it again."""
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "kernel-counts"
    folder.mkdir(exist_ok=True)
    return lambda case, *setup: folder / "-".join(map(str, (*setup, case.__name__)))


def parameters(files, device, backend, *marks):
    for case in cases_in(files):
        name = f"{device}-{backend}-{case.__module__.rpartition('.')[2]}-{case.__name__}"
        yield pytest.param(case, device, backend, id=name, marks=marks)


@pytest.mark.parametrize(
    ("case", "where", "backend_name"),
    [
        *parameters(CPU_FILES, "cpu", "llvm"),
        *parameters(CPU_FILES, "cpu", None, pytest.mark.exhaustive),
        *parameters(CPU_FILES, "cpu", "numpy", pytest.mark.exhaustive),
        *parameters(CPU_FILES, "cpu", "torch", pytest.mark.exhaustive),
        *parameters(CUDA_FILES, "cuda", "triton", pytest.mark.gpu),
    ],
)
def test_case_equals_eager(case, where, backend_name, count_file):
    if backend_name == "llvm" and (why := ruda_fusion.backends()["llvm"]):
        pytest.skip(why)
    kernels, failure = run_isolated(case, where, backend_name)
    count_file(case, where, backend_name).write_text(str(kernels))
    if failure:
        pytest.fail(failure, pytrace=False)


@pytest.mark.parametrize(
    ("files", "where", "backend_name"),
    [
        pytest.param(CPU_FILES, "cpu", "llvm", id="cpu-llvm"),
        pytest.param(CUDA_FILES, "cuda", "triton", id="cuda-triton", marks=pytest.mark.gpu),
    ],
)
def test_half_of_the_cases_run_generated_kernels(files, where, backend_name, count_file):
    """Handing every op back to PyTorch would also equal eager."""
    cases = cases_in(files)
    fused = 0
    for case in cases:
        path = count_file(case, where, backend_name)
        known = path.read_text() if path.exists() else ""
        fused += int(known or run_isolated(case, where, backend_name)[0]) > 0
        if 2 * fused >= len(cases):
            return
    pytest.fail(f"only {fused} of {len(cases)} cases ran generated kernels")
