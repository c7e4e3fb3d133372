"""Fixtures for the remote device.

To register a device changes PyTorch for good. So a test that asks for `remote` or for `client` runs
in a child process, which all such tests share. `remote` is the device there. With `client`, the
test has no session, and makes its own. Its other arguments must be picklable.
"""

import importlib
import multiprocessing
import time
import traceback
import warnings
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import pytest
import torch

import ruda_fusion
from benchmarks.network import Served

MEMORY_BYTES, STORE_BYTES, MAX_CLIENTS, RESUME_SECONDS = 2**28, 2**24, 3, 2


class Site(NamedTuple):
    """Where the shared server is."""

    ticket: str
    folder: Path
    pid: int

    @property
    def log(self):
        return (self.folder / "log").read_text()


@pytest.fixture(scope="session")
def server(built_engine, tmp_path_factory):
    options = [
        *("--memory", f"{MEMORY_BYTES >> 20}M", "--store-size", f"{STORE_BYTES >> 20}M"),
        *("--max-clients", str(MAX_CLIENTS), "--resume-seconds", str(RESUME_SECONDS)),
    ]
    with Served(tmp_path_factory.mktemp("server"), *options) as served:
        yield Site(served.ticket, served.folder, served.process.pid)
    assert served.process.returncode == 0
    assert "Traceback" not in served.log.read_text()


@pytest.fixture(scope="session")
def _children():
    """It holds the one child that is alive, if there is one."""
    yield (children := [])
    for child in children:
        child.shutdown()


@pytest.fixture
def client(server, _children):
    if not _children:
        _children.append(ProcessPoolExecutor(1, multiprocessing.get_context("spawn")))
    return _children, server.ticket


@pytest.fixture
def remote(client):
    return client


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    arguments = {name: pyfuncitem.funcargs[name] for name in pyfuncitem._fixtureinfo.argnames}
    if not (kind := next((name for name in ("remote", "client") if name in arguments), None)):
        return None
    children, ticket = arguments.pop(kind)
    where = pyfuncitem.module.__name__, pyfuncitem.originalname
    try:
        failure = children[0].submit(_run, *where, kind, ticket, arguments).result()
    except BrokenProcessPool:
        children.clear()
        raise
    if failure:
        pytest.fail(failure, pytrace=False)
    return True


def _run(module, name, kind, ticket, arguments):
    """Returns what went wrong, if anything."""
    try:
        if kind == "client":
            leave()
        device = ruda_fusion.device(ticket) if kind == "remote" else None
        torch.manual_seed(0)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".* runs on this machine's CPU")
            getattr(importlib.import_module(module), name)(**arguments, **{kind: device})
    except BaseException as error:
        # No assertion is rewritten here, so the last frame's variables stand in for that.
        *_, (frame, _) = traceback.walk_tb(error.__traceback__)
        return f"{traceback.format_exc()}{frame.f_locals!r:.2000}"
    finally:
        if kind == "client":
            leave()
    return None


def leave():
    if hasattr(torch, "remote"):
        torch.remote.close()


class Counted(SimpleNamespace):
    """A context manager. Afterwards it has the growth of each of `torch.remote.stats()`."""

    def __enter__(self):
        self._before = vars(torch.remote.stats())
        return self

    def __exit__(self, *_):
        after = vars(torch.remote.stats())
        vars(self).update({name: after[name] - own for name, own in self._before.items()})


def wait_until(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def assert_close(got, want, **tolerances):
    """Tensors of the device against the CPU's, in any nesting."""
    torch.testing.assert_close(got, want, check_device=False, equal_nan=True, **tolerances)
